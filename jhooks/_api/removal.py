"""Removes many hooks at once."""

from typing import Any

from jhooks._core.registration import targets
from jhooks._core.registration.handle import remove_where
from jhooks._hooks.optimizer import optimizer_steps


def remove_all_hooks(target: Any = None) -> None:
    """Removes every hook, or those registered on `target`, and flushes the host hooks among them.

    `target` is a model, a module class or a hooked optimizer. Hooks that merely reach it, such as
    global ones or those on its class, stay.

    Example:
        >>> first, second = nnx.Sequential(), nnx.Sequential()
        >>> for model in (first, second):
        ...     _ = jhooks.register_forward_hook(model, lambda module, args, out: out + 1)
        >>> jhooks.remove_all_hooks(first)
        >>> first(0), second(0)
        (0, 1)
    """
    if target is None:
        remove_where(lambda hook: True)
    elif optimizer_steps.is_optimizer(target):
        identity = optimizer_steps.target(target).given()
        remove_where(lambda hook: hook.target.given() is identity)
    else:
        is_meant = targets.registered_on(target)
        remove_where(lambda hook: is_meant(hook.target))
