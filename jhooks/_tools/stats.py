"""A summary of an array, for watching training."""

import jax
import jax.numpy as jnp


def stats(x: jax.Array) -> dict[str, jax.Array]:
    """Summarises an array in float32. Pass it to `capture` as `reduce`.

    The entries are `mean`, `std`, `absmax` (the largest magnitude), `zeros` (their share) and
    `nonfinite` (their count, an integer). A complex array is summarised by its magnitudes.

    Example:
        >>> summary = jhooks.stats(jnp.array([0.0, -4.0]))
        >>> {name: float(value) for name, value in summary.items()}
        {'mean': -2.0, 'std': 2.0, 'absmax': 4.0, 'zeros': 0.5, 'nonfinite': 0.0}
    """
    x = jnp.abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
    single = x.astype(jnp.float32)
    return {
        "mean": single.mean(),
        "std": single.std(),
        "absmax": jnp.abs(single).max(initial=0),
        "zeros": (x == 0).mean(dtype=jnp.float32),
        "nonfinite": (~jnp.isfinite(x)).sum(dtype=jnp.int32),
    }
