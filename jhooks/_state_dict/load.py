"""Loads a state dict into a model."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core.variable_tree import Node, Slot, plain_value
from jhooks._jax import HookError, trees, warn
from jhooks._state_dict import report
from jhooks._state_dict.save import stored
from jhooks._state_dict.traversal import LOAD_POST, LOAD_PRE, run_hooks, traverse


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
        key, value = f"{prefix}{name}", plain_value(value)
        if isinstance(value, Mapping):
            _flatten(value, key + ".", flat)
        elif key in flat:
            raise HookError(f"The state has {key!r} twice, flat and nested. Keep one of them.")
        elif value is not None:
            flat[key] = value
    return flat


def _as_array(value: Any) -> Any:
    """`value` as a NumPy or JAX array, or None."""
    value = plain_value(value)
    if isinstance(value, jax.Array):
        return stored(value)
    try:
        if hasattr(value, "detach"):  # PyTorch's, which may need a gradient or a dtype NumPy lacks.
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if trees.is_array(array) else None


def _placed_like(value: Any, old: Any) -> Any:
    """A copy of `value` with the dtype and sharding of `old`."""
    if not isinstance(old, jax.Array | jax.ShapeDtypeStruct):
        array = np.array(value, np.asarray(old).dtype, order="C")
        return array if trees.is_array(old) else array.item()
    is_traced = isinstance(old, jax.core.Tracer) or isinstance(value, jax.core.Tracer)
    sharding = None if is_traced else old.sharding
    is_placed = getattr(old, "committed", sharding is not None and not _is_abstract(sharding))
    if isinstance(value, jax.Array) and not (is_placed or is_traced) and value.committed:
        value = np.asarray(value)  # Its own placement must not spread to the model.
    # Always a copy: a step that donates the model's buffers must not delete the caller's.
    value = value.astype(stored(old).dtype).copy()
    if trees.is_key(old):
        key_type: Any = old.dtype
        value = jax.random.wrap_key_data(jnp.asarray(value), dtype=key_type)
    return jax.device_put(value, sharding) if is_placed and not is_traced else jnp.asarray(value)


def _report_loss(key: str, value: Any, dtype: Any) -> None:
    """Warns if casting does more than round one float to another."""
    if value.dtype == dtype:
        return
    is_exact = not jnp.issubdtype(dtype, jnp.inexact)
    is_lossy: Any = jnp.iscomplexobj(value) and not jnp.issubdtype(dtype, jnp.complexfloating)
    if isinstance(value, jax.core.Tracer):
        is_lossy |= is_exact and trees.is_float(value)
    elif not is_lossy:
        with np.errstate(all="ignore"):
            cast = (value := np.asarray(value)).astype(dtype)
            is_lossy = np.any(
                cast != value if is_exact else np.isfinite(cast) != np.isfinite(value)
            )
    if is_lossy:
        warn(
            f"Loading {key!r} casts {value.dtype} to the model's {dtype}, which changes its "
            "values. Convert it yourself, or build the model with a dtype that can hold it."
        )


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
    found = [head for head in heads if head in node.children]
    if len(found) > 1:  # One child's name has a dot in it, and starts with another's.
        rests = {head: key[len(head) + 1 :] for head in found}
        found = [head for head in found if rests[head] in node.children[head].all_keys()] or found
    return found[0] if found else None


class _Load:
    """One pass over a model, in PyTorch's order."""

    def __init__(self) -> None:
        self.result = LoadResult([], [])
        self.errors: list[str] = []
        self._loaded: dict[Slot, tuple[str, Any]] = {}
        self._missing: dict[Slot, str] = {}

    def visit(self, node: Node, prefix: str, state: dict[str, Any]) -> None:
        missing, unexpected = self.result
        run_hooks(LOAD_PRE, node, state, prefix, {}, True, missing, unexpected, self.errors)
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
        run_hooks(LOAD_POST, node, self.result)

    def _load(self, slot: Slot, key: str, given: Any) -> None:
        if self._missing.get(slot) in self.result.missing_keys:  # Tied, and given by another name.
            self.result.missing_keys.remove(self._missing[slot])
        value, old = _as_array(given), slot.get()
        first_key, first = self._loaded.setdefault(slot, (key, value))
        if value is None:
            self.errors.append(f"{key!r} is a {type(given).__name__}, but expected an array.")
        elif value.shape != (shape := stored(old).shape):
            self.errors.append(report.wrong_shape(key, value.shape, shape))
        elif first_key == key:
            _report_loss(key, value, stored(old).dtype)
            slot.set(_placed_like(value, old))
        elif first is not None and not np.array_equal(first, value, equal_nan=True):
            self.errors.append(f"{first_key!r} and {key!r} are tied in the model, but differ.")


def load(model: Any, state: Mapping[Any, Any], variables: Any, strict: bool) -> LoadResult:
    root, new_variables = traverse(model, variables, LOAD_PRE, LOAD_POST)
    load = _Load()
    before = {slot: slot.get() for node in root.walk() for slot in node.slots.values()}
    try:
        load.visit(root, "", _flatten(state, "", {}))
        missing, unexpected = load.result if strict else ([], [])
        if missing or unexpected or load.errors:
            raise report.failure(model, missing, unexpected, load.errors)
    except BaseException:
        for slot, value in before.items():
            if slot.get() is not value:
                slot.set(value)
        raise
    load.result.variables = new_variables()
    return load.result
