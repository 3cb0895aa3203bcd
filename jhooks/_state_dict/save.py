"""Saves a model's arrays to a flat dict."""

from typing import Any

from jhooks._adapters.variables import Node, Slot
from jhooks._core import Kind
from jhooks._jax.types import PyTree
from jhooks._state_dict.array_conversion import stored
from jhooks._state_dict.traversal import run_hooks, traverse


def save(model: Any, variables: PyTree, prefix: str, keep_vars: bool) -> dict[str, Any]:
    state: dict[str, Any] = {}
    saved: set[Slot] = set()

    def visit(node: Node, prefix: str) -> None:
        run_hooks(Kind.SAVE_PRE, node, prefix, keep_vars)
        for name, slot in node.slots.items():
            if slot in saved:  # A tied array is saved once, under its first name.
                continue
            saved.add(slot)
            if keep_vars and slot.variable is not None:
                state[prefix + name] = slot.variable
            else:
                state[prefix + name] = stored(slot.get())
        for name, child in node.children.items():
            visit(child, f"{prefix}{name}.")
        local_metadata: dict[str, Any] = {}  # PyTorch's hooks take this argument.
        run_hooks(Kind.SAVE_POST, node, state, prefix, local_metadata)

    root, _ = traverse(model, variables, Kind.SAVE_PRE, Kind.SAVE_POST)
    visit(root, prefix)
    return state
