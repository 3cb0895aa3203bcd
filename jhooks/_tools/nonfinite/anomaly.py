"""Reports the first NaN or Inf of each step of a training loop."""

import logging
from collections.abc import Callable

from jhooks._core import At
from jhooks._core.api.registering import check_selector_of_tool
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._jax import HookError, accepts
from jhooks._tools.nonfinite import checking
from jhooks._tools.nonfinite.blame import NonFinite, blame
from jhooks._tools.steps.counter import Arrived, Receiver, StepCounter
from jhooks._tools.steps.handles import ToolHandle
from jhooks._tools.steps.presence import hook_on_target

_WHO = "detect_anomaly"
_logger = logging.getLogger("jhooks")


class _Detector(Receiver):
    """Receives the flags of each step."""

    def __init__(self, on_anomaly: Callable[[NonFinite], object] | None, start: int) -> None:
        self.counter = StepCounter(_WHO, self, start, checks_all=True)
        self._on_anomaly = on_anomaly

    def receive(self, arrived: Arrived) -> None:
        finding = blame(arrived.readings)
        if finding is None:
            return
        # The error is raised only by a later call, which a loop that exits never makes.
        if not self.counter.has_failed:
            _logger.error("%s: %s%s", _WHO, finding, _details(finding))
        if self._on_anomaly is None:
            error = HookError(f"{_WHO}: {finding}")
            error.add_note(f"That was in step {finding.step}.")
            raise error
        if arrived.is_for_this_process:
            self._on_anomaly(finding)


def _details(finding: NonFinite) -> str:
    text = f" Its class is {finding.type.__name__}." if finding.type else ""
    if finding.indices:
        text += f" The loops around it are at {list(finding.indices)}, outermost first."
    return f"{text} That was in step {finding.step}."


def detect_anomaly(
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    inf: bool = True,
    start: int = 0,
    on_anomaly: Callable[[NonFinite], object] | None = None,
) -> ToolHandle:
    """Until the handle is removed, the first NaN or Inf in any module raises a `HookError`.

    The error names the module, the phase and the scan's iteration, by the rules of
    `find_nonfinite`. It works on a step that is already compiled, and is raised by one of its next
    few calls, or by `flush()` or removal. The finding also goes to the `jhooks` logger once its
    step has ended, so a loop that exits first cannot hide it. The host goes on queueing steps.

    A finding in an evaluation has the number of the next step. Until a call has taken a gradient,
    evaluations are numbered from `start`, and that call is step `start` again. In one call of more
    than 1,000 steps, the later ones share one finding.

    Args:
        target: The model, or a class of modules. By default, every model that runs.
        at: The modules, function calls and points to check, as for `capture`.
        inf: Whether Inf counts. If not, only NaN does.
        start: The number of the first training step. Steps are counted as by a `watch`, and the
            handle has its `step`.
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
    checking.check_inf(inf)
    if on_anomaly is not None and not (callable(on_anomaly) and accepts(on_anomaly, 1)):
        raise HookError(f"`on_anomaly` must be a function of one finding, but got {on_anomaly!r}.")
    selector = checking.on_every_method(at)
    where = targets.resolve_or_any(target, selector, "__call__")
    counter = _Detector(on_anomaly, start).counter
    checker = checking.Checker(
        checking.ANOMALY, counter, target, where, selector, inf, counts_from_target=False
    )
    if at != "**":  # A model that has no `__call__` may still have points.
        check_selector_of_tool(checker.hook)
    on_target = hook_on_target(checker.hook, target, checker.sender)
    return ToolHandle([*checker.hooks, on_target], counter)
