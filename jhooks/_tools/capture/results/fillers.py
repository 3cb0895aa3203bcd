"""Tells the real entries of a captured value from the fillers of calls that did not run."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Runs(NamedTuple):
    """What is known of the runs of one call under `cond` or `while_loop`.

    Attributes:
        counts: How often it ran.
        dropped: With `max_iterations`, how many of those runs were not kept.
        leading: With `max_iterations`, the leading axes of its values, which `counts` sums over.
    """

    counts: Any
    dropped: Any
    leading: tuple[int, ...] | None


def real_entries(runs: Runs, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """A mask over the leading axes of `arrays`. It is None if that cannot be told any more."""
    counts = np.asarray(runs.counts)
    leading = counts.shape if runs.dropped is None else runs.leading
    # The user may have mapped a function over the capture, and so changed its shapes.
    if leading is None or any(x.shape[: len(leading)] != leading for x in arrays):
        return None
    if runs.dropped is None:
        return counts > 0
    # Only the number of fillers is known. They are the last entries that look like one.
    filler_count = math.prod(leading) - int(np.sum(counts) - np.sum(runs.dropped))
    for float_filler in (np.nan, 0.0):  # The second is that of `jax.debug_nans`.
        looks = [_looks_like_filler(x, len(leading), float_filler) for x in arrays]
        candidates = np.flatnonzero(np.all(looks, axis=0))
        if len(candidates) >= filler_count:
            mask = np.ones(math.prod(leading), bool)
            mask[candidates[len(candidates) - filler_count :]] = False
            return mask.reshape(leading)
    return None


def _looks_like_filler(array: np.ndarray, leading_rank: int, float_filler: float) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jnp.integer):
        is_filler = array == jnp.iinfo(array.dtype).max
    elif jnp.issubdtype(array.dtype, jnp.inexact) and np.isnan(float_filler):
        is_filler = np.isnan(array)
    else:
        is_filler = array == 0
    return np.all(is_filler, axis=tuple(range(leading_rank, array.ndim)))
