"""Removes many hooks at once."""

from typing import Any

from jhooks._adapters import optax, targets
from jhooks._core import diagnostics
from jhooks._core.handle import remove_where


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
        diagnostics.compiles.clear()
        remove_where(lambda hook: True)
    elif optax.is_optimizer(target):
        identity = optax.target(target).given()
        remove_where(lambda hook: hook.target.given() is identity)
    else:
        is_meant = targets.recogniser(target)
        remove_where(lambda hook: is_meant(hook.target))
