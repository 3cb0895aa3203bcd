"""Makes a site of each value named by `jhooks.point`, and hooks it and its gradient."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jhooks._core import Hook, Kind, Match, Site, Target, gradients, registry
from jhooks._core.backward import seed
from jhooks._core.diagnostics import diagnostics
from jhooks._core.dispatch import dispatch, matching, run
from jhooks._core.paths import normalise
from jhooks._core.selector import NAME_ONLY
from jhooks._core.site import Recorder
from jhooks._jax import Grads, closures, taps, traces, trees
from jhooks._sites.multi_grad import MultiGrad

VALUE = Kind("value hook", "value")
TENSOR = Kind("tensor hook", "grad")
RETAIN = Kind("retain_grad", "grad")
MULTI_GRAD = Kind("multi-grad hook", "grads")

_WHY_UNMATCHED = "No jhooks.point of that name was reached; register before the forward pass."
_OBSERVERS = Kind.CAPTURE, Kind.ANOMALY
TARGET = Target("points", _WHY_UNMATCHED, is_global=True)


class _Point(Site):
    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        return [(self.path, NAME_ONLY)]  # Whatever the target: a point belongs to no module.


def visit(x: Any, name: str) -> Any:
    if not (view := registry.consult(is_call=True)).by_id:
        return x
    site = _Point(normalise(name))
    captures = [hook for hook in view.by_id.values() if hook.kind in _OBSERVERS]
    recorders: list[Recorder] = [match.hook.fn(match, site) for match in matching(site, captures)]
    for match in dispatch(site, VALUE):
        x = x if (result := run(match, x)) is None else result
    tapped = x
    if traces.current() is not None:
        matches = dispatch(site, TENSOR, MULTI_GRAD) + dispatch(site, RETAIN)
        for match in matches:
            if isinstance(match.hook.fn, MultiGrad):
                match.hook.fn.watch(trees.split(x, trees.is_float)[0])
        tapped = tap(x, matches, [recorder for recorder in recorders if recorder.wants_gradients])
    for recorder in recorders:
        recorder.record("output", tapped)
    return tapped


def tap(
    x: Any, matches: Sequence[Match], recorders: Sequence[Recorder] = (), is_fixed: bool = False
) -> Any:
    """Returns `x`, whose gradient goes through the hooks of `matches` and then to `recorders`.

    Unless `is_fixed`, a hook that has gone by the time of the backward pass is passed over.
    """
    floats, skeleton = trees.split(x, trees.is_float)
    for match in matches:
        diagnostics.report_blind_spot(match, closures.blind_spot(skeleton.rest, "its value"))
    seeded = seed(recorders, "output", floats)
    if not ((matches or recorders) and closures.tracers_in(seeded)):
        return x
    closed_over = closures.live_tracers([match.hook.fn for match in matches if not match.hook.host])
    varied, residuals = taps.spread(seeded, closed_over), list[Any]()
    layout = gradients.Layout(None, skeleton, varied)
    steps = [gradients.prepare(match, [layout], residuals) for match in matches]
    tests = [registry.still_applies(match.hook) for match in matches]

    def on_example(residuals: list[Any], grads: Grads) -> Grads:
        grads = layout.zeros_for_none(grads)
        for step in itertools.compress(
            steps, [is_fixed or still_applies() for still_applies in tests]
        ):
            result = step.run(residuals, grads)
            grads = grads if result is None else layout.zeros_for_none(result)
        for recorder in recorders:
            recorder.record("grad_output", layout.build(grads))
        return grads

    def rule(arrival: taps.Arrival) -> Grads:
        return arrival.apply(on_example) if arrival.is_reached else arrival.grads

    tapped, _ = taps.tap(varied, rule, closed_over, residuals, gradients.editor(matches))
    return trees.Refill(x, skeleton, tapped, only_traced=seeded is floats).tree
