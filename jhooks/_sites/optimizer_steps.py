"""Makes sites of an Optax update: one for the step, and one for each parameter's gradient."""

from collections.abc import Iterable
from typing import Any

import jax
import optax

from jhooks._core import Hook, Kind, Match, Site, Target, diagnostics, dispatch, registry, run
from jhooks._core.gradients import check_array
from jhooks._core.libraries import is_variable
from jhooks._jax import HookError, trees
from jhooks._sites import parameter_reads

PARAM_GRAD = Kind("parameter gradient hook", "grad")
STEP_PRE = Kind("step pre-hook", "grads", "state", "params")
STEP_POST = Kind("step post-hook", "updates", "state", "params")

_WHY_UNMATCHED = "Only the result of hooked_optimizer(tx) fires it: make the update with that."
EVERY_OPTIMIZER = Target("every optimizer", _WHY_UNMATCHED, is_global=True)


def is_optimizer(x: Any) -> bool:
    return isinstance(x, optax.GradientTransformation) or hasattr(x, "tx")


def target(optimizer: Any) -> Target:
    identity = getattr(getattr(optimizer, "update", None), "jhooks_identity", None)
    if identity is None:
        fix = "Pass its `.tx`, which must be one" if hasattr(optimizer, "tx") else "Wrap it first"
        raise HookError(
            f"Expected the result of jhooks.hooked_optimizer(tx), but got "
            f"{type(optimizer).__name__}. {fix}."
        )
    return Target("an optimizer", _WHY_UNMATCHED, lambda x: x is identity, given=lambda: identity)


class _Parameter(Site):
    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        is_targets = self.parent and self.parent.roots(hook.target)
        return parameter_reads.names(self.path, self.subject) if is_targets else ()


def _paths(tree: Any) -> list[str]:
    """The path of each leaf, without Linen's `params` or the attribute of a variable or box."""
    found = []
    for outer, x in jax.tree.leaves_with_path(tree, is_variable):
        outer = outer[1:] if outer and getattr(outer[0], "key", None) == "params" else outer
        for inner, _ in jax.tree.leaves_with_path(x):
            is_whole = all(getattr(key, "name", None) in ("value", "raw_value") for key in inner)
            found.append(trees.dotted(outer if is_whole else (*outer, *inner)))
    return found


def _on_parameters(step: Site, tree: Any, hooks: list[Hook]) -> Any:
    grads, treedef = jax.tree.flatten(tree)
    sites = [_Parameter(path, grad, step) for path, grad in zip(_paths(tree), grads, strict=True)]
    due = [(match, i) for i, site in enumerate(sites) for match in dispatch(site, PARAM_GRAD)]
    for match, i in sorted(due, key=lambda pair: pair[0].hook.order):
        if (result := run(match, grads[i])) is not None:
            grads[i] = check_array(result, jax.typeof(grads[i]), str(match))
    diagnostics.report_misses(hooks, sites, "parameter")
    return jax.tree.unflatten(treedef, grads)


def _on_step(match: Match, first: Any, state: Any, params: Any) -> Any:
    result, name = run(match, first, state, params), match.hook.kind.parameters[0]
    if result is None:
        return first
    structure: Any = jax.tree.structure(result)
    if structure != jax.tree.structure(first):
        raise HookError(
            f"{match.hook.name} returned {structure}, but expected the structure of "
            f"`{name}`. Return new {name} alone, as from jax.tree.map, or None to keep them."
        )
    for path, old, new in zip(_paths(first), *map(jax.tree.leaves, (first, result)), strict=True):
        if trees.is_array(old):
            check_array(new, jax.typeof(old), f"{match.hook.name} on {path!r}")
    return result


def hooked(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    identity = object()

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        view, step = registry.consult(is_call=True), Site("", identity)
        if hooks := [hook for hook in view.unpinned if hook.kind is PARAM_GRAD]:
            updates = _on_parameters(step, updates, hooks)
        for match in dispatch(step, STEP_PRE):
            updates = _on_step(match, updates, state, params)
        updates, state = tx.update(updates, state, params, **extra_args)
        for match in sorted(dispatch(step, STEP_POST), key=lambda m: m.hook.target.is_global):
            updates = _on_step(match, updates, state, params)
        return updates, state

    vars(update)["jhooks_identity"] = identity
    return optax.GradientTransformationExtraArgs(tx.init, update)
