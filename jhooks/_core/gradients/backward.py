"""Runs the backward hooks of a call.

JAX has no event for a gradient that enters or leaves a module. So the call's inputs and its output
each pass through a tap: an identity that runs a rule on the gradient that flows back through it.
The output's rule runs the backward pre-hooks, and then the inputs' rule runs the backward hooks.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jhooks._core.attachments import Attachment, GradientAttachments, RecordLater
from jhooks._core.gradients import gradient_steps, taps
from jhooks._core.gradients.gradient_steps import GradientLayout, GradientStep
from jhooks._core.registration import registry
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites.site import Call, Packed
from jhooks._jax import Grads, HookError, closures, traces, trees
from jhooks._jax.types import Args, Kwargs, PyTree, Run


def keeps_concrete(floats: list[Any], seeded: list[Any]) -> bool:
    """Whether the concrete arrays among `floats` can do without their tapped form.

    They stay as they are if they can, since code may branch on them. But one that an attachment has
    seeded has a gradient, and so may any while real arrays are differentiated.
    """
    return seeded is floats and not traces.has_real_gradients()


class Backward:
    """Taps one call's inputs and output, so that its backward hooks run when gradients pass."""

    def __init__(
        self,
        site: Call,
        pre_hooks: list[Match],
        hooks: list[Match],
        attachments: list[Attachment],
    ) -> None:
        self._site = site
        self._pre_hooks = pre_hooks
        self._hooks = hooks
        self._attachments = GradientAttachments(attachments)
        wants_gradients = bool(pre_hooks or hooks or self._attachments)
        self._is_needed = wants_gradients and traces.may_differentiate()

    def tap_inputs(self, args: Args, kwargs: Kwargs) -> Args:
        """Returns the positional arguments, tapped. As in PyTorch, keywords get no gradient."""
        if not self._is_needed:
            return args
        floats, skeleton = trees.split(args, trees.is_float)
        data = [x for x in skeleton.rest if not callable(x)]
        for match in self._hooks:
            diagnostics.report_blind_spot(match, closures.blind_spot(data, "its arguments"))

        # A hook gets one gradient for each example of a vmap only if the tap knows every value
        # that may be mapped. A hook registered inside this trace may close over such a value.
        local_hooks = registry.local().enabled | registry.local().internal
        self._closed_over = closures.live_tracers([hook.fn for hook in local_hooks.values()])
        others = [*jax.tree.leaves((args, kwargs)), *self._site.arrays(), *self._closed_over]

        self._input_rule = _InputRule()
        editing_hook = gradient_steps.first_editing_hook(self._hooks) or self._attachments.editor
        seeded = self._attachments.seed("input", floats)
        varied = taps.spread(seeded, others)
        # In jvp(grad(f)) the inner gradient may reach the output and not the inputs. This tap then
        # sees only forward mode, which is no mistake, so it leaves refusals to the output's tap.
        tapped, self._token = taps.tap(
            varied, self._input_rule, others, editing_hook=editing_hook, is_strict=False
        )
        self._inputs = GradientLayout("grad_input", skeleton, tapped)
        self._args = trees.Refill(args, skeleton, tapped, keeps_concrete(floats, seeded))
        return self._args.tree

    def tap_output(self, output: PyTree) -> PyTree:
        """Returns the output, tapped. `tap_inputs` must have been called first."""
        if not self._is_needed:
            return output
        # The module was given copies of the lists and dicts that hold tapped arrays. If it has
        # changed them, its caller must see that in the originals.
        self._args.write_back()

        is_tuple = isinstance(output, tuple)
        entries = output if is_tuple else (output,)  # `grad_output` is always a tuple.
        floats, skeleton = trees.split(entries, trees.is_float)
        matches = self._pre_hooks + self._hooks
        for match in matches:
            diagnostics.refuse_blind_spot(match, closures.blind_spot(skeleton.rest, "its output"))
        seeded = self._attachments.seed("output", floats)
        varied = taps.spread(seeded, self._closed_over)
        outputs = GradientLayout("grad_output", skeleton, varied)

        editing_hook = gradient_steps.first_editing_hook(matches)
        rule, residuals = self._output_rule(outputs, is_tuple, needs_module=bool(editing_hook))
        tapped, _ = taps.tap(
            varied,
            rule,
            self._closed_over,
            residuals,
            editing_hook or self._attachments.editor,
            self._token,
            is_strict=bool(editing_hook) or self._attachments.refuses_forward_mode,
        )
        entries = trees.Refill(entries, skeleton, tapped, keeps_concrete(floats, seeded)).tree
        return entries if is_tuple else entries[0]

    def _output_rule(
        self, outputs: GradientLayout, is_tuple: bool, needs_module: bool
    ) -> tuple["_OutputRule", list[Any]]:
        """The rule of the output's tap, and the residuals that the forward pass must save for it.

        The module's tracers may be dead when the backward pass runs. So its arrays are the first
        residuals, and a traced hook is given a module that is rebuilt from them.
        """
        packed = self._site.pack() if needs_module else Packed([], rebuild=lambda arrays: None)
        residuals, rebuild, around, _ = packed
        array_count = len(residuals)

        # Programs keep the next three functions, which must not close over `self` and its tracers.
        def rebuilt_module(saved: list[Any]) -> Args:
            return (rebuild(saved[:array_count]),)

        def constant(module: object) -> Callable[[list[Any]], Args]:
            return lambda saved: (module,)

        def run_around(run: Run, saved: list[Any], *grads: Grads) -> Grads | None:
            return around(saved[:array_count], lambda: run(saved, *grads))

        def prepare(match: Match, *layouts: GradientLayout) -> GradientStep:
            module_later = (
                constant(self._site.stand_in()) if match.hook.runner.is_on_host else rebuilt_module
            )
            may_store = match.hook.runner.is_quiet
            step = gradient_steps.prepare(
                match, layouts, residuals, (self._site.module,), module_later, may_store
            )
            return step._replace(run=functools.partial(run_around, step.run))

        def steps(kind: Kind, matches: list[Match], *layouts: GradientLayout) -> list[GradientStep]:
            hooks = [prepare(match, *layouts) for match in matches]
            return self._attachments.around(hooks, kind, layouts, residuals)

        rule = _OutputRule(
            pre_hooks=steps(Kind.BACKWARD_PRE, self._pre_hooks, outputs),
            hooks=steps(Kind.BACKWARD, self._hooks, self._inputs, outputs),
            records=self._attachments.records(residuals),
            inputs=self._inputs,
            outputs=outputs,
            is_tuple=is_tuple,
            input_rule=self._input_rule,
        )
        return rule, residuals


