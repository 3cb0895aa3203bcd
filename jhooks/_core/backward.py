"""The backward half of the call loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core import gradients, invoke, registry
from jhooks._core.gradients import Layout, Step
from jhooks._core.hook import Match
from jhooks._core.site import Recorder, Site
from jhooks._jax import closures, compat, taps, trees
from jhooks._jax.closures import Grads
from jhooks._jax.errors import HookError


class Backward:
    """Taps one call's inputs and output, so that its backward hooks run when gradients pass."""

    def __init__(
        self, site: Site, pre: list[Match], full: list[Match], recorders: list[Recorder]
    ) -> None:
        self._site, self._pre, self._full, self._recorders = site, pre, full, recorders
        self._taps = taps.CallTaps()

    @classmethod
    def of(
        cls, site: Site, pre: list[Match], full: list[Match], recorders: list[Recorder]
    ) -> "Backward | None":
        recorders = [recorder for recorder in recorders if recorder.wants_gradients]
        needed = (pre or full or recorders) and compat.current_trace() is not None
        return cls(site, pre, full, recorders) if needed else None

    def tap_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        floats, skeleton = trees.split(args, trees.is_float)
        # A hook local to this trace may bring in a value that is vmapped over.
        self._closed_over = closures.live_tracers([h.fn for h in registry.local().enabled()])
        others = [*jax.tree.leaves((args, kwargs)), *self._site.arrays(), *self._closed_over]
        tapped = self._taps.inputs(floats, others)
        self._inputs = Layout.of("grad_input", skeleton, tapped, slots=True)
        self._args = trees.Refill(args, skeleton, taps.keep_constants(floats, tapped))
        return self._args.tree

    def tap_output(self, output: Any) -> Any:
        self._args.write_back()  # The module may have changed a list or dict that it was given.
        is_tuple = isinstance(output, tuple)
        slots = output if is_tuple else (output,)
        originals, skeleton = trees.split(slots, trees.is_float)
        floats = taps.spread(originals, self._closed_over)
        inputs, outputs = self._inputs, Layout.of("grad_output", skeleton, floats, slots=True)
        pre = [self._prepare(match, outputs) for match in self._pre]
        full = [self._prepare(match, inputs, outputs) for match in self._full]
        needs_module = any(not match.hook.host for match in self._pre + self._full)
        arrays, rebuild = self._site.pack() if needs_module else ([], lambda _: None)
        rules = _Rules(
            [step for step, _ in pre],
            [step for step, _ in full],
            self._recorders,
            inputs,
            outputs,
            is_tuple,
            rebuild,
        )
        residuals = arrays, [consts for _, consts in pre], [consts for _, consts in full]
        tapped = taps.keep_constants(originals, self._taps.outputs(floats, rules, residuals))
        slots = trees.Refill(slots, skeleton, tapped).tree
        return slots if is_tuple else slots[0]

    def _prepare(self, match: Match, *layouts: Layout) -> tuple[Step, list[Any]]:
        who = str(match)

        def build(grads: Sequence[Grads]) -> list[Any]:
            return [layout.build(g) for layout, g in zip(layouts, grads, strict=True)]

        if match.hook.host:
            stand_in = self._site.stand_in()
            return Step(who, lambda _, *g: invoke.on_host(match, (stand_in,), *build(g)), False), []

        def now(*grads: Grads) -> Grads | None:
            return layouts[0].parse(invoke.plainly(match, self._site.module, *build(grads)), who)

        def later(module: Any, *grads: Grads) -> Grads | None:
            before = jax.tree.leaves(module)
            result = invoke.traced(match, module, *build(grads))
            if not trees.same(jax.tree.leaves(module), before):
                raise HookError(
                    f"{who} changed its module's state, but a backward pass cannot hand that to "
                    "the model. Get the gradient out with jhooks.capture, and update from there."
                )
            return layouts[0].parse(result, who)

        return gradients.prepare(who, match.hook.fn, now, later, *layouts)


@dataclasses.dataclass(frozen=True)
class _Rules:
    """What the taps do in the backward pass. Cached programs keep it, so it holds no tracer."""

    pre: list[Step]
    full: list[Step]
    recorders: list[Recorder]
    inputs: Layout
    outputs: Layout
    is_tuple: bool
    rebuild: Callable[[Sequence[Any]], Any]

    def on_outputs(self, residuals: Any, perturbed: Sequence[bool], grads: Grads) -> Grads:
        arrays, consts, _ = residuals
        module = self.rebuild(arrays) if self.pre else None
        for step, own in zip(self.pre, consts, strict=True):
            result = step.run(own if step.is_hoisted else module, grads)
            grads = grads if result is None else result
        for recorder in self.recorders:
            slots = self.outputs.build(self.outputs.zeros_for_none(grads, perturbed))
            recorder.record("grad_output", slots if self.is_tuple else slots[0])
        return grads

    def on_inputs(
        self, residuals: Any, perturbed: Sequence[bool], grads: Grads, grad_output: Grads
    ) -> Grads:
        arrays, _, consts = residuals
        module = self.rebuild(arrays) if self.full else None
        if any(perturbed):
            grads = self.inputs.zeros_for_none(grads)
        for step, own in zip(self.full, consts, strict=True):
            result = step.run(own if step.is_hoisted else module, grads, grad_output)
            if result is not None and any(perturbed):
                grads = result
            elif result and not step.is_hoisted and any(g is not None for g in result):
                raise HookError(
                    f"{step.who} returned a gradient, but no input of the module is "
                    "differentiated, so grad_input is all None. Return None in that case."
                )
        for recorder in self.recorders:
            real = [g if p else None for g, p in zip(grads, perturbed, strict=True)]
            recorder.record(
                "grad_input", self.inputs.build(self.inputs.zeros_for_none(real, perturbed))
            )
        return grads
