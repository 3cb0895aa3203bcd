"""The public functions for wrappers and remat."""

from collections.abc import Callable
from typing import Any, Protocol

from jhooks._core import At, RemovableHandle
from jhooks._core.api.registering import register
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration.targets import Method, checked_method
from jhooks._hooks.wrappers.wrapping import REMAT, WRAPPER
from jhooks._jax import HookError


class ForwardWrapper(Protocol):
    def __call__(self, module: Any, forward: Any, args: Any, kwargs: Any, /) -> object: ...


def register_forward_wrapper(
    target: ModuleOrClass,
    hook: ForwardWrapper,
    *,
    at: At = None,
    method: Method = "__call__",
    prepend: bool = False,
) -> RemovableHandle:
    """Calls `hook(module, forward, args, kwargs)` in place of each selected call.

    The hook returns the output. `forward(*args, **kwargs)` runs the method or function without
    this call's hooks, and may be called never, once or many times. Wrappers run between the
    pre-hooks and the forward hooks, the first outermost. In Linen they run in `init` too, and may
    create parameters and submodules. The options are those of `register_forward_hook`.

    Example:
        >>> model = nnx.Sequential(jnp.square)
        >>> twice = lambda module, forward, args, kwargs: forward(forward(*args))
        >>> with jhooks.register_forward_wrapper(model, twice):
        ...     float(jax.jit(lambda x: model(x))(3.0))
        81.0
    """
    return register(WRAPPER, target, hook, at, checked_method(method), prepend=prepend)


def remat(
    target: ModuleOrClass,
    *,
    at: At = None,
    policy: Callable[..., Any] | None = None,
    method: Method = "__call__",
) -> RemovableHandle:
    """Until the handle is removed, the selected calls are recomputed in the backward pass.

    It is `jax.checkpoint` around each: the values, gradients, random draws and state updates stay
    the same, and fewer activations are kept. Arguments that are not traced stay static.

    Args:
        target: As for `register_forward_hook`, and so are `at` and `method`.
        policy: What may be kept, as in `jax.checkpoint_policies`. By default, only the inputs.

    Example:
        >>> model = nnx.Sequential(jnp.sin, jnp.sin, jnp.sin)
        >>> kept = lambda: len(jax.tree.leaves(jax.vjp(model, jnp.ones(8))[1]))
        >>> with jhooks.remat(model):
        ...     print(kept())
        1
        >>> kept()
        3
    """
    if not (policy is None or callable(policy)):
        raise HookError(f"`policy` must be one of jax.checkpoint_policies, but got {policy!r}.")

    def checkpoint() -> Any:
        return policy

    return register(REMAT, target, checkpoint, at, checked_method(method))
