"""Lets a function that jhooks traces change NNX objects in place.

NNX's own transforms copy their arguments and write the changes back. That would miss the objects
that a function closes over, and would lose the identity of a hook's target. So here the function
runs on the objects' shadows, and what it has done to those is repeated once the program has run.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import flax
import jax
from flax import nnx

from jhooks._core.modules.mutable_objects import ArrayKey, Changed, Changes, Hollow, MutableObjects
from jhooks._jax import trees
from jhooks._jax.types import PyTree
from jhooks._nnx import compat, graph, marks, shadows
from jhooks._nnx.compat import NODE_STATE, NODE_TABLE, RAW_VALUE, Node

T = TypeVar("T")
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, type, types.FunctionType})


def _is_variable(node: Node) -> bool:
    return nnx.Variable in type(node).__mro__  # Far faster than Flax's `isinstance`.


def _nodes(roots: Iterable[Node]) -> list[Node]:
    """Each NNX object in `roots`, once. Unlike `graph.walk` this makes no paths, so it is quick."""
    found = {id(root): root for root in roots}
    nodes = list(found.values())
    for node in nodes:  # The list grows as members are found.
        if _is_variable(node):
            continue
        for _, value in _data(node):
            for leaf in _leaves(value):
                if id(leaf) not in found and graph.is_node(leaf):
                    found[id(leaf)] = leaf
                    nodes.append(leaf)
    return nodes


def _data(node: Node) -> list[tuple[str, PyTree]]:
    """The attributes that may hold arrays or other objects."""
    if _is_variable(node):
        return [(RAW_VALUE, node.get_raw_value())]
    return compat.data_attributes(node, sorted(vars(node)))


def _leaves(value: PyTree) -> list[Any]:
    if graph.is_node(value) or isinstance(value, jax.Array):  # Most values are one of these.
        return [value]
    return jax.tree.leaves(value, trees.is_opaque)


def _is_written_in_place(x: object) -> bool:
    """Whether it is a ref, or a variable with `hijax=True`, which is no object of NNX's."""
    if graph.is_node(x) or isinstance(x, jax.Array):
        return False
    return isinstance(x, jax.Ref | nnx.Variable)


def _all_leaves(nodes: Iterable[Node]) -> list[Any]:
    return [leaf for node in nodes for _, value in _data(node) for leaf in _leaves(value)]


def _arrays(nodes: Iterable[Node]) -> list[Any]:
    return list(filter(trees.is_shaped, _all_leaves(nodes)))


def _shadow(node: Node, replace: Callable[[Any], Any], is_mutable: bool) -> Node:
    """An object like `node`, with `replace` of each leaf of its data."""
    shadow = object.__new__(type(node))
    if not _is_variable(node):
        vars(shadow).update(vars(node))
    for name, value in _data(node):
        object.__setattr__(shadow, name, trees.with_leaves(value, replace))
    trace = compat.current_trace() if is_mutable else compat.trace_state(node)
    compat.set_trace_state(shadow, trace)
    return shadow


@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """The value of an attribute that is no data, and so must not be taken apart."""

    value: Any


def _contents(node: Node) -> dict[str, Any]:
    """All that a function could replace in `node`."""
    if _is_variable(node):
        return dict(_data(node))
    # A `functools.cached_property` stores its array without telling NNX that it is data.
    attributes = {
        name: value if isinstance(value, jax.core.Tracer) else _Static(value)
        for name, value in vars(node).items()
    }
    table = _Static(marks.plain_table(node))
    return attributes | dict(_data(node)) | {NODE_TABLE: table, NODE_STATE: vars(node)[NODE_STATE]}


