"""The traced part of a watch: each site emits its values, as it would for a capture."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from jhooks._core import Hook, Kind, Match, Need, Site, diagnostics
from jhooks._core.attachments import Recorder, from_each_hook
from jhooks._core.functions.function_sites import Scope
from jhooks._core.selectors.paths import is_under
from jhooks._core.sites import outermost, points, stack
from jhooks._jax import HookError, frames, traces, trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.traced_calls import Note, traced
from jhooks._tools.reducers.api import stats
from jhooks._tools.steps import marks
from jhooks._tools.steps.gauges import Origin
from jhooks._tools.steps.marks import Sender
from jhooks._tools.steps.parameters import SelectedModules, is_of_module
from jhooks._tools.watch.gauges import ReduceGauge, StatsGauge, WatchGauge

WATCH = Kind(
    "watch",
    ("match", "site"),
    attach=from_each_hook,
    attaches_to_points=True,
    needs=marks.NEEDS | Need.SCOPES | Need.OUTERMOST_CALL,
    is_internal=True,
)

_OF_PARAMETER = {"output": "param", "grad_output": "param_grad"}


@dataclasses.dataclass
class _Reads:
    """What a watch knows of the parameters, during one call of the outermost module.

    Attributes:
        modules: The watched ones.
        untapped: The parameters that have been recorded and got no tap, by path and id.
        passed_over: The paths of those that were read and not recorded.
        token: Stands for the call in programs, which must not keep its tracers.
    """

    modules: SelectedModules
    token: object = dataclasses.field(default_factory=object)
    untapped: dict[tuple[str, int], Any] = dataclasses.field(default_factory=dict)
    passed_over: set[str] = dataclasses.field(default_factory=set)


class Watcher:
    """The two hooks of a watch: one on calls and points, and one on the reads of parameters."""

    hook: Hook  # The first of those.

    def __init__(
        self, sender: Sender, kinds: Collection[str], reduce: Callable[[Any], PyTree]
    ) -> None:
        self._sender = sender
        self._reduce = reduce
        self._of_calls = [kind for kind in kinds if kind not in _OF_PARAMETER.values()]
        self._of_reads = [kind for kind, name in _OF_PARAMETER.items() if name in kinds]

    def __call__(self, found: Match, site: Site) -> Recorder:
        if self._of_reads and is_of_module(found) and outermost.current():
            self._note_module(found, site)
        if not self._of_calls:
            return Recorder()
        origin = self._sender.origin(found, has_layers=not isinstance(site, Scope))
        send = functools.partial(self._send, found.hook, origin, None)
        return traced(found, site, self._of_calls, send=send)

    def _send(
        self, hook: Hook, origin: Origin, use: Hashable, who: str, note: Note, arrays: list[Any]
    ) -> None:
        is_parameter = hook is not self.hook
        kind = _OF_PARAMETER[note.kind] if is_parameter else note.kind
        types = [None if trees.is_key(x) else jax.typeof(x) for x in arrays]
        gauge: WatchGauge
        if note.kind not in note.call.kinds:
            gauge = WatchGauge(origin, note, kind, types, use)
        elif self._reduce is stats:
            gauge = StatsGauge(origin, note, kind, types, use)
        else:
            found = note.call.match(hook, number=None)
            gauge = ReduceGauge(origin, note, kind, types, use, self._reduce, found)
            if traces.staging():
                gauge.entry_types(loop_count=0)  # The `reduce` is traced now, with the site.
        numbers = [x for x in arrays if not trees.is_key(x)]
        self._sender.send(self.hook, who, gauge, numbers, is_shared=is_parameter)

    def _reads(self) -> _Reads:
        call = outermost.current()
        assert call is not None
        return call.note(self, lambda site: _Reads(SelectedModules(self.hook, site)))

    def _note_module(self, found: Match, site: Site) -> None:
        reads = self._reads()
        path = found.own_key.path
        reads.modules.add(found)
        # A bridge reads all the parameters of its model before it calls that.
        missed = [name for name in reads.passed_over if site.bridge and is_under(name, path)]
        if missed:
            raise HookError(
                f"{found} would miss the parameter {min(missed)!r}, which a bridge has read before "
                "its module was known. Select that module by its path."
            )

    def watch_parameter(self, value: Any) -> Any:
        """A parametrization that gives the value back, with a tap if its gradient is watched."""
        # Linen's `setup` may run before the call, which then reads its parameters again.
        if traces.in_trial.value or outermost.current() is None:
            return None
        reads = self._reads()
        read = stack.running("watch").match
        site = stack.innermost(Site)
        assert site is not None
        path = read.own_key.path
        if not reads.modules.hold(read, site):
            reads.passed_over.add(path)
            return None
        diagnostics[self.hook.selector].has_matched = True
        if "grad_output" in self._of_reads:
            _check_gradient(read, was_passed_over=path in reads.passed_over)
        # A tapped value is given again to each later read, but any other is shown to us each time.
        if (path, id(value)) in reads.untapped:
            return None

        found = read._replace(hook=self.hook, parts=frozenset())
        origin = self._sender.origin(found, has_layers=True, parameter=value)
        send = functools.partial(self._send, read.hook, origin, (reads.token, _model_of(site)))
        recorder = traced(read, site, self._of_reads, send=send)
        tapped = points.tap(value, [], [recorder]) if recorder.wants_gradients else value
        recorder.record("output", value)
        if tapped is not value:
            return tapped
        reads.untapped[path, id(value)] = value  # Held so that no other array can take its id.
        return None


def _model_of(read: Site) -> int | None:
    """Tells apart the parameters of two Linen models, if one calls the other's `apply`."""
    place = read.parent
    while place and place.parent:
        place = place.parent
    return id(place.subject) if place else None


def _check_gradient(read: Match, was_passed_over: bool) -> None:
    """Raises if the gradient at this read of a parameter is not the one that `grad` gives."""
    if was_passed_over:
        raise HookError(
            f"{read} would get only a share of the gradient, because the model reads that "
            "parameter before it calls its module. Add the module that reads it to `at`."
        )
    if frames.is_in_custom_derivative():
        raise HookError(
            f"{read} cannot see what gradient a custom derivative returns for a parameter "
            "that is read inside it. Use register_param_grad_hook, or leave it out of `at`."
        )
