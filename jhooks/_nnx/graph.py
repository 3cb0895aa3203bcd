"""Walks NNX objects."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx

from jhooks._core import Site
from jhooks._core.paths import join
from jhooks._jax import trees
from jhooks._nnx import compat

_NODES = frozenset({nnx.Pytree, nnx.Variable})


def is_node(x: Any) -> bool:
    return not _NODES.isdisjoint(type(x).__mro__)


def attributes(node: nnx.Pytree) -> list[tuple[str, Any]]:
    """The attributes that may hold modules or arrays, in the order of the parameter tree."""
    data = compat.data_attributes(node, vars(node))
    return sorted(data, key=lambda x: (False, int(x[0])) if x[0].isdecimal() else (True, x[0]))


def walk(node: Any, path: str = "") -> list[tuple[str, Any, int]]:
    """Lists `node`, and each NNX object or other leaf in it, parents first.

    Each comes with its path and its parent's place in the list. A tied one comes once per path.
    """
    found, above = list[tuple[str, Any, int]](), set[int]()

    def visit(path: str, x: Any, parent: int) -> None:
        found.append((path, x, parent))
        if nnx.Pytree in type(x).__mro__:
            here = len(found) - 1
            above.add(id(x))
            for name, leaf in _members(x):
                if id(leaf) not in above:
                    visit(join(path, name), leaf, here)
            above.remove(id(x))

    visit(path, node, -1)
    return found


def _members(node: nnx.Pytree) -> Iterator[tuple[str, Any]]:
    for name, value in attributes(node):
        if is_node(value):
            yield name, value
        elif value is not None:
            for keypath, leaf in jax.tree.leaves_with_path(value, is_node):
                yield join(name, trees.dotted(keypath)), leaf


def modules(node: Any, path: str = "", parent: Site | None = None) -> list[Site]:
    """A site for each module in `node`."""
    sites, nearest = [], {-1: parent}
    for i, (below, x, above) in enumerate(walk(node, path)):
        nearest[i] = nearest[above]
        if is_nnx_module(x):
            sites.append(Site(below, x, nearest[above]))
            nearest[i] = sites[-1]
    return sites


def is_nnx_module(x: Any) -> bool:
    return nnx.Module in type(x).__mro__


def named_modules(model: nnx.Pytree) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for site in modules(model):
        first.setdefault(id(site.subject), (site.path, site.subject))
    return list(first.values())


def find(model: nnx.Module, path: str) -> Any:
    """What lies at `path`, without a walk. None if that is not plain to see."""

    def child(x: Any, name: str) -> Any:
        if isinstance(x, list | tuple) and name.isdecimal():
            return x[int(name)] if int(name) < len(x) else None
        if isinstance(x, nnx.Pytree):
            return dict(compat.data_attributes(x, [name])).get(name)
        return x.get(name) if isinstance(x, dict) else None

    return functools.reduce(child, path.split(".") if path else (), model)


def stand_in(node: Any, made: dict[int, Any]) -> Any:
    """A copy of `node` without arrays. `made` keeps those of its members for next time."""

    def strip(x: Any) -> Any:
        if not is_node(x):
            return trees.abstract(x)
        return made[id(x)][1] if id(x) in made else stand_in(x, made)

    if isinstance(node, nnx.Variable):
        made[id(node)] = node, jax.tree.map(trees.abstract, node)
    else:
        made[id(node)] = node, object.__new__(type(node))
        (copied := vars(made[id(node)][1])).update(vars(node))
        for name, x in attributes(node):
            copied[name] = strip(x) if is_node(x) else jax.tree.map(strip, x, is_leaf=is_node)
    return made[id(node)][1]