class _InputRule(threading.local):
    """The rule of the inputs' tap, which runs what the output's rule has left for it.

    A backward hook needs the output's gradient too. JAX cannot carry that to this tap, which is
    bound before the output's shape is known. So the output's rule leaves a closure in `finish`. The
    token that links the two taps makes sure that this rule runs afterwards.
    """

    finish: Callable[[taps.Arrival], Grads] | None = None

    def __call__(self, arrival: taps.Arrival) -> Grads:
        finish = self.finish
        self.finish = None
        if finish and arrival.is_reached:
            return finish(arrival)
        return arrival.grads


@dataclasses.dataclass(frozen=True)
class _OutputRule:
    """The rule of the output's tap. It runs the pre-hooks, and arranges for the hooks to run."""

    pre_hooks: list[GradientStep]
    hooks: list[GradientStep]
    records: list[RecordLater]
    inputs: GradientLayout
    outputs: GradientLayout
    is_tuple: bool
    input_rule: _InputRule

    def __call__(self, arrival: taps.Arrival) -> Grads:
        self.input_rule.finish = None  # An earlier backward pass may have left one that never ran.
        if not arrival.is_reached:
            return arrival.grads
        grads = arrival.apply(functools.partial(self._at_output, arrival.perturbed))

        def finish(at_inputs: taps.Arrival) -> Grads:
            if self.hooks and at_inputs.is_summed(since=arrival):
                raise HookError(
                    f"{self.hooks[0].who} would get a grad_input that is summed over a vmap, "
                    "because the module computes with a mapped value that is neither an argument "
                    "nor one of its variables. Pass that value as an argument."
                )
            rule = functools.partial(self._at_inputs, at_inputs.perturbed)
            return at_inputs.apply(rule, earlier=arrival._replace(grads=grads))

        if arrival.linked_tap_runs:
            self.input_rule.finish = finish
        else:
            # No input is differentiated, as in a model's first layer, so the inputs' rule will
            # never run. The hooks run here instead, with a `grad_input` that is all None.
            count = len(self.inputs.avals)
            finish(arrival._replace(grads=[None] * count, perturbed=[False] * count))
        return grads

    def _at_output(self, perturbed: Sequence[bool], residuals: list[Any], grads: Grads) -> Grads:
        grads = run_pre_hooks(self.pre_hooks, residuals, grads)
        for record in self.records:
            entries = self.outputs.build(self.outputs.zeros_for_none(grads, perturbed))
            record(residuals, "grad_output", entries if self.is_tuple else entries[0])
        return grads

    def _at_inputs(
        self, perturbed: Sequence[bool], residuals: list[Any], grads: Grads, grad_output: Grads
    ) -> Grads:
        if any(perturbed):
            grads = self.inputs.zeros_for_none(grads)
        grads = run_hooks(self.hooks, residuals, grads, grad_output)
        for record in self.records:
            # A record has None for each input that is not differentiated, whatever hooks saw.
            pairs = zip(grads, perturbed, strict=True)
            recorded = [grad if is_perturbed else None for grad, is_perturbed in pairs]
            recorded = self.inputs.zeros_for_none(recorded, perturbed)
            record(residuals, "grad_input", self.inputs.build(recorded))
        return grads


def run_pre_hooks(steps: Iterable[GradientStep], residuals: list[Any], grads: Grads) -> Grads:
    """`grad_output`, after the backward pre-hooks."""
    for step in steps:
        result = step.run(residuals, grads)
        if result is not None:
            grads = result
    return grads


def run_hooks(
    steps: Iterable[GradientStep], residuals: list[Any], grads: Grads, grad_output: Grads
) -> Grads:
    """`grad_input`, after the backward hooks. It is all None if no input is differentiated."""
    is_differentiated = any(grad is not None for grad in grads)
    for step in steps:
        result = step.run(residuals, grads, grad_output)
        if result is None:
            continue
        if is_differentiated:
            grads = result
        # A hook that was traced early is given zeros for None, so it cannot know better.
        elif not step.is_hoisted and any(grad is not None for grad in result):
            raise HookError(
                f"{step.who} returned a gradient, but no input of the module is "
                "differentiated, so grad_input is all None. Return None in that case."
            )
    return grads
