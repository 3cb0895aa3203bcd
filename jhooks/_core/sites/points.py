"""Makes a site of each value named by `jhooks.point`, and hooks it and its gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

from jhooks._core.attachments import Attachment, GradientAttachments, attached
from jhooks._core.dispatch import by_number, dispatch, matching
from jhooks._core.gradients import gradient_steps, taps
from jhooks._core.gradients.backward import keeps_concrete
from jhooks._core.gradients.multi_grad import MultiGrad
from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook, Target
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.registration.needs import Need
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.running import run
from jhooks._core.selectors.paths import normalise
from jhooks._core.selectors.selector import NAME_ONLY
from jhooks._core.sites import numbering
from jhooks._core.sites.site import Site
from jhooks._jax import Grads, closures, traces, trees
from jhooks._jax.types import PyTree

VALUE: Kind = Kind("value hook", ("value",), needs=Need.NO_TRIALS, may_have_state=True)
TENSOR: Kind = Kind("tensor hook", ("grad",), is_backward=True, may_have_state=True)
RETAIN = Kind("retain_grad", ("grad",))
MULTI_GRAD = Kind("multi-grad hook", ("grads",))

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
    kinds = [kind for kind in view.attaching_kinds if kind.attaches_to_points]
    attaching = [hook for kind in kinds for hook in view.of_kind(kind)]
    # `dispatch` would note that these hooks have matched. But they see the points of every model,
    # so their target may still have been missed.
    matches = by_number(site, numbering.numbered(site, matching(site, attaching)))
    attachments = attached(site, matches, own=[_ValueHooks(site)])

    for attachment in attachments:
        x = attachment.at_point(x)
    if traces.may_differentiate():
        x = _hook_gradient(x, site, attachments)
    for attachment in attachments:
        attachment.finish(x)
    return x


class _ValueHooks(Attachment):
    def __init__(self, site: Site) -> None:
        self._site = site

    def at_point(self, value: PyTree) -> PyTree:
        return run_value_hooks(dispatch(self._site, VALUE), value)


def run_value_hooks(matches: Iterable[Match], x: PyTree) -> PyTree:
    for match in matches:
        result = run(match, x)
        if result is not None:
            x = result
    return x


def run_tensor_hooks(
    steps: Iterable[gradient_steps.GradientStep],
    layout: gradient_steps.GradientLayout,
    residuals: list[Any],
    grads: Grads,
) -> Grads:
    grads = layout.zeros_for_none(grads)
    for step in steps:
        result = step.run(residuals, grads)
        if result is not None:
            grads = layout.zeros_for_none(result)
    return grads


def _hook_gradient(x: PyTree, site: _Point, attachments: list[Attachment]) -> PyTree:
    # As in PyTorch, `retain_grad` sees the gradient that the other hooks leave.
    matches = dispatch(site, TENSOR, MULTI_GRAD) + dispatch(site, RETAIN)
    for match in matches:
        if isinstance(match.hook.fn, MultiGrad):
            floats, _ = trees.split(x, trees.is_float)
            match.hook.fn.await_gradients(floats)
    return tap(x, matches, attachments)


def tap(
    x: PyTree,
    matches: Sequence[Match],
    attachments: Sequence[Attachment] = (),
    is_fixed: bool = False,
) -> PyTree:
    """Returns `x`, whose gradient goes through the hooks of `matches` and `attachments`.

    A hook that is removed or disabled before the backward pass is skipped. `is_fixed` turns that
    check off, for the hook of `hook_grad`, which is never registered.
    """
    floats, skeleton = trees.split(x, trees.is_float)
    for match in matches:
        diagnostics.refuse_blind_spot(match, closures.blind_spot(skeleton.rest, "its value"))
    wanting = GradientAttachments(attachments)
    seeded = wanting.seed("output", floats)
    is_wanted = bool(matches or wanting)
    may_have_gradient = bool(closures.tracers_in(seeded)) or traces.has_real_gradients()
    if not (is_wanted and may_have_gradient):
        return x

    traced_hooks = [match.hook.fn for match in matches if not match.hook.runner.is_on_host]
    closed_over = closures.live_tracers(traced_hooks)
    values = taps.spread(seeded, closed_over)
    layout = gradient_steps.GradientLayout(None, skeleton, values)
    residuals: list[Any] = []
    prepare = gradient_steps.prepare if is_fixed else _prepare_registered
    hooks = [prepare(match, [layout], residuals) for match in matches]
    steps = wanting.around(hooks, TENSOR, [layout], residuals)
    records = wanting.records(residuals)

    def on_example(residuals: list[Any], grads: Grads) -> Grads:
        grads = run_tensor_hooks(steps, layout, residuals, grads)
        for record in records:
            record(residuals, "grad_output", layout.build(grads))
        return grads

    def rule(arrival: taps.Arrival) -> Grads:
        return arrival.apply(on_example) if arrival.is_reached else arrival.grads

    editing_hook = gradient_steps.first_editing_hook(matches)
    editor = editing_hook or wanting.editor
    is_strict = bool(editing_hook) or wanting.refuses_forward_mode
    tapped, _ = taps.tap(values, rule, closed_over, residuals, editor, is_strict=is_strict)
    return trees.Refill(x, skeleton, tapped, keeps_concrete(floats, seeded)).tree


def _prepare_registered(
    match: Match, layouts: Sequence[gradient_steps.GradientLayout], residuals: list[Any]
) -> gradient_steps.GradientStep:
    """The step does nothing if its hook is switched off by the time that it is due."""
    step = gradient_steps.prepare(match, layouts, residuals, may_store=match.hook.runner.is_quiet)
    is_enabled = registry.still_applies(match.hook)
    return step._replace(run=lambda *args: step.run(*args) if is_enabled() else None)
