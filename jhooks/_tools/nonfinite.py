"""Finds where a NaN or Inf first appears."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._api.module_types import ModuleOrClass
from jhooks._capture.events import FORWARD, GRADIENTS, Event
from jhooks._capture.recording import Recording
from jhooks._core.mutable_objects import AllMutableObjects
from jhooks._core.paths import is_under
from jhooks._jax import HookError, traces, trees
from jhooks._tools.compiled import Compiler, Inputs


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
    phase: Literal["forward", "backward"]
    index: int | None
    origin: Literal["module", "input", "between"]
    _message: str = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._message


class _Moment(NamedTuple):
    """One execution of an event."""

    time: tuple[int, ...]
    kind: str
    path: str
    name: str
    indices: tuple[int, ...]
    is_point: bool
    is_bad: bool

    def __str__(self) -> str:
        return place(self.name if self.path else "", self.indices[-1] if self.indices else None)


def place(name: str, index: int | None) -> str:
    scan = "" if index is None else f" (scan iteration {index})"
    return (repr(name) if name else "the root module") + scan


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Events:
    events: list[Event]  # Without their records.
    ends: list[tuple[str, str]]  # What the function returns or writes, and the path in that.


def is_bad(x: Any) -> Any:
    # A CPU sums floats twice as fast as it reduces flags. The sum of `x` itself might overflow.
    return jnp.isnan(jnp.subtract(x, x).sum()) if trees.is_float(x) else jnp.asarray(False)


def _got_worse(old: Any, new: Any) -> Any:
    """A variable may hold Inf by design, as a mask does, so only what is new counts."""
    if not (trees.is_float(old) and trees.is_float(new) and old.shape == new.shape):
        return is_bad(new)
    return ((jnp.isfinite(old) & ~jnp.isfinite(new)) | (~jnp.isnan(old) & jnp.isnan(new))).any()


def _flags(event: Event) -> Any:
    """Whether the event's value is bad, and whether it ran, in each iteration of its scans."""
    scans = [i for i, axis in enumerate(event.axes) if axis.kind == "scan"]

    def over_scans(x: jax.Array) -> jax.Array:
        return x.any(tuple(i for i in range(x.ndim) if i not in scans))

    none = jnp.zeros([event.axes[i].size for i in scans], bool)
    flags = [over_scans(x) for x in event.record.values if not trees.is_key(x)]
    if event.kind == "output":  # It may be a Python number.
        flags += [~np.isfinite(x) for x in event.skeleton.rest if isinstance(x, float | complex)]
    bad = functools.reduce(jnp.logical_or, flags, none)
    return bad, ~none if event.record.runs is None else over_scans(event.record.runs)


def _moments(event: Event, bad: np.ndarray, ran: np.ndarray) -> Iterator[_Moment]:
    for indices in np.ndindex(bad.shape):
        scans = [axis for axis in event.axes if axis.kind == "scan"]
        time: list[int] = []
        for start, axis, i in zip(event.loop_starts, scans, indices, strict=True):
            time += start, -i if axis.reverse else i
        if ran[indices]:
            when = (*time, event.position)
            path, is_point = event.call.path, event.call.site == "point"
            yield _Moment(when, event.kind, path, event.name, indices, is_point, bool(bad[indices]))


def _first_cause(moments: list[_Moment]) -> int | None:
    # A bad argument matters only if it gets through: attention masks hold -inf by design.
    bad_outputs = {(m.name, m.indices) for m in moments if m.kind == "output" and m.is_bad}
    for i, moment in enumerate(moments):
        is_argument = moment.kind in ("input", "kwargs")
        if moment.is_bad and (not is_argument or (moment.name, moment.indices) in bad_outputs):
            return i
    return None


def _explain(moments: list[_Moment], first: int, arguments_are_bad: bool) -> NonFinite:
    moment = moments[first]
    phase: Any = "backward" if moment.kind in GRADIENTS else "forward"
    index = moment.indices[-1] if moment.indices else None
    exit_kind = "output" if phase == "forward" else "grad_input"
    earlier = [m for m in moments[:first] if m.kind == exit_kind]
    last = earlier[-1] if earlier else None
    origin: Any = "between"
    if moment.kind == exit_kind and not moment.is_point:
        origin, text = "module", f"{moment} produced NaN or Inf in the {phase} pass"
        if last and last.path != moment.path and is_under(last.path, moment.path):
            text += f", in its own code after {last}"
    elif phase == "forward" and arguments_are_bad and _came_from_outside(moments, first):
        origin, text = "input", f"the input already had NaN or Inf when it reached {moment}"
    else:
        start = last or ("the arguments" if phase == "forward" else "the loss")
        text = f"NaN or Inf arose between {start} and {moment}, in the {phase} pass"
    return NonFinite(moment.path, phase, index, origin, text[0].upper() + text[1:] + ".")


def _came_from_outside(moments: list[_Moment], first: int) -> bool:
    """Whether no module around this one was entered with finite arguments."""
    path = moments[first].path
    around = [m for m in moments[:first] if m.path != path and is_under(path, m.path)]
    return not any(m.kind == "input" for m in around) or any(m.is_bad for m in around)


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
        Recording, fn, target, "**", "__call__", FORWARD + GRADIENTS, is_bad
    )
    recording()  # To refuse a mistake now.

    def check(args: Any, kwargs: Any) -> Any:
        given = [is_bad(x) for x in trees.split((args, kwargs))[0]]
        objects = AllMutableObjects(fn, (args, kwargs, target))
        before = objects.read()
        result, events, _ = recording().run(args, kwargs)
        ends = [
            (("the result", trees.dotted(keypath)), is_bad(x))
            for keypath, x in jax.tree.leaves_with_path(result)
        ]
        for key, x in objects.read().items():
            if x is not before.get(key):
                ends.append((("what is written", key[0]), _got_worse(before.get(key), x)))
        bare = [dataclasses.replace(event, record=None) for event in events]  # type: ignore[arg-type]
        statics = _Events(bare, [where for where, _ in ends])
        return statics, list(map(_flags, events)), [bad for _, bad in ends], given

    compiler = Compiler()

    def find(*args: Any, **kwargs: Any) -> NonFinite | None:
        if traces.current() is not None:
            raise HookError(
                "find_nonfinite compiles its own run and returns a Python object. Call it outside "
                "jit and other transforms, with the transformed function as `fn`."
            )
        inputs = Inputs(fn, target, args, kwargs)
        run = compiler.prepare(functools.partial(inputs.call, check), inputs.arrays)
        statics, seen, result, arguments = jax.device_get(run(inputs.arrays))
        pairs = zip(statics.events, seen, strict=True)
        moments = sorted(m for event, (bad, ran) in pairs for m in _moments(event, bad, ran))
        if (first := _first_cause(moments)) is not None:
            return _explain(moments, first, any(arguments))
        if not any(result):
            return None
        phase: Any = "backward" if any(m.kind in GRADIENTS for m in moments) else "forward"
        what, where = statics.ends[result.index(True)]
        text = (
            f"NaN or Inf arose between the modules and {what}{where and f', at {where!r}'}: "
            "in the loss, a parameter's gradient or the update."
        )
        return NonFinite(None, phase, None, "between", text)

    return find
