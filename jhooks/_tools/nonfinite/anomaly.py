"""Reports the first NaN or Inf of a training loop.

The device reduces each value to a flag, "has a NaN or Inf", and notes when each site first had one
set. Those notes reach the host as `_tools/steps` says, where the earliest is given the blame.
"""

import builtins
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import At, Call, Hook, Kind, Match, RemovableHandle, Site
from jhooks._core.api.registering import check_selector_of_tool
from jhooks._core.attachments import Recorder, RecordLater, from_each_hook
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.selectors.paths import is_under
from jhooks._jax import HookError, accepts, trees
from jhooks._jax.types import Args, Kwargs, PyTree
from jhooks._tools.nonfinite.finding import NonFinite, Origin as Source, Phase, is_bad, place
from jhooks._tools.steps import marks
from jhooks._tools.steps.counter import Arrived, Receiver, StepCounter
from jhooks._tools.steps.gauges import Gauge, Origin
from jhooks._tools.steps.marks import Sender
from jhooks._tools.steps.parts import Reading

_WHO = "detect_anomaly"
ANOMALY = Kind(
    "anomaly detection",
    ("match", "site"),
    attach=from_each_hook,
    needs=marks.NEEDS,
    attaches_to_points=True,
    is_internal=True,
)
_Flag: TypeAlias = jax.Array | np.bool_  # Whether some value has a NaN or Inf.
_logger = logging.getLogger("jhooks")


@dataclasses.dataclass(frozen=True)
class Anomaly(NonFinite):
    """What `detect_anomaly` has found. It has the attributes of a finding of `find_nonfinite`.

    Attributes:
        type: The class of the module. It is None for a point.
        indices: The iteration of each scan and `while_loop` around it, outermost first.
        step: The number of the step. In an evaluation, it is that of the next one.
    """

    type: builtins.type | None
    indices: tuple[int, ...]
    step: int


class _Entry(NamedTuple):
    """Whether a site has had a bad value, and if so the circumstances of the first.

    Attributes:
        had_bad_argument: For an output, whether its call was given one.
        times: See `Gauge.measure`.
    """

    is_bad: Any
    had_bad_argument: Any
    step: Any
    times: Any


@dataclasses.dataclass(eq=False)
class _FlagGauge(Gauge):
    """Takes two flags: that of a value of its `kind`, and that of the call's arguments."""

    origin: Origin
    path: str
    cls: type | None
    kind: str

    def __post_init__(self) -> None:
        self.is_gradient = self.kind != "output"

    @property
    def has_entry(self) -> bool:
        return True

    def entry_types(self, loop_count: int) -> _Entry:
        number = jax.ShapeDtypeStruct((), jnp.int32)
        return _Entry(number, number, number, jax.ShapeDtypeStruct((loop_count,), jnp.int32))

    def measure(self, arrays: Sequence[Any], step: Any, times: Sequence[Any]) -> _Entry:
        is_bad, had_bad_argument = (flags.any() for flags in arrays)
        return _Entry(is_bad, had_bad_argument, jnp.int32(step), jnp.array(times, jnp.int32))

    def merge(self, old: _Entry, new: _Entry) -> _Entry:
        """The earlier that is bad. Another device may have had its first at any time."""
        is_earlier = new.had_bad_argument > old.had_bad_argument
        for loop in reversed(range(old.times.shape[-1])):
            ours = new.times[..., loop]
            theirs = old.times[..., loop]
            is_earlier = jnp.where(ours == theirs, is_earlier, ours < theirs)
        takes_new = (new.is_bad > 0) & ((old.is_bad == 0) | is_earlier)
        return _Entry(
            is_bad=jnp.maximum(old.is_bad, new.is_bad),
            had_bad_argument=jnp.where(takes_new, new.had_bad_argument, old.had_bad_argument),
            step=jnp.where(takes_new, new.step, old.step),
            times=jnp.where(takes_new[..., None], new.times, old.times),
        )


