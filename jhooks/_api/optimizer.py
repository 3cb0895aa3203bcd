"""Hooks around an Optax update."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jhooks._core import gradients, invoke, registry
from jhooks._core.handle import RemovableHandle
from jhooks._core.hook import Hook, Kind, Match, Target
from jhooks._core.selector import At, Selector
from jhooks._core.view import View
from jhooks._jax import trees
from jhooks._jax.errors import HookError, warn


class _Optimizers(Target):
    cls = None
    why_unmatched = "Only the result of hooked_optimizer(tx) fires it: make the update with that."

    def __init__(self, identity: object | None) -> None:
        self.identity = identity
        self.is_global = identity is None
        self.label = "every optimizer" if identity is None else "an optimizer"


def _target(optimizer: Any) -> _Optimizers:
    identity = getattr(getattr(optimizer, "update", None), "_jhooks_identity", None)
    if identity is None:
        fix = "Pass its `.tx`, which must be one" if hasattr(optimizer, "tx") else "Wrap it first"
        raise HookError(
            f"Expected the result of jhooks.hooked_optimizer(tx), but got "
            f"{type(optimizer).__name__}. {fix}."
        )
    return _Optimizers(identity)


def _hooks(view: View, kind: Kind, identity: object) -> list[Hook]:
    return [h for h in view.of_kind(kind) if getattr(h.target, "identity") in (None, identity)]  # noqa: B009


def _paths(keypath: Any) -> list[str]:
    """A parameter's path, then those of the modules above it."""
    keys = list(keypath)
    while keys and getattr(keys[-1], "name", None) in ("value", "raw_value"):  # A variable or box.
        keys.pop()
    if keys and getattr(keys[0], "key", None) == "params":
        keys.pop(0)
    return [trees.dotted(keys[:n]) for n in range(len(keys), -1, -1)]


def _run_on_parameters(hook: Hook, grads: Any) -> Any:
    seen = []

    def run(keypath: Any, grad: Any) -> Any:
        path, *above = _paths(keypath)
        seen.append(path)
        if not (hook.selector(path, grad) | any(map(hook.selector.matches_name, above))):
            return grad
        hook.matched = True
        match = Match(hook, path, path)
        result = invoke.invoke(match, grad)
        return (
            grad if result is None else gradients.check_array(result, jax.typeof(grad), str(match))
        )

    grads = jax.tree.map_with_path(run, grads)
    if hook.selector.misses() and not hook.warned_unmatched:
        hook.warned_unmatched, hook.selector.seen = True, seen
        warn(f"{hook.name} does not fire: {hook.selector.explain_miss('parameter')}")
    return grads


def _run_on_step(hook: Hook, first: Any, state: Any, params: Any) -> Any:
    hook.matched = True
    result = invoke.invoke(Match(hook, "", ""), first, state, params)
    if result is None:
        return first
    structure: Any = jax.tree.structure(result)
    if structure != jax.tree.structure(first):
        name = hook.kind.parameters.partition(",")[0]
        raise HookError(
            f"{hook.name} returned {structure}, but expected the structure of "
            f"`{name}`. Return new {name} alone, as from jax.tree.map, or None to keep them."
        )
    for (keypath, old), new in zip(
        jax.tree.leaves_with_path(first), jax.tree.leaves(result), strict=True
    ):
        if trees.is_array(old):
            gradients.check_array(new, jax.typeof(old), f"{hook.name} on {_paths(keypath)[0]!r}")
    return result


def hooked_optimizer(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an Optax transformation so that hooks can be registered on its updates.

    Its state is `tx`'s own, and with no hooks so is its program. An update runs the parameter
    gradient hooks, the global and then the local pre-hooks, `tx`, and the local and then the
    global post-hooks.

    Example:
        >>> tx = jhooks.hooked_optimizer(optax.sgd(1.0))
        >>> params = grads = {"w": jnp.array(3.0)}
        >>> with jhooks.register_param_grad_hook(tx, lambda g: g.clip(-1, 1), at="w"):
        ...     updates, _ = jax.jit(tx.update)(grads, tx.init(params))
        >>> float(updates["w"])
        -1.0
    """
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise HookError(
            f"Expected an Optax transformation, such as optax.adam(1e-3), but got {tx!r}."
        )
    if isinstance(tx, optax.GradientTransformation):  # `optax.MultiSteps` is not, and takes them.
        tx = optax.with_extra_args_support(tx)
    identity = object()

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        view = registry.consult()
        for hook in _hooks(view, Kind.PARAM_GRAD, identity):
            updates = _run_on_parameters(hook, updates)
        for hook in _hooks(view, Kind.STEP_PRE, identity):
            updates = _run_on_step(hook, updates, state, params)
        updates, state = tx.update(updates, state, params, **extra_args)
        for hook in sorted(
            _hooks(view, Kind.STEP_POST, identity), key=lambda h: h.target.is_global
        ):
            updates = _run_on_step(hook, updates, state, params)
        return updates, state

    update._jhooks_identity = identity  # type: ignore[attr-defined]
    return optax.GradientTransformationExtraArgs(tx.init, update)


def register_param_grad_hook(
    optimizer: optax.GradientTransformation,
    hook: Callable[[Any], Any],
    *,
    at: At = "**",
    host: bool | None = None,
) -> RemovableHandle:
    """Calls `hook(grad)` on the gradient of each matching parameter, before the step hooks.

    Args:
        optimizer: The result of `hooked_optimizer`.
        hook: Returns a gradient like the one it is given, or None to keep it.
        at: A path or glob of parameters (`"fc.kernel"`) or of modules above them (`"fc"`), a
            predicate `(path, grad)`, or a list of these.
        host: As for `register_forward_hook`.
    """
    selector = Selector("**" if at is None else at)
    return RemovableHandle(Hook(Kind.PARAM_GRAD, hook, _target(optimizer), selector, host=host))


def _on_steps(kind: Kind, target: Target, fn: Any, host: bool | None) -> RemovableHandle:
    return RemovableHandle(Hook(kind, fn, target, Selector(None), host=host))


def register_step_pre_hook(
    optimizer: optax.GradientTransformation, hook: Callable[..., Any], *, host: bool | None = None
) -> RemovableHandle:
    """Calls `hook(grads, state, params)` before each update. It may return new `grads`."""
    return _on_steps(Kind.STEP_PRE, _target(optimizer), hook, host)


def register_step_post_hook(
    optimizer: optax.GradientTransformation, hook: Callable[..., Any], *, host: bool | None = None
) -> RemovableHandle:
    """Calls `hook(updates, state, params)` after each update. It may return new `updates`.

    `state` is the new state, and `params` are those to which the updates will be applied.
    """
    return _on_steps(Kind.STEP_POST, _target(optimizer), hook, host)


def register_optimizer_step_pre_hook(
    hook: Callable[..., Any], *, host: bool | None = None
) -> RemovableHandle:
    """`register_step_pre_hook` for every hooked optimizer. It runs before their own."""
    return _on_steps(Kind.STEP_PRE, _Optimizers(None), hook, host)


def register_optimizer_step_post_hook(
    hook: Callable[..., Any], *, host: bool | None = None
) -> RemovableHandle:
    """`register_step_post_hook` for every hooked optimizer. It runs after their own."""
    return _on_steps(Kind.STEP_POST, _Optimizers(None), hook, host)
