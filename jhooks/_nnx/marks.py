"""Marks that let a hook recognise an NNX module in the copies that transforms make of it.

A transform such as `nnx.jit` runs a copy of the module, so a hook cannot go by the module's `id`,
and an extra attribute would show in its state or its checkpoints. But every module has a table
that says which of its attributes are data. That table travels in the graphdef and is no part of
the state, so a `Mark` takes its place. The mark behaves as the table does, and also holds:

- a `Pin` for each hook that was registered on an object and selects this module;
- during a call, the module's `PositionInModel`, with the hooks on classes that select it.

Once its hooks are removed, a mark compares equal to the plain table. Every mark pickles and
deep-copies as the plain table.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from flax import nnx

from jhooks._core.registration import registry
from jhooks._core.sites.site import Crossing, Pinned
from jhooks._jax import bracket
from jhooks._jax.types import PyTree
from jhooks._nnx import compat, graph
from jhooks._nnx.compat import NODE_TABLE

T = TypeVar("T")
_Table: TypeAlias = Any  # A `compat.NodeTable`: NNX's plain table, or a `Mark`.


# When two structures differ by a pin, JAX's error quotes the mark, and so this advice.
FIX_FOR_PINS = "register the hook on the model's class"


class Pin(NamedTuple):
    """How a hook that was registered on an object selects one module in it."""

    path: str  # From that object to the module.
    parts: frozenset[int]  # The parts of `at` that select the module.


Pins: TypeAlias = dict[int, Pin]  # By the id of the hook.


class Selected(NamedTuple):
    """A module that a hook on an object selects, and the pin to give it."""

    module: nnx.Module
    pin: Pin


class PositionInModel(NamedTuple):
    """Where a module lies in the model being called, and the hooks on classes that select it."""

    path: str
    hooks: tuple[tuple[int, Pinned], ...]  # The id of each hook, with its match.
    considered: frozenset[int]  # The ids of all the hooks that were tried, matching or not.
    crossings: tuple[tuple[int, Crossing], ...] = ()  # For a bridge, the hooks that lead into it.


class _Comparable(NamedTuple):
    """What two marks must share for their modules to have the same structure.

    The position's path is left out, so that a model can still stack layers that no hook selects.
    """

    pins: Pins
    class_hooks: tuple[tuple[int, Pinned], ...] = ()
    considered: frozenset[int] = frozenset()
    crossings: tuple[tuple[int, Crossing], ...] = ()


_UNMARKED = _Comparable(pins={})


class Mark(compat.NodeTable):
    """A module's table of data attributes, with the hooks that select the module."""

    def __init__(self, plain: _Table, pins: Pins, position: PositionInModel | None) -> None:
        self.__dict__ = dict(vars(plain))
        self.plain = plain
        self.pins = pins
        self.position = position

    def live_pins(self) -> Pins:
        """The pins of the hooks that are still registered."""
        return {hook_id: pin for hook_id, pin in self.pins.items() if hook_id in registry.live}

    def live_position(self) -> PositionInModel | None:
        """The position, if any hook that it was worked out for is still registered."""
        if self.position is None:
            return None
        is_live = any(hook_id in registry.live for hook_id in self.position.considered)
        return self.position if is_live else None

    def _comparable(self) -> _Comparable:
        position = self.live_position()
        if position is None:
            return _Comparable(self.live_pins())
        return _Comparable(
            self.live_pins(), position.hooks, position.considered, position.crossings
        )

    def __eq__(self, other: Any) -> bool:
        is_mark = isinstance(other, Mark)
        their_table = other.plain if is_mark else other
        if self.plain != their_table:
            return False
        theirs = other._comparable() if is_mark else _UNMARKED
        return self._comparable() == theirs

    def __hash__(self) -> int:
        return hash(self.plain)

    def update(self, other: Any) -> "Mark":
        """NNX replaces the table with this result when an attribute is assigned."""
        plain = self.plain.update(other)
        _note_successor(self.plain, plain)
        return Mark(plain, self.pins, self.position)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.plain,)

    def __repr__(self) -> str:
        """JAX quotes this in its error when two pytree structures differ by a mark."""
        if self.live_pins():
            fix = FIX_FOR_PINS
        elif self.live_position():
            fix = "combine the modules outside the model's methods, or narrow `at`"
        else:
            return repr(self.plain)
        return (
            f"<{self.plain!r} hooked by jhooks: a hooked module's structure differs from that of "
            f"any other. To keep them alike, {fix}>"
        )


class _WantedMark:
    """The mark that one particular module should have.

    When a transform ends, it writes its copy's attributes back to the module, and so may replace
    the mark with an outdated one. This is kept outside the module to restore the mark from.

    Attributes:
        pins: All the module's pins, including those that it inherited as a copy of another.
        own_pins: The ids of the hooks that pinned this very module.
        position: The position that it inherited as a copy of another module.
        positions_by_call: The position that each call in progress has given it, oldest first.
    """

    def __init__(self, module: nnx.Module) -> None:
        self.pins: Pins = {}
        self.own_pins: set[int] = set()
        self.position: PositionInModel | None = None
        self.positions_by_call: dict[object, PositionInModel] = {}
        table = vars(module).get(NODE_TABLE)
        if isinstance(table, Mark):
            self.pins = {key: pin for key, pin in table.pins.items() if abs(key) in registry.live}
            self.position = table.live_position()
        key = id(module)
        # When Python exits, the callback may run after the globals are gone.
        forget = _wanted_marks.pop
        self._ref = weakref.ref(module, lambda _: forget(key, None))


