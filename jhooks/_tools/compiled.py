"""`jax.jit` for the tools, which compile a function that the user did not write for it."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from jhooks._adapters.nnx_graph import is_node
from jhooks._adapters.nnx_loan import Loan
from jhooks._jax import HookError, callbacks, trees
from jhooks._tools.variables import Variables

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Key:
    """Compared whole but hashed in part, as JAX treats the static fields of a pytree."""

    treedef: Any
    version: int
    statics: Any = dataclasses.field(hash=False)


class Arguments:
    """The arguments of one call, split into what is traced and what is static.

    Arrays are traced, also those of NNX objects and of variables that the functions only close
    over. So a later call sees their current values, and no call changes them.
    """

    def __init__(self, variables: Variables, version: int, given: Any) -> None:
        self.loan, self._variables, target = (
            Loan(None, (given, variables.objects), False),
            variables,
            given[2],
        )
        arrays, self._skeleton = trees.split(given[:2])
        self.arrays = arrays, self.loan.arrays, variables.arrays
        positions = {id(root): i for i, root in enumerate(self.loan.roots)}
        rest = tuple((type(x), positions.get(id(x), x)) for x in self._skeleton.rest)
        where = [positions[id(x)] for x in (target, *variables.objects) if is_node(x)]
        statics = self._skeleton.taken, rest, where, self.loan.structure()
        self.key = _Key(self._skeleton.treedef, version, statics)

    def run(self, body: Callable[[Any, Any], Any], arrays: Any) -> Any:
        """Inside a trace, calls `body(args, kwargs)` with `arrays` in place of the real ones."""
        own, lent, read = arrays
        refs = [(ref, ref[...]) for ref in self.loan.refs()]
        result = self._variables.holding(
            read, lambda: self.loan.lend(lambda: body(*self._skeleton.fill(own)), lent)
        )
        for ref, value in refs:
            ref[...] = value
        return result


class Caller:
    """Makes the `Arguments` of each call of a tool, whose user's functions are `fns`."""

    def __init__(self, fns: Sequence[Any], target: Any) -> None:
        self._fns, self._target = fns, target
        self._last: Variables | None = None
        self._version = 0
        self._level = Variables.ALL_ARRAYS

    def __call__(self, body: Callable[[Arguments], T], args: Any, kwargs: Any) -> T:
        callbacks.raise_pending()  # Below, it would be taken for a sign that tracing has failed.
        level, given = self._level, (args, kwargs, self._target)
        while True:
            last = self._last
            is_current = last and level == self._level and last.is_current()
            variables = last if last and is_current else Variables(self._fns, level)
            self._version += not variables.is_like(last)
            try:
                result = body(Arguments(variables, self._version, given))
            except Exception as error:
                if isinstance(error, HookError | Warning) or not variables.arrays:
                    raise
                level -= 1  # The functions may need the values of some arrays while tracing.
            else:
                # Tracing may itself have bound some, as a count of calls does.
                self._last = Variables(self._fns, level) if variables.was_traced else variables
                self._level = level
                return result


def compiled(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `body(run, *extra)` once for each kind of `Arguments`, which `run(fn)` passes on."""
    # They stay out of jit's arguments, where the cache would keep their models alive.
    current = contextvars.ContextVar[Arguments]("arguments")

    @functools.partial(jax.jit, static_argnums=0)
    def jhooks_tool(key: _Key, arrays: Any, *extra: Any) -> Any:
        return body(functools.partial(current.get().run, arrays=arrays), *extra)

    @jax.disable_jit(False)  # Else scans would be unrolled, and their layers be one site.
    def call(arguments: Arguments, *extra: Any, only_types: bool = False) -> Any:
        context = contextvars.copy_context()
        context.run(current.set, arguments)
        fn = jhooks_tool.eval_shape if only_types else jhooks_tool
        return context.run(fn, arguments.key, arguments.arrays, *extra)

    return call
