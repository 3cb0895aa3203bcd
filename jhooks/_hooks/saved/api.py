"""The public function for saved-tensor hooks."""

from collections.abc import Callable
from typing import Any

import jax

from jhooks._core import At, RemovableHandle
from jhooks._core.api.registering import register
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration.targets import Method, checked_method
from jhooks._hooks.saved.attaching import SAVED_TENSORS
from jhooks._jax import HookError, accepts, describe


def register_saved_tensors_hooks(
    target: ModuleOrClass,
    pack: Callable[[jax.Array], Any],
    unpack: Callable[[Any], Any],
    *,
    at: At = None,
    method: Method = "__call__",
) -> RemovableHandle:
    """The selected calls keep `pack(x)` for the backward pass, in place of each array `x`.

    The backward pass uses `unpack` of that. The forward values stay the same, and without a
    gradient neither function runs. Where several pairs select a call or those around it, the
    innermost applies, and of those the latest. Under `jax.jit` both functions are traced.

    Args:
        target: As for `register_forward_hook`, and so are `at` and `method`.
        pack: Takes a floating-point array, and returns a pytree of all that `unpack` needs. Leaves
            that are no arrays, such as a dtype, are static. It is not given parameters, nor their
            casts and slices.
        unpack: Takes that pytree, and returns an array of the original shape and dtype.

    Example:
        >>> model = nnx.Sequential(jnp.sin)
        >>> pack = lambda x: (x.astype(jnp.bfloat16), x.dtype)
        >>> unpack = lambda packed: packed[0].astype(packed[1])
        >>> with jhooks.register_saved_tensors_hooks(model, pack, unpack):
        ...     _, pullback = jax.vjp(model, jnp.ones(8))
        >>> [x.dtype.name for x in jax.tree.leaves(pullback)]
        ['bfloat16']
    """
    for name, fn, argument in (("pack", pack, "an array"), ("unpack", unpack, "what `pack` gave")):
        if not (callable(fn) and accepts(fn, 1)):
            given = describe(fn) if callable(fn) else repr(fn)
            raise HookError(
                f"`{name}` must be a function of one argument, {argument}: not {given}."
            )

    def functions() -> tuple[Any, Any]:
        return pack, unpack

    return register(SAVED_TENSORS, target, functions, at, checked_method(method))
