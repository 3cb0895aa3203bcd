"""Summaries of an array, for watching training."""

from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jhooks._jax import HookError


class Histogram(NamedTuple):
    """The result of `histogram`. A watch keeps it as one entry.

    Attributes:
        counts: How many values fall in each bin.
        edges: The edges of the bins, of which there is one more than there are bins.
    """

    counts: Any
    edges: Any


Histogram.__module__ = "jhooks"  # A pickle of captured values then names no private module.


def _real_array(x: Any) -> jax.Array:
    if x is None or isinstance(x, str | dict):
        raise HookError(f"`x` must be one array, not {type(x).__name__}. Use jax.tree.map.")
    return jnp.abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)


def stats(x: jax.Array) -> dict[str, jax.Array]:
    """Summarises an array in float32. Pass it to `capture` or `watch` as `reduce`.

    The entries are `mean`, `std`, `absmax` (the largest magnitude), `zeros` (their share) and
    `nonfinite` (their count, an integer). A complex array is summarised by its magnitudes.

    Example:
        >>> summary = jhooks.stats(jnp.array([0.0, -4.0]))
        >>> {name: float(value) for name, value in summary.items()}
        {'mean': -2.0, 'std': 2.0, 'absmax': 4.0, 'zeros': 0.5, 'nonfinite': 0.0}
    """
    x = _real_array(x)
    as_float32 = x.astype(jnp.float32)
    return {
        "mean": as_float32.mean(),
        "std": as_float32.std(),
        "absmax": jnp.abs(as_float32).max(initial=0),
        # These two read `x` itself, because the cast may underflow to zero or overflow to Inf.
        "zeros": (x == 0).mean(dtype=jnp.float32),
        "nonfinite": (~jnp.isfinite(x)).sum(dtype=jnp.int32),
    }


def histogram(x: jax.Array, bins: int = 64) -> Histogram:
    """Counts the values of an array in equal bins, as NumPy's does. Pass it as `reduce`.

    The `bins + 1` edges are float32, and span the finite values. NaN and Inf are not counted.

    Example:
        >>> counts, edges = jhooks.histogram(jnp.array([0.0, 1.0, 4.0, jnp.nan]), bins=2)
        >>> counts.tolist(), edges.tolist()
        ([2, 1], [0.0, 2.0, 4.0])
    """
    if not isinstance(bins, Integral) or isinstance(bins, bool) or bins < 1:
        raise HookError(f"`bins` must be a positive integer, not {bins!r}.")
    x = jax.lax.stop_gradient(_real_array(x).astype(jnp.float32))
    is_finite = jnp.isfinite(x)
    low = jnp.where(is_finite, x, jnp.inf).min(initial=jnp.inf)
    high = jnp.where(is_finite, x, -jnp.inf).max(initial=-jnp.inf)
    # As in NumPy, no values span 0 to 1, and equal values get a range of width 1.
    is_empty = low > high
    margin = jnp.where(low == high, 0.5, 0)
    low = jnp.where(is_empty, 0, low - margin)
    high = jnp.where(is_empty, 1, high + margin)
    # In a range of a few floats, rounding could put the edges out of order.
    edges = jnp.clip(jax.lax.cummax(jnp.linspace(low, high, bins + 1)), low, high)

    # One sum for each edge needs no memory, and works on an array of any sharding. A scatter, as in
    # `jnp.histogram`, has to flatten the array, and counts in floats.
    def count_from(edge: jax.Array) -> jax.Array:
        return (is_finite & (x >= edge)).sum(dtype=jnp.int32)

    at_least = jax.lax.map(count_from, edges[:-1])
    return Histogram(at_least - jnp.pad(at_least[1:], (0, 1)), edges)
