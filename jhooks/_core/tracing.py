"""The one way in which a tool traces a user's function.

The function was not written for `jax.jit`. It may take and return any Python value, and change the
objects that it is given or closes over. Its trace changes none of those: that is done afterwards,
by its `Ending`, from the outputs of the program.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jhooks._core.modules import libraries, mutable_objects
from jhooks._core.modules.mutable_objects import Changes, Hollow
from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook
from jhooks._core.sites import numbering
from jhooks._jax import HookError, closures, trees
from jhooks._jax.types import Args, Kwargs, Program, PyTree, Run

T = TypeVar("T")


def require_traceable(fn: object) -> None:
    """Refuses what a user has given a tool as its function, unless that can be traced."""
    if not callable(fn):
        raise HookError(f"Expected the function to run first, but got {type(fn).__name__}.")
    if isinstance(fn, jax.stages.Compiled):
        raise HookError("A compiled function cannot be traced again. Pass the jitted function.")


class Inputs:
    """What one call of a tool is given.

    Args:
        functions: The user's functions, whose closures are searched for objects.
        others: Further objects that they may change, such as the tool's target.
        args: The positional arguments.
        kwargs: The keyword arguments.
        take: Says which leaves are to be traced. All others are static.

    Attributes:
        objects: Those that the function could change.
        arrays: The leaves to trace, from the arguments and then from the objects.
        skeleton: The arguments without those.
    """

    def __init__(
        self,
        functions: object,
        others: PyTree,
        args: Args,
        kwargs: Kwargs,
        take: Callable[[Any], bool] = trees.is_array,
    ) -> None:
        self._arguments = args, kwargs
        self.objects = mutable_objects.find(functions, (args, kwargs, others))
        own, self.skeleton = trees.split(self._arguments, take)
        held, self._held = trees.split(list(self.objects.arrays), take)
        self._own_count = len(own)
        self.arrays = own + held

    def fill(self, arrays: Sequence[Any]) -> tuple[Args, Kwargs, list[Any]]:
        """The arguments, and what the objects are to hold, with other `arrays`."""
        own = arrays[: self._own_count]
        args, kwargs = self.skeleton.fill(own) if own else self._arguments
        return args, kwargs, self._held.fill(arrays[self._own_count :])

    def try_out(
        self, body: Callable[[Args, Kwargs], T], arrays: Sequence[Any], is_vmapped: bool = False
    ) -> T:
        """Calls `body(args, kwargs)` on other `arrays`, as a run that changes no object."""
        args, kwargs, held = self.fill(arrays)
        run = functools.partial(numbering.apart, lambda: body(args, kwargs))
        return self.objects.discarding(run, held, is_vmapped)


@dataclasses.dataclass(frozen=True)
class Ending:
    """Turns a program's outputs into the function's result, and its changes to objects.

    It holds none of those objects, so it serves any call whose inputs have the same structure.

    Attributes:
        returns_copies: Whether the result has modules that the function has made.
    """

    result: Hollow
    changes: Changes
    returns_copies: bool

    def __call__(self, inputs: Inputs, outputs: Sequence[Any]) -> PyTree:
        count = sum(self.result.skeleton.taken)
        objects = self.changes.apply(inputs.objects.members, outputs[count:])
        return self.result.fill(iter(outputs[:count]), objects)


class Traced(NamedTuple):
    """A function as a program on the `arrays` of its inputs, with the hooks that were used."""

    program: Program
    ending: Ending
    hooks: Sequence[Hook]


def trace(
    fn: Run, inputs: Inputs, who: str, hooks: Sequence[Hook], unpinned: Sequence[Hook] | None
) -> Traced:
    """Traces `fn` with a tool's `hooks`, or with `unpinned` if their pins are in its way.

    That is so if `fn` maps over a pinned model together with an earlier copy, as Optax does.
    """
    try:
        return _trace(fn, inputs, who, hooks)
    except (TypeError, ValueError) as error:
        if "`compiler_options`" in str(error):
            raise HookError(
                f"{who} cannot trace a jit that has `compiler_options`, which JAX allows only on "
                "the outermost one. Pass the function without them, and set them in XLA_FLAGS."
            ) from error
        if unpinned is None or not libraries.is_caused_by_pins(error):
            raise
    return _trace(fn, inputs, who, unpinned)


@jax.disable_jit(False)  # Else scans would be unrolled, and their layers would have no index.
def _trace(fn: Run, inputs: Inputs, who: str, hooks: Sequence[Hook]) -> Traced:
    # An object that may not be changed out here may not be changed inside the trace either.
    mutable = inputs.objects.mutable_here()
    endings = []

    def body(*arrays: Any) -> list[Any]:
        args, kwargs, held = inputs.fill(arrays)
        run = functools.partial(registry.using, hooks, lambda: libraries.run(fn, args, kwargs))
        result, changed = inputs.objects.changing(run, held, mutable)
        result_arrays, hollow = Hollow.of(result, changed.numbers)
        if problem := closures.blind_spot(hollow.skeleton.rest, "its result"):
            raise HookError(f"{who} {problem}")
        modules = filter(libraries.is_module, jax.tree.leaves(result, trees.is_opaque))
        returns_copies = any(id(module) not in changed.numbers for module in modules)
        endings.append(Ending(hollow, changed.changes, returns_copies))
        return [*result_arrays, *changed.arrays]

    program = jax.make_jaxpr(body)(*inputs.arrays)
    return Traced(program, endings[-1], hooks)
