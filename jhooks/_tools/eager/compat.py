"""The private names of JAX that `eager` needs."""

from typing import Any

from jhooks._jax.features import Feature

EAGER = Feature("eager")
EAGER.needs("jaxlib._jax:ArrayImpl.clone")


def alias(x: Any) -> Any:
    """Another array object for the buffers of `x`. JAX does not document `clone`."""
    return x.clone()
