"""Hooks on every module: on its calls, and on its construction."""

from collections.abc import Callable
from typing import Any

from jhooks._api.module_hooks import warn_of_backward_hook
from jhooks._core.handle import RemovableHandle
from jhooks._core.hook import Hook, Kind, Target
from jhooks._core.selector import Selector
from jhooks._flax import targets


def _on_calls(kind: Kind, fn: Callable[..., Any], method: str, **options: Any) -> RemovableHandle:
    targets.check_method_name(method)
    return RemovableHandle(Hook(kind, fn, Target(), Selector(None), method, **options))


def register_module_forward_pre_hook(
    hook: Callable[..., Any],
    *,
    method: str = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """`register_forward_pre_hook` for every module. Global hooks run before all others."""
    options = {"prepend": prepend, "with_kwargs": with_kwargs, "host": host}
    return _on_calls(Kind.FORWARD_PRE, hook, method, **options)


def register_module_forward_hook(
    hook: Callable[..., Any],
    *,
    method: str = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    always_call: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """`register_forward_hook` for every module. Global hooks run before all others.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> show = lambda module, args, out: print(type(module).__name__, out.shape)
        >>> with jhooks.register_module_forward_hook(show):
        ...     _ = model(jnp.ones(2))
        Linear (3,)
        Sequential (3,)
    """
    options = {"prepend": prepend, "with_kwargs": with_kwargs, "always_call": always_call}
    return _on_calls(Kind.FORWARD, hook, method, host=host, **options)


def register_module_full_backward_pre_hook(
    hook: Callable[..., Any],
    *,
    method: str = "__call__",
    prepend: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """`register_full_backward_pre_hook` for every module. Global hooks run before all others."""
    return _on_calls(Kind.BACKWARD_PRE, hook, method, prepend=prepend, host=host)


def register_module_full_backward_hook(
    hook: Callable[..., Any],
    *,
    method: str = "__call__",
    prepend: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """`register_full_backward_hook` for every module. Global hooks run before all others."""
    return _on_calls(Kind.BACKWARD, hook, method, prepend=prepend, host=host)


def register_module_backward_hook(
    hook: Callable[..., Any],
    *,
    method: str = "__call__",
    prepend: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """Deprecated, as in PyTorch: `register_module_full_backward_hook`, with a `FutureWarning`."""
    warn_of_backward_hook("register_module_backward_hook")
    return _on_calls(Kind.BACKWARD, hook, method, prepend=prepend, host=host)


def _on_construction(kind: Kind, fn: Callable[[Any, str, Any], Any]) -> RemovableHandle:
    hook = Hook(kind, fn, Target(), Selector(None))
    hook.expects_calls = False
    return RemovableHandle(hook)


def register_module_parameter_registration_hook(
    hook: Callable[[Any, str, Any], Any],
) -> RemovableHandle:
    """Calls `hook(module, name, param)` for each parameter that NNX assigns or Linen initialises.

    `param` is an `nnx.Param`, or for Linen an array. The hook may return an array to take its
    place, or for NNX another variable.

    Example:
        >>> ones = lambda module, name, param: jnp.ones_like(param) if name == "bias" else None
        >>> with jhooks.register_module_parameter_registration_hook(ones):
        ...     layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> layer.bias[...].tolist()
        [1.0, 1.0]
    """
    return _on_construction(Kind.PARAMETER, hook)


def register_module_buffer_registration_hook(
    hook: Callable[[Any, str, Any], Any],
) -> RemovableHandle:
    """Like the parameter registration hook, for all other variables, such as batch statistics."""
    return _on_construction(Kind.BUFFER, hook)


def register_module_module_registration_hook(
    hook: Callable[[Any, str, Any], Any],
) -> RemovableHandle:
    """Calls `hook(module, name, submodule)` for each submodule that NNX assigns or Linen binds.

    The hook may return a module to take its place. Linen builds its submodules anew in each
    `apply`, so there a replacement made in `init` lasts as long as the hook stays registered.
    """
    return _on_construction(Kind.SUBMODULE, hook)
