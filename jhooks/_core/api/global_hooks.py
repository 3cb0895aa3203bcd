"""Hooks on the calls of every module."""

from typing import Any, Literal, Unpack, overload

from jhooks._core.api import protocols
from jhooks._core.api.module_hooks import Host, Options, StatefulOptions, deprecated
from jhooks._core.api.protocols import InitialState, Reduce, S
from jhooks._core.api.registering import with_runner
from jhooks._core.registration import targets
from jhooks._core.registration.handle import RemovableHandle
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.targets import Method
from jhooks._core.selectors.selector import Selector
from jhooks._jax.types import Kwargs


def _on_calls(
    kind: Kind,
    fn: Any,
    method: Method,
    state: InitialState,
    host: Host,
    reduce: Reduce,
    **options: Any,
) -> RemovableHandle:
    selector, method = targets.with_method(Selector.parse(), targets.checked_method(method))
    hook = Hook(kind, fn, targets.every_module(), selector, method, **options)
    return RemovableHandle(with_runner(hook, host, reduce, state))


@overload
def register_module_forward_pre_hook(
    hook: protocols.ForwardPreHook, *,
    with_kwargs: Literal[False] = ..., state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_forward_pre_hook(
    hook: protocols.ForwardPreHookWithKwargs, *,
    with_kwargs: Literal[True], state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_forward_pre_hook(
    hook: protocols.StatefulForwardPreHook[S], *,
    with_kwargs: Literal[False] = ..., state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_forward_pre_hook(
    hook: protocols.StatefulForwardPreHookWithKwargs[S], *,
    with_kwargs: Literal[True], state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_module_forward_pre_hook(
    hook: Any,
    *,
    method: Method = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """`register_forward_pre_hook` for every module. Global hooks run before all others."""
    options: Kwargs = {
        "prepend": prepend,
        "with_kwargs": with_kwargs,
        "host": host,
        "reduce": reduce,
    }
    return _on_calls(Kind.FORWARD_PRE, hook, method, state, **options)


@overload
def register_module_forward_hook(
    hook: protocols.ForwardHook, *,
    always_call: bool = ..., with_kwargs: Literal[False] = ..., state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_forward_hook(
    hook: protocols.ForwardHookWithKwargs, *,
    always_call: bool = ..., with_kwargs: Literal[True], state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_forward_hook(
    hook: protocols.StatefulForwardHook[S], *,
    always_call: bool = ..., with_kwargs: Literal[False] = ..., state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_forward_hook(
    hook: protocols.StatefulForwardHookWithKwargs[S], *,
    always_call: bool = ..., with_kwargs: Literal[True], state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_module_forward_hook(
    hook: Any,
    *,
    method: Method = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    always_call: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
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
    options: Kwargs = {"prepend": prepend, "with_kwargs": with_kwargs, "always_call": always_call}
    return _on_calls(Kind.FORWARD, hook, method, state, host=host, reduce=reduce, **options)


@overload
def register_module_full_backward_pre_hook(
    hook: protocols.BackwardPreHook, *,
    state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_full_backward_pre_hook(
    hook: protocols.StatefulBackwardPreHook[S], *,
    state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_module_full_backward_pre_hook(
    hook: Any,
    *,
    method: Method = "__call__",
    prepend: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """`register_full_backward_pre_hook` for every module. Global hooks run before all others."""
    return _on_calls(
        Kind.BACKWARD_PRE, hook, method, state, prepend=prepend, host=host, reduce=reduce
    )


@overload
def register_module_full_backward_hook(
    hook: protocols.BackwardHook, *,
    state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_module_full_backward_hook(
    hook: protocols.StatefulBackwardHook[S], *,
    state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_module_full_backward_hook(
    hook: Any,
    *,
    method: Method = "__call__",
    prepend: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """`register_full_backward_hook` for every module. Global hooks run before all others."""
    return _on_calls(Kind.BACKWARD, hook, method, state, prepend=prepend, host=host, reduce=reduce)


register_module_backward_hook = deprecated(
    "register_module_backward_hook", register_module_full_backward_hook
)
