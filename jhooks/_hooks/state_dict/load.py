"""Loads a state dict into a model."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jhooks._core.modules.variable_tree import Node, Slot, is_box, named_leaves, plain_value
from jhooks._hooks.state_dict import load_errors
from jhooks._hooks.state_dict.array_conversion import (
    Array,
    as_array,
    copy_like,
    stored,
    warn_if_lossy,
)
from jhooks._hooks.state_dict.traversal import LOAD_POST, LOAD_PRE, run_hooks, traverse
from jhooks._jax import HookError, warn
from jhooks._jax.types import PyTree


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
    variables: PyTree = dataclasses.field(default=None, repr=False)

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing_keys, self.unexpected_keys))


def load(model: Any, state: Mapping[Any, Any], variables: PyTree, strict: bool) -> LoadResult:
    root, new_variables = traverse(model, variables, LOAD_PRE, LOAD_POST)
    loader = _Loader()
    # The loader writes each array as it goes, so that post-hooks see the loaded values. A failed
    # load must change nothing, so the old values are kept to be put back.
    old_values = {slot: slot.get() for node in root.walk() for slot in node.slots.values()}
    try:
        loader.visit(root, "", _flatten(state, "", {}))
        missing = loader.result.missing_keys if strict else []
        unexpected = loader.result.unexpected_keys if strict else []
        if missing or unexpected or loader.errors:
            raise load_errors.failure(model, missing, unexpected, loader.errors)
    except BaseException:
        for slot, old in old_values.items():
            if slot.get() is not old:
                slot.set(old)
        raise
    loader.result.variables = new_variables()
    return loader.result


class _LoadedArray(NamedTuple):
    """An entry of the state dict."""

    key: str
    array: Array | None  # None if the entry is not an array.


class _Loader:
    """One pass over a model, in PyTorch's order.

    A tied array has one slot under several keys. Any one of those keys is enough to load it, and if
    the state has several of them, their values must agree.
    """

    def __init__(self) -> None:
        self.result = LoadResult([], [])
        self.errors: list[str] = []
        self._first_entry: dict[Slot, _LoadedArray] = {}
        self._missing_key: dict[Slot, str] = {}

    def visit(self, node: Node, prefix: str, state: dict[str, Any]) -> None:
        """Loads one module and then its children. `state` has the keys under `prefix`."""
        missing, unexpected = self.result
        # As in PyTorch, a pre-hook is always told `strict=True`, whatever the caller passed.
        local_metadata: dict[str, Any] = {}
        strict = True
        hook_args = (state, prefix, local_metadata, strict, missing, unexpected, self.errors)
        run_hooks(LOAD_PRE, node, *hook_args)
        _respell_indices(node, prefix, state)

        for name, slot in node.slots.items():
            key = prefix + name
            if key in state:
                self._load_slot(slot, key, state[key])
            elif slot.is_optional and _has_value_of_box(key, state):
                warn(
                    f"The state has no {key!r}, so the model keeps its own. Earlier releases saved "
                    "only the value of a box with several arrays. Set it yourself, or save again."
                )
            elif slot not in self._first_entry and slot not in self._missing_key:
                self._missing_key[slot] = key
                missing.append(key)

        child_states: dict[str, dict[str, Any]] = {name: {} for name in node.children}
        for key, value in state.items():
            local_key = key[len(prefix) :]
            if not key.startswith(prefix) or local_key in node.slots:
                continue
            if child_name := _child_for(node, local_key):
                child_states[child_name][key] = value
            else:
                unexpected.append(key)

        for name, child in node.children.items():
            self.visit(child, f"{prefix}{name}.", child_states[name])
        run_hooks(LOAD_POST, node, self.result)

    def _load_slot(self, slot: Slot, key: str, given: Any) -> None:
        # A tied array may have been reported missing under an earlier key. This key supplies it.
        earlier_key = self._missing_key.get(slot)
        if earlier_key in self.result.missing_keys:
            self.result.missing_keys.remove(earlier_key)

        array = as_array(plain_value(given))
        old = slot.get()
        first = self._first_entry.setdefault(slot, _LoadedArray(key, array))
        if array is None:
            self.errors.append(f"{key!r} is a {type(given).__name__}, but expected an array.")
            return

        expected = stored(old)
        if array.shape != expected.shape:
            self.errors.append(load_errors.wrong_shape(key, array.shape, expected.shape))
        elif first.key == key:
            warn_if_lossy(key, array, expected.dtype)
            slot.set(copy_like(array, old))
        elif first.array is not None and not np.array_equal(first.array, array, equal_nan=True):
            self.errors.append(f"{first.key!r} and {key!r} are tied in the model, but differ.")


def _has_value_of_box(key: str, state: dict[str, Any]) -> bool:
    """Whether `state` has an array at a path above `key`, where its box keeps the value."""
    return any(key[: dot.start()] in state for dot in re.finditer(r"\.", key))


def _flatten(state: Mapping[Any, Any], prefix: str, flat: dict[str, Any]) -> dict[str, Any]:
    """Adds the entries of a nested `state` to `flat` under dotted keys, and returns `flat`."""
    for name, given in state.items():
        key = f"{prefix}{name}"
        value = plain_value(given)
        if is_box(given) and len(jax.tree.leaves(given)) > 1:
            _flatten({leaf.path: leaf.value for leaf in named_leaves(key, given)}, "", flat)
        elif isinstance(value, Mapping):
            _flatten(value, key + ".", flat)
        elif key in flat:
            raise HookError(f"The state has {key!r} twice, flat and nested. Keep one of them.")
        elif value is not None:
            flat[key] = value
    return flat


def _respell_indices(node: Node, prefix: str, state: dict[str, Any]) -> None:
    """Renames the keys in `state` that spell a list's item differently from the model.

    Linen calls the first item of a list `blocks_0`, where NNX and PyTorch call it `blocks.0`. A key
    that fits nothing in `node` gets the other spelling, if that leads to one of its children.
    """
    keys = [key for key in state if key.startswith(prefix)]
    for key in keys:
        local_key = key[len(prefix) :]
        if local_key in node.slots or _child_for(node, local_key):
            continue
        for respelled in _other_spellings(local_key):
            if _child_for(node, respelled) and prefix + respelled not in state:
                state[prefix + respelled] = state.pop(key)
                break


def _other_spellings(key: str) -> Iterator[str]:
    yield re.sub(r"^([^.]+)\.(\d+)\.", r"\1_\2.", key)  # `blocks.0.bias` to `blocks_0.bias`.
    yield re.sub(r"^([^.]+)_(\d+)\.", r"\1.\2.", key)  # `blocks_0.bias` to `blocks.0.bias`.


def _child_for(node: Node, key: str) -> str | None:
    """The name of the child of `node` that `key` lies under. That name may itself have dots."""
    heads = (key[: dot.start()] for dot in re.finditer(r"\.", key))
    names = [head for head in heads if head in node.children]
    if not names:
        return None
    if len(names) > 1:
        # The children `a` and `a.b` both fit `a.b.bias`. Prefer the one that has such a variable.
        for name in names:
            key_in_child = key[len(name) + 1 :]
            if key_in_child in node.children[name].all_keys():
                return name
    return names[0]
