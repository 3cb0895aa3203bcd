"""Keeps the marks right as NNX flattens modules, and makes them again."""

from typing import Any

from flax import nnx

from jhooks._jax import Patches, traces
from jhooks._jax.types import Run
from jhooks._nnx import compat, earlier_graphdefs, graph, marks


def _before_flattening(node: Any) -> None:
    """Every `nnx.jit` call runs this for each node of its arguments, so it must stay cheap."""
    marks.restore(node)  # An outdated mark must not get into a graphdef.
    earlier_graphdefs.set_apart(node)


def _flattening_node(flatten: Run) -> Run:
    def flatten_node(*args: Any) -> Any:
        _before_flattening(args[0])
        return flatten(*args)

    return flatten_node


def _flattening_tree(flatten: Run) -> Run:
    def flatten_tree(*args: Any) -> Any:
        for member in graph.members_of_nodes_in(args[0]):
            _before_flattening(member)
        return flatten(*args)

    return flatten_tree


def _merging(unflatten: Run) -> Run:
    def merge(*args: Any, **options: Any) -> Any:
        merged = unflatten(*args, **options)
        # At each step `nnx.jit` refills its arguments, which were seen to as they were flattened.
        is_end_of_step = options.get("outer_index_outer_ref") and traces.current() is None
        if not is_end_of_step:
            # `nnx.clone` asks for new variables, and `nnx.merge` does not.
            is_clone = bool(options.get("copy_variables")) and traces.current() is None
            earlier_graphdefs.mark_missed(merged, is_clone)
        return merged

    return merge


def _install(patches: Patches) -> None:
    compat.NNX.require()
    patches.set(nnx.Module, "__delattr__", marks.delete_attribute)
    compat.graph_flatten.patch(patches, _flattening_node)
    compat.tree_flatten.patch(patches, _flattening_tree)
    compat.unflatten.patch(patches, _merging)


patches = Patches(_install)
