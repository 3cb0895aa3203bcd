"""Marks that let a hook recognise an NNX module in the copies that transforms make of it.

A mark stands in for the module's table of data attributes, which travels in its graphdef and is
no part of its state. Marks of hooks that have gone compare equal to the plain table, and every
mark pickles and deep-copies as that table.
"""

import collections
import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jhooks._core import registry
from jhooks._flax import compat, nnx_graph
from jhooks._flax.compat import NODE_TABLE
from jhooks._jax.patches import Patches

MARKED = "hooked by jhooks"  # JAX quotes this when two structures differ by a mark.


class Place(NamedTuple):
    """Where a module lies in the model being called, and the class-target hooks that reach it."""

    path: str
    hooks: tuple[tuple[int, str, str], ...]  # Each one's id, and the two paths of its `Match`.
    considered: frozenset[int]  # All the hooks that were considered.


class Mark(compat.NodeTable):
    def __init__(self, plain: Any, own: dict[int, str], place: Place | None) -> None:
        self.__dict__ = dict(vars(plain))
        self.plain = plain
        self.own = own  # Each instance-target hook's id, and the path from its target.
        self.place = place

    def live(self) -> tuple[dict[int, str], Place | None]:
        ids, place = registry.live_ids, self.place
        own = {hook: path for hook, path in self.own.items() if hook in ids}
        return own, place if place and any(hook in ids for hook in place.considered) else None

    def _meaning(self) -> tuple[Any, ...]:
        own, place = self.live()
        # Not its path: layers that no hook reaches stay alike, so a model can still stack them.
        return own, place and (place.hooks, place.considered)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Mark):
            return self.plain == other.plain and self._meaning() == other._meaning()
        return self.plain == other and self.live() == ({}, None)

    def __hash__(self) -> int:
        return hash(self.plain)

    def update(self, other: Any) -> "Mark":
        return Mark(self.plain.update(other), self.own, self.place)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.plain,)

    def __repr__(self) -> str:
        if self.live() == ({}, None):
            return repr(self.plain)
        way_out = (
            "register the hook on the model's class"
            if self.live()[0]
            else "combine the modules outside the model's methods, or narrow `at`"
        )
        return (
            f"<{self.plain!r} {MARKED}: a hooked module's structure differs from that of any "
            f"other. To keep them alike, {way_out}>"
        )


@dataclasses.dataclass
class _Wish:
    """The mark that one particular object should have, whatever a transform writes over it."""

    ref: weakref.ref[nnx.Module]
    own: dict[int, str]
    inherited: Place | None
    places: list[Place] = dataclasses.field(default_factory=list)
    users: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


_wishes: dict[int, _Wish] = {}


def _set(module: nnx.Module, own: dict[int, str], place: Place | None) -> None:
    table = vars(module).get(NODE_TABLE)
    if table is None:  # Another thread's transform is refilling it.
        return
    if not isinstance(table, Mark):
        vars(module)[NODE_TABLE] = Mark(table, own, place) if own or place else table
    elif table.own is not own or table.place is not place:
        vars(module)[NODE_TABLE] = Mark(table.plain, own, place) if own or place else table.plain


def _mend(module: Any) -> None:
    if wish := _wishes.get(id(module)):
        with registry.lock:
            _set(module, wish.own, wish.places[-1] if wish.places else wish.inherited)


def _wish(module: nnx.Module) -> _Wish:
    key = id(module)
    if key not in _wishes:
        table = vars(module).get(NODE_TABLE)
        own, place = table.live() if isinstance(table, Mark) else ({}, None)
        _wishes[key] = _Wish(weakref.ref(module, lambda _: _wishes.pop(key, None)), own, place)
    return _wishes[key]


def _settle(module: nnx.Module, wish: _Wish) -> None:
    _mend(module)
    if not (wish.users or wish.places):
        del _wishes[id(module)]


def add(module: nnx.Module, hook: int, path: str) -> None:
    wish = _wish(module)
    wish.users[hook] += 1
    wish.own = wish.own | {hook: path}
    _mend(module)


def discard(module: nnx.Module, hook: int) -> None:
    wish = _wish(module)
    wish.users[hook] -= 1
    if wish.users[hook] <= 0:
        del wish.users[hook]
        wish.own = wish.own.copy()
        wish.own.pop(hook, None)
    _settle(module, wish)


@contextlib.contextmanager
def placed(places: Sequence[tuple[nnx.Module, Place]]) -> Iterator[None]:
    """Marks modules for one call, so that they are still known inside the transforms it runs."""
    with registry.lock:
        for module, place in places:
            _wish(module).places.append(place)
            _mend(module)
    try:
        yield
    finally:
        with registry.lock:
            for module, place in places:
                wish = _wish(module)
                wish.places.remove(place)
                _settle(module, wish)


def unplace_copies(tree: Any) -> None:
    """Clears the places of the modules in a call's result, which must not outlive the call."""
    for root in jax.tree.leaves(tree, nnx_graph.is_node):
        for _, module in nnx_graph.named_modules(root) if isinstance(root, nnx.Pytree) else ():
            if id(module) not in _wishes:
                _set(module, own_hooks(module), None)


def own_hooks(module: nnx.Module) -> dict[int, str]:
    if wish := _wishes.get(id(module)):
        return wish.own
    table = vars(module).get(NODE_TABLE)
    return table.own if isinstance(table, Mark) else {}


def inherited_place(module: nnx.Module) -> Place | None:
    """The place of the module that this one is a copy of."""
    if wish := _wishes.get(id(module)):
        return wish.inherited
    table = vars(module).get(NODE_TABLE)
    return table.place if isinstance(table, Mark) else None


def _delete_attribute(module: nnx.Module, name: str) -> None:
    """`del module.name`, which on its own would drop the mark."""
    table = vars(module).get(NODE_TABLE)
    super(nnx.Module, module).__delattr__(name)
    if isinstance(table, Mark):
        _set(module, table.own, table.place)


def install(patches: Patches) -> None:
    patches.set(nnx.Module, "__delattr__", _delete_attribute)
    compat.before_flattening(patches, _wishes, _mend)