class _Before:
    """One of the `_contents`, as it was when the function began."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._leaves, self._structure = jax.tree.flatten(value, trees.is_opaque)
        self._own_items: list[Any] | None = None
        if type(value) in (list, dict):
            self._own_items = list(value if isinstance(value, dict) else range(len(value)))

    def is_same(self, new: Any) -> bool:
        if isinstance(self._value, _Static):
            return isinstance(new, _Static) and new.value is self._value.value
        structure: object
        leaves, structure = jax.tree.flatten(new, trees.is_opaque)
        return structure == self._structure and trees.same(leaves, self._leaves)

    def items_if_kept(self, new: Any) -> list[Any] | None:
        """The keys or indices that a container had, if the function has changed it in place."""
        return self._own_items if new is self._value else None


class _Write(NamedTuple):
    """A new value for an attribute of the object with that number. None deletes the attribute.

    Attributes:
        replaced: If a list or dict was changed in place, the indices or keys that it had before.
    """

    node: int
    name: str
    value: Hollow | _Static | None
    replaced: list[Any] | None = None


def _refill(container: list[Any] | dict[Any, Any], replaced: list[Any], new: Any) -> None:
    """Others may hold the container too. What they have added to it meanwhile stays."""
    if isinstance(container, list):
        container[: len(replaced)] = new
        return
    container.update(new)
    for key in replaced:
        if key not in new:
            container.pop(key, None)


@dataclasses.dataclass
class _NnxChanges(Changes):
    """Objects are known by their numbers, so the changes can be made to any that are alike.

    Attributes:
        new: The class of each object that the function has added, and a variable's metadata.
    """

    new: list[tuple[type, dict[str, Any] | None]]
    writes: list[_Write]

    def apply(self, members: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        nodes = [*members, *(_empty(cls, metadata) for cls, metadata in self.new)]
        remaining = iter(arrays)
        for number, name, value, replaced in self.writes:
            node = nodes[number]
            if value is None:
                vars(node).pop(name, None)
            elif isinstance(value, Hollow) and replaced is not None:
                _refill(getattr(node, name), replaced, value.fill(remaining, nodes))
            elif isinstance(value, Hollow):
                object.__setattr__(shadows.of(node), name, value.fill(remaining, nodes))
            elif name == NODE_TABLE:
                marks.set_plain_table(node, value.value)
            else:
                vars(node)[name] = value.value
        return nodes


def _empty(cls: type, metadata: dict[str, Any] | None) -> Node:
    node: Node = object.__new__(cls)
    if metadata is not None:
        compat.set_metadata(node, dict(metadata))
        compat.set_trace_state(node, compat.current_trace())
    return node


class NnxObjects(MutableObjects):
    """The NNX objects among some candidates, and all those that they hold."""

    def __init__(self, candidates: Iterable[object]) -> None:
        self.roots = list({id(x): x for x in candidates if graph.is_node(x)}.values())
        if self.roots:
            compat.MUTATION.require()
        self.members = _nodes(self.roots)
        self.arrays = _arrays(self.members)
        self._as_found = self._attributes()

    def _attributes(self) -> list[Any]:
        return [
            value
            for node in self.members
            for value in ([node.get_raw_value()] if _is_variable(node) else vars(node).values())
        ]

    def structure(self) -> list[object]:
        numbers = {id(node): i for i, node in enumerate(self.members)}
        found: list[object] = []

        def add(value: object) -> None:
            if id(value) in numbers:
                found.append((numbers[id(value)],))
            elif trees.is_array(value):
                found.append(jax.Array)
            else:
                found.extend((type(value), value))

        for node in self.members:
            found.append(type(node))
            if _is_variable(node):
                own = {**compat.metadata(node), RAW_VALUE: node.get_raw_value()}
            else:
                own = {k: v for k, v in vars(node).items() if not compat.is_internal(k)}
            for name in sorted(own):
                found.append(name)
                value = own[name]
                # This runs at each call, and most values are of the first two kinds.
                if type(value) in _PLAIN_TYPES:
                    found += type(value), value
                elif id(value) in numbers or isinstance(value, jax.Array):
                    add(value)
                else:
                    leaves, treedef = jax.tree.flatten(value, graph.is_node)
                    found.append(treedef)
                    for leaf in leaves:
                        add(leaf)
        return found

    def are_as_found(self) -> bool:
        return trees.same(self._attributes(), self._as_found)

    def read(self) -> dict[ArrayKey, Any]:
        # An optimizer may hold the same arrays as its model, whose paths read better in a message.
        models_first = sorted(self.roots, key=graph.is_nnx_module, reverse=True)
        return {
            (path, id(root), index): leaf[...] if isinstance(leaf, jax.Ref) else leaf
            for root in models_first
            for path, x, _ in graph.walk(root)
            if not isinstance(x, nnx.Pytree)
            for index, leaf in enumerate(jax.tree.leaves(x))
        }

    def mutable_here(self) -> set[int]:
        return {id(node) for node in self.members if compat.trace_state(node).is_valid()}

    def changing(
        self, fn: Callable[[], T], arrays: Sequence[Any], mutable: set[int]
    ) -> tuple[T, Changed]:
        def run() -> tuple[T, Changed]:
            before = [
                {name: _Before(value) for name, value in _contents(node).items()}
                for node in self.members
            ]
            return fn(), self._changes_since(before)

        return self._on_shadows(run, arrays, mutable, other=lambda x: x)

    def discarding(self, fn: Callable[[], T], arrays: Sequence[Any], is_vmapped: bool) -> T:
        everything = set(map(id, self.members))
        # These are written when the program runs, so the program must write the old values back.
        written = {id(x): x for x in _all_leaves(self.members) if _is_written_in_place(x)}
        values = {key: x[...] for key, x in written.items()}
        copies = {}
        if is_vmapped:  # A vmap cannot write a ref from outside, so each example gets its own.
            refs = [key for key, x in written.items() if isinstance(x, jax.Ref)]
            copies = {key: jax.new_ref(values[key]) for key in refs}

        result = self._on_shadows(fn, arrays, everything, lambda x: copies.get(id(x), x))
        for key, x in written.items():
            # Newer Flax lets no transform write to some, which therefore have not changed.
            with contextlib.suppress(flax.errors.ImmutableVariableError):
                if key not in copies:
                    x[...] = values[key]
        return result

    def _on_shadows(
        self,
        fn: Callable[[], T],
        arrays: Sequence[Any],
        mutable: set[int],
        other: Callable[[Any], Any],
    ) -> T:
        remaining = iter(arrays)

        def replace(leaf: Any) -> Any:
            return next(remaining) if trees.is_shaped(leaf) else other(leaf)

        made = {id(node): _shadow(node, replace, id(node) in mutable) for node in self.members}
        return shadows.during(made, fn)

    def _changes_since(self, before: list[dict[str, _Before]]) -> Changed:
        nodes = _nodes(self.members)
        numbers = {id(node): i for i, node in enumerate(nodes)}
        added = nodes[len(self.members) :]
        arrays: list[Any] = []
        writes = []
        for number, (node, old) in enumerate(zip(nodes, before + [{}] * len(added), strict=True)):
            contents = _contents(node)
            if not old and NODE_TABLE in contents:  # It may be a copy, which keeps its hooks.
                contents[NODE_TABLE] = _Static(vars(node)[NODE_TABLE])
            writes += [_Write(number, name, None) for name in old.keys() - contents]
            for name, value in contents.items():
                if name in old and old[name].is_same(value):
                    continue
                # A variable's value is shared with its copies, and so is never changed in place.
                is_in_module = name in old and not _is_variable(node)
                replaced = old[name].items_if_kept(value) if is_in_module else None
                if not isinstance(value, _Static):
                    own_arrays, value = Hollow.of(value, numbers)
                    arrays += own_arrays
                writes.append(_Write(number, name, value, replaced))
        new = [(type(x), compat.metadata(x) if _is_variable(x) else None) for x in added]
        return Changed(arrays, numbers, _NnxChanges(new, writes))
