"""Converts arrays between the form that a model holds and the form that a state dict holds."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from jhooks._jax import trees, warn

Array: TypeAlias = jax.Array | np.ndarray
# What a model holds in one place: a JAX or NumPy array, a Python number or a `ShapeDtypeStruct`.
Leaf: TypeAlias = Any


def stored(value: Leaf) -> Leaf:
    """`value` as a state dict holds it. Checkpoint formats lack PRNG keys, so those become data."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, value) if trees.is_key(value) else value
    if isinstance(value, jax.Array):
        return _row_major(jax.random.key_data(value) if trees.is_key(value) else value)
    return np.array(value, order="C")


def _row_major(array: Leaf) -> jax.Array:
    """safetensors writes an array's buffer and ignores its strides, which would scramble others."""
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        return array
    layout = array.format.layout
    row_major = tuple(range(array.ndim))
    if layout is None or layout.major_to_minor == row_major:
        return array
    return jax.device_put(array, Format(Layout(row_major), array.sharding))


def as_array(value: Any) -> Array | None:
    """A state dict's `value` as a NumPy or JAX array, or None if it cannot be made one."""
    if isinstance(value, jax.Array):
        return stored(value)
    try:
        is_torch_tensor = hasattr(value, "detach")
        if is_torch_tensor:
            # NumPy refuses a tensor that requires a gradient, lies on a GPU, or has a dtype such as
            # bfloat16. Widening a small float to float32 loses nothing.
            value = value.detach().cpu()
            if value.is_floating_point() and value.itemsize < 4:
                value = value.float()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if trees.is_array(array) else None


def copy_like(value: Array, old: Leaf) -> Leaf:
    """A copy of `value` with the type, dtype and sharding of `old`, which it is to replace."""
    if not isinstance(old, jax.Array | jax.ShapeDtypeStruct):
        array = np.array(value, np.asarray(old).dtype, order="C")
        return array if trees.is_array(old) else array.item()

    is_traced = isinstance(old, jax.core.Tracer) or isinstance(value, jax.core.Tracer)
    sharding = None if is_traced else old.sharding
    # A `ShapeDtypeStruct` has no `committed`. It counts as committed if its sharding has devices.
    is_committed = getattr(old, "committed", _has_devices(sharding))
    is_free_to_move = not is_committed and not is_traced
    if is_free_to_move and isinstance(value, jax.Array) and value.committed:
        # A copy of a committed array is committed too, and would tie the model to its devices.
        # Going through NumPy drops the placement.
        value = np.asarray(value)

    # If the model shared a buffer with the state dict, a step that donates the model's buffers
    # would delete the caller's array. So this copies even when the dtype is right.
    value = value.astype(stored(old).dtype).copy()
    if trees.is_key(old):
        key_dtype: Any = old.dtype
        value = jax.random.wrap_key_data(jnp.asarray(value), dtype=key_dtype)
    if is_committed and not is_traced:
        return jax.device_put(value, sharding)
    return jnp.asarray(value)


def _has_devices(sharding: jax.sharding.Sharding | None) -> bool:
    if sharding is None:
        return False
    mesh = getattr(sharding, "mesh", None)
    return not isinstance(mesh, jax.sharding.AbstractMesh)


def warn_if_lossy(key: str, value: Array, dtype: np.dtype[Any]) -> None:
    """Warns if casting `value` to `dtype` does more than round one float to another."""
    if _is_lossy(value, dtype):
        warn(
            f"Loading {key!r} casts {value.dtype} to the model's {dtype}, which changes its "
            "values. Convert it yourself, or build the model with a dtype that can hold it."
        )


def _is_lossy(value: Array, dtype: np.dtype[Any]) -> bool:
    if value.dtype == dtype:
        return False
    is_to_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    if jnp.iscomplexobj(value) and not is_to_complex:
        return True

    is_to_integer_or_bool = not jnp.issubdtype(dtype, jnp.inexact)
    if isinstance(value, jax.core.Tracer):
        # A tracer has no numbers to compare, so only the dtypes can tell.
        return is_to_integer_or_bool and trees.is_float(value)

    with np.errstate(all="ignore"):
        before = np.asarray(value)
        after = before.astype(dtype)
        if is_to_integer_or_bool:
            return bool(np.any(after != before))
        # Rounding is expected between floats, but overflow is not.
        return bool(np.any(np.isfinite(after) != np.isfinite(before)))
