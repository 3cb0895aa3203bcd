"""Makes sites of an Optax update: one for the step, and one for each parameter's gradient."""

from collections.abc import Iterable
from typing import Any

import jax
import optax

from jhooks._core import Hook, Kind, Match, Site, Target, diagnostics, dispatch, run
from jhooks._core.gradients.gradient_steps import check_array
from jhooks._core.modules.libraries import is_variable
from jhooks._core.registration import registry
from jhooks._core.running import run_prepared
from jhooks._core.selectors.paths import stretches
from jhooks._core.selectors.selector import names_of_parameter
from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree

PARAM_GRAD = Kind("parameter gradient hook", ("grad",), may_have_state=True)
STEP_PRE = Kind("step pre-hook", ("grads", "state", "params"))
STEP_POST = Kind("step post-hook", ("updates", "state", "params"))

_WHY_UNMATCHED = "Only the result of hooked_optimizer(tx) fires it: make the update with that."
EVERY_OPTIMIZER = Target("every optimizer", _WHY_UNMATCHED, is_global=True)


def is_optimizer(x: object) -> bool:
    """Whether `x` is an Optax transformation, or holds one as a Flax `TrainState` does."""
    return isinstance(x, optax.GradientTransformation) or hasattr(x, "tx")


def target(optimizer: object) -> Target:
    """The target for a result of `hooked`."""
    update = getattr(optimizer, "update", None)
    identity = getattr(update, "jhooks_identity", None)
    if identity is None:
        fix = "Pass its `.tx`, which must be one" if hasattr(optimizer, "tx") else "Wrap it first"
        raise HookError(
            f"Expected the result of jhooks.hooked_optimizer(tx), but got "
            f"{type(optimizer).__name__}. {fix}."
        )
    return Target(
        "an optimizer", _WHY_UNMATCHED, accepts=lambda x: x is identity, given=lambda: identity
    )


class _ParameterGradient(Site):
    """The gradient of one parameter. Its parent is the site of the step."""

    def possible_names(self) -> Iterable[str]:
        return stretches(self.path)

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        is_hooks_optimizer = self.parent and self.parent.roots(hook.target)
        return names_of_parameter(self.path, self.subject) if is_hooks_optimizer else ()


def _paths(tree: PyTree) -> list[str]:
    """The path of each leaf, without Linen's leading `params` or a variable's trailing `value`."""
    paths = []
    for keys, variable in jax.tree.leaves_with_path(tree, is_variable):
        if keys and getattr(keys[0], "key", None) == "params":
            keys = keys[1:]
        # A variable usually holds one array, but it may hold a pytree, whose keys are then kept.
        for inner_keys, _ in jax.tree.leaves_with_path(variable):
            is_one_array = all(map(_is_value_attribute, inner_keys))
            paths.append(trees.dotted(keys if is_one_array else (*keys, *inner_keys)))
    return paths


def _is_value_attribute(key: object) -> bool:
    return getattr(key, "name", None) in ("value", "raw_value")


def _run_parameter_hooks(step: Site, tree: PyTree, hooks: list[Hook], trained: PyTree) -> PyTree:
    """The gradients in `tree`, after the parameter gradient hooks.

    `trained` has the parameters and the optimizer's state, which differ across an ensemble.
    """
    grads, treedef = jax.tree.flatten(tree)
    paths = _paths(tree)
    sites = [_ParameterGradient(path, grad, step) for path, grad in zip(paths, grads, strict=True)]
    matches = [(match, i) for i, site in enumerate(sites) for match in dispatch(site, PARAM_GRAD)]

    def hook_order(indexed_match: tuple[Match, int]) -> tuple[bool, int]:
        match, _ = indexed_match
        return match.hook.order

    # Each hook runs on all its parameters before the next hook begins.
    prepared = {}
    for match, i in sorted(matches, key=hook_order):
        if match.hook not in prepared:
            prepared[match.hook] = match.hook.runner.prepare(match, jax.tree.leaves(trained))
        result = run_prepared(match, prepared[match.hook], grads[i])
        if result is not None:
            grads[i] = check_array(result, jax.typeof(grads[i]), str(match))
    diagnostics.report_misses(hooks, sites, "parameter")
    return jax.tree.unflatten(treedef, grads)


def _run_step_hook(match: Match, updates: PyTree, state: PyTree, params: PyTree) -> PyTree:
    """`updates` after one step hook. For a pre-hook they are the gradients."""
    result = run(match, updates, state, params)
    if result is None:
        return updates
    structure: object = jax.tree.structure(result)
    if structure != jax.tree.structure(updates):
        name = match.hook.kind.parameters[0]
        raise HookError(
            f"{match.hook.name} returned {structure}, but expected the structure of "
            f"`{name}`. Return new {name} alone, as from jax.tree.map, or None to keep them."
        )
    old_leaves = jax.tree.leaves(updates)
    new_leaves = jax.tree.leaves(result)
    for path, old, new in zip(_paths(updates), old_leaves, new_leaves, strict=True):
        if trees.is_array(old):
            check_array(new, jax.typeof(old), f"{match.hook.name} on {path!r}")
    return result


def hooked(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """A transformation like `tx`, whose `update` runs the hooks."""
    identity = object()

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        view = registry.consult(is_call=True)
        step = Site("", identity)
        parameter_hooks = [hook for hook in view.unpinned if hook.kind is PARAM_GRAD]
        if parameter_hooks:
            updates = _run_parameter_hooks(step, updates, parameter_hooks, (params, state))
        for match in dispatch(step, STEP_PRE):
            updates = _run_step_hook(match, updates, state, params)
        updates, state = tx.update(updates, state, params, **extra_args)
        # As in PyTorch, the global post-hooks run after those of this optimizer.
        post_hooks = sorted(dispatch(step, STEP_POST), key=lambda m: m.hook.target.is_global)
        for match in post_hooks:
            updates = _run_step_hook(match, updates, state, params)
        return updates, state

    # A transformation is only a tuple of two functions, which may be copied into another tuple.
    # So the object by which hooks recognise this optimizer is kept on the function.
    vars(update)["jhooks_identity"] = identity
    return optax.GradientTransformationExtraArgs(tx.init, update)
