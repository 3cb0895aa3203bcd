"""Hooks on module calls."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar, Unpack, cast, overload

from jhooks._core.api import protocols
from jhooks._core.api.protocols import InitialState, Reduce, S
from jhooks._core.api.registering import register
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration.handle import RemovableHandle
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.targets import Method, checked_method
from jhooks._core.selectors.parts import At
from jhooks._jax import warn
from jhooks._jax.types import Kwargs

F = TypeVar("F", bound=Callable[..., RemovableHandle])
Host = bool | None


class Options(TypedDict, total=False):
    method: Method
    prepend: bool
    host: Host
    reduce: Reduce


class StatefulOptions(TypedDict, total=False):
    method: Method
    prepend: bool
    host: Literal[False] | None


def deprecated(name: str, full: F) -> F:
    @functools.wraps(full)
    def with_warning(*args: Any, **kwargs: Any) -> RemovableHandle:
        warn(f"{name} is deprecated, and behaves as {full.__name__}. Use that.", FutureWarning)
        return full(*args, **kwargs)

    with_warning.__name__ = with_warning.__qualname__ = name
    with_warning.__doc__ = f"Deprecated, as in PyTorch: `{full.__name__}`, with a `FutureWarning`."
    return cast(F, with_warning)


@overload
def register_forward_pre_hook(
    target: ModuleOrClass, hook: protocols.ForwardPreHook, *,
    at: At = ..., with_kwargs: Literal[False] = ..., state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_forward_pre_hook(
    target: ModuleOrClass, hook: protocols.ForwardPreHookWithKwargs, *,
    at: At = ..., with_kwargs: Literal[True], state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_forward_pre_hook(
    target: ModuleOrClass, hook: protocols.StatefulForwardPreHook[S], *,
    at: At = ..., with_kwargs: Literal[False] = ..., state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_forward_pre_hook(
    target: ModuleOrClass, hook: protocols.StatefulForwardPreHookWithKwargs[S], *,
    at: At = ..., with_kwargs: Literal[True], state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_forward_pre_hook(
    target: ModuleOrClass,
    hook: Any,
    *,
    at: At = None,
    method: Method = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(module, args)` before each call of the selected modules.

    The hook returns new arguments, or None to keep them. Anything but a tuple becomes the one
    argument. With `with_kwargs` it is `hook(module, args, kwargs)`, and returns `(args, kwargs)`
    or edits the dict in place. See `register_forward_hook` for the other options and for what
    happens under `jit`.

    Example:
        >>> model = nnx.Sequential(jnp.square)
        >>> with jhooks.register_forward_pre_hook(model, lambda module, args: args[0] + 1):
        ...     float(jax.jit(lambda x: model(x))(2.0))
        9.0
    """
    options: Kwargs = {
        "prepend": prepend,
        "with_kwargs": with_kwargs,
        "host": host,
        "reduce": reduce,
    }
    return register(Kind.FORWARD_PRE, target, hook, at, checked_method(method), state, **options)


