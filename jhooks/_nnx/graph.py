"""Walks the graph of an NNX model: its modules, its variables and their paths.

Flax's metaclasses make `isinstance` slow, so the walks here look in `type(x).__mro__` instead.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from flax import nnx

from jhooks._core import Hook, Match, Site
from jhooks._core.selectors.parts import Part
from jhooks._core.selectors.paths import join
from jhooks._core.sites.site import Bridge
from jhooks._jax import trees
from jhooks._jax.types import PyTree
from jhooks._nnx import classes, compat
from jhooks._nnx.compat import Node

_NODE_TYPES = frozenset({nnx.Pytree, nnx.Variable})
_NO_PARENT = -1


def is_node(x: object) -> bool:
    """Whether `x` is an NNX object: a variable, a module or another `nnx.Pytree`."""
    return not _NODE_TYPES.isdisjoint(type(x).__mro__)


def is_nnx_module(x: object) -> bool:
    return nnx.Module in type(x).__mro__


def attributes(node: nnx.Pytree) -> list[tuple[str, Any]]:
    """The attributes that may hold modules or arrays, in the order of the parameter tree."""
    return sorted(compat.data_attributes(node, vars(node)), key=_attribute_order)


def _attribute_order(attribute: tuple[str, Any]) -> tuple[int, int | str]:
    """The items of an `nnx.List` are attributes named by index, and "10" must follow "9"."""
    name, _ = attribute
    if name.isdecimal():
        return 0, int(name)
    return 1, name


def walk(node: Node, path: str = "") -> list[tuple[str, Any, int]]:
    """Lists `node`, and each NNX object or other leaf in it, parents first.

    Each entry holds a path, the object there, and the index of its parent's entry. A tied object
    is listed once for each of its paths.
    """
    found: list[tuple[str, Any, int]] = []
    _visit(path, node, _NO_PARENT, found, ancestors=set())
    return found


def _visit(
    path: str, x: Any, parent: int, found: list[tuple[str, Any, int]], ancestors: set[int]
) -> None:
    """Adds `x` and its members to `found`. A member may refer back to one of its `ancestors`."""
    index = len(found)
    found.append((path, x, parent))
    if nnx.Pytree in type(x).__mro__:
        ancestors.add(id(x))
        for name, member in _members(x):
            if id(member) not in ancestors:
                _visit(join(path, name), member, index, found, ancestors)
        ancestors.remove(id(x))


def _members(node: nnx.Pytree) -> Iterator[tuple[str, Any]]:
    """The NNX objects and other leaves that `node` holds, directly or in plain containers."""
    for name, value in attributes(node):
        if is_node(value):
            yield name, value
        elif value is not None:
            for keypath, leaf in jax.tree.leaves_with_path(value, is_node):
                yield join(name, trees.dotted(keypath)), leaf


class ModuleSite(Site):
    """Where a module lies."""

    def other_methods(self) -> list[str]:
        cls = type(self.subject)
        if classes.is_bridge(cls):  # Its other methods are Flax's helpers.
            return ["__call__"]
        return [name for name in dir(cls) if classes.has_method(cls, name)]

    def parts_to_try(self, hook: Hook) -> Sequence[int]:
        return range(len(hook.selector.parts))  # Also those for the functions that it will call.

    def narrow(self, found: Match) -> Match | None:
        return found.only(lambda part: can_select(part, type(self.subject), found.hook.method))


def can_select(part: Part, cls: type, method: str | None) -> bool:
    """Whether a module of that class has what `part` needs, in a hook that has that `method`."""
    needed = part.method or method
    # A hook on a state dict needs no method, and one on `__call__` sees the functions of any.
    if needed is None or (part.function and not part.method and method == "__call__"):
        return True
    return classes.has_method(cls, needed)


def walk_with_owners(
    node: Node, path: str = "", parent: Site | None = None, bridge: Bridge | None = None
) -> Iterator[tuple[str, Any, Site | None]]:
    """Like `walk`, with the site of the nearest module in place of the parent's index.

    The nearest module of a module is that module itself.
    """
    owners = {_NO_PARENT: parent}
    for index, (member_path, member, parent_index) in enumerate(walk(node, path)):
        owner = owners[parent_index]
        if is_nnx_module(member):
            owner = ModuleSite(member_path, member, owner, bridge=bridge)
        owners[index] = owner
        yield member_path, member, owner


def modules(
    node: Node, path: str = "", parent: Site | None = None, bridge: Bridge | None = None
) -> list[Site]:
    """A site for each module in `node`, parents first."""
    members = walk_with_owners(node, path, parent, parent.bridge if parent else bridge)
    return [owner for _, member, owner in members if owner and owner.subject is member]


def named_modules(model: nnx.Pytree) -> list[tuple[str, nnx.Module]]:
    """Each module in `model` once. A tied module is listed under its first path."""
    first: dict[int, tuple[str, nnx.Module]] = {}
    for site in modules(model):
        first.setdefault(id(site.subject), (site.path, site.subject))
    return list(first.values())


def members_of_nodes_in(tree: PyTree) -> Iterator[Any]:
    """Each NNX object among the leaves of `tree`, such as a call's result, and all it holds."""
    for leaf in jax.tree.leaves(tree, is_node):
        if is_node(leaf):
            for _, member, _ in walk(leaf):
                yield member


def find(model: nnx.Module, path: str) -> Any:
    """Looks up `path` without walking the model. None means only that a walk is needed to tell."""
    found = model
    if path:
        for name in path.split("."):
            found = _child(found, name)
    return found


def _child(parent: object, name: str) -> Any:
    if isinstance(parent, list | tuple) and name.isdecimal():
        index = int(name)
        return parent[index] if index < len(parent) else None
    if isinstance(parent, nnx.Pytree):
        return dict(compat.data_attributes(parent, [name])).get(name)
    if isinstance(parent, dict):
        return parent.get(name)
    return None


class _StandIn(NamedTuple):
    original: Node  # It is held so that no other object can take its id.
    copy: Node


StandIns: TypeAlias = dict[int, _StandIn]  # By the id of the original.


def stand_in(node: Node, made: StandIns) -> Node:
    """A copy of `node` with shapes in place of arrays, which a host hook can keep past the trace.

    The copies of its members are taken from `made` if they are there, and are added to it if not.
    """

    def without_arrays(x: Any) -> Any:
        if not is_node(x):
            return trees.abstract(x)
        if id(x) in made:
            return made[id(x)].copy
        return stand_in(x, made)

    if isinstance(node, nnx.Variable):
        copy = jax.tree.map(trees.abstract, node)
        made[id(node)] = _StandIn(node, copy)
        return copy

    copy = object.__new__(type(node))
    made[id(node)] = _StandIn(node, copy)  # A member may refer back to `node`, so this comes first.
    copied_attributes = vars(copy)
    copied_attributes.update(vars(node))
    for name, value in attributes(node):
        if is_node(value):
            copied_attributes[name] = without_arrays(value)
        else:
            copied_attributes[name] = jax.tree.map(without_arrays, value, is_leaf=is_node)
    return copy
