"""Stops a training loop at the first NaN or Inf.

Calling the host for every value would be slow. So the device reduces each value to a flag, "has a
NaN or Inf", and calls the host only if a flag is set. The host then decides what to blame.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._api.module_types import ModuleOrClass
from jhooks._core import Call, Hook, Kind, Match, RemovableHandle, Selector, Site, targets
from jhooks._core.paths import is_under
from jhooks._jax import HookError, callbacks, trees
from jhooks._jax.emit import Loops
from jhooks._jax.types import PyTree
from jhooks._tools.nonfinite import is_bad, place

_WHO = "detect_anomaly"
_Flag: TypeAlias = jax.Array | np.bool_  # Whether some value has a NaN or Inf.


class _Detector:
    """The hook. It makes a recorder for each call, and receives their flags on the host.

    An argument that is not finite is no error yet: it may be an attention mask of -inf. Its call
    becomes a suspect, and is cleared if it returns a finite output.
    """

    def __init__(self) -> None:
        # The suspects in progress, outermost first. Each path maps to its wording in a message.
        self._suspects: dict[str, str] = {}

    def __call__(self, match: Match, site: Site) -> "_FlagRecorder":
        return _FlagRecorder(self, match.path, is_point=not isinstance(site, Call))

    def receive(
        self, call: "_FlagRecorder", kind: str, flags: list[np.ndarray], loops: Loops
    ) -> None:
        """Runs on the host if one of `flags` is set. The first is that of the value of `kind`."""
        innermost_scan_index = next((index for loop, index in loops if loop == "scan"), None)
        where = place(call.path, innermost_scan_index)
        if kind == "input":
            self._suspects[call.path] = where
        elif flags[0].any():
            problem = self._explain(call, kind, where)
            self._suspects.clear()
            raise HookError(f"{_WHO}: {problem}")
        else:  # Only the arguments were flagged, and the output is finite.
            self._suspects.pop(call.path, None)

    def _explain(self, call: "_FlagRecorder", kind: str, where: str) -> str:
        if kind == "grad_output":
            source = "the loss, or from code between modules"
            return f"NaN or Inf reached {where} in the backward pass, from {source}."
        if kind != "output":
            return f"{where} produced NaN or Inf in the backward pass."

        if call.is_point:  # A point computes nothing, so the value came from elsewhere.
            first_reached = where
        elif call.path in self._suspects:
            first_reached = self._outermost_suspect_around(call.path)
        else:
            return f"{where} produced NaN or Inf in the forward pass."
        source = "the input, or from code between modules"
        return f"NaN or Inf reached {first_reached} in the forward pass, from {source}."

    def _outermost_suspect_around(self, path: str) -> str:
        return next(where for suspect, where in self._suspects.items() if is_under(path, suspect))


@dataclasses.dataclass
class _FlagRecorder:
    """The `Recorder` of one call. It computes flags on the device and sends them to the host."""

    detector: _Detector
    path: str
    is_point: bool
    wants_gradients: bool = True
    # These may be tracers, which must not outlive their trace, so they go when the call returns.
    _argument_flags: Sequence[_Flag] = ()

    def seed(self, kind: str, floats: list[jax.Array]) -> list[jax.Array]:
        """The detector checks the gradients that the user takes, and asks for no others."""
        return floats

    def record(self, kind: str, value: PyTree) -> None:
        floats, _ = trees.split(value, trees.is_float)
        flags = [is_bad(trees.summed(x)) for x in floats]
        if kind == "input":
            # The keyword arguments are recorded next, and one flag is sent for all arguments.
            self._argument_flags = flags
        elif kind == "kwargs":
            flags = [*self._argument_flags, *flags]
            self._argument_flags = [_any_set(flags)] if flags else []
            self._send("input", self._argument_flags)
        elif kind == "output":
            # The host must also learn that a suspect has returned a finite output. Sending the
            # arguments' flag again makes sure that it is called.
            argument_flags = self._argument_flags
            self._argument_flags = ()
            self._send(kind, [_any_set(flags), *argument_flags])
        elif flags:  # A gradient.
            self._send(kind, [_any_set(flags)])

    def _send(self, kind: str, flags: Sequence[_Flag]) -> None:
        if flags:
            receive = functools.partial(self.detector.receive, self, kind)
            callbacks.send(_WHO, flags, receive, only_if_any=True)


def _any_set(flags: list[_Flag]) -> _Flag:
    return functools.reduce(jnp.logical_or, flags) if flags else np.False_


def detect_anomaly(target: ModuleOrClass | None = None) -> RemovableHandle:
    """Until the handle is removed, the first NaN or Inf in any module raises a `HookError`.

    The error names the module, the phase and the scan's iteration, by the rules of
    `find_nonfinite`. It works on a step that is already compiled, and is raised by one of its next
    few calls, or by `flush()` or removal. While all is finite, nothing goes to the host.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.negative), nnx.Sequential(jnp.log))
        >>> with jhooks.detect_anomaly(model):
        ...     _ = jax.jit(lambda x: model(x))(1.0)
        Traceback (most recent call last):
        jhooks.HookError: detect_anomaly: 'layers.1' produced NaN or Inf in the forward pass.
    """
    selector = Selector.parse("**")
    if target is None:
        resolved = targets.any_model()
    else:
        resolved = targets.resolve(target, selector, "__call__")
    hook = Hook(Kind.ANOMALY, _Detector(), resolved, selector, "__call__", host=True)
    return RemovableHandle(hook)
