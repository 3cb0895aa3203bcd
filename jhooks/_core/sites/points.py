"""Makes a site of each value named by `jhooks.point`, and hooks it and its gradient."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jhooks._core import Hook, Kind, Match, Site, Target
from jhooks._core.dispatch import by_number, dispatch, matching, run
from jhooks._core.gradients import gradient_steps, taps
from jhooks._core.gradients.backward import keeps_concrete, seed
from jhooks._core.gradients.multi_grad import MultiGrad
from jhooks._core.recorder import Recorder
from jhooks._core.registration import registry
from jhooks._core.registration.kinds import OBSERVERS
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.selectors.paths import normalise
from jhooks._core.selectors.selector import NAME_ONLY
from jhooks._core.sites import numbering
from jhooks._hooks.state import stateful
from jhooks._jax import Grads, closures, traces, trees
from jhooks._jax.types import PyTree
from jhooks._tools.eager import pausing, tape
from jhooks._tools.eager.pausing import Pauses

VALUE = Kind("value hook", "value", sees_points=True, may_have_state=True, can_be_eager=True)
TENSOR = Kind("tensor hook", "grad", may_have_state=True, can_be_eager=True)
RETAIN = Kind("retain_grad", "grad")
MULTI_GRAD = Kind("multi-grad hook", "grads")

_WHY_UNMATCHED = "No jhooks.point of that name was reached; register before the forward pass."
TARGET = Target("points", _WHY_UNMATCHED, is_global=True)


class _Point(Site):
    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        # A point belongs to no module, so its name is the same from every target.
        return [(self.path, NAME_ONLY)]


def visit(x: PyTree, name: str) -> PyTree:
    """Returns `x` after the hooks of the point `name`."""
    view = registry.consult(is_call=True)
    if not view.by_id:
        return x
    site = _Point(normalise(name))
    observers = [hook for hook in view.by_id.values() if hook.kind in OBSERVERS]
    observing = by_number(site, numbering.numbered(site, matching(site, observers)))
    recorders: list[Recorder] = [match.hook.fn(match, site) for match in observing]
    of_eager = [hook for hook in view.by_id.values() if hook.kind is Kind.EAGER and hook.method]
    pauses = Pauses.of(site, by_number(site, numbering.numbered(site, matching(site, of_eager))))
    if pauses:
        x = pauses.at_value(VALUE, x)
    x = run_value_hooks(dispatch(site, VALUE), x)
    if traces.current() is not None or tape.is_recording():  # Else there can be no gradient.
        x = _hook_gradient(x, site, recorders, pauses)
    for recorder in recorders:
        recorder.record("output", x)
    return x


def run_value_hooks(matches: Iterable[Match], x: PyTree) -> PyTree:
    for match in matches:
        result = run(match, x, position=stateful.locate(match))
        if result is not None:
            x = result
    return x


def run_tensor_hooks(
    steps: Iterable[gradient_steps.Step],
    layout: gradient_steps.Layout,
    residuals: list[Any],
    grads: Grads,
) -> Grads:
    grads = layout.zeros_for_none(grads)
    for step in steps:
        result = step.run(residuals, grads)
        if result is not None:
            grads = layout.zeros_for_none(result)
    return grads


def _hook_gradient(
    x: PyTree, site: _Point, recorders: list[Recorder], pauses: Pauses | None
) -> PyTree:
    # As in PyTorch, `retain_grad` sees the gradient that the other hooks leave.
    matches = dispatch(site, TENSOR, MULTI_GRAD) + dispatch(site, RETAIN)
    for match in matches:
        if isinstance(match.hook.fn, MultiGrad):
            floats, _ = trees.split(x, trees.is_float)
            match.hook.fn.add_signals(floats)
    recorders = [recorder for recorder in recorders if recorder.wants_gradients]
    return tap(x, matches, recorders, pauses=pauses)


def tap(
    x: PyTree,
    matches: Sequence[Match],
    recorders: Sequence[Recorder] = (),
    is_fixed: bool = False,
    pauses: Pauses | None = None,
) -> PyTree:
    """Returns `x`, whose gradient goes through the hooks of `matches` and then to `recorders`.

    A hook that is removed or disabled before the backward pass is skipped. `is_fixed` turns that
    check off, for the hook of `hook_grad`, which is never registered.
    """
    floats, skeleton = trees.split(x, trees.is_float)
    for match in matches:
        diagnostics.report_blind_spot(match, closures.blind_spot(skeleton.rest, "its value"))
    seeded = seed(recorders, "output", floats)
    is_wanted = bool(matches or recorders or pauses)
    may_have_gradient = bool(closures.tracers_in(seeded)) or tape.is_recording()
    if not (is_wanted and may_have_gradient):
        return x

    traced_hooks = [match.hook.fn for match in matches if not match.hook.host]
    closed_over = closures.live_tracers(traced_hooks)
    values = taps.spread(seeded, closed_over)
    layout = gradient_steps.Layout(None, skeleton, values)
    residuals: list[Any] = []
    paused = [pauses.step(TENSOR, [layout], residuals)] if pauses else []
    steps = [gradient_steps.prepare(match, [layout], residuals) for match in matches]
    records = [recorder.for_backward_pass(residuals) for recorder in recorders]
    enabled_checks = [registry.still_applies(match.hook) for match in matches]

    def on_example(residuals: list[Any], grads: Grads) -> Grads:
        are_enabled = [is_fixed or is_enabled() for is_enabled in enabled_checks]
        due = [*paused, *itertools.compress(steps, are_enabled)]
        grads = run_tensor_hooks(due, layout, residuals, grads)
        for record in records:
            record(residuals, "grad_output", layout.build(grads))
        return grads

    def rule(arrival: taps.Arrival) -> Grads:
        return arrival.apply(on_example) if arrival.is_reached else arrival.grads

    editing_hook = gradient_steps.first_editing_hook(matches)
    editor = editing_hook or pausing.editor(pauses)
    tapped, _ = taps.tap(values, rule, closed_over, residuals, editor, is_strict=bool(editing_hook))
    return trees.Refill(x, skeleton, tapped, keeps_concrete(floats, seeded)).tree
