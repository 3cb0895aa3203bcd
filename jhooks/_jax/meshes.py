"""Places small arrays of ours among a user's sharded ones."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jhooks._jax import compat, trees

_NO_MESH = jax.sharding.Mesh(np.empty((), object), ())


@contextlib.contextmanager
def no_mesh() -> Iterator[None]:
    """Leaves the current mesh, which `jax.set_mesh` refuses to do inside a transform."""
    with compat.use_mesh.get()(_NO_MESH), typeless():
        yield


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def typeless() -> contextlib.AbstractContextManager[Any]:
    """A context in which new arrays have no mesh in their types, as `untyped` ones have none."""
    return jax.sharding.use_abstract_mesh(_NO_MESH.abstract_mesh)


_untyped_p = core.Primitive("jhooks_untyped")
_untyped_p.def_impl(lambda x: x)
_untyped_p.def_abstract_eval(
    lambda x: jax.core.ShapedArray(
        x.shape, x.dtype, sharding=jax.NamedSharding(_NO_MESH.abstract_mesh, jax.P())
    )
)
mlir.register_lowering(_untyped_p, lambda ctx, x: [x])


def untyped(tree: Any) -> Any:
    """The same arrays, whose types tell nothing of a mesh. No transform is left to apply to them.

    One program may have several meshes, whose arrays JAX refuses to combine. XLA can combine these.
    """

    def drop_mesh(x: Any) -> Any:
        has_mesh = isinstance(x, jax.core.Tracer) and not jax.typeof(x).sharding.mesh.empty
        return _untyped_p.bind(x) if has_mesh else x

    return jax.tree.map(drop_mesh, tree)


def replicated_like(shardings: Iterable[object]) -> jax.NamedSharding | None:
    """Replication over the devices of the first of `shardings` that has a mesh of devices."""
    for sharding in shardings:
        if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            return jax.NamedSharding(sharding.mesh, jax.P())
    return None


def for_processes_of(arrays: Sequence[Any], mesh: jax.sharding.Mesh | None) -> list[Any]:
    """`arrays`, replicated over `mesh` if that spans processes, and else within this process.

    Every process is taken to hold the same numbers, so none has to hear from another.
    """
    if jax.process_count() == 1:
        return list(arrays)
    is_shared = mesh is not None and mesh.is_multi_process

    def place(x: jax.Array) -> jax.Array:
        if x.is_fully_addressable != is_shared:
            return x
        numbers = np.asarray(x)
        if mesh is None or not is_shared:
            return jax.device_put(numbers)
        sharding = jax.NamedSharding(mesh, jax.P())
        return jax.make_array_from_callback(x.shape, sharding, numbers.__getitem__)

    with no_mesh():
        return [trees.on_key_data(place, x) for x in arrays]


def beside(arrays: Sequence[Any], others: Iterable[object]) -> list[Any]:
    """`arrays`, on the devices of `others`, so that an eager operation can take both."""
    shardings = [x.sharding for x in others if isinstance(x, jax.Array) and x.committed]
    replicated = replicated_like(shardings)
    arrays = for_processes_of(arrays, replicated and replicated.mesh)  # type: ignore[arg-type]
    if not shardings or not shardings[0].is_fully_addressable:
        return arrays
    return jax.device_put(arrays, replicated or shardings[0])


def copy(x: Any) -> jax.Array:
    """An array that no one else can donate or change, on the devices of `x`, with no compile."""
    if not isinstance(x, jax.Array):
        x = jax.device_put(x)  # This may share the memory of a NumPy array.

    def copy_numbers(x: jax.Array) -> jax.Array:
        return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)

    return trees.on_key_data(copy_numbers, x)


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