class _Flagged(NamedTuple):
    """The first bad value of one site in a step, on the host."""

    reading: Reading
    entry: _Entry

    @property
    def gauge(self) -> _FlagGauge:
        return cast(_FlagGauge, self.reading.slot.gauge)

    @property
    def time(self) -> list[int]:
        """It sorts by the place of each loop in the program, and then by its iteration."""
        time = [self.reading.part]
        for loop, moment in zip(self.reading.slot.loops, self.entry.times.tolist(), strict=True):
            time += loop.start, moment
        return [*time, self.reading.slot.position, 2**31]

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(np.abs(self.entry.times).tolist())

    @property
    def scan_index(self) -> int | None:
        pairs = zip(self.reading.slot.loops, self.indices, strict=True)
        in_scans = [index for loop, index in pairs if loop.axis.kind == "scan"]
        return in_scans[-1] if in_scans else None

    def passes_on(self, inner: "_Flagged") -> bool:
        """Whether this is a call around `inner` that was given a bad value too."""
        is_output = self.gauge.kind == "output" and self.gauge.cls is not None
        is_same_iteration = inner.indices[: len(self.indices)] == self.indices
        is_around = is_output and is_same_iteration and is_under(inner.gauge.path, self.gauge.path)
        return is_around and bool(self.entry.had_bad_argument)

    def __str__(self) -> str:
        return place(self.gauge.path, self.scan_index)

    def finding(self, phase: Phase, origin: Source, message: str) -> Anomaly:
        gauge = self.gauge
        step = int(self.entry.step)
        return Anomaly(
            gauge.path, phase, self.scan_index, origin, message, gauge.cls, self.indices, step
        )


class _Detector(Receiver):
    """The hook. It makes a recorder for each call, and receives their flags on the host.

    An argument that is not finite is no error by itself: it may be an attention mask of -inf. It
    counts only if the call's output is not finite either.
    """

    def __init__(
        self, inf: bool, on_anomaly: Callable[[Anomaly], object] | None, start: int
    ) -> None:
        self.counter = StepCounter(_WHO, self, start, checks_all=True)
        self._sender = Sender(self.counter)
        self._is_bad = is_bad if inf else _has_nan
        self._what = "NaN or Inf" if inf else "NaN"
        self._on_anomaly = on_anomaly

    def __call__(self, match: Match, site: Site) -> Recorder:
        origin = self._sender.origin(match, has_layers=False)
        cls = targets.declared_class(type(site.subject)) if isinstance(site, Call) else None

        def send(kind: str, flag: _Flag, of_arguments: _Flag) -> None:
            gauge = _FlagGauge(origin, str(match.key), cls, kind)
            self._sender.send(match.hook, str(match), gauge, [flag, of_arguments])

        return _FlagRecorder(self._flag, send)

    def _flag(self, value: PyTree) -> _Flag:
        floats, _ = trees.split(value, trees.is_float)
        flags = [self._is_bad(trees.summed(x)) for x in floats]
        return functools.reduce(jnp.logical_or, flags) if flags else np.False_

    def receive(self, arrived: Arrived) -> None:
        flagged = [
            _Flagged(reading, reading.slot.packing.unpack(reading.words))
            for reading in arrived.readings
            if reading.words is not None and reading.words[1]
        ]
        flagged.sort(key=lambda x: x.time)
        # A NaN spreads to every later module, so only the first tells anything.
        if flagged and flagged[0].reading.is_new:
            self._report(self._explain(flagged), arrived.is_for_this_process)

    def _report(self, finding: Anomaly, is_for_this_process: bool) -> None:
        # The error is raised only by a later call, which a loop that exits never makes.
        if not self.counter.has_failed:
            _logger.error("%s: %s%s", _WHO, finding, _details(finding))
        if self._on_anomaly is None:
            error = HookError(f"{_WHO}: {finding}")
            error.add_note(f"That was in step {finding.step}.")
            raise error
        if is_for_this_process:
            self._on_anomaly(finding)

    def _explain(self, flagged: Sequence[_Flagged]) -> Anomaly:
        at = flagged[0]
        what = self._what
        if at.gauge.kind == "grad_output":
            source = "the loss, or from code between modules"
            message = f"{what} reached {at} in the backward pass, from {source}."
            return at.finding("backward", "between", message)
        if at.gauge.kind != "output":
            return at.finding("backward", "module", f"{at} produced {what} in the backward pass.")

        # A point computes nothing, so the value came from elsewhere.
        is_point = at.gauge.cls is None
        if not is_point and not at.entry.had_bad_argument:
            return at.finding("forward", "module", f"{at} produced {what} in the forward pass.")
        first = at
        if not is_point:
            around = [x for x in flagged if x.passes_on(at)]
            first = min(around, key=lambda x: len(x.gauge.path))
        source = "the input, or from code between modules"
        message = f"{what} reached {first} in the forward pass, from {source}."
        if first.gauge.path != at.gauge.path:
            message += f" The first to return it was {at}."
            if self._is_bad is is_bad:
                message += " If the argument is a mask of -inf, pass inf=False."
        return first.finding("forward", "between" if first.gauge.path else "input", message)


