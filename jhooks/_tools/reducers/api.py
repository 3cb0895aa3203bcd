"""Summaries of an array, for watching training."""

from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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


def _as_floats(x: jax.Array) -> jax.Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _mean_and_std(x: jax.Array, absmax: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Sums and squares neither overflow nor underflow once the largest value is near 1. A power of
    # two brings it there without rounding. Its inverse must be a normal number too.
    limits = jnp.finfo(x.dtype)
    largest = jnp.clip(jax.lax.stop_gradient(absmax), limits.tiny, 1 / limits.tiny)
    unit = jax.lax.reduce_precision(largest, exponent_bits=limits.nexp, mantissa_bits=0)
    scaled = x * (1 / unit)

    # The rounding of a first mean would pass for a spread, so it is measured and taken out.
    rough = scaled.mean()
    deviations = scaled - rough
    rest = deviations.mean()
    mean = jnp.where(jnp.isfinite(rough), rough + rest, rough)
    std = jnp.sqrt(jnp.maximum(jnp.square(deviations).mean() - jnp.square(rest), 0))
    return within(mean * unit, absmax), within(std * unit, absmax)


def within(x: jax.Array, absmax: jax.Array) -> jax.Array:
    """Rounding may take a mean or a spread past the largest value, and so to Inf."""
    return jnp.where(jnp.abs(x) > absmax, jnp.sign(x) * absmax, x)


def _zeros_and_nonfinite(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The share of the one, and the count of the other."""
    x = jnp.atleast_1d(x)
    flags = (x == 0).astype(jnp.int32), (~jnp.isfinite(x)).astype(jnp.int32)

    # Two sums would take four times as long on a CPU, where XLA writes out the flags for each.
    # Only a row is counted in integers, since a sharded batch may have more than 2**31 zeros.
    start = np.int32(0), np.int32(0)
    zeros, nonfinite = jax.lax.reduce(flags, start, _add_each, dimensions=[x.ndim - 1])
    return zeros.sum(dtype=jnp.float32) / float(x.size), nonfinite.sum(dtype=jnp.int32)


def _add_each(these: Any, those: Any) -> Any:
    return jax.tree.map(jnp.add, these, those)


def stats(x: jax.Array) -> dict[str, jax.Array]:
    """Summarises an array. Pass it to `capture` or `watch` as `reduce`.

    The entries are `mean`, `std`, `absmax` (the largest magnitude), `zeros` (their share) and
    `nonfinite` (their count, an integer). They are float32 unless JAX holds `x` as float64, and
    neither overflow nor underflow. A complex array is summarised by its magnitudes.

    Example:
        >>> summary = jhooks.stats(jnp.array([0.0, -4.0]))
        >>> {name: float(value) for name, value in summary.items()}
        {'mean': -2.0, 'std': 2.0, 'absmax': 4.0, 'zeros': 0.5, 'nonfinite': 0.0}
    """
    x = _real_array(x)
    floats = _as_floats(x)
    absmax = jnp.abs(floats).max(initial=0)
    mean, std = _mean_and_std(floats, absmax)
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize > 2:
        # Floats cannot tell large integers apart, but can their distances from the least.
        least = x.min(initial=x.dtype.type(jnp.iinfo(x.dtype).max))
        distances = (x - least).astype(f"uint{8 * x.dtype.itemsize}").astype(jnp.float32)
        std = distances.std()
    zeros, nonfinite = _zeros_and_nonfinite(x)
    return {"mean": mean, "std": std, "absmax": absmax, "zeros": zeros, "nonfinite": nonfinite}


def _widened(low: jax.Array, high: jax.Array, bins: int) -> tuple[jax.Array, jax.Array]:
    """The range, with room for that many different floats. It uses halves, lest it overflow."""
    limits = jnp.finfo(low.dtype)
    magnitude = jnp.maximum(jnp.abs(low), jnp.abs(high))
    least_half = jnp.maximum(magnitude * limits.eps, 2 * limits.tiny) * bins
    # As in NumPy, equal values get a range of width 1.
    least_half = jnp.where(low == high, jnp.maximum(least_half, 0.5), least_half)
    margin = jnp.maximum(least_half - (high / 2 - low / 2), 0)
    last_start = limits.max - 2 * least_half
    return (
        jnp.clip(low - margin, limits.min, last_start),
        jnp.clip(high + margin, -last_start, limits.max),
    )


def histogram(x: jax.Array, bins: int = 64) -> Histogram:
    """Counts the values of an array in equal bins, as NumPy's does. Pass it as `reduce`.

    The `bins + 1` edges increase, and span the finite values. They are float32 unless `x` is
    float64. NaN and Inf are not counted.

    Example:
        >>> counts, edges = jhooks.histogram(jnp.array([0.0, 1.0, 4.0, jnp.nan]), bins=2)
        >>> counts.tolist(), edges.tolist()
        ([2, 1], [0.0, 2.0, 4.0])
    """
    if not isinstance(bins, Integral) or isinstance(bins, bool) or bins < 1:
        raise HookError(f"`bins` must be a positive integer, not {bins!r}.")
    x = jax.lax.stop_gradient(_as_floats(_real_array(x)))
    is_finite = jnp.isfinite(x)
    low = jnp.where(is_finite, x, jnp.inf).min(initial=jnp.inf)
    high = jnp.where(is_finite, x, -jnp.inf).max(initial=-jnp.inf)
    is_empty = low > high  # As in NumPy, no values span 0 to 1.
    low, high = _widened(jnp.where(is_empty, 0, low), jnp.where(is_empty, 1, high), bins)
    half_step = (high / 2 - low / 2) / bins
    inner = 2 * (low / 2 + half_step * jnp.arange(1, bins, dtype=x.dtype))
    edges = jnp.concatenate([low[None], inner, high[None]])

    # One sum for each edge needs no memory, and works on an array of any sharding. A scatter, as in
    # `jnp.histogram`, has to flatten the array, and counts in floats.
    def count_from(edge: jax.Array) -> jax.Array:
        return (is_finite & (x >= edge)).sum(dtype=jnp.int32)

    at_least = jax.lax.map(count_from, edges[:-1])
    return Histogram(at_least - jnp.pad(at_least[1:], (0, 1)), edges)
