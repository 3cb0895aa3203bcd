"""Runs a hook on flat lists of gradients, and checks what it returns."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jhooks._core.dispatch import run, run_plainly
from jhooks._core.site import Match
from jhooks._jax import Grads, HookError, closures, refs, scratch, traces, trees
from jhooks._jax.staging import Staged
from jhooks._jax.types import Run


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
    # A constant lacks the sharding of the gradient that it replaces.
    is_typed = jax.typeof(got).update(weak_type=want.weak_type) == want
    return jnp.asarray(got) if is_typed else trees.zeros(want) + got


class Layout:
    """The structure of a value's gradient: its own, with None for leaves that have no gradient."""

    def __init__(self, name: str | None, skeleton: trees.Skeleton, arrays: Sequence[Any]) -> None:
        """With a `name`, it is a tuple that has one entry for each argument or output."""
        self.name, self.avals = name, [jax.typeof(x) for x in arrays]
        self.build = skeleton.blank().fill

    def zeros_for_none(self, grads: Grads, where: Sequence[bool] | None = None) -> Grads:
        return [
            trees.zeros(aval) if g is None and wanted else g
            for g, aval, wanted in zip(grads, self.avals, where or [True] * len(grads), strict=True)
        ]

    def parse(self, result: Any, who: str) -> Grads | None:
        """Flattens what a hook returned. None, at any depth, stands for no gradient."""
        if result is None:
            return None
        template = self.build(list(range(len(self.avals))))
        grads: Grads = [None] * len(self.avals)
        is_sequence = isinstance(result, tuple | list)
        if self.name and not (is_sequence and len(result) == len(template)):
            count = len(result) if is_sequence else "a bare value"
            raise HookError(
                f"{who} returned an invalid number of {self.name}, got {count}, but expected "
                f"{len(template)}. Return a tuple like {self.name}, or None to keep it."
            )
        pairs = list(zip(result, template, strict=True)) if self.name else [(result, template)]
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


class Step(NamedTuple):
    """One hook, ready for a backward pass. Programs keep it, so it holds no tracer."""

    who: str
    run: Callable[..., Grads | None]  # Of the residuals, and the gradients of each layout.
    is_hoisted: bool


def prepare(
    match: Match,
    layouts: Sequence[Layout],
    residuals: list[Any],
    module_now: tuple[Any, ...] = (),
    module_later: Callable[[list[Any]], tuple[Any, ...]] = lambda residuals: (),
) -> Step:
    """Makes a hook ready for the backward pass, in which it gets one gradient for each layout.

    If the hook computes with tracers that it closes over, those may be dead by then. So it is
    traced now, and they are added to `residuals`.
    """
    who = str(match)

    def build(grads: Sequence[Grads]) -> list[Any]:
        return [layout.build(g) for layout, g in zip(layouts, grads, strict=True)]

    def stage(fn: Run) -> Staged:
        own = match._replace(hook=dataclasses.replace(match.hook, fn=fn))

        def now(*grads: Grads) -> Grads | None:
            return layouts[0].parse(run_plainly(own, *module_now, *build(grads)), who)

        return Staged(now, *(layout.avals for layout in layouts))

    def later(residuals: list[Any], *grads: Grads) -> Grads | None:
        module = module_later(residuals)
        watched = () if match.hook.host else module
        before = jax.tree.leaves(watched)
        result = run(match, *build(grads), module=module)
        if not trees.same(jax.tree.leaves(watched), before):
            raise HookError(
                f"{who} changed its module's state, but a backward pass cannot hand that to "
                "the model. Get the gradient out with jhooks.capture, and update from there."
            )
        return layouts[0].parse(result, who)

    held = [] if match.hook.host else closures.reachable(match.hook.fn)
    if refs.any_in(held):
        refs.intercept()
    if not _computes_with_tracers(match.hook.fn, held, stage):
        return Step(who, later, is_hoisted=False)
    staged = stage(match.hook.fn)
    span = slice(len(residuals), len(residuals) + len(staged.consts))
    residuals += staged.consts
    staged.consts = ()  # Programs keep `staged`, so it must hold no tracer.

    def hoisted(residuals: list[Any], *grads: Grads) -> Grads | None:
        dense = map(Layout.zeros_for_none, layouts, grads)
        return staged(*itertools.chain(*dense), consts=residuals[span])

    return Step(who, hoisted, is_hoisted=True)


def _computes_with_tracers(hook: Run, held: list[Any], stage: Callable[[Run], Staged]) -> bool:
    """Whether a hook, which leads to the objects `held`, has to be traced in the forward pass.

    It may hold tracers without using them, as in a list that a forward hook has filled. Only a
    trial can tell, and that runs on a copy so that the hook's variables see one call.
    """
    tracers = closures.tracers_in(held)
    if not any(map(traces.is_live, tracers.values())):
        return False
    copy = scratch.copy_of(hook, held)
    trial = stage(copy)
    # A hook that stores its gradient needs the real one, which exists only in the backward pass.
    stores_gradient = not closures.tracers_in(closures.reachable(copy)).keys() <= tracers.keys()
    return bool(closures.tracers_in(trial.consts)) and not stores_gradient


def editor(matches: Sequence[Match]) -> str | None:
    """Names the first of `matches` that can change a gradient."""
    return next((str(match) for match in matches if not match.hook.host), None)
