"""Lets a traced function use NNX objects in place.

NNX's transforms copy their arguments and write the changes back. That would miss the objects a
function closes over, and would lose the identity of a hook's target. A loan instead lets this
thread mutate the objects inside the new trace, and afterwards takes the tracers out of them.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jhooks._adapters import compat, nnx_graph
from jhooks._jax import Patches, bracket, closures, trees

T = TypeVar("T")

Cell = tuple[Any, str]  # An object, and the name of an attribute that holds arrays.
_ONE_ARRAY = trees.split(np.zeros(()))[1]


@functools.lru_cache(256)
def _is_plain(cls: type) -> bool:
    is_array = issubclass(cls, jax.Array | jax.core.Tracer | np.ndarray | np.generic)
    return cls is type(None) or not (is_array or jax.tree_util.is_tree_node(cls))


def _nodes(roots: Iterable[Any]) -> list[Any]:
    """Each NNX object in `roots`, once. Unlike a walk, this makes no paths, and so is quick."""
    found = {id(root): root for root in roots}
    nodes = list(found.values())
    for node in nodes:
        if nnx.Pytree in type(node).__mro__:
            for _, value in compat.data_attributes(node, sorted(vars(node))):
                for x in (
                    [value]
                    if nnx_graph.is_node(value)
                    else jax.tree.leaves(value, nnx_graph.is_node)
                ):
                    if id(x) not in found and nnx_graph.is_node(x):
                        nodes.append(found.setdefault(id(x), x))
    return nodes


# For each loan in progress: its trace, and by id the trace states that are valid in it.
_open: dict[object, tuple[Any, dict[int, Any]]] = {}


def _also_if_lent(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def is_valid_or_lent(self: Any) -> bool:  # A trace is current only on its own thread.
        loans = list(_open.values())
        return is_valid(self) or any(is_valid(trace) for trace, ids in loans if id(self) in ids)

    return is_valid_or_lent


_patches = Patches(lambda patches: compat.is_valid.patch(patches, _also_if_lent))


def _contents(nodes: Iterable[Any]) -> Iterator[tuple[Cell, list[Any], trees.Skeleton]]:
    for node in nodes:
        if nnx.Pytree in type(node).__mro__:
            attributes = compat.data_attributes(node, sorted(vars(node)))
        else:
            attributes = [(compat.RAW_VALUE, node.get_raw_value())]
        for name, value in attributes:
            if nnx_graph.is_node(value):
                continue
            if isinstance(value, jax.Array):
                yield (node, name), [value], _ONE_ARRAY
            else:
                arrays, skeleton = trees.split(value, trees.is_shaped)
                if arrays:
                    yield (node, name), arrays, skeleton


def _write(cells: Iterable[tuple[Cell, Any, trees.Skeleton]], arrays: Iterable[Any]) -> None:
    for (cell, _, skeleton), values in zip(cells, arrays, strict=True):
        object.__setattr__(*cell, skeleton.fill(values))


class Loan:
    """The NNX objects among `arguments`, and those that `fn` closes over.

    Unless they `may_change`, they are only ever lent with other arrays.
    """

    def __init__(self, fn: Any, arguments: Any, may_change: bool = True) -> None:
        closed_over = closures.reachable(fn, stop=trees.is_opaque)
        leaves = [*jax.tree.leaves(arguments, trees.is_opaque), *closed_over]
        self.roots = list({id(x): x for x in leaves if nnx_graph.is_node(x)}.values())
        if self.roots:
            compat.MUTATION.require()
        self._nodes = _nodes(self.roots)
        self._before = list(_contents(self._nodes))
        self.arrays = [arrays for _, arrays, _ in self._before]
        self._attributes = [
            (n, dict(vars(n))) for n in self._nodes if nnx.Pytree in type(n).__mro__
        ]
        self._states = {id(node): compat.trace_state(node) for node in self._nodes}
        self._mutable = [s for s in self._states.values() if may_change and s.is_valid()]
        self._here = nnx.tracers.TraceState()

    def structure(self) -> Any:
        """Everything about the objects but their arrays, for a cache key: a cheap graphdef."""
        positions = {id(node): (i,) for i, node in enumerate(self._nodes)}

        def describe(node: Any) -> Any:
            if nnx.Pytree in type(node).__mro__:
                return type(node), {name: attribute(x) for name, x in vars(node).items()}
            value = node.get_raw_value()
            static = None if isinstance(value, jax.Array) else trees.split(value)[1]
            return type(node), dict(compat.metadata(node)), static

        def attribute(value: Any) -> Any:
            cls: Any = type(value)
            if id(value) in positions or _is_plain(cls):
                return positions.get(id(value), value)
            leaves, treedef = jax.tree.flatten(value, nnx_graph.is_node)
            return treedef, [None if trees.is_array(x) else positions.get(id(x), x) for x in leaves]

        return tuple(map(describe, self._nodes))

    def watch(self) -> Callable[[], bool]:
        """A quick test that the objects still hold the very same things. It may err towards no."""
        variables = [node for node in self._nodes if isinstance(node, nnx.Variable)]
        objects = [node for node, _ in self._attributes]

        def held() -> list[Any]:
            dicts = [*map(vars, objects), *map(compat.metadata, variables)]
            values = map(operator.attrgetter(compat.RAW_VALUE), variables)
            return [*values, *itertools.chain(*dicts, *(x.values() for x in dicts))]

        def is_fixed(x: Any) -> bool:
            cls: Any = type(x)
            is_whole = _is_plain(cls) or nnx_graph.is_node(x) or isinstance(x, jax.Array)
            return all(map(is_fixed, x)) if cls is tuple else is_whole or compat.is_bookkeeping(x)

        before = held()
        can_tell = all(map(is_fixed, before))
        return lambda: can_tell and trees.same(held(), before)

    def read(self) -> dict[tuple[str, int, int], Any]:
        """What the objects hold now, by its path, object and leaf. Models come first."""
        return {key: x[...] if isinstance(x, jax.Ref) else x for key, x in self._leaves().items()}

    def _leaves(self) -> dict[tuple[str, int, int], Any]:
        return {
            (path, id(root), i): leaf
            for root in sorted(self.roots, key=nnx_graph.is_nnx_module, reverse=True)
            for path, x, _ in nnx_graph.walk(root)
            if not isinstance(x, nnx.Pytree)
            for i, leaf in enumerate(jax.tree.leaves(x))
        }

    def refs(self) -> list[jax.Ref]:
        return [x for x in self._leaves().values() if isinstance(x, jax.Ref)]

    def holds(self, x: Any) -> bool:
        return id(x) in self._states

    def take_changes(self) -> tuple[Callable[[Any], None], list[list[Any]]]:
        """Takes the new arrays out of the objects, so that none leaks. Gives a writer for them."""
        before = {(id(node), name): list(map(id, a)) for (node, name), a, _ in self._before}
        changed = [
            (cell, arrays, skeleton)
            for cell, arrays, skeleton in _contents(_nodes(self.roots))
            if before.get((id(cell[0]), cell[1])) != list(map(id, arrays))
        ]
        for cell, _, _ in changed:
            object.__setattr__(*cell, None)
        cells = [(cell, None, skeleton) for cell, _, skeleton in changed]
        return functools.partial(_write, cells), [arrays for _, arrays, _ in changed]

    def lend(self, fn: Callable[[], T], arrays: Sequence[Sequence[Any]] | None = None) -> T:
        """Calls `fn`, with the objects mutable in the current trace.

        Follow it with that writer or `revert`. With `arrays`, the objects hold those for the
        duration and are then reverted.
        """
        inside = nnx.tracers.TraceState()
        states = self._mutable if arrays is None else self._states.values()

        def enter() -> None:
            if self.roots:
                _patches.hold(self)
            _open[self] = inside, {id(state): state for state in states}
            if arrays is not None:
                _write(self._before, arrays)

        def leave() -> None:
            _open.pop(self, None)
            _patches.release(self)
            if arrays is not None:
                self.revert()
            for node in _nodes([*self.roots, *self._nodes]):
                if compat.trace_state(node) == inside:
                    compat.set_trace_state(node, self._states.get(id(node), self._here))

        return bracket(enter, fn, leave)

    def across(self, transform: Callable[[Callable[[], Any]], Any], fn: Callable[[], T]) -> T:
        """`transform(fn)`, which traces `fn`, with the changes that it makes to the objects."""
        writers = []

        def with_changes() -> Any:
            result, (write, changed) = fn(), self.take_changes()
            writers.append(write)
            return result, changed

        try:
            result, changed = transform(lambda: self.lend(with_changes))
        except BaseException:
            self.revert()
            raise
        writers[-1](changed)
        return result

    def revert(self) -> None:
        for node, attributes in self._attributes:
            vars(node).update(attributes)
            for name in vars(node).keys() - attributes.keys():
                del vars(node)[name]
        _write(self._before, self.arrays)
