"""Finds where a NaN or Inf first appears."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import Need
from jhooks._core.modules import mutable_objects
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.selectors.paths import is_under
from jhooks._core.tracing import Inputs
from jhooks._jax import HookError, traces, trees
from jhooks._jax.effects import passing
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._tools.capture import site_list
from jhooks._tools.capture.compiled import Compiler
from jhooks._tools.capture.events import FORWARD, GRADIENTS, Event
from jhooks._tools.capture.recording import Recording

Phase = Literal["forward", "backward"]
Origin = Literal["module", "input", "between"]


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where the first NaN or Inf appeared. `str()` says it in a sentence.

    Attributes:
        path: The module that produced it or, if none did, the first that received it. None if
            only what the function returns or writes has it; the sentence then names the array.
        phase: "forward" or "backward".
        index: The iteration of the innermost scan around that module, or None.
        origin: "module" if that module produced it; "input" if it was in the function's arguments;
            "between" if it arose outside the modules, in code between two or in the loss.
    """

    path: str | None
    phase: Phase
    index: int | None
    origin: Origin
    _message: str = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._message


class _Moment(NamedTuple):
    """One execution of an event. Moments sort in the order in which they happened."""

    time: tuple[int, ...]
    kind: str
    path: str
    name: str
    indices: tuple[int, ...]  # The iteration of each scan around it, outermost first.
    is_point: bool
    is_bad: bool

    @property
    def scan_index(self) -> int | None:
        return self.indices[-1] if self.indices else None

    def __str__(self) -> str:
        return place(self.name if self.path else "", self.scan_index)


def place(name: str, index: int | None) -> str:
    """Words for a module, in an iteration of its scan."""
    module = repr(name) if name else "the root module"
    return module if index is None else f"{module} (scan iteration {index})"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Labels:
    """What the flags of a checked run stand for."""

    events: list[Event]  # Without their records.
    ends: list[str]  # Words for each array that the function returns or writes.


class _Flags(NamedTuple):
    """The result of a checked run."""

    labels: _Labels
    events: list[tuple[Any, Any]]  # Whether each is bad, and whether it ran.
    ends: list[Any]
    arguments: list[Any]


def is_bad(x: Any) -> Any:
    """Whether `x` has a NaN or Inf."""
    if not trees.is_float(x):
        return jnp.asarray(False)
    # `x - x` is NaN just where `x` is not finite. A CPU sums floats twice as fast as it reduces
    # flags, and unlike the sum of `x` itself, this one cannot overflow.
    return jnp.isnan(jnp.subtract(x, x).sum())


def _got_worse(old: Any, new: Any) -> jax.Array:
    """A variable may hold Inf by design, as a mask does, so only what is new counts."""
    if not (trees.is_float(old) and trees.is_float(new) and old.shape == new.shape):
        return is_bad(new)
    became_nonfinite = jnp.isfinite(old) & ~jnp.isfinite(new)
    became_nan = ~jnp.isnan(old) & jnp.isnan(new)
    return (became_nonfinite | became_nan).any()


def _flags(event: Event) -> tuple[jax.Array, jax.Array]:
    """Whether the event's value is bad, and whether it ran, in each iteration of its scans."""
    scans = [i for i, axis in enumerate(event.axes) if axis.kind == "scan"]

    def over_scans(x: jax.Array) -> jax.Array:
        return x.any(tuple(i for i in range(x.ndim) if i not in scans))

    never = jnp.zeros([event.axes[i].size for i in scans], bool)
    flags = [over_scans(x) for x in event.record.values if not trees.is_key(x)]
    if event.kind == "output":  # It may be a Python number.
        flags += [~np.isfinite(x) for x in event.skeleton.rest if isinstance(x, float | complex)]
    bad = functools.reduce(jnp.logical_or, flags, never)
    ran = ~never if event.record.runs is None else over_scans(event.record.runs)
    return bad, ran


def _check(recording: Recording, args: Args, kwargs: Kwargs) -> _Flags:
    """Runs the function, and gives a flag for each of its values."""
    arguments, _ = trees.split((args, kwargs))
    argument_flags = list(map(is_bad, arguments))
    objects = mutable_objects.find(recording.fn, (args, kwargs, recording.target))
    before = objects.read()
    result, events, _, _ = site_list.run(recording, args, kwargs)
    end_labels = []
    end_flags = []
    for keypath, x in jax.tree.leaves_with_path(result):
        end_labels.append(_end("the result", trees.dotted(keypath)))
        end_flags.append(is_bad(x))
    for key, x in objects.read().items():
        if x is not before.get(key):
            path, _, _ = key
            end_labels.append(_end("what is written", path))
            end_flags.append(_got_worse(before.get(key), x))
    # The labels are static, so they must not hold the records' tracers.
    bare = [dataclasses.replace(event, record=None) for event in events]  # type: ignore[arg-type]
    return _Flags(_Labels(bare, end_labels), list(map(_flags, events)), end_flags, argument_flags)


def _end(what: str, path: str) -> str:
    return f"{what}, at {path!r}" if path else what


