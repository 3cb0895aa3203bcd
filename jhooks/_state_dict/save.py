"""Saves a model's arrays to a flat dict."""

from typing import Any

import jax
import numpy as np

from jhooks._core.variable_tree import Node, Slot
from jhooks._jax import trees
from jhooks._state_dict.traversal import SAVE_POST, SAVE_PRE, run_hooks, traverse


def stored(value: Any) -> Any:
    """`value` as a state dict has it: an array that any checkpoint format can hold."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, value) if trees.is_key(value) else value
    if isinstance(value, jax.Array):
        return jax.random.key_data(value) if trees.is_key(value) else value
    return np.array(value, order="C")  # safetensors writes the buffer, whatever its strides.


def save(model: Any, variables: Any, prefix: str, keep_vars: bool) -> dict[str, Any]:
    result, saved = dict[str, Any](), set[Slot]()

    def visit(node: Node, prefix: str) -> None:
        run_hooks(SAVE_PRE, node, prefix, keep_vars)
        for name, slot in node.slots.items():
            if slot not in saved:  # A tied array is saved once, under its first name.
                saved.add(slot)
                is_kept = keep_vars and slot.variable is not None
                result[prefix + name] = slot.variable if is_kept else stored(slot.get())
        for name, child in node.children.items():
            visit(child, f"{prefix}{name}.")
        run_hooks(SAVE_POST, node, result, prefix, {})

    visit(traverse(model, variables, SAVE_PRE, SAVE_POST)[0], prefix)
    return result
