"""Walks the attributes of NNX objects."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from jhooks._core.selector import join
from jhooks._flax import compat
from jhooks._jax import trees

_NODES = frozenset({nnx.Pytree, nnx.Variable})


def is_node(x: Any) -> bool:
    return not _NODES.isdisjoint(type(x).__mro__)


def _key(item: tuple[str, Any]) -> tuple[bool, Any]:
    name = item[0]
    return (False, int(name)) if name.isdecimal() else (True, name)


def members(node: nnx.Pytree) -> Iterator[tuple[str, Any]]:
    """The NNX objects and other leaves that `node` holds, in the order of the parameter tree."""
    for name, value in sorted(compat.data_attributes(node), key=_key):
        if is_node(value):
            yield name, value
        elif value is not None:
            for keypath, leaf in jax.tree.leaves_with_path(value, is_node):
                yield join(name, trees.dotted(keypath)), leaf


def walk(
    node: nnx.Pytree, path: str = "", above: tuple[tuple[str, Any], ...] = ()
) -> Iterator[tuple[tuple[str, Any], ...]]:
    """Yields the lineage of each module, parents first. A tied module comes once per path."""
    if isinstance(node, nnx.Module):
        above = (*above, (path, node))
        yield above
    for name, child in members(node):
        if isinstance(child, nnx.Pytree) and not any(child is m for _, m in above):
            yield from walk(child, join(path, name), above)


def named_modules(model: nnx.Pytree) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for *_, (path, module) in walk(model):
        first.setdefault(id(module), (path, module))
    return list(first.values())
