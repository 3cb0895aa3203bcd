"""Places small arrays of ours among a user's sharded ones."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jhooks._jax import compat, trees

_NO_MESH = jax.sharding.Mesh(np.empty((), object), ())


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Leaves the current mesh, which `jax.set_mesh` refuses to do inside a transform."""
    with compat.use_mesh.get()(_NO_MESH), jax.sharding.use_abstract_mesh(_NO_MESH.abstract_mesh):
        yield


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def replicated_like(shardings: Iterable[object]) -> jax.NamedSharding | None:
    """Replication over the devices of the first of `shardings` that has a mesh of devices."""
    for sharding in shardings:
        if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            return jax.NamedSharding(sharding.mesh, jax.P())
    return None


def beside(arrays: Sequence[Any], others: Iterable[object]) -> list[Any]:
    """`arrays`, on the devices of `others`, so that an eager operation can take both."""
    shardings = [x.sharding for x in others if isinstance(x, jax.Array) and x.committed]
    if not shardings:
        return list(arrays)
    return jax.device_put(list(arrays), replicated_like(shardings) or shardings[0])


def copy(x: Any) -> jax.Array:
    """An array that no one else can donate or change, on the devices of `x`, with no compile."""
    if not isinstance(x, jax.Array):
        x = jax.device_put(x)  # This may share the memory of a NumPy array.
    return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)


def whole(x: Any, axes: int | None = None) -> Any:
    """`x`, with no explicit sharding along its first `axes` axes. By default, along any."""
    x = trees.summed(x)
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[:axes]):
        return x
    rest = () if axes is None else (None,) * axes + tuple(sharding.spec[axes:])
    return jax.reshard(x, jax.NamedSharding(sharding.mesh, jax.P(*rest)))


def on_mesh_of(x: Any, aval: Any) -> Any:
    """`x`, which is not sharded, with the explicit mesh of the type `aval`, if that has one."""
    mesh = aval.sharding.mesh
    if not mesh.explicit_axes or mesh == jax.typeof(x).sharding.mesh:
        return x
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P()))


def typed_like(x: jax.Array, like: Any) -> jax.Array:
    """`x`, with the shape of `like` and any explicit sharding, for a program that was traced so."""
    x = x.reshape(like.shape)
    sharding = jax.typeof(like).sharding
    if sharding.mesh.explicit_axes and sharding != jax.typeof(x).sharding:
        return jax.device_put(x, like.sharding)
    return x
