"""Gradient hooks on single values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jhooks._core import gradients, invoke, registry
from jhooks._core.gradients import Layout, Step
from jhooks._core.hook import Match, Status
from jhooks._core.site import Recorder
from jhooks._jax import closures, taps, trees
from jhooks._jax.closures import Grads


def tap(x: Any, matches: Sequence[Match], recorders: Sequence[Recorder] = ()) -> Any:
    """Returns `x`, whose gradient goes through the hooks of `matches` and then to `recorders`."""
    originals, skeleton = trees.split(x, trees.is_float)
    if not closures.tracers_in(originals):
        return x
    floats = taps.spread(originals, closures.live_tracers([match.hook.fn for match in matches]))
    layout = Layout.of("the gradient", skeleton, floats, slots=False)
    prepared = [_prepare(match, layout) for match in matches]
    rule = _Rule([m.hook.status for m in matches], [s for s, _ in prepared], recorders, layout)
    tapped = taps.tap(floats, rule, [consts for _, consts in prepared])
    return trees.Refill(x, skeleton, taps.keep_constants(originals, tapped)).tree


def _prepare(match: Match, layout: Layout) -> tuple[Step, list[Any]]:
    who = str(match)

    def now(grads: Grads) -> Grads | None:
        return layout.parse(invoke.plainly(match, layout.build(grads)), who)

    def later(_: Any, grads: Grads) -> Grads | None:
        return layout.parse(invoke.invoke(match, layout.build(grads)), who)

    if match.hook.host:
        return Step(who, later, is_hoisted=False), []
    return gradients.prepare(who, match.hook.fn, now, later, layout)


@dataclasses.dataclass(frozen=True)
class _Rule:
    statuses: list[Status]
    steps: list[Step]
    recorders: Sequence[Recorder]
    layout: Layout

    def __call__(self, residuals: list[list[Any]], grads: Grads) -> Grads:
        registry.consult(counts=False)
        # A hook that ended with its trace is part of that trace's program, whenever it runs.
        due = [status.enabled or status.trace_ended for status in self.statuses]
        grads = self.layout.zeros_for_none(grads)
        for step, consts, is_due in zip(self.steps, residuals, due, strict=True):
            result = step.run(consts, grads) if is_due else None
            grads = grads if result is None else self.layout.zeros_for_none(result)
        for recorder in self.recorders:
            recorder.record("grad_output", self.layout.build(grads))
        return grads
