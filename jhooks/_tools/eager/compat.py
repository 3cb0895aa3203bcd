"""The private names of JAX that `eager` needs."""

from typing import Any

import jax

from jhooks._jax.features import Feature

EAGER = Feature("eager")
EAGER.needs("jaxlib._jax:ArrayImpl.clone")


def alias(x: Any) -> Any:
    """Another array object for the buffers of `x`. JAX does not document `clone`."""
    if x.is_fully_addressable:
        return x.clone()
    # `clone` would copy the shards of the other processes too.
    shards = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards, dtype=x.dtype)