def _moments(event: Event, bad: np.ndarray, ran: np.ndarray) -> Iterator[_Moment]:
    scans = [axis for axis in event.axes if axis.kind == "scan"]
    for indices in np.ndindex(bad.shape):
        if not ran[indices]:
            continue
        # Order by the place of each enclosing scan in the program, then by its iteration.
        time: list[int] = []
        for start, axis, i in zip(event.loop_starts, scans, indices, strict=True):
            time += start, -i if axis.reverse else i
        yield _Moment(
            time=(*time, event.position),
            kind=event.kind,
            path=event.call.key.path,
            name=event.name,
            indices=indices,
            is_point=event.call.site == "point",
            is_bad=bool(bad[indices]),
        )


def _first_cause(moments: list[_Moment]) -> int | None:
    # A bad argument matters only if it gets through: attention masks hold -inf by design.
    bad_outputs = {(m.name, m.indices) for m in moments if m.kind == "output" and m.is_bad}
    for i, moment in enumerate(moments):
        is_argument = moment.kind in ("input", "kwargs")
        gets_through = (moment.name, moment.indices) in bad_outputs
        if moment.is_bad and (gets_through or not is_argument):
            return i
    return None


def _explain(moments: list[_Moment], first: int, arguments_are_bad: bool) -> NonFinite:
    moment = moments[first]
    phase: Phase = "backward" if moment.kind in GRADIENTS else "forward"
    exit_kind = "output" if phase == "forward" else "grad_input"
    exits = [m for m in moments[:first] if m.kind == exit_kind]
    last_exit = exits[-1] if exits else None
    origin: Origin
    if moment.kind == exit_kind and not moment.is_point:
        origin = "module"
        text = f"{moment} produced NaN or Inf in the {phase} pass"
        if last_exit and last_exit.path != moment.path and is_under(last_exit.path, moment.path):
            text += f", in its own code after {last_exit}"
    elif phase == "forward" and arguments_are_bad and _came_from_outside(moments, first):
        origin = "input"
        text = f"the input already had NaN or Inf when it reached {moment}"
    else:
        origin = "between"
        start_of_pass = "the arguments" if phase == "forward" else "the loss"
        text = f"NaN or Inf arose between {last_exit or start_of_pass} and {moment}"
        text += f", in the {phase} pass"
    sentence = f"{text[0].upper()}{text[1:]}."
    return NonFinite(moment.path, phase, moment.scan_index, origin, sentence)


def _came_from_outside(moments: list[_Moment], first: int) -> bool:
    """Whether no module around this one was entered with finite arguments."""
    path = moments[first].path
    around = [m for m in moments[:first] if m.path != path and is_under(path, m.path)]
    return not any(m.kind == "input" for m in around) or any(m.is_bad for m in around)


def _finding(flags: _Flags) -> NonFinite | None:
    moments: list[_Moment] = []
    for event, (bad, ran) in zip(flags.labels.events, flags.events, strict=True):
        moments += _moments(event, bad, ran)
    moments.sort()
    first = _first_cause(moments)
    if first is not None:
        return _explain(moments, first, any(flags.arguments))
    if not any(flags.ends):
        return None
    phase: Phase = "backward" if any(m.kind in GRADIENTS for m in moments) else "forward"
    text = (
        f"NaN or Inf arose between the modules and {flags.labels.ends[flags.ends.index(True)]}: "
        "in the loss, a parameter's gradient or the update."
    )
    return NonFinite(None, phase, None, "between", text)


def _inspect(run: Run, arrays: list[Any]) -> NonFinite | None:
    """Makes the checked run, which is no step, and updates no hook's state."""
    return _finding(jax.device_get(run(arrays)))


passing.inspectors.append(_inspect.__code__)


def find_nonfinite(
    fn: Callable[..., Any], target: ModuleOrClass | None = None
) -> Callable[..., NonFinite | None]:
    """Returns a function that runs `fn` and says where a NaN or Inf first appears, or gives None.

    It is one compiled run that checks the inputs, outputs and gradients of every module, and
    what `fn` returns or writes to NNX objects. So `fn` may be a whole training step; the objects
    are left as they were. Each call traces `fn` again, and new arrays compile nothing.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.negative), nnx.Sequential(jnp.log))
        >>> print(jhooks.find_nonfinite(model)(jnp.ones(2)))
        'layers.1' produced NaN or Inf in the forward pass.
    """
    # Each call makes a new recording. That has a cache key of its own, so jitted functions inside
    # `fn` are traced again too, and cannot be stale.
    recording = functools.partial(
        Recording, fn, target, "**", "__call__", FORWARD + GRADIENTS, is_bad, needs=Need.BEST_EFFORT
    )
    recording()  # To refuse a mistake now.

    compiler = Compiler()

    def find(*args: Any, **kwargs: Any) -> NonFinite | None:
        if traces.current() is not None:
            raise HookError(
                "find_nonfinite compiles its own run and returns a Python object. Call it outside "
                "jit and other transforms, with the transformed function as `fn`."
            )
        inputs = Inputs(fn, target, args, kwargs)
        check = functools.partial(_check, recording())
        run, _ = compiler.prepare(functools.partial(inputs.try_out, check), inputs.arrays)
        return _inspect(run, inputs.arrays)

    return find
