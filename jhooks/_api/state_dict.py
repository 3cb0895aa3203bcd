"""Saves a model's arrays to a flat dict, and loads them back."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._api import load_report
from jhooks._api.state_hooks import Traversal
from jhooks._core.hook import Kind
from jhooks._flax import state as flax_state
from jhooks._flax.state import Node, Slot
from jhooks._flax.targets import Module
from jhooks._jax import trees
from jhooks._jax.errors import HookError


def _stored(value: Any) -> Any:
    """`value` as a state dict has it: an array that any checkpoint format can hold."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, value) if trees.is_key(value) else value
    if isinstance(value, jax.Array):
        return jax.random.key_data(value) if trees.is_key(value) else value
    return np.array(value)


def state_dict(model: Module, *, variables: Any = None, prefix: str = "") -> dict[str, Any]:
    """Returns a model's arrays in a flat dict, which safetensors and Orbax save as it is.

    A key is the module's path and the variable's name, joined by dots, in Linen and NNX alike.

    Args:
        model: A Linen or NNX model.
        variables: For Linen, all its collections, as `init` returns them.
        prefix: Put before every key.

    Example:
        >>> model = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        >>> list(jhooks.state_dict(model))
        ['layers.0.bias', 'layers.0.mean', 'layers.0.scale', 'layers.0.var']
    """
    traversal = Traversal(model, variables, Kind.SAVE_PRE, Kind.SAVE_POST)
    result: dict[str, Any] = {}
    saved: set[Slot] = set()

    def save(node: Node, prefix: str) -> None:
        traversal.run(Kind.SAVE_PRE, node, prefix, False)
        for name, slot in node.slots.items():
            if slot not in saved:  # A tied array is saved once, under its first name.
                saved.add(slot)
                result[prefix + name] = _stored(slot.get())
        for name, child in node.children.items():
            save(child, f"{prefix}{name}.")
        traversal.run(Kind.SAVE_POST, node, result, prefix, {})

    save(traversal.tree.root, prefix)
    return result


@dataclasses.dataclass
class LoadResult:
    """What `load_state_dict` found. It unpacks as `(missing_keys, unexpected_keys)`.

    Attributes:
        missing_keys: The model's keys that the state did not have.
        unexpected_keys: The state's keys that the model does not have.
        variables: For Linen, the new variables; for NNX, None.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]
    variables: Any = dataclasses.field(default=None, repr=False)

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing_keys, self.unexpected_keys))


def _flatten(state: Mapping[Any, Any], prefix: str, flat: dict[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        key, value = f"{prefix}{name}", flax_state.plain_value(value)
        if isinstance(value, Mapping):
            _flatten(value, key + ".", flat)
        elif key in flat:
            raise HookError(f"The state has {key!r} twice, flat and nested. Keep one of them.")
        elif value is not None:
            flat[key] = value
    return flat


def _as_array(value: Any) -> Any:
    """`value` as a NumPy or JAX array, or None."""
    value = flax_state.plain_value(value)
    if isinstance(value, jax.Array):
        return _stored(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if trees.is_array(array) else None


def _placed_like(value: Any, old: Any) -> Any:
    """A copy of `value` with the dtype and sharding of `old`."""
    if not isinstance(old, jax.Array | jax.ShapeDtypeStruct):
        array = np.array(value, np.asarray(old).dtype)
        return array if trees.is_array(old) else array.item()
    is_traced = isinstance(old, jax.core.Tracer) or isinstance(value, jax.core.Tracer)
    sharding = None if is_traced else old.sharding
    is_placed = getattr(old, "committed", sharding is not None and not _is_abstract(sharding))
    if isinstance(value, jax.Array) and not (is_placed or is_traced) and value.committed:
        value = np.asarray(value)  # Its own placement must not spread to the model.
    # Always a copy: a step that donates the model's buffers must not delete the caller's.
    value = value.astype(_stored(old).dtype).copy()
    if trees.is_key(old):
        key_type: Any = old.dtype
        value = jax.random.wrap_key_data(jnp.asarray(value), dtype=key_type)
    return jax.device_put(value, sharding) if is_placed and not is_traced else jnp.asarray(value)


def _is_abstract(sharding: Any) -> bool:
    return isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _respell(node: Node, prefix: str, state: dict[str, Any]) -> None:
    """Accepts `blocks.0` for Linen's `blocks_0`, and the other way round."""
    for key in [key for key in state if key.startswith(prefix)]:
        rest = key[len(prefix) :]
        if rest in node.slots or _child_for(node, rest):
            continue
        for old, new in ((r"\.", "_"), ("_", ".")):
            other = re.sub(rf"^([^.]+){old}(\d+)\.", rf"\1{new}\2.", rest)
            if _child_for(node, other) and prefix + other not in state:
                state[prefix + other] = state.pop(key)
                break


