"""Lets a traced function use NNX objects in place.

NNX's transforms copy their arguments and write the changes back. That would miss the objects a
function closes over, and would lose the identity of a hook's target. A loan instead lets this
thread mutate the objects inside the new trace, and afterwards takes the tracers out of them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jhooks._flax import compat, nnx_graph
from jhooks._jax import closures, trees

Cell = tuple[Any, str]  # An object, and the name of an attribute that holds arrays.
_ONE_ARRAY = trees.split(np.zeros(()))[1]


def _nodes(roots: Iterable[Any]) -> list[Any]:
    found = {id(root): root for root in roots}
    queue = list(found.values())
    for node in queue:
        for _, member in nnx_graph.members(node) if isinstance(node, nnx.Pytree) else ():
            if nnx_graph.is_node(member) and id(member) not in found:
                found[id(member)] = member
                queue.append(member)
    return queue


def _contents(nodes: Iterable[Any]) -> Iterator[tuple[Cell, list[Any], trees.Skeleton]]:
    for node in nodes:
        if isinstance(node, nnx.Variable):
            attributes = [(compat.RAW_VALUE, node.get_raw_value())]
        else:
            attributes = sorted(compat.data_attributes(node), key=lambda item: item[0])
        for name, value in attributes:
            if isinstance(value, jax.Array):
                yield (node, name), [value], _ONE_ARRAY
            elif not nnx_graph.is_node(value):
                arrays, skeleton = trees.split(value)
                if arrays:
                    yield (node, name), arrays, skeleton


class Changes:
    """Which attributes a trace has changed. Their arrays travel separately."""

    def __init__(self, cells: Sequence[tuple[Cell, trees.Skeleton]]) -> None:
        self._cells = cells

    def write(self, arrays: Sequence[Sequence[Any]]) -> None:
        for (cell, skeleton), values in zip(self._cells, arrays, strict=True):
            object.__setattr__(*cell, skeleton.fill(values))


class Loan:
    """The NNX objects among `arguments`, and those that `fn` closes over."""

    def __init__(self, fn: Any, arguments: Any) -> None:
        closed_over = closures.reachable(fn, stop=trees.is_opaque)
        leaves = [*jax.tree.leaves(arguments, trees.is_opaque), *closed_over]
        self.roots = list({id(x): x for x in leaves if nnx_graph.is_node(x)}.values())
        self._nodes = _nodes(self.roots)
        self._before = list(_contents(self._nodes))
        self._cells = Changes([(cell, skeleton) for cell, _, skeleton in self._before])
        self._attributes = [(n, dict(vars(n))) for n in self._nodes if isinstance(n, nnx.Pytree)]
        self._states = {id(node): compat.trace_state(node) for node in self._nodes}
        self._mutable = [state for state in self._states.values() if state.is_valid()]
        self._here = compat.current_trace_state()

    @property
    def arrays(self) -> list[list[Any]]:
        return [arrays for _, arrays, _ in self._before]

    def structure(self) -> Any:
        """Everything about the objects but their arrays, for a cache key: a cheap graphdef."""
        positions = {id(node): (i,) for i, node in enumerate(self._nodes)}

        def describe(node: Any) -> Any:
            if isinstance(node, nnx.Variable):
                value = node.get_raw_value()
                static = None if isinstance(value, jax.Array) else trees.split(value)[1]
                return type(node), tuple(node.get_metadata().items()), static
            leaves, treedef = jax.tree.flatten(vars(node), nnx_graph.is_node)
            statics = [None if trees.is_array(x) else positions.get(id(x), x) for x in leaves]
            return type(node), treedef, tuple(statics)

        return tuple(map(describe, self._nodes))

    def holds(self, x: Any) -> bool:
        return id(x) in self._states

    def take_changes(self) -> tuple[Changes, list[list[Any]]]:
        """At the end of `lent`, takes the new arrays out of the objects, so that none leaks."""
        before = {(id(node), name): list(map(id, a)) for (node, name), a, _ in self._before}
        changed = [
            (cell, arrays, skeleton)
            for cell, arrays, skeleton in _contents(_nodes(self.roots))
            if before.get((id(cell[0]), cell[1])) != list(map(id, arrays))
        ]
        for cell, _, _ in changed:
            object.__setattr__(*cell, None)
        return Changes([(c, s) for c, _, s in changed]), [arrays for _, arrays, _ in changed]

    @contextlib.contextmanager
    def lent(self, arrays: Sequence[Sequence[Any]] | None = None) -> Iterator[None]:
        """Makes the objects mutable in the current trace.

        Follow it with `Changes.write` or `revert`. With `arrays`, the objects hold those for the
        duration and are then reverted.
        """
        inside = compat.current_trace_state()
        try:
            if arrays is not None:
                self._cells.write(arrays)
            with compat.valid_in_this_trace(
                self._mutable if arrays is None else self._states.values()
            ):
                yield
        except BaseException:
            self.revert()
            raise
        else:
            if arrays is not None:
                self.revert()
        finally:
            for node in _nodes([*self.roots, *self._nodes]):
                if compat.trace_state(node) == inside:
                    compat.set_trace_state(node, self._states.get(id(node), self._here))

    def revert(self) -> None:
        for node, attributes in self._attributes:
            vars(node).update(attributes)
            for name in vars(node).keys() - attributes.keys():
                del vars(node)[name]
        self._cells.write(self.arrays)
