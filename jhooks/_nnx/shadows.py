"""Gives one thread a private view of some NNX objects.

A tool traces a function that may change the objects that it closes over, and no copy can be put in
the place of those. But a tracer in the user's own object would be seen by every other thread. So
each object gets a *shadow*, which has its own attributes or value. On the tracing thread alone,
every read and write of the object goes to its shadow.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from flax import nnx

from jhooks._jax import Patches, bracket
from jhooks._jax.types import Run
from jhooks._nnx import compat
from jhooks._nnx.compat import Node

T = TypeVar("T")


class _ShadowsOfThread(threading.local):
    by_id: Mapping[int, Node] = {}


_thread = _ShadowsOfThread()


def during(shadows: Mapping[int, Node], fn: Callable[[], T]) -> T:
    """Calls `fn`, for which each of `shadows` stands in for the object that has its key as id."""
    outer = _thread.by_id
    holder = object()

    def enter() -> None:
        _patches.hold(holder)
        _thread.by_id = {**outer, **shadows}

    def leave() -> None:
        _thread.by_id = outer
        _patches.release(holder)

    return bracket(enter, fn, leave)


def of(node: Node) -> Node:
    """What holds the attributes of `node` for this thread: its shadow, or else itself."""
    return _thread.by_id.get(id(node), node)


def _get_attribute(node: nnx.Pytree, name: str) -> Any:
    shadow = _thread.by_id.get(id(node))
    # A method is looked up on the object itself, so that it is bound to that.
    if shadow is not None and (name == "__dict__" or _has(shadow, name) or _has(node, name)):
        return object.__getattribute__(shadow, name)
    return object.__getattribute__(node, name)


def _has(node: nnx.Pytree, name: str) -> bool:
    return name in object.__getattribute__(node, "__dict__")


def _on_shadow(method: Run) -> Run:
    return lambda node, *args: method(of(node), *args)


def _slot_of_shadow(slot: Any) -> property:
    return property(_on_shadow(slot.__get__), _on_shadow(slot.__set__))


def _refilling_shadows(unflatten: Run) -> Run:
    """As a transform ends, NNX refills its arguments by a way that goes past `_setattr`."""

    def unflatten_node(nodedef: Any, node_impl: Any, *args: Any) -> Any:
        if _thread.by_id and hasattr(node_impl, "init"):
            node_impl = dataclasses.replace(node_impl, init=_on_shadow(node_impl.init))
        return unflatten(nodedef, node_impl, *args)

    return unflatten_node


def _install(patches: Patches) -> None:
    patches.set(nnx.Pytree, "__getattribute__", _get_attribute)
    patches.set(nnx.Pytree, "__delattr__", _on_shadow(nnx.Pytree.__delattr__))
    compat.set_attribute.patch(patches, _on_shadow)
    compat.raw_value.patch(patches, _slot_of_shadow)
    compat.variables_trace.patch(patches, _slot_of_shadow)
    compat.graph_unflatten.patch(patches, _refilling_shadows)


_patches = Patches(_install)
