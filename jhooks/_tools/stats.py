"""A summary of an array, for watching training."""

import jax
import jax.numpy as jnp

from jhooks._jax import HookError


def stats(x: jax.Array) -> dict[str, jax.Array]:
    """Summarises an array in float32. Pass it to `capture` as `reduce`.

    The entries are `mean`, `std`, `absmax` (the largest magnitude), `zeros` (their share) and
    `nonfinite` (their count, an integer). A complex array is summarised by its magnitudes.

    Example:
        >>> summary = jhooks.stats(jnp.array([0.0, -4.0]))
        >>> {name: float(value) for name, value in summary.items()}
        {'mean': -2.0, 'std': 2.0, 'absmax': 4.0, 'zeros': 0.5, 'nonfinite': 0.0}
    """
    if x is None or isinstance(x, str | dict):
        raise HookError(f"`x` must be one array, not {type(x).__name__}. Use jax.tree.map.")
    x = jnp.abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
    as_float32 = x.astype(jnp.float32)
    return {
        "mean": as_float32.mean(),
        "std": as_float32.std(),
        "absmax": jnp.abs(as_float32).max(initial=0),
        # These two read `x` itself, because the cast may underflow to zero or overflow to Inf.
        "zeros": (x == 0).mean(dtype=jnp.float32),
        "nonfinite": (~jnp.isfinite(x)).sum(dtype=jnp.int32),
    }
