"""Tells a hook which layer of a scanned stack it is in."""

from typing import Any, TypeVar

from jhooks._core import stack
from jhooks._jax import emit, scans

F = TypeVar("F")


def scan_index() -> Any:
    """Inside a hook, the position of the innermost scan along its axis: the layer of a stack.

    It works in forward and backward hooks, under `nn.scan`, `nnx.scan` and `lax.scan`. It is a
    traced int32, so choose with `jnp.where`. In a host hook it is a concrete one.

    Example:
        >>> layer = nnx.Sequential(lambda x: x + 1)
        >>> stack = lambda x: jax.lax.scan(lambda x, _: (layer(x), None), x, length=3)[0]
        >>> steer = lambda module, args, out: jnp.where(jhooks.scan_index() == 1, 10 * out, out)
        >>> with jhooks.register_forward_hook(layer, steer):
        ...     float(jax.jit(stack)(0.0))
        21.0
    """
    now = stack.running("scan_index")
    if now.scan_indices is None:
        return scans.scan_index()
    return int(now.scan_indices[0]) if now.scan_indices else emit.no_scan()


def with_scan_index(fn: F) -> F:
    """Returns `fn`. `scan_index` works in any function, so wrapping one is optional."""
    return fn
