"""Hooks on module calls."""

from collections.abc import Callable
from typing import Any

from jhooks._core.handle import RemovableHandle
from jhooks._core.hook import STATE_KINDS, Hook, Kind
from jhooks._core.selector import At
from jhooks._flax import targets
from jhooks._flax.targets import ModuleOrClass
from jhooks._jax.errors import HookError, warn


def register(
    kind: Kind, target: Any, fn: Callable[..., Any], at: At, method: str | None, **options: Any
) -> RemovableHandle:
    if kind not in STATE_KINDS:
        targets.check_method_name(method)
    selector = targets.selector(at)
    hook = Hook(kind, fn, targets.resolve(target, selector, method), selector, method, **options)
    if targets.is_nnx(target) and selector.misses():
        having = "" if method is None else f" that has the method {method!r}"
        miss = selector.explain_miss(f"module of {hook.target.label}{having}")
        raise HookError(f"{hook.name} cannot be registered: {miss}")
    hook.expects_calls = method is not None
    return RemovableHandle(hook)


def warn_of_backward_hook(name: str) -> None:
    full = name.replace("backward", "full_backward")
    warn(f"{name} is deprecated, and behaves as {full}. Use that.", FutureWarning)


def register_forward_pre_hook(
    target: ModuleOrClass,
    hook: Callable[..., Any],
    *,
    at: At = None,
    method: str = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """Calls `hook(module, args)` before each call of the selected modules.

    The hook returns new arguments, or None to keep them. Anything but a tuple becomes the one
    argument. With `with_kwargs` it is `hook(module, args, kwargs)` and returns `(args, kwargs)`.
    See `register_forward_hook` for the other options and for what happens under `jit`.

    Example:
        >>> model = nnx.Sequential(jnp.square)
        >>> with jhooks.register_forward_pre_hook(model, lambda module, args: args[0] + 1):
        ...     float(jax.jit(lambda x: model(x))(2.0))
        9.0
    """
    options = {"prepend": prepend, "with_kwargs": with_kwargs, "host": host}
    return register(Kind.FORWARD_PRE, target, hook, at, method, **options)


def register_forward_hook(
    target: ModuleOrClass,
    hook: Callable[..., Any],
    *,
    at: At = None,
    method: str = "__call__",
    prepend: bool = False,
    with_kwargs: bool = False,
    always_call: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """Calls `hook(module, args, output)` after each call of the selected modules.

    Under `jax.jit` the body of `hook` runs while tracing, and the array operations it records run
    every step. Functions that are already compiled pick the hook up at their next call.

    Args:
        target: An NNX object, a Linen module (standing for all equal ones), or a module class.
        hook: Returns a new output, or None to keep it.
        at: Modules under the target: a dotted path, a glob, a module class, a predicate
            `(path, module)`, or a list of these. By default, the target itself.
        method: The method to hook.
        prepend: Run before the hooks already there, though after global ones.
        with_kwargs: Call `hook(module, args, kwargs, output)`.
        always_call: Run even when the module or another hook raises.
        host: If True, run in Python at every execution, with NumPy arrays, and only observe. If
            False, do not warn when the traced hook keeps a tracer or changes nothing.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> forward = nnx.jit(lambda model, x: model(x))
        >>> ones = lambda module, args, out: jnp.ones_like(out)
        >>> with jhooks.register_forward_hook(model, ones, at="layers.0"):
        ...     forward(model, jnp.zeros(2)).tolist()
        [1.0, 1.0, 1.0]
    """
    options = {"prepend": prepend, "with_kwargs": with_kwargs, "always_call": always_call}
    return register(Kind.FORWARD, target, hook, at, method, host=host, **options)


def register_full_backward_pre_hook(
    target: ModuleOrClass,
    hook: Callable[..., Any],
    *,
    at: At = None,
    method: str = "__call__",
    prepend: bool = False,
    host: bool | None = None,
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
    return register(Kind.BACKWARD_PRE, target, hook, at, method, prepend=prepend, host=host)


def register_full_backward_hook(
    target: ModuleOrClass,
    hook: Callable[..., Any],
    *,
    at: At = None,
    method: str = "__call__",
    prepend: bool = False,
    host: bool | None = None,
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
    return register(Kind.BACKWARD, target, hook, at, method, prepend=prepend, host=host)


def register_backward_hook(
    target: ModuleOrClass,
    hook: Callable[..., Any],
    *,
    at: At = None,
    method: str = "__call__",
    prepend: bool = False,
    host: bool | None = None,
) -> RemovableHandle:
    """Deprecated, as in PyTorch: `register_full_backward_hook`, with a `FutureWarning`."""
    warn_of_backward_hook("register_backward_hook")
    return register(Kind.BACKWARD, target, hook, at, method, prepend=prepend, host=host)
