"""Records statistics from a training loop that is not edited."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jhooks._core import At, Hook, diagnostics
from jhooks._core.api.registering import check_selector_of_tool
from jhooks._core.host import check_reduce
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._jax import HookError, accepts
from jhooks._tools.capture.api import checked_kinds
from jhooks._tools.reducers.api import stats
from jhooks._tools.steps.counter import Arrived, Receiver, StepCounter, checked_count
from jhooks._tools.steps.handles import ToolHandle
from jhooks._tools.steps.marks import Sender
from jhooks._tools.steps.parameters import hook_on_parameters
from jhooks._tools.steps.presence import hook_on_target
from jhooks._tools.watch import plotting
from jhooks._tools.watch.assembly import Assembler
from jhooks._tools.watch.history import History, StepRecord, StepRecords
from jhooks._tools.watch.recording import WATCH, Watcher

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("input", "output", "grad_output", "param", "param_grad")
_Log = Callable[[dict[str, Any], int], object]


class _Keeper(Receiver):
    """Keeps and logs each record."""

    def __init__(self, kinds: Sequence[str], records: StepRecords, log: _Log | None) -> None:
        self.assembler = Assembler(kinds)
        # JAX's caches keep the programs, which must not keep the records once the handle has gone.
        self._records = weakref.ref(records)
        self._log = log
        self.has_steps = False
        self.has_values = False

    def receive(self, arrived: Arrived) -> None:
        values, error = self.assembler.assemble(arrived.readings)
        self.has_steps = True
        self.has_values = self.has_values or bool(values)
        if records := self._records():
            is_addition = not all(reading.is_new for reading in arrived.readings)
            records.add(values, arrived.step, is_addition)
        if self._log is not None and arrived.is_for_this_process:
            self._log(values, arrived.step)
        if error:
            raise error


class _WatchCounter(StepCounter):
    _receiver: _Keeper

    @property
    def advice(self) -> str:
        if self._receiver.has_steps and not self._receiver.has_values:
            return (
                "The watch's records are all empty. No gradient reaches what it selects, or that "
                "lies in a branch which was never taken. Check `at` and `values`."
            )
        if self.has_counted or not self.has_left_out:
            return ""
        return (
            "The watch has recorded nothing, because no call that it has seen takes a gradient. To "
            "watch evaluations, pass values='output'."
        )

    def report(self, hook: Hook) -> None:
        if self.advice:
            diagnostics.warn_once(hook, "no gradient", self.advice)


class Watch(ToolHandle):
    """The handle of a `watch`. Reading it waits for running steps, and works after removal."""

    _counter: _WatchCounter

    def __init__(
        self,
        hooks: Sequence[Hook],
        counter: _WatchCounter,
        records: StepRecords,
        kinds: Sequence[str],
    ) -> None:
        super().__init__(hooks, counter)
        self._kept = records
        self._kinds = kinds

    def _records(self) -> list[StepRecord]:
        self._counter.catch_up()
        return self._kept.now()

    @property
    def steps(self) -> np.ndarray:
        """The numbers of the last `keep` steps that were recorded."""
        return np.array([record.step for record in self._records()], dtype=np.int64)

    @property
    def history(self) -> Mapping[str, Any]:
        """Maps each key to a NumPy array, which has an entry for each of `steps`.

        That entry is NaN for a step without the value, as when a `cond` took another branch.
        The key of a histogram gives `(counts, edges)`, each with a row for each step.
        """
        return History(self._records(), self._counter.advice)

    def plot(self, statistic: str = "std") -> "Figure":
        """A Matplotlib figure of layer against step, with a panel for each of `values`.

        What is missing or not finite is blank. Matplotlib has to be installed.
        """
        if not isinstance(statistic, str):
            raise HookError(f"`statistic` must be a name such as 'std', not {statistic!r}.")
        records = self._records()
        steps = np.array([record.step for record in records])
        return plotting.plot(History(records, self._counter.advice), steps, self._kinds, statistic)


def watch(
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    values: str | Sequence[str] = ("output", "grad_output"),
    reduce: Callable[[Any], Any] = stats,
    every: int = 1,
    start: int = 0,
    keep: int = 1000,
    log: Callable[[dict[str, Any], int], object] | None = None,
) -> Watch:
    """Until the handle is removed, records statistics of a model in a loop that is not edited.

    A step is one call of the compiled training step, however often that runs the model. In a loop
    that updates the parameters, each iteration is one. An evaluation is none. Keys are those of
    `Captured.scalars()`. In a step that is not recorded, nothing is reduced.

    Args:
        target: The model, or a class of modules. By default, every model that runs.
        at: The modules, function calls and points to watch, as for `capture`.
        values: Any of "input", "output", "grad_output", "param" and "param_grad".
        reduce: Makes a few numbers, or a `histogram`, of each array, on the device. The default
            pools microbatches, time, examples and devices. Any other keeps an index for each.
        every: The steps whose number this divides are recorded.
        start: The number of the first step, as after a resume.
        keep: How many records `steps` and `history` hold.
        log: Called as `log(values, step)` for each recorded step, in order, with a dict of floats.
            It runs on another thread, once the step has ended. An exception in it stops the loop.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.negative), nnx.Sequential(jnp.square))
        >>> step = jax.jit(jax.grad(lambda x: model(x)))
        >>> with jhooks.watch(model, at="layers.0", every=2) as run:
        ...     for x in (1.0, 2.0, 3.0):
        ...         _ = step(x)
        >>> run.steps.tolist(), run.history["grad_output/layers.0/mean"].tolist()
        ([0, 2], [-2.0, -6.0])
    """
    kinds = checked_kinds(values, _KINDS)
    if reduce is None:
        raise HookError("`reduce` must be a function of one array, such as jhooks.stats, not None.")
    check_reduce(reduce)
    records = StepRecords(checked_count("keep", keep, least=0))
    if log is not None and not (callable(log) and accepts(log, 2)):
        raise HookError(f"`log` must be a function of (values, step), but got {log!r}.")

    keeper = _Keeper(kinds, records, log)
    needs_gradient = "grad_output" in kinds or "param_grad" in kinds
    counter = _WatchCounter(
        "The watch",
        keeper,
        start,
        every,
        needs_gradient=needs_gradient,
        most_rows=max(keep, 1000),
    )
    sender = Sender(counter)
    watcher = Watcher(sender, kinds, reduce)
    selector = targets.selector(at)
    where = targets.resolve_or_any(target, selector, "__call__")
    hook = Hook(WATCH, watcher, where, selector, "__call__", runner=counter)
    watcher.hook = keeper.assembler.hook = hook
    check_selector_of_tool(hook)
    hooks = [hook, hook_on_target(hook, target, sender)]
    if "param" in kinds or "param_grad" in kinds:
        hooks.append(hook_on_parameters(hook, target, watcher.watch_parameter))
    return Watch(hooks, counter, records, kinds)