_wanted_marks: dict[int, _WantedMark] = {}  # By the id of the module.


def _wanted_mark(module: nnx.Module) -> _WantedMark:
    """The mark that `module` should have, which is noted now if it was not before."""
    wanted = _wanted_marks.get(id(module))
    if wanted is None:
        wanted = _WantedMark(module)
        _wanted_marks[id(module)] = wanted
    return wanted


def _set_mark(module: nnx.Module, pins: Pins, position: PositionInModel | None) -> None:
    table = vars(module).get(NODE_TABLE)
    if table is None:  # Another thread's transform has emptied the module, and is refilling it.
        return
    plain = table
    if isinstance(table, Mark):
        if table.pins is pins and table.position is position:
            return
        plain = table.plain
    needs_mark = pins or position
    vars(module)[NODE_TABLE] = Mark(plain, pins, position) if needs_mark else plain


def restore(module: nnx.Module) -> None:
    """Gives `module` the mark that it should have, and forgets that once nothing needs it."""
    if id(module) not in _wanted_marks:
        return
    with registry.lock:
        wanted = _wanted_marks.get(id(module))
        if wanted is None:
            return
        newest_first = reversed(wanted.positions_by_call.values())
        _set_mark(module, wanted.pins, next(newest_first, wanted.position))
        if not (wanted.own_pins or wanted.positions_by_call):
            del _wanted_marks[id(module)]


def plain_table(node: nnx.Pytree) -> _Table:
    table = vars(node).get(NODE_TABLE)
    return table.plain if isinstance(table, Mark) else table


def own_table(node: nnx.Pytree) -> _Table | None:
    """The plain table, unless it is still that of the class, which every instance starts with."""
    table = plain_table(node)
    return None if table is getattr(type(node), NODE_TABLE) else table


# By the id of a table that has replaced another, as for a `sow` or `pop`, the first of that line.
_first_tables: dict[int, _Table] = {}


def first_table(table: _Table) -> _Table:
    return _first_tables.get(id(table), table)


def _note_successor(old: _Table, new: _Table) -> None:
    if new is not old and id(new) not in _first_tables:
        _first_tables[id(new)] = first_table(old)
        weakref.finalize(new, _first_tables.pop, id(new), None)


def set_plain_table(node: nnx.Pytree, plain: _Table) -> None:
    """Replaces the table of `node`, and keeps its mark."""
    old = vars(node).get(NODE_TABLE)
    vars(node)[NODE_TABLE] = Mark(plain, old.pins, old.position) if isinstance(old, Mark) else plain


def pins_of(module: nnx.Module) -> Pins:
    source = _wanted_marks.get(id(module)) or vars(module).get(NODE_TABLE)
    return getattr(source, "pins", {})


def inherited_position(module: nnx.Module) -> PositionInModel | None:
    """If `module` is a transform's copy, the position of the module that was copied."""
    source = _wanted_marks.get(id(module)) or vars(module).get(NODE_TABLE)
    return getattr(source, "position", None)


def idle_key(hook_id: int) -> int:
    """The key of a hook's idle pin; see `earlier_graphdefs.py`. Given that, it returns the id."""
    return -hook_id


def set_pin_of_copy(module: nnx.Module, key: int, pin: Pin) -> None:
    """Adds a pin to a module that has just been made, and of which nothing is kept elsewhere."""
    _set_mark(module, {**pins_of(module), key: pin}, inherited_position(module))


def set_pin(module: nnx.Module, hook_id: int, pin: Pin | None) -> None:
    """Marks `module` as selected by a hook, or removes that hook's pin if `pin` is None."""
    if pin is None and hook_id not in pins_of(module):
        restore(module)
        return
    wanted = _wanted_mark(module)
    # The marks in graphdefs that were split earlier share this dict, and must not change.
    wanted.pins = wanted.pins.copy()
    if pin is None:
        wanted.pins.pop(hook_id, None)
        wanted.own_pins.discard(hook_id)
    else:
        wanted.pins[hook_id] = pin
        wanted.own_pins.add(hook_id)
    restore(module)


def with_positions(
    positions: Sequence[tuple[nnx.Module, PositionInModel]], fn: Callable[[], T]
) -> T:
    """Calls `fn` with the modules marked, so that the copies which it makes know their position."""

    def enter() -> None:
        with registry.lock:
            for module, position in positions:
                _wanted_mark(module).positions_by_call[fn] = position
                restore(module)

    def leave() -> None:
        with registry.lock:
            for module, _ in positions:
                _wanted_mark(module).positions_by_call.pop(fn, None)
                restore(module)

    return bracket(enter, fn, leave)


def clear_positions_of_copies(output: PyTree) -> None:
    """A position holds for one call, but a copy in the call's `output` would keep it for good."""
    for member in graph.members_of_nodes_in(output):
        if graph.is_nnx_module(member) and id(member) not in _wanted_marks:
            _set_mark(member, pins_of(member), None)


def delete_attribute(module: nnx.Module, name: str) -> None:
    """For `del module.name` NNX builds a new plain table, so this puts the mark back."""
    table = vars(module).get(NODE_TABLE)
    super(nnx.Module, module).__delattr__(name)
    _note_successor(table.plain if isinstance(table, Mark) else table, plain_table(module))
    if isinstance(table, Mark):
        _set_mark(module, table.pins, table.position)
