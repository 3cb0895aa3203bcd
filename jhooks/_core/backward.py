"""The backward half of a call."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core import gradients, registry
from jhooks._core.diagnostics import diagnostics
from jhooks._core.gradients import Layout, Step
from jhooks._core.site import Call, Match, Recorder
from jhooks._jax import Grads, HookError, closures, taps, traces, trees, warn


def seed(recorders: Sequence[Recorder], kind: str, floats: list[Any]) -> list[Any]:
    for recorder in recorders:
        floats = recorder.seed(kind, floats)
    return floats


class Backward:
    """Taps one call's inputs and output, so that its backward hooks run when gradients pass."""

    def __init__(
        self, site: Call, pre: list[Match], full: list[Match], recorders: list[Recorder]
    ) -> None:
        self._site, self._pre, self._full = site, pre, full
        self._recorders = [recorder for recorder in recorders if recorder.wants_gradients]
        self._is_needed = (pre or full or self._recorders) and traces.current() is not None

    def tap_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if not self._is_needed:
            return args
        floats, skeleton = trees.split(args, trees.is_float)
        data = [x for x in skeleton.rest if not callable(x)]
        for match in self._full:
            diagnostics.report_blind_spot(match, closures.blind_spot(data, "its arguments"))
        # A hook local to this trace may bring in a value that is vmapped over.
        local = registry.local().enabled | registry.local().internal
        self._closed_over = closures.live_tracers([hook.fn for hook in local.values()])
        others = [*jax.tree.leaves((args, kwargs)), *self._site.arrays(), *self._closed_over]
        self._handover = _Handover()
        # Not strict: in jvp(grad(f)), the inner gradient may reach the output and not the inputs.
        options: Any = {"editor": gradients.editor(self._full), "is_strict": False}
        seeded = seed(self._recorders, "input", floats)
        varied = taps.spread(seeded, others)
        tapped, self._token = taps.tap(varied, self._handover, others, **options)
        self._inputs = Layout("grad_input", skeleton, tapped)
        self._args = trees.Refill(args, skeleton, tapped, only_traced=seeded is floats)
        return self._args.tree

    def tap_output(self, output: Any) -> Any:
        if not self._is_needed:
            return output
        self._args.write_back()  # The module may have changed a list or dict that it was given.
        is_tuple = isinstance(output, tuple)
        slots = output if is_tuple else (output,)
        floats, skeleton = trees.split(slots, trees.is_float)
        for match in self._pre + self._full:
            diagnostics.report_blind_spot(match, closures.blind_spot(skeleton.rest, "its output"))
        seeded = seed(self._recorders, "output", floats)
        varied = taps.spread(seeded, self._closed_over)
        inputs, outputs = self._inputs, Layout("grad_output", skeleton, varied)
        editor = gradients.editor(self._pre + self._full)
        residuals, rebuild = self._site.pack() if editor else ([], lambda _: None)
        count = len(residuals)

        def step(match: Match, *layouts: Layout) -> Step:
            host = (self._site.stand_in(),) if match.hook.host else None
            later = lambda saved: host or (rebuild(saved[:count]),)  # noqa: E731
            return gradients.prepare(match, layouts, residuals, (self._site.module,), later)

        pre = [step(match, outputs) for match in self._pre]
        full = [step(match, inputs, outputs) for match in self._full]
        rule = _Rule(pre, full, self._recorders, inputs, outputs, is_tuple, self._handover)
        tapped, _ = taps.tap(varied, rule, self._closed_over, residuals, editor, self._token)
        slots = trees.Refill(slots, skeleton, tapped, only_traced=seeded is floats).tree
        return slots if is_tuple else slots[0]


class _Handover(threading.local):
    """The rule of the input tap, which finishes what the output tap has left for it.

    The output's gradient gets here in Python, because the input tap is bound before the output's
    shape is known. The token between the two taps makes sure that this one runs.
    """

    finish: Callable[[taps.Arrival], Grads] | None = None

    def __call__(self, arrival: taps.Arrival) -> Grads:
        finish, self.finish = self.finish, None
        return finish(arrival) if finish and arrival.is_reached else arrival.grads


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The rule of the output tap."""

    pre: list[Step]
    full: list[Step]
    recorders: list[Recorder]
    inputs: Layout
    outputs: Layout
    is_tuple: bool
    handover: _Handover

    def __call__(self, arrival: taps.Arrival) -> Grads:
        self.handover.finish = None
        if not arrival.is_reached:
            return arrival.grads
        grads = arrival.apply(functools.partial(self._at_output, arrival.perturbed))

        def finish(at_inputs: taps.Arrival) -> Grads:
            if self.full and at_inputs.is_summed(since=arrival):
                warn(
                    f"{self.full[0].who} gets a grad_input that is summed over a vmap, because the "
                    "module computes with a mapped value that is neither an argument nor one of "
                    "its variables. Pass that value as an argument."
                )
            rule = functools.partial(self._at_inputs, at_inputs.perturbed)
            return at_inputs.apply(rule, earlier=arrival._replace(grads=grads))

        if arrival.has_next:
            self.handover.finish = finish
        else:  # A first layer: the input tap will never run.
            count = len(self.inputs.avals)
            finish(arrival._replace(grads=[None] * count, perturbed=[False] * count))
        return grads

    def _at_output(self, perturbed: Sequence[bool], residuals: list[Any], grads: Grads) -> Grads:
        for step in self.pre:
            result = step.run(residuals, grads)
            grads = grads if result is None else result
        for recorder in self.recorders:
            slots = self.outputs.build(self.outputs.zeros_for_none(grads, perturbed))
            recorder.record("grad_output", slots if self.is_tuple else slots[0])
        return grads

    def _at_inputs(
        self, perturbed: Sequence[bool], residuals: list[Any], grads: Grads, grad_output: Grads
    ) -> Grads:
        if any(perturbed):
            grads = self.inputs.zeros_for_none(grads)
        for step in self.full:
            result = step.run(residuals, grads, grad_output)
            if result is not None and any(perturbed):
                grads = result
            elif result and not step.is_hoisted and any(g is not None for g in result):
                raise HookError(
                    f"{step.who} returned a gradient, but no input of the module is "
                    "differentiated, so grad_input is all None. Return None in that case."
                )
        for recorder in self.recorders:
            real = [g if p else None for g, p in zip(grads, perturbed, strict=True)]
            real = self.inputs.zeros_for_none(real, perturbed)
            recorder.record("grad_input", self.inputs.build(real))
        return grads