def _child_for(node: Node, key: str) -> str | None:
    heads = (key[: dot.start()] for dot in re.finditer(r"\.", key))
    return next((head for head in heads if head in node.children), None)


class _Load:
    """One pass over a model, in PyTorch's order."""

    def __init__(self, traversal: Traversal) -> None:
        self.traversal = traversal
        self.result = LoadResult([], [])
        self.errors: list[str] = []
        self._loaded: dict[Slot, tuple[str, Any]] = {}
        self._missing: dict[Slot, str] = {}

    def visit(self, node: Node, prefix: str, state: dict[str, Any]) -> None:
        missing, unexpected = self.result
        run = self.traversal.run
        run(Kind.LOAD_PRE, node, state, prefix, {}, True, missing, unexpected, self.errors)
        _respell(node, prefix, state)
        for name, slot in node.slots.items():
            key = prefix + name
            if key in state:
                self._load(slot, key, state[key])
            elif slot not in self._loaded and slot not in self._missing:
                self._missing[slot] = key
                missing.append(key)
        below: dict[str, dict[str, Any]] = {name: {} for name in node.children}
        for key, value in state.items():
            rest = key[len(prefix) :]
            if not key.startswith(prefix) or rest in node.slots:
                continue
            if child := _child_for(node, rest):
                below[child][key] = value
            else:
                unexpected.append(key)
        for name, child_node in node.children.items():
            self.visit(child_node, f"{prefix}{name}.", below[name])
        run(Kind.LOAD_POST, node, self.result)

    def _load(self, slot: Slot, key: str, given: Any) -> None:
        if self._missing.get(slot) in self.result.missing_keys:  # Tied, and given by another name.
            self.result.missing_keys.remove(self._missing[slot])
        value, old = _as_array(given), slot.get()
        first_key, first = self._loaded.setdefault(slot, (key, value))
        if value is None:
            self.errors.append(f"{key!r} is a {type(given).__name__}, but expected an array.")
        elif value.shape != (shape := _stored(old).shape):
            self.errors.append(load_report.wrong_shape(key, value.shape, shape))
        elif first_key == key:
            slot.set(_placed_like(value, old))
        elif first is not None and not np.array_equal(first, value, equal_nan=True):
            self.errors.append(f"{first_key!r} and {key!r} are tied in the model, but differ.")


def load_state_dict(
    model: Module, state: Mapping[Any, Any], *, variables: Any = None, strict: bool = True
) -> LoadResult:
    """Loads arrays into a model: all of them, or on any error none.

    Each array takes the dtype and sharding of the one it replaces. An NNX model is changed in
    place. For Linen, the result's `variables` are the new ones. `state` is never changed.

    Args:
        model: A Linen or NNX model.
        state: NumPy or JAX arrays, in a flat dict like `state_dict`'s or a nested one.
        variables: For Linen, its current variables.
        strict: Whether missing and unexpected keys are errors. A wrong shape always is.

    Example:
        >>> model = nn.Dense(1)
        >>> variables = model.init(jax.random.key(0), jnp.ones(2))
        >>> state = {"bias": jnp.ones(1)}
        >>> jhooks.load_state_dict(model, state, variables=variables, strict=False)
        LoadResult(missing_keys=['kernel'], unexpected_keys=[])
    """
    if not isinstance(state, Mapping):
        raise HookError(f"Expected a dict of arrays to load, but got {type(state).__name__}.")
    traversal = Traversal(model, variables, Kind.LOAD_PRE, Kind.LOAD_POST)
    root, load = traversal.tree.root, _Load(traversal)
    before = {slot: slot.get() for node in root.walk() for slot in node.slots.values()}
    try:
        load.visit(root, "", _flatten(state, "", {}))
        missing, unexpected = load.result if strict else ([], [])
        if missing or unexpected or load.errors:
            raise load_report.failure(model, missing, unexpected, load.errors)
    except BaseException:
        for slot, value in before.items():
            if slot.get() is not value:
                slot.set(value)
        raise
    load.result.variables = traversal.tree.variables()
    return load.result
