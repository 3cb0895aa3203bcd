"""Records statistics from a training loop that is not edited."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from jhooks._core import At, Hook, HostRunner, Need, RemovableHandle, Selector
from jhooks._core.api.registering import check_selector_of_tool
from jhooks._core.host import check_reduce
from jhooks._core.modules import libraries
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.registration.runners import QUIETLY_TRACED
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION
from jhooks._jax import HookError, accepts
from jhooks._jax.effects import callbacks
from jhooks._tools.capture.api import checked_kinds
from jhooks._tools.reducers.api import stats
from jhooks._tools.watch import plotting
from jhooks._tools.watch.assembly import Assembler, Values
from jhooks._tools.watch.history import History, StepRecord, StepRecords
from jhooks._tools.watch.sending import WATCH, Sender, Watcher

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("input", "output", "grad_output", "param", "param_grad")


@dataclasses.dataclass(frozen=True)
class _Results:
    kinds: Sequence[str]
    records: StepRecords
    assembler: Assembler


class Watch(RemovableHandle):
    """The handle of a `watch`. Reading it waits for running steps, and works after removal."""

    def __init__(self, hook: Hook, on_parameters: Hook | None, results: _Results) -> None:
        super().__init__(hook)
        self._results = results
        self._others: list[RemovableHandle] = []
        try:
            if on_parameters:
                self._others.append(RemovableHandle(on_parameters))
        except BaseException:
            self._remove(quietly=True)
            raise

    def _records(self) -> list[StepRecord]:
        callbacks.wait()
        if self._live() is None:  # As after `remove_all_hooks`.
            self._results.assembler.close()
        return self._results.records.now()

    @property
    def steps(self) -> np.ndarray:
        """The numbers of the last `keep` steps that were recorded."""
        return np.array([record.step for record in self._records()], dtype=np.int64)

    @property
    def history(self) -> Mapping[str, Any]:
        """Maps each key to a NumPy array, which has an entry for each of `steps`.

        That entry is NaN for a step without the value, as an evaluation is without gradients. The
        key of a histogram gives `(counts, edges)`, each with a row for each step.
        """
        return History(self._records())

    def plot(self, statistic: str = "std") -> "Figure":
        """A Matplotlib figure of layer against step, with a panel for each of `values`."""
        if not isinstance(statistic, str):
            raise HookError(f"`statistic` must be a name such as 'std', not {statistic!r}.")
        records = self._records()
        steps = np.array([record.step for record in records])
        return plotting.plot(History(records), steps, self._results.kinds, statistic)

    def disable(self) -> None:
        """Switches the watch off. Until it is enabled again, steps are not counted."""
        super().disable()
        for other in self._others:
            other.disable()

    def enable(self) -> None:
        """Switches a disabled watch back on."""
        super().enable()
        for other in self._others:
            other.enable()

    def _remove(self, quietly: bool) -> None:
        for other in self._others:
            other._remove(quietly=True)
        try:
            super()._remove(quietly)
        finally:
            self._results.assembler.close()


def _checked_count(name: str, value: object, least: int) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and least <= int(value) < 2**31):  # type: ignore[call-overload]
        raise HookError(f"`{name}` must be an integer from {least} to 2**31 - 1, not {value!r}.")
    return int(value)  # type: ignore[call-overload]


def watch(
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    values: str | Sequence[str] = ("output", "grad_output"),
    reduce: Callable[[Any], Any] = stats,
    every: int = 1,
    keep: int = 1000,
    log: Callable[[dict[str, Any], int], object] | None = None,
) -> Watch:
    """Until the handle is removed, records statistics of a model in a loop that is not edited.

    A step is one run of the outermost module, counted from 0. In a step that is not recorded,
    nothing is reduced and nothing goes to the host. Keys are those of `Captured.scalars()`.

    Args:
        target: The model, or a class of modules. By default, every model that runs.
        at: The modules, function calls and points to watch, as for `capture`.
        values: Any of "input", "output", "grad_output", "param" and "param_grad".
        reduce: Makes a few numbers, or a `histogram`, of each array, on the device.
        every: Steps 0, `every`, 2 * `every` and so on are recorded.
        keep: How many records `steps` and `history` hold.
        log: Called as `log(values, step)` for each recorded step, in order, with a dict of floats.
            It runs as a host hook does, and so does an exception in it stop the loop.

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
    every = _checked_count("every", every, least=1)
    records = StepRecords(_checked_count("keep", keep, least=0))
    if log is not None and not (callable(log) and accepts(log, 2)):
        raise HookError(f"`log` must be a function of (values, step), but got {log!r}.")

    # JAX's caches keep the programs, which must not keep the records once the handle has gone.
    records_ref = weakref.ref(records)

    def deliver(values: Values, step: int) -> None:
        if kept := records_ref():
            kept.add(values, step)
        if log is not None:
            log(values, step)

    assembler = Assembler(kinds, deliver)
    has_instance = target is not None and not isinstance(target, type)
    watcher = Watcher(Sender(every, reduce, assembler), kinds, has_instance)
    selector = targets.selector(at)
    where = targets.resolve_or_any(target, selector, "__call__")
    watcher.hook = Hook(WATCH, watcher, where, selector, "__call__", runner=HostRunner())
    check_selector_of_tool(watcher.hook)
    on_parameters = None
    if "param" in kinds or "param_grad" in kinds:
        on_parameters = _hook_on_parameters(watcher, target)
    return Watch(watcher.hook, on_parameters, _Results(kinds, records, assembler))


def _hook_on_parameters(watcher: Watcher, target: ModuleOrClass | None) -> Hook:
    """It is shown every parameter, and comes first, so that it sees the stored value."""
    everything = dataclasses.replace(Selector.parse("**"), is_lenient=True)
    if target is None:
        where = targets.any_model()
        for_reads = [p for library in libraries.importable() for p in library.parameter_patches]
        where = dataclasses.replace(where, patches=(*where.patches, *for_reads))
    else:
        where = targets.library_of(target).parameter_target(target, everything)
    where = dataclasses.replace(where, why_unmatched=None)
    fn = watcher.watch_parameter
    name = watcher.hook.name
    return Hook(
        PARAMETRIZATION,
        fn,
        where,
        everything,
        prepend=True,
        runner=QUIETLY_TRACED,
        own_needs=Need.BEST_EFFORT,
        alias=name,
    )
