"""Hooks around an Optax update."""

from typing import Any, Literal, Protocol, TypeAlias, overload

import optax

from jhooks._core import At, Hook, RemovableHandle, Selector
from jhooks._core.api import protocols
from jhooks._core.api.protocols import InitialState, Reduce, S
from jhooks._core.api.registering import with_runner
from jhooks._hooks.optimizer.optimizer_steps import (
    EVERY_OPTIMIZER,
    PARAM_GRAD,
    STEP_POST,
    STEP_PRE,
    hooked,
    target,
)
from jhooks._jax import HookError

Optimizer: TypeAlias = optax.GradientTransformation


class StepHook(Protocol):
    def __call__(self, updates: Any, state: Any, params: Any, /) -> object: ...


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
    is_plain = isinstance(tx, optax.GradientTransformation)  # `optax.MultiSteps` is not.
    return hooked(optax.with_extra_args_support(tx) if is_plain else tx)


@overload
def register_param_grad_hook(
    optimizer: Optimizer, hook: protocols.GradHook, *, at: At = ...,
    host: bool | None = ..., reduce: Reduce = ..., state: None = ...,
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_param_grad_hook(
    optimizer: Optimizer, hook: protocols.StatefulGradHook[S], *, at: At = ...,
    host: Literal[False] | None = ..., state: InitialState,
) -> RemovableHandle: ...  # fmt: skip
def register_param_grad_hook(
    optimizer: Optimizer,
    hook: Any,
    *,
    at: At = "**",
    host: bool | None = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(grad)` on the gradient of each matching parameter, before the step hooks.

    Args:
        optimizer: The result of `hooked_optimizer`.
        hook: Returns a gradient like the one it is given, or None to keep it.
        at: A path or glob of parameters (`"fc.kernel"`) or of modules above them (`"fc"`), a
            predicate `(path, grad)`, or a list of these.
        host: As for `register_forward_hook`, and so are `reduce` and `state`.
    """
    selector = Selector.parse("**" if at is None else at)
    record = Hook(PARAM_GRAD, hook, target(optimizer), selector)
    return RemovableHandle(with_runner(record, host, reduce, state))


def register_step_pre_hook(
    optimizer: Optimizer,
    hook: StepHook,
    *,
    host: bool | None = None,
    reduce: Reduce = None,
) -> RemovableHandle:
    """Calls `hook(grads, state, params)` before each update. It may return new `grads`."""
    return RemovableHandle(with_runner(Hook(STEP_PRE, hook, target(optimizer)), host, reduce))


def register_step_post_hook(
    optimizer: Optimizer,
    hook: StepHook,
    *,
    host: bool | None = None,
    reduce: Reduce = None,
) -> RemovableHandle:
    """Calls `hook(updates, state, params)` after each update. It may return new `updates`.

    `state` is the new state, and `params` are those to which the updates will be applied.
    """
    return RemovableHandle(with_runner(Hook(STEP_POST, hook, target(optimizer)), host, reduce))


def register_optimizer_step_pre_hook(
    hook: StepHook,
    *,
    host: bool | None = None,
    reduce: Reduce = None,
) -> RemovableHandle:
    """`register_step_pre_hook` for every hooked optimizer. It runs before their own."""
    return RemovableHandle(with_runner(Hook(STEP_PRE, hook, EVERY_OPTIMIZER), host, reduce))


def register_optimizer_step_post_hook(
    hook: StepHook,
    *,
    host: bool | None = None,
    reduce: Reduce = None,
) -> RemovableHandle:
    """`register_step_post_hook` for every hooked optimizer. It runs after their own."""
    return RemovableHandle(with_runner(Hook(STEP_POST, hook, EVERY_OPTIMIZER), host, reduce))