def _details(finding: Anomaly) -> str:
    text = f" Its class is {finding.type.__name__}." if finding.type else ""
    if finding.indices:
        text += f" The loops around it are at {list(finding.indices)}, outermost first."
    return text


def _has_nan(x: jax.Array) -> jax.Array:
    return jnp.isnan(x).any()


@dataclasses.dataclass
class _FlagRecorder(Recorder):
    """Computes the flags of one call on the device, and sends them."""

    flag: Callable[[PyTree], _Flag]
    send: Callable[[str, _Flag, _Flag], None]
    of_arguments: _Flag = np.False_

    @property
    def wants_gradients(self) -> bool:
        return True

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        self.of_arguments = self.flag((args, kwargs))
        return args, kwargs

    def finish(self, output: PyTree) -> None:
        self.send("output", self.flag(output), self.of_arguments)

    def for_backward_pass(self, residuals: list[Any]) -> RecordLater:
        flag = self.flag
        send = self.send

        def record(saved: list[Any], kind: str, grads: PyTree) -> None:
            if jax.tree.leaves(grads):
                send(kind, flag(grads), np.False_)

        return record


def detect_anomaly(
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    inf: bool = True,
    start: int = 0,
    on_anomaly: Callable[[Anomaly], object] | None = None,
) -> RemovableHandle:
    """Until the handle is removed, the first NaN or Inf in any module raises a `HookError`.

    The error names the module, the phase and the scan's iteration, by the rules of
    `find_nonfinite`. It works on a step that is already compiled, and is raised by one of its next
    few calls, or by `flush()` or removal. The finding also goes to the `jhooks` logger once its
    step has ended, so a loop that exits first cannot hide it. The host goes on queueing steps.

    Args:
        target: The model, or a class of modules. By default, every model that runs.
        at: The modules, function calls and points to check, as for `capture`.
        inf: Whether Inf counts. If not, only NaN does.
        start: The number of the first training step. Steps are counted as by a `watch`.
        on_anomaly: Called in place of the error, with the first finding of each step. That has
            `path`, `phase`, `index`, `origin`, `type`, `indices` and `step`.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.negative), nnx.Sequential(jnp.log))
        >>> with jhooks.detect_anomaly(model):
        ...     _ = jax.jit(lambda x: model(x))(1.0)
        Traceback (most recent call last):
        jhooks.HookError: detect_anomaly: 'layers.1' produced NaN or Inf in the forward pass.
        That was in step 0.
    """
    if not isinstance(inf, bool | np.bool_):
        raise HookError(f"`inf` must be True or False, not {inf!r}.")
    if on_anomaly is not None and not (callable(on_anomaly) and accepts(on_anomaly, 1)):
        raise HookError(f"`on_anomaly` must be a function of one finding, but got {on_anomaly!r}.")
    selector = targets.selector(at)
    where = targets.resolve_or_any(target, selector, "__call__")
    detector = _Detector(inf, on_anomaly, start)
    hook = Hook(ANOMALY, detector, where, selector, "__call__", runner=detector.counter)
    if at != "**":  # A model that has no `__call__` may still have points.
        check_selector_of_tool(hook)
    return RemovableHandle(hook)
