"""Reports the first NaN or Inf of a training loop.

Calling the host for every value would be slow. So the device reduces each value to a flag, "has a
NaN or Inf", and calls the host only if a flag is set. The host then decides what to blame.
"""

import builtins
import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import At, Call, Hook, HostRunner, Kind, Match, Need, RemovableHandle, Site
from jhooks._core.api.registering import check_selector_of_tool
from jhooks._core.attachments import Recorder, RecordLater, from_each_hook
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.selectors.paths import is_under
from jhooks._hooks.state.steps import Steps
from jhooks._jax import HookError, accepts, trees
from jhooks._jax.effects import callbacks
from jhooks._jax.effects.axes import Loops, without_vmaps
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.types import PyTree
from jhooks._tools.nonfinite.finding import NonFinite, Origin, Phase, is_bad, place

_WHO = "detect_anomaly"
ANOMALY = Kind(
    "anomaly detection",
    ("match", "site"),
    attach=from_each_hook,
    needs=Need.BEST_EFFORT,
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
    """

    type: builtins.type | None
    indices: tuple[int, ...]


class _CheckedSite(NamedTuple):
    """A call or point, and on the host also where the loops around it stand."""

    path: str
    cls: type | None
    loops: Sequence[tuple[str, int]] = ()

    @property
    def scan_index(self) -> int | None:
        return next((index for loop, index in self.loops if loop == "scan"), None)

    def __str__(self) -> str:
        return place(self.path, self.scan_index)

    def finding(self, phase: Phase, origin: Origin, message: str) -> Anomaly:
        indices = tuple(index for _, index in reversed(self.loops))
        return Anomaly(self.path, phase, self.scan_index, origin, message, self.cls, indices)


class _Detector:
    """The hook. It makes a recorder for each call, and receives their flags on the host.

    An argument that is not finite is no error yet: it may be an attention mask of -inf. Its call
    becomes a suspect, and is cleared if it returns a finite output.
    """

    def __init__(self, inf: bool, on_anomaly: Callable[[Anomaly], object] | None) -> None:
        self.is_bad = is_bad if inf else _has_nan
        self._what = "NaN or Inf" if inf else "NaN"
        self._on_anomaly = on_anomaly
        self._suspects: dict[str, _CheckedSite] = {}  # Those in progress, by path, outermost first.
        # A NaN spreads to every later module. An error hides those by itself, but if the loop goes
        # on, only the number of the step can tell them from the next step's first NaN.
        self._steps = None if on_anomaly is None else Steps(ANOMALY, _WHO)
        self._reported_steps = collections.deque[int](maxlen=1024)

    def __call__(self, match: Match, site: Site) -> Recorder:
        call = self._steps and self._steps.call_in_progress(match.hook)
        step = [self._steps.number(call)] if self._steps and call else []
        cls = type(site.subject) if isinstance(site, Call) else None
        return _FlagRecorder(
            self, _CheckedSite(str(match.key), cls and targets.declared_class(cls)), step
        )

    def receive(self, at: _CheckedSite, kind: str, values: list[np.ndarray], loops: Loops) -> None:
        """Runs on the host if a flag is set. `values` has the flags, and then any step's number.

        The first flag is that of the value of `kind`.
        """
        step = None if values[-1].dtype == bool else int(values[-1].max())
        if step in self._reported_steps:
            return
        at = at._replace(loops=without_vmaps(loops))
        if kind == "input":
            self._suspects[at.path] = at
        elif values[0].any():
            finding = self._explain(at, kind)
            self._suspects.clear()
            if step is not None:
                self._reported_steps.append(step)
            self._report(finding)
        else:  # Only the arguments were flagged, and the output is finite.
            self._suspects.pop(at.path, None)

    def _report(self, finding: Anomaly) -> None:
        # The error is raised only by a later call, which a loop that exits never makes.
        if not callbacks.has_failed():
            _logger.error("%s: %s%s", _WHO, finding, _details(finding))
        if self._on_anomaly is None:
            raise HookError(f"{_WHO}: {finding}")
        self._on_anomaly(finding)

    def _explain(self, at: _CheckedSite, kind: str) -> Anomaly:
        what = self._what
        if kind == "grad_output":
            source = "the loss, or from code between modules"
            message = f"{what} reached {at} in the backward pass, from {source}."
            return at.finding("backward", "between", message)
        if kind != "output":
            return at.finding("backward", "module", f"{at} produced {what} in the backward pass.")

        is_point = at.cls is None  # A point computes nothing, so the value came from elsewhere.
        if not is_point and at.path not in self._suspects:
            return at.finding("forward", "module", f"{at} produced {what} in the forward pass.")
        first = at if is_point else self._outermost_suspect_around(at.path)
        source = "the input, or from code between modules"
        message = f"{what} reached {first} in the forward pass, from {source}."
        if first.path != at.path:
            message += f" The first to return it was {at}."
            if self.is_bad is is_bad:
                message += " If the argument is a mask of -inf, pass inf=False."
        return first.finding("forward", "between" if first.path else "input", message)

    def _outermost_suspect_around(self, path: str) -> _CheckedSite:
        return next(suspect for suspect in self._suspects.values() if is_under(path, suspect.path))


def _details(finding: Anomaly) -> str:
    text = f" Its class is {finding.type.__name__}." if finding.type else ""
    if finding.indices:
        text += f" The loops around it are at {list(finding.indices)}, outermost first."
    return text


def _has_nan(x: jax.Array) -> jax.Array:
    return jnp.isnan(x).any()


@dataclasses.dataclass
class _FlagRecorder(Recorder):
    """Computes the flags of one call on the device, and sends them to the host."""

    detector: _Detector
    at: _CheckedSite
    step: list[Any]  # Its number, if that is needed and known.
    argument_flags: Sequence[_Flag] = ()

    @property
    def wants_gradients(self) -> bool:
        return True

    def record(self, kind: str, value: PyTree) -> None:
        flags = _flags(self.detector, value)
        send = functools.partial(_send, self.detector, self.at)
        if kind == "input":
            # The keyword arguments are recorded next, and one flag is sent for all arguments.
            self.argument_flags = flags
        elif kind == "kwargs":
            flags = [*self.argument_flags, *flags]
            if flags:
                self.argument_flags = [_any_set(flags)]
                send("input", [*self.argument_flags, *self.step])
        else:
            # The host must also learn that a suspect has returned a finite output. Sending the
            # arguments' flag again makes sure that it is called.
            send(kind, [_any_set(flags), *self.argument_flags, *self.step])

    def for_backward_pass(self, residuals: list[Any]) -> RecordLater:
        step_at = slice(len(residuals), len(residuals) + len(self.step))
        residuals.extend(self.step)
        detector = self.detector
        at = self.at

        def record(saved: list[Any], kind: str, grads: PyTree) -> None:
            if flags := _flags(detector, grads):
                _send(detector, at, kind, [_any_set(flags), *saved[step_at]])

        return record


def _flags(detector: _Detector, value: PyTree) -> list[_Flag]:
    floats, _ = trees.split(value, trees.is_float)
    return [detector.is_bad(trees.summed(x)) for x in floats]


def _any_set(flags: list[_Flag]) -> _Flag:
    return functools.reduce(jnp.logical_or, flags) if flags else np.False_


def _send(detector: _Detector, at: _CheckedSite, kind: str, values: list[Any]) -> None:
    """Sends `values` to the host, if one of the flags among them is set."""
    is_due = _any_set([x for x in values if x.dtype == bool])
    receive = functools.partial(detector.receive, at, kind)
    sink = ToHost(_WHO, receive, if_due=lambda *values: list(values), is_flag_per_device=True)
    callbacks.send([is_due, *values], sink)


def detect_anomaly(
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    inf: bool = True,
    on_anomaly: Callable[[Anomaly], object] | None = None,
) -> RemovableHandle:
    """Until the handle is removed, the first NaN or Inf in any module raises a `HookError`.

    The error names the module, the phase and the scan's iteration, by the rules of
    `find_nonfinite`. It works on a step that is already compiled, and is raised by one of its next
    few calls, or by `flush()` or removal. The finding also goes to the `jhooks` logger at once, so
    a loop that exits first cannot hide it. While all is finite, nothing goes to the host.

    Args:
        target: The model, or a class of modules. By default, every model that runs.
        at: The modules, function calls and points to check, as for `capture`.
        inf: Whether Inf counts. If not, only NaN does.
        on_anomaly: Called in place of the error, with the first finding of each run of the
            outermost module. That has `path`, `phase`, `index`, `origin`, `type` and `indices`.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.negative), nnx.Sequential(jnp.log))
        >>> with jhooks.detect_anomaly(model):
        ...     _ = jax.jit(lambda x: model(x))(1.0)
        Traceback (most recent call last):
        jhooks.HookError: detect_anomaly: 'layers.1' produced NaN or Inf in the forward pass.
    """
    if not isinstance(inf, bool | np.bool_):
        raise HookError(f"`inf` must be True or False, not {inf!r}.")
    counts_steps = on_anomaly is not None
    if counts_steps and not (callable(on_anomaly) and accepts(on_anomaly, 1)):
        raise HookError(f"`on_anomaly` must be a function of one finding, but got {on_anomaly!r}.")
    selector = targets.selector(at)
    where = targets.resolve_or_any(target, selector, "__call__")
    detector = _Detector(inf, on_anomaly)
    needs = Steps.NEEDS if counts_steps else Need.NOTHING
    hook = Hook(
        ANOMALY, detector, where, selector, "__call__", runner=HostRunner(), own_needs=needs
    )
    if at != "**":  # A model that has no `__call__` may still have points.
        check_selector_of_tool(hook)
    return RemovableHandle(hook)