@overload
def register_forward_hook(
    target: ModuleOrClass, hook: protocols.ForwardHook, *,
    at: At = ..., always_call: bool = ..., with_kwargs: Literal[False] = ..., state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_forward_hook(
    target: ModuleOrClass, hook: protocols.ForwardHookWithKwargs, *,
    at: At = ..., always_call: bool = ..., with_kwargs: Literal[True], state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_forward_hook(
    target: ModuleOrClass, hook: protocols.StatefulForwardHook[S], *,
    at: At = ..., always_call: bool = ..., with_kwargs: Literal[False] = ..., state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_forward_hook(
    target: ModuleOrClass, hook: protocols.StatefulForwardHookWithKwargs[S], *,
    at: At = ..., always_call: bool = ..., with_kwargs: Literal[True], state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_forward_hook(
    target: ModuleOrClass,
    hook: Any,
    *,
    at: At = None,
    method: Method = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    always_call: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(module, args, output)` after each call of the selected modules.

    Under `jax.jit` the body of `hook` runs while tracing, and the array operations it records run
    every step. Functions that are already compiled pick the hook up at their next call.

    Args:
        target: An NNX object, a Linen module (standing for all equal ones), or a module class.
        hook: Returns a new output, or None to keep it.
        at: Modules under the target: a dotted path, a glob, a module class, a predicate
            `(path, module)`, or a list of these. By default, the target itself. For the calls that
            modules make of a function, `"attn:softmax"` or `calls(fn)`.
        method: The method to hook, or a list of methods.
        prepend: Run before the hooks already there, though after global ones.
        with_kwargs: Call `hook(module, args, kwargs, output)`.
        always_call: Run even when the module or another hook raises. `output` may then be None.
        host: If True, run in Python at every execution, with NumPy arrays, and only observe. If
            False, do not warn when the traced hook keeps a tracer or changes nothing.
        reduce: With `host`, applied to each array on the device, so that only its result is copied.
        state: Gives the hook a memory at each path, which stays on the device. It is the initial
            state: a pytree of arrays, or a function that makes one from the shapes of the hook's
            arguments. The hook then takes its state last, and returns `(result, new_state)`. The
            handle's `state` reads and sets it.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> forward = nnx.jit(lambda model, x: model(x))
        >>> ones = lambda module, args, out: jnp.ones_like(out)
        >>> with jhooks.register_forward_hook(model, ones, at="layers.0"):
        ...     forward(model, jnp.zeros(2)).tolist()
        [1.0, 1.0, 1.0]
    """
    options: Kwargs = {"prepend": prepend, "with_kwargs": with_kwargs, "always_call": always_call}
    return register(
        Kind.FORWARD,
        target,
        hook,
        at,
        checked_method(method),
        state,
        host=host,
        reduce=reduce,
        **options,
    )


@overload
def register_full_backward_pre_hook(
    target: ModuleOrClass, hook: protocols.BackwardPreHook, *,
    at: At = ..., state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_full_backward_pre_hook(
    target: ModuleOrClass, hook: protocols.StatefulBackwardPreHook[S], *,
    at: At = ..., state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_full_backward_pre_hook(
    target: ModuleOrClass,
    hook: Any,
    *,
    at: At = None,
    method: Method = "__call__",
    prepend: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(module, grad_output)` when a gradient reaches a selected module's output.

    `grad_output` is a tuple. The hook returns one like it, or None to keep it, and so changes the
    gradients of the module's parameters too. The options are those of `register_forward_hook`.

    Example:
        >>> model = nnx.Sequential(jnp.square)
        >>> with jhooks.register_full_backward_pre_hook(model, lambda module, g: (-g[0],)):
        ...     float(jax.grad(model)(3.0))
        -6.0
    """
    options: Kwargs = {"prepend": prepend, "host": host, "reduce": reduce}
    return register(Kind.BACKWARD_PRE, target, hook, at, checked_method(method), state, **options)


@overload
def register_full_backward_hook(
    target: ModuleOrClass, hook: protocols.BackwardHook, *,
    at: At = ..., state: None = ...,
    **options: Unpack[Options],
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_full_backward_hook(
    target: ModuleOrClass, hook: protocols.StatefulBackwardHook[S], *,
    at: At = ..., state: InitialState,
    **options: Unpack[StatefulOptions],
) -> RemovableHandle: ...  # fmt: skip
def register_full_backward_hook(
    target: ModuleOrClass,
    hook: Any,
    *,
    at: At = None,
    method: Method = "__call__",
    prepend: bool = False,
    host: Host = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(module, grad_input, grad_output)` when a gradient has passed through a module.

    `grad_input` has one entry for each positional argument, all None if no input is being
    differentiated. The hook returns a tuple like it, or None to keep it. The module's own
    parameter gradients are not affected. The options are those of `register_forward_hook`.

    Example:
        >>> model = nnx.Sequential(jnp.square)
        >>> clip = lambda module, grad_input, grad_output: (grad_input[0].clip(-1, 1),)
        >>> with jhooks.register_full_backward_hook(model, clip):
        ...     float(jax.jit(jax.grad(model))(3.0))
        1.0
    """
    options: Kwargs = {"prepend": prepend, "host": host, "reduce": reduce}
    return register(Kind.BACKWARD, target, hook, at, checked_method(method), state, **options)


register_backward_hook = deprecated("register_backward_hook", register_full_backward_hook)
