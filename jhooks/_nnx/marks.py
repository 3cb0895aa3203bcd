"""Marks that let a hook recognise an NNX module in the copies that transforms make of it.

A mark stands in for the module's table of data attributes, which travels in its graphdef and is
no part of its state. Marks of hooks that have gone compare equal to the plain table, and every
mark pickles and deep-copies as that table.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

from jhooks._core import diagnostics, registry
from jhooks._core.site import Pinned
from jhooks._jax import Patches, bracket
from jhooks._nnx import compat, graph
from jhooks._nnx.compat import NODE_TABLE

T = TypeVar("T")


class Pin(NamedTuple):
    """How a hook on an object reaches a module: its path from there, and the parts of `at`."""

    path: str
    parts: frozenset[int]


class Position(NamedTuple):
    """Where a module lies in the model being called, and the hooks on classes that reach it."""

    path: str
    hooks: tuple[tuple[int, Pinned], ...]  # By id.
    considered: frozenset[int]  # All the hooks that were considered.


class Mark(compat.NodeTable):
    def __init__(self, plain: Any, pins: dict[int, Pin], position: Position | None) -> None:
        self.__dict__ = dict(vars(plain))
        self.plain = plain
        self.pins = pins  # By the id of the hook.
        self.position = position

    def live(self) -> tuple[dict[int, Pin], Position | None]:
        pins = {hook: pin for hook, pin in self.pins.items() if hook in registry.live}
        considered = self.position.considered if self.position else ()
        return pins, self.position if any(hook in registry.live for hook in considered) else None

    def _meaning(self) -> tuple[Any, ...]:
        pins, position = self.live()
        # Not its path: layers that no hook reaches stay alike, so a model can still stack them.
        return pins, position and (position.hooks, position.considered)

    def __eq__(self, other: Any) -> bool:
        is_mark = isinstance(other, Mark)
        if self.plain != (other.plain if is_mark else other):
            return False
        theirs: tuple[Any, ...] = other._meaning() if is_mark else ({}, None)
        ours = self._meaning()
        for hook in filter(None, map(registry.local().internal.get, ours[0].keys() ^ theirs[0])):
            diagnostics[hook.selector].has_clashed = True
        return ours == theirs

    def __hash__(self) -> int:
        return hash(self.plain)

    def update(self, other: Any) -> "Mark":
        return Mark(self.plain.update(other), self.pins, self.position)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.plain,)

    def __repr__(self) -> str:  # JAX quotes this when two structures differ by a mark.
        if self.live() == ({}, None):
            return repr(self.plain)
        way_out = (
            "register the hook on the model's class"
            if self.live()[0]
            else "combine the modules outside the model's methods, or narrow `at`"
        )
        return (
            f"<{self.plain!r} hooked by jhooks: a hooked module's structure differs from that of "
            f"any other. To keep them alike, {way_out}>"
        )


class _Original:
    """The mark that one particular object should have, whatever a transform writes over it."""

    def __init__(self, module: nnx.Module) -> None:
        table = vars(module).get(NODE_TABLE)
        self.pins, self.position = table.live() if isinstance(table, Mark) else ({}, None)
        self.own_pins: set[int] = set()  # The rest, like `position`, came with it as a copy.
        self.placed: dict[object, Position] = {}  # By each call in progress.
        key, forget = id(module), _originals.pop  # At exit, the callback may outlive the globals.
        self._ref = weakref.ref(module, lambda _: forget(key, None))
        _originals[key] = self


_originals: dict[int, _Original] = {}  # By the id of the module.


def _set(module: nnx.Module, pins: dict[int, Pin], position: Position | None) -> None:
    table = vars(module).get(NODE_TABLE)
    is_mark = isinstance(table, Mark)
    # It is None while another thread's transform is refilling it.
    if table is not None and not (is_mark and table.pins is pins and table.position is position):
        plain = table.plain if is_mark else table
        vars(module)[NODE_TABLE] = Mark(plain, pins, position) if pins or position else plain


def _mend(module: Any) -> None:
    with registry.lock:
        if original := _originals.get(id(module)):
            position = next(reversed(original.placed.values()), original.position)
            _set(module, original.pins, position)
            if not (original.own_pins or original.placed):
                del _originals[id(module)]


def disabled_key(hook: int) -> int:
    """The key that stands for a hook among the pins while it is disabled, and the other way round.

    No hook has it, so it changes no structure. It only tells on the copies made meanwhile.
    """
    return -hook


def pin(module: nnx.Module, hook: int, how: Pin | None) -> None:
    """Marks `module` as reached by `hook`, or with None unmarks it."""
    if how is None and hook not in mark_of(module)[0]:
        return _mend(module)
    original = _originals.get(id(module)) or _Original(module)
    original.pins = original.pins.copy()  # Earlier marks keep the old ones.
    if how is None:
        original.pins.pop(hook, None)
        original.own_pins.discard(hook)
    else:
        original.pins[hook] = how
        original.own_pins.add(hook)
    _mend(module)


def while_placed(modules: Sequence[tuple[nnx.Module, Position]], fn: Callable[[], T]) -> T:
    """Marks modules for one call, so that they are still known inside the transforms it runs."""

    def place(is_placed: bool) -> None:
        with registry.lock:
            for module, position in modules:
                placed = (_originals.get(id(module)) or _Original(module)).placed
                placed[fn] = position
                if not is_placed:
                    del placed[fn]
                _mend(module)

    return bracket(lambda: place(True), fn, lambda: place(False))


def unplace_copies(tree: Any) -> None:
    """Clears the positions of the modules in a call's result, which must not outlive the call."""
    for root in filter(graph.is_node, jax.tree.leaves(tree, graph.is_node)):
        for site in graph.modules(root):
            if id(site.subject) not in _originals:
                _set(site.subject, mark_of(site.subject)[0], None)


def mark_of(module: nnx.Module) -> tuple[dict[int, Pin], Position | None]:
    """A module's pins, and the position of the module that it is a copy of."""
    source = _originals.get(id(module)) or vars(module).get(NODE_TABLE)
    return getattr(source, "pins", {}), getattr(source, "position", None)


def _delete_attribute(module: nnx.Module, name: str) -> None:
    """`del module.name`, which on its own would drop the mark."""
    table = vars(module).get(NODE_TABLE)
    super(nnx.Module, module).__delattr__(name)
    if isinstance(table, Mark):
        _set(module, table.pins, table.position)


def _mending(flatten: Callable[..., Any]) -> Callable[..., Any]:
    def mend_and_flatten(*args: Any) -> Any:  # It is on the path of every `nnx.jit`.
        if id(args[0]) in _originals:
            _mend(args[0])
        return flatten(*args)

    return mend_and_flatten


def _install(patches: Patches) -> None:
    compat.NNX.require()
    patches.set(nnx.Module, "__delattr__", _delete_attribute)
    compat.graph_flatten.patch(patches, _mending)


patches = Patches(_install)
