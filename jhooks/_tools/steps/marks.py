"""Puts a tool's emits into the program: those of its gauges, and the marks on parameters.

No loop or vmap is known while a site is traced. But the finished program shows what each of those
does to the parameters that a mark has been given.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._core import Call, Hook, Match, Need, diagnostics
from jhooks._core.sites import numbering, stack
from jhooks._jax import traces, trees
from jhooks._jax.effects import emit
from jhooks._tools.steps import tallies
from jhooks._tools.steps.gauges import Gauge, Origin, ParameterMark, Presence
from jhooks._tools.steps.meter import Meter

# A site without parameters goes by those of the modules around it, which may lie outside a trace.
NEEDS = Need.EVERY_CALL | Need.CALL_NUMBERS | Need.NO_TRIALS | Need.BEST_EFFORT


class Sender:
    """Makes the emits of one tool."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._marks = weakref.WeakKeyDictionary[Call, ParameterMark | None]()

    def origin(self, found: Match, has_layers: bool, parameter: Any = None) -> Origin:
        """Is called at a site. With `has_layers`, its gauges can tell layers from other loops."""
        if traces.in_trial.value:
            return Origin(None)
        hook = found.hook
        # A point is in no model, so a glob that finds one has not shown that the target has run.
        has_target = hook.target.cls is not None or hook.target.accepts is None
        if not has_target or any(part.plain_paths for part in found.selecting):
            diagnostics[hook.selector].has_matched = True
        calls = [entry for entry in stack.thread.entries if isinstance(entry, Call)]
        # A loop may train the model, and yet leave the parameters of this site as they are.
        self._first_mark(hook, calls[::-1])
        if parameter is not None:
            return Origin(self._mark([parameter]))
        return Origin(self._first_mark(hook, calls) if has_layers else None)

    def _first_mark(self, hook: Hook, calls: Sequence[Call]) -> ParameterMark | None:
        for call in calls:
            # A cached trace of this site would lack the mark, or have that of another caller.
            numbering.keep_counting(hook)
            if call not in self._marks:
                self._marks[call] = self._mark_call(call)
            if self._marks[call]:
                return self._marks[call]
        return None

    def _mark_call(self, call: Call) -> ParameterMark | None:
        """A `custom_vjp` between the call and the site could not close over the parameters."""
        parameters = call.parameters()
        if not parameters:
            return None
        tracers = [x for x in parameters if isinstance(x, jax.core.Tracer)]
        if not tracers:
            return ParameterMark()
        mesh = jax.typeof(tracers[0]).sharding.mesh
        with core.set_current_trace(call.trace()), jax.sharding.use_abstract_mesh(mesh):
            return self._mark(tracers)

    def _mark(self, parameters: Sequence[Any]) -> ParameterMark:
        mark = ParameterMark()
        if tracers := [x for x in parameters if isinstance(x, jax.core.Tracer)]:
            self._send_if_possible(mark, tracers)
        return mark

    def send_presence(self, gauge: Presence) -> None:
        self._send_if_possible(gauge, [])

    def _send_if_possible(self, subject: Gauge | ParameterMark, arrays: Sequence[Any]) -> None:
        note = tallies.ToolNote(self._meter, subject)
        emit.emit(arrays, emit.Returned(self._meter.who, note, tallies.run_now, lambda: None, True))

    def send(
        self, hook: Hook, who: str, gauge: Gauge, arrays: Sequence[Any], is_shared: bool = False
    ) -> None:
        """With `is_shared`, the examples of a vmap that does not map `arrays` count as one."""
        report_lost = functools.partial(
            diagnostics.cannot_reach,
            hook,
            "lost",
            f"{who} is left out, since no value can leave the operation around it: the condition "
            "of a while_loop, one whose condition is vmapped, lax.composite or the like. Leave it "
            "out of `at`.",
        )
        note = tallies.ToolNote(self._meter, gauge)
        sink = emit.Returned(who, note, tallies.run_now, report_lost, is_shared, gauge.is_tangent)
        emit.emit(list(map(trees.summed, arrays)), sink)
