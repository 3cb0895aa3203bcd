"""Runs a hook on flat lists of gradients, and checks what it returns."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jhooks._core.gradients import refs
from jhooks._core.registration import registry
from jhooks._core.registration.matches import Match
from jhooks._core.running import run_plainly, run_prepared
from jhooks._core.sites import numbering
from jhooks._jax import Grads, HookError, closures, traces, trees
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Args, PyTree


def check_array(got: Any, want: Any, who: str) -> Any:
    """Returns `got` as an array of exactly the type `want`, or raises."""
    fix = "Return a gradient like the one received, or None to keep it."
    if not trees.is_array(got):
        raise HookError(f"{who} returned {type(got).__name__}, but expected an array. {fix}")
    if got.shape != want.shape:
        raise HookError(
            f"{who} changed the size of value: got shape {got.shape}, but expected "
            f"{want.shape}. {fix}"
        )
    if jax.typeof(got).dtype != want.dtype:
        raise HookError(
            f"{who} changed the type of value: got {got.dtype}, but expected {want.dtype}. {fix}"
        )
    has_full_type = jax.typeof(got).update(weak_type=want.weak_type) == want
    if has_full_type:
        return jnp.asarray(got)
    # A constant lacks the sharding of the gradient that it replaces. Adding it to zeros of the
    # full type gives it that sharding.
    return trees.zeros(want) + got


class GradientLayout:
    """Converts between a flat list of gradients and the pytree that a hook sees.

    That pytree has the structure of the value itself, with None for leaves that have no gradient.

    Attributes:
        name: "grad_input" or "grad_output" for a tuple with one entry for each argument or output.
            None for the gradient of a single value.
        avals: The type of each gradient in the flat list.
        build: Makes the pytree from a flat list.
    """

    def __init__(self, name: str | None, skeleton: trees.Skeleton, arrays: Sequence[Any]) -> None:
        self.name = name
        self.avals = [jax.typeof(x).to_ct_aval() for x in arrays]
        self.build = skeleton.blank().fill

    def zeros_for_none(self, grads: Grads, where: Sequence[bool] | None = None) -> Grads:
        """Replaces each None by zeros, or only those at the positions that `where` selects."""
        where = where or [True] * len(grads)
        return [
            trees.zeros(aval) if grad is None and is_selected else grad
            for grad, aval, is_selected in zip(grads, self.avals, where, strict=True)
        ]

    def parse(self, result: PyTree, who: str) -> Grads | None:
        """Flattens what a hook returned. None, at any depth, stands for no gradient."""
        if result is None:
            return None
        # The template has the expected structure. Each leaf is its own index in the flat list.
        template = self.build(list(range(len(self.avals))))
        if self.name:
            self._check_length(result, len(template), who)
            pairs = list(zip(result, template, strict=True))
        else:
            pairs = [(result, template)]

        # The trees are walked a level at a time, since either may have None for a whole subtree.
        grads: Grads = [None] * len(self.avals)
        while pairs:
            got, want = pairs.pop()
            if got is None or want is None:
                continue
            if isinstance(want, int):
                grads[want] = check_array(got, self.avals[want], who)
                continue
            children, structure = trees.children(want)
            try:
                pairs += zip(structure.flatten_up_to(got), children, strict=True)
            except ValueError:
                raise HookError(
                    f"{who} changed the structure of {self.name or 'the gradient'}: got "
                    f"{jax.tree.structure(got)}, but expected {jax.tree.structure(want)}. Use "
                    "jax.tree.map to keep it."
                ) from None
        return grads

    def _check_length(self, result: PyTree, expected: int, who: str) -> None:
        is_sequence = isinstance(result, tuple | list)
        if is_sequence and len(result) == expected:
            return
        count = len(result) if is_sequence else "a bare value"
        raise HookError(
            f"{who} returned an invalid number of {self.name}, got {count}, but expected "
            f"{expected}. Return a tuple like {self.name}, or None to keep it."
        )


class GradientStep(NamedTuple):
    """One hook, ready for a backward pass. Programs keep it, so it holds no tracer.

    Attributes:
        who: Names the hook and its site in messages.
        run: Takes the residuals, and a flat list of gradients for each layout. It returns new
            gradients for the first layout, or None to keep them.
        is_hoisted: Whether the hook was traced early, during the forward pass.
    """

    who: str
    run: Callable[..., Grads | None]
    is_hoisted: bool


def prepare(
    match: Match,
    layouts: Sequence[GradientLayout],
    residuals: list[Any],
    module_now: Args = (),
    module_later: Callable[[list[Any]], Args] = lambda residuals: (),
    may_store: bool = False,
) -> GradientStep:
    """Makes a hook ready for the backward pass, in which it gets one gradient for each layout.

    A hook that closes over tracers is traced at once instead, since those may be dead by then, and
    the ones that it has used are appended to `residuals`. It then has no real gradient to store.
    So if the user has said that it `may_store` one, it waits wherever its tracers allow that.

    A module's hook takes the module before its gradients. `module_now` holds that argument for a
    hook that is traced at once, and `module_later` makes it from the residuals for any other.
    """
    who = str(match)
    # Only the forward pass can tell the runner where it is, so it saves that among the residuals.
    prepared = match.hook.runner.prepare(match)
    prepared_arrays, prepared_structure = jax.tree.flatten(prepared)
    prepared_at = slice(len(residuals), len(residuals) + len(prepared_arrays))
    residuals.extend(prepared_arrays)

    def build(grads: Sequence[Grads]) -> list[PyTree]:
        return [layout.build(flat) for layout, flat in zip(layouts, grads, strict=True)]

    def run_now(*grads: Grads) -> Grads | None:
        result = run_plainly(match, *build(grads), module=module_now, prepared=prepared)
        return layouts[0].parse(result, who)

    def run_later(residuals: list[Any], *grads: Grads) -> Grads | None:
        module = module_later(residuals)
        changeable = () if match.hook.runner.is_on_host else module
        state_before = jax.tree.leaves(changeable)
        saved = jax.tree.unflatten(prepared_structure, residuals[prepared_at])
        result = run_prepared(match, saved, *build(grads), module=module)
        if not trees.same(jax.tree.leaves(changeable), state_before):
            raise HookError(
                f"{who} changed its module's state, but a backward pass cannot hand that to "
                "the model. Keep it in the hook's own `state=`, or get the gradient out with "
                "jhooks.capture and update from there."
            )
        return layouts[0].parse(result, who)

    # Outside every transform there is no tracer or program to provide for.
    if traces.current() is None:
        return GradientStep(who, run_later, is_hoisted=False)
    if match.hook.kind.is_backward and match.hook.id in registry.live:
        numbering.count_for_backward_pass(match.hook)
    held = [] if match.hook.runner.is_on_host else closures.reachable(match.hook.fn)
    if refs.any_in(held):
        refs.intercept()

    tracers = closures.tracers_in(held)
    live_tracers = list(filter(traces.is_live, tracers.values()))
    can_wait = may_store and all(map(traces.outlives_backward_pass, live_tracers))
    if not live_tracers or can_wait:
        return GradientStep(who, run_later, is_hoisted=False)

    staged = Staged(run_now, *(layout.avals for layout in layouts))
    if not closures.tracers_in(closures.reachable(match.hook.fn)).keys() <= tracers.keys():
        raise HookError(
            f"{who} closes over a tracer of the forward pass, so it is traced there, before any "
            "gradient exists. It therefore cannot store its gradient. Let a hook with host=False "
            "store that in a list of its own, and close over no activation, nor over an object "
            "that holds one. Or use host=True, `state=`, jhooks.capture or jhooks.eager."
        )
    return _hoisted_step(who, staged, layouts, residuals)


def _hoisted_step(
    who: str, staged: Staged, layouts: Sequence[GradientLayout], residuals: list[Any]
) -> GradientStep:
    """A step that evaluates a hook's jaxpr. The jaxpr's constants are moved to `residuals`."""
    # A ref cannot be a residual. It has to outlive the backward pass anyway, so it stays here.
    kept_refs = {i: x for i, x in enumerate(staged.consts) if isinstance(x, jax.Ref)}
    if any(map(refs.is_of_outer_program, kept_refs.values())):
        raise HookError(
            f"{who} uses a ref that was made in the step, from inside a further jit, scan, cond or "
            "remat, whose backward pass JAX cannot hand it to. Make the ref outside the step."
        )
    arrays = [x for i, x in enumerate(staged.consts) if i not in kept_refs]
    const_count = len(staged.consts)
    span = slice(len(residuals), len(residuals) + len(arrays))
    residuals.extend(arrays)
    staged.consts = ()  # Programs keep `staged`, so it must hold no other tracer.

    def evaluate(residuals: list[Any], *grads: Grads) -> Grads | None:
        saved = iter(residuals[span])
        consts = [kept_refs[i] if i in kept_refs else next(saved) for i in range(const_count)]
        # The hook was traced with an array for every gradient, so it cannot take None.
        dense = map(GradientLayout.zeros_for_none, layouts, grads)
        return staged(*itertools.chain(*dense), consts=consts)

    return GradientStep(who, evaluate, is_hoisted=True)


def first_editing_hook(matches: Sequence[Match]) -> str | None:
    """Names the first of `matches` that can change a gradient. A host hook cannot."""
    return next((str(match) for match in matches if not match.hook.runner.is_on_host), None)
