"""Lets a function that jhooks traces change NNX objects in place.

NNX refuses a change to an object from inside a later trace. Its own transforms copy their arguments
and write the changes back, but that would miss the objects that a function closes over, and would
lose the identity of a hook's target. So here the objects themselves are made mutable inside the new
trace, and the tracers are taken out of them before it ends.
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from jhooks._core.modules.library_protocol import ArrayKey, MutableObjects
from jhooks._jax import Patches, bracket, trees
from jhooks._jax.types import PyTree
from jhooks._nnx import compat, graph
from jhooks._nnx.compat import Node, TraceState

T = TypeVar("T")
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, type, types.FunctionType})
_ONE_ARRAY = trees.split(np.zeros(()), is_leaf=None)[1]


class _Permission(NamedTuple):
    """Objects that may be changed in a trace that is not their own."""

    trace: TraceState
    states: dict[int, TraceState]  # Those of the objects, by id.


_permissions: dict["NnxObjects", _Permission] = {}


def _also_if_permitted(is_valid: Callable[[TraceState], bool]) -> Callable[[TraceState], bool]:
    def is_valid_or_permitted(state: TraceState) -> bool:
        if is_valid(state):
            return True
        # A trace is current on its own thread alone, so a permission does not reach other threads.
        permissions = list(_permissions.values())
        return any(is_valid(p.trace) for p in permissions if id(state) in p.states)

    return is_valid_or_permitted


_patches = Patches(lambda patches: compat.is_valid.patch(patches, _also_if_permitted))


class _Attribute(NamedTuple):
    """An attribute that holds arrays, and the rest of its value."""

    node: Node
    name: str
    skeleton: trees.Skeleton


def _is_variable(node: Node) -> bool:
    return nnx.Variable in type(node).__mro__  # Far faster than Flax's `isinstance`.


def _nodes(roots: Iterable[Node]) -> list[Node]:
    """Each NNX object in `roots`, once. Unlike `graph.walk` this makes no paths, so it is quick."""
    found = {id(root): root for root in roots}
    nodes = list(found.values())
    for node in nodes:  # The list grows as members are found.
        if _is_variable(node):
            continue
        for _, value in compat.data_attributes(node, sorted(vars(node))):
            leaves = [value] if graph.is_node(value) else jax.tree.leaves(value, graph.is_node)
            for leaf in leaves:
                if id(leaf) not in found and graph.is_node(leaf):
                    found[id(leaf)] = leaf
                    nodes.append(leaf)
    return nodes


def _contents(
    nodes: Iterable[Node], take: Callable[[Any], bool] = trees.is_shaped
) -> Iterator[tuple[_Attribute, list[Any]]]:
    """Each attribute of `nodes` that holds arrays, or other leaves to `take`, with those."""
    for node in nodes:
        if _is_variable(node):
            attributes = [(compat.RAW_VALUE, node.get_raw_value())]
        else:
            attributes = compat.data_attributes(node, sorted(vars(node)))
        for name, value in attributes:
            if graph.is_node(value):
                continue
            if isinstance(value, jax.Array) and take(value):
                yield _Attribute(node, name, _ONE_ARRAY), [value]
                continue
            arrays, skeleton = trees.split(value, take)
            if arrays:
                yield _Attribute(node, name, skeleton), arrays


def _write(attributes: Iterable[_Attribute], arrays: Iterable[Sequence[Any]]) -> None:
    for attribute, own in zip(attributes, arrays, strict=True):
        object.__setattr__(attribute.node, attribute.name, attribute.skeleton.fill(own))


class NnxObjects(MutableObjects):
    """The NNX objects among some candidates, and all those that they hold."""

    def __init__(self, candidates: Iterable[object]) -> None:
        self.roots = list({id(x): x for x in candidates if graph.is_node(x)}.values())
        if self.roots:
            compat.MUTATION.require()
        self.members = _nodes(self.roots)
        contents = list(_contents(self.members))
        self._attributes = [attribute for attribute, _ in contents]
        self.arrays = [arrays for _, arrays in contents]
        self._dicts = [(node, dict(vars(node))) for node in self.members if not _is_variable(node)]
        self._states = {id(node): compat.trace_state(node) for node in self.members}
        # An object that may not be changed out here may not be changed inside the trace either.
        self._mutable_states = [state for state in self._states.values() if state.is_valid()]
        self._outer_trace = compat.current_trace()

    def holds(self, x: object) -> bool:
        return id(x) in self._states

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
                own = {**compat.metadata(node), compat.RAW_VALUE: node.get_raw_value()}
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

    def current(self) -> PyTree:
        found = []
        for node, name, skeleton in self._attributes:
            value = getattr(node, name)
            found.append(
                [value] if skeleton is _ONE_ARRAY else trees.split(value, trees.is_shaped)[0]
            )
        return found

    def write(self, arrays: PyTree) -> None:
        _write(self._attributes, arrays)

    def read(self) -> dict[ArrayKey, Any]:
        leaves = self._leaves()
        return {key: x[...] if isinstance(x, jax.Ref) else x for key, x in leaves.items()}

    def _leaves(self) -> dict[ArrayKey, Any]:
        # An optimizer may hold the same arrays as its model, whose paths read better in a message.
        models_first = sorted(self.roots, key=graph.is_nnx_module, reverse=True)
        return {
            (path, id(root), index): leaf
            for root in models_first
            for path, x, _ in graph.walk(root)
            if not isinstance(x, nnx.Pytree)
            for index, leaf in enumerate(jax.tree.leaves(x))
        }

    def mutable_during(self, fn: Callable[[], T]) -> T:
        return self._permitting(self._mutable_states, fn)

    def _permitting(self, states: Iterable[TraceState], fn: Callable[[], T]) -> T:
        inner_trace = compat.current_trace()

        def enter() -> None:
            _patches.hold(self)
            _permissions[self] = _Permission(inner_trace, {id(state): state for state in states})

        def leave() -> None:
            _permissions.pop(self, None)
            _patches.release(self)
            # An object that was made or refilled in the trace would belong to it for good.
            for node in _nodes([*self.roots, *self.members]):
                if compat.trace_state(node) == inner_trace:
                    compat.set_trace_state(node, self._states.get(id(node), self._outer_trace))

        return bracket(enter, fn, leave)

    def take_changes(self) -> tuple[Callable[[PyTree], None], PyTree]:
        before = {
            (id(attribute.node), attribute.name): arrays
            for attribute, arrays in zip(self._attributes, self.arrays, strict=True)
        }
        changed = []
        tracers = []
        for attribute, arrays in list(_contents(_nodes(self.roots))):
            if not trees.same(arrays, before.get((id(attribute.node), attribute.name), [])):
                changed.append(attribute)
                tracers.append(arrays)
                object.__setattr__(attribute.node, attribute.name, None)
        return functools.partial(_write, changed), tracers

    def revert(self) -> None:
        for node, attributes in self._dicts:
            current: dict[str, Any] = node.__dict__
            current.update(attributes)
            for name in current.keys() - attributes.keys():
                del current[name]
        _write(self._attributes, self.arrays)

    def unchanged_by(self, fn: Callable[[], T], arrays: PyTree, is_vmapped: bool = False) -> T:
        def with_arrays() -> T:
            return bracket(lambda: _write(self._attributes, arrays), fn, self.revert)

        run = functools.partial(self._permitting, self._states.values(), with_arrays)
        if is_vmapped:
            return self._with_copies_of_refs(run)
        # A ref is written when the program runs, so the program must write the old value back.
        refs = [(x, x[...]) for x in self._leaves().values() if isinstance(x, jax.Ref)]
        result = run()
        for ref, value in refs:
            ref[...] = value
        return result

    def _with_copies_of_refs(self, fn: Callable[[], T]) -> T:
        """A vmap cannot write a ref from outside, so each example gets refs of its own."""
        found = list(_contents(self.members, take=lambda x: isinstance(x, jax.Ref)))
        attributes = [attribute for attribute, _ in found]
        originals = [refs for _, refs in found]
        copy_of = {id(ref): jax.new_ref(ref[...]) for refs in originals for ref in refs}
        copies = [[copy_of[id(ref)] for ref in refs] for refs in originals]
        return bracket(
            lambda: _write(attributes, copies), fn, lambda: _write(attributes, originals)
        )

    def across(self, transform: Callable[[Callable[[], Any]], Any], fn: Callable[[], T]) -> T:
        """`transform(fn)`, which traces `fn`, with the changes that it makes to the objects."""
        writers = []

        def with_changes() -> tuple[T, PyTree]:
            result = fn()
            write, tracers = self.take_changes()
            writers.append(write)
            return result, tracers

        try:
            result, values = transform(lambda: self.mutable_during(with_changes))
        except BaseException:
            self.revert()
            raise
        writers[-1](values)
        return result
