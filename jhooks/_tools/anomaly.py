"""Stops a training loop at the first NaN or Inf."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jhooks._api.module_types import ModuleOrClass
from jhooks._core import Call, Hook, Kind, Match, RemovableHandle, Selector, Site, targets
from jhooks._core.paths import is_under
from jhooks._jax import HookError, callbacks, trees
from jhooks._jax.emit import Loops
from jhooks._tools.nonfinite import is_bad, place

_WHO = "detect_anomaly"


class _Watch:
    """The host's side. It hears only of values that are not finite."""

    def __init__(self) -> None:
        # The calls in progress that got such an argument, outermost first. It may be a mask.
        self._suspects: dict[str, str] = {}

    def __call__(self, match: Match, site: Site) -> "_Flags":
        return _Flags(self, match.path, is_point=not isinstance(site, Call))

    def hear(self, flags: "_Flags", kind: str, values: list[Any], loops: Loops) -> None:
        scans = [i for loop, i in loops if loop == "scan"]
        where = place(flags.path, scans[0] if scans else None)
        if kind == "input":
            self._suspects[flags.path] = where
        elif not values[0].any():
            self._suspects.pop(flags.path, None)
        else:
            problem = self._explain(flags, kind, where)
            self._suspects.clear()
            raise HookError(f"{_WHO}: {problem}")

    def _explain(self, flags: "_Flags", kind: str, where: str) -> str:
        if kind == "grad_output":
            source = "the loss, or from code between modules"
            return f"NaN or Inf reached {where} in the backward pass, from {source}."
        if kind == "output" and (flags.is_point or flags.path in self._suspects):
            around = (x for path, x in self._suspects.items() if is_under(flags.path, path))
            first = where if flags.is_point else next(around)
            source = "the input, or from code between modules"
            return f"NaN or Inf reached {first} in the forward pass, from {source}."
        phase = "forward" if kind == "output" else "backward"
        return f"{where} produced NaN or Inf in the {phase} pass."


@dataclasses.dataclass
class _Flags:
    """The device's side, for one call."""

    watch: _Watch
    path: str
    is_point: bool
    wants_gradients: bool = True
    _arguments: Any = ()  # Until the call returns, and so no longer than its trace.

    def seed(self, kind: str, floats: list[Any]) -> list[Any]:
        return floats

    def record(self, kind: str, value: Any) -> None:
        flags = list(map(is_bad, trees.split(value, trees.is_float)[0]))
        if kind == "input":
            self._arguments = flags
        elif kind == "kwargs":
            self._arguments = [_any(flags)] if (flags := self._arguments + flags) else []
            self._send("input", self._arguments)
        elif kind == "output":
            arguments, self._arguments = self._arguments, ()
            self._send(kind, [_any(flags), *arguments])
        elif flags:
            self._send(kind, [_any(flags)])

    def _send(self, kind: str, flags: list[Any]) -> None:
        if flags:
            hear = functools.partial(self.watch.hear, self, kind)
            callbacks.send(_WHO, flags, hear, only_if_any=True)


def _any(flags: list[Any]) -> Any:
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
    where = targets.any_model() if target is None else targets.resolve(target, selector, "__call__")
    return RemovableHandle(Hook(Kind.ANOMALY, _Watch(), where, selector, "__call__", host=True))
