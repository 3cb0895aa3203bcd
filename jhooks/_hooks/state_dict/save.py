"""Saves a model's arrays to a flat dict."""

from typing import Any

from jhooks._core.modules.variable_tree import Node, Slot
from jhooks._hooks.state_dict.array_conversion import stored
from jhooks._hooks.state_dict.traversal import SAVE_POST, SAVE_PRE, run_hooks, traverse
from jhooks._jax import HookError
from jhooks._jax.types import PyTree


def save(model: Any, variables: PyTree, prefix: str, keep_vars: bool) -> dict[str, Any]:
    if not isinstance(prefix, str):
        raise HookError(f"`prefix` must be a string, but got {prefix!r}.")
    state: dict[str, Any] = {}
    saved: set[Slot] = set()

    def visit(node: Node, prefix: str) -> None:
        run_hooks(SAVE_PRE, node, prefix, keep_vars)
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
        run_hooks(SAVE_POST, node, state, prefix, local_metadata)

    root, _ = traverse(model, variables, SAVE_PRE, SAVE_POST)
    visit(root, prefix)
    return state
