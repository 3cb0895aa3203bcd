"""Changes what happens between a call's input and its output."""

from collections.abc import Callable
from typing import Any

from jhooks._core import At, Hook, Kind, RemovableHandle, Selector
from jhooks._core.api.module_hooks import add, register
from jhooks._core.api.protocols import ForwardWrapper, ValueHook
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.registration.targets import Method, checked_method
from jhooks._jax import HookError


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
    return register(Kind.WRAPPER, target, hook, at, checked_method(method), prepend=prepend)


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

    return register(Kind.REMAT, target, checkpoint, at, checked_method(method))


def register_parametrization(
    target: ModuleOrClass, hook: ValueHook, *, at: At = "**"
) -> RemovableHandle:
    """Has the model compute with `hook(value)` in place of each selected parameter.

    The stored parameter never changes, and its gradient flows through the hook. Several hooks on
    one parameter compose in order. Each layer of a scanned stack is seen alone.

    Args:
        target: As for `register_forward_hook`.
        hook: Returns an array of the same shape, or None to keep the value.
        at: A path or glob of parameters (`"fc.kernel"`) or of modules above them (`"fc"`), a
            predicate `(path, value)`, or a list of these.

    Example:
        >>> model = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> mask = jnp.array([[1.0], [0.0]])
        >>> with jhooks.register_parametrization(model, lambda w: mask * w, at="kernel"):
        ...     model(jnp.array([3.0, 4.0])).tolist()
        [3.0]
    """
    selector = Selector.parse("**" if at is None else at)
    where = targets.library_of(target).parameter_target(target, selector)
    return add(Hook(Kind.PARAMETRIZATION, hook, where, selector), "parameter")
