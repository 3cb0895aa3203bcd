"""Refuses a copy of a hooked NNX object that lacks the hook, as one from an earlier graphdef does.

Such a copy has the object's own table (see `identity.py`), and no pin. So has a clone that was made
before the hook, which is another model. But a clone is flattened before any transform copies it,
and is then marked as standing apart. What `merge` makes without that mark is from an earlier
graphdef. That could be the object's or a clone's, so it is refused, and not hooked.

Both marks are *idle pins*, under the negated id of the hook. No live hook has a negative id, so
they do not count when marks are compared.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jhooks._core import Hook, Match, Status, diagnostics
from jhooks._core.registration import registry
from jhooks._core.selectors.paths import is_under, join, relative, tails
from jhooks._jax import HookError
from jhooks._jax.types import PyTree
from jhooks._nnx import graph, marks
from jhooks._nnx.marks import Pin, Selected

# The idle pin of a module that the hook is not meant for. Any other is the pin that is missing.
_APART = Pin("<apart>", frozenset())


class _Original(NamedTuple):
    """A module of a hook's target.

    Attributes:
        table: Its own, which is held so that no other can take its id.
        path: Where it lies in the target.
        pins: Those of the hook's that a copy with this table would lack, by their paths.
    """

    table: Any
    path: str
    pins: dict[str, Pin]


# By the id of a table, and then by that of a hook.
_originals: dict[int, dict[int, _Original]] = {}


class _Watched:
    """What has to be undone for one hook."""

    def __init__(self) -> None:
        self.tables: set[int] = set()
        self.apart = weakref.WeakValueDictionary[int, nnx.Module]()


_watched: dict[int, _Watched] = {}  # By the id of the hook.


def on_status_change(
    hook: Hook, status: Status, model: nnx.Module | None, selected: Sequence[Selected]
) -> None:
    """Watches for copies of the `selected` modules of `model`, until `hook` is removed."""
    if status is Status.REMOVED:
        _forget(hook.id)
    # A hook that is registered inside a trace is on one copy, among others from the same graphdef.
    elif status is Status.ENABLED and hook.id in registry.shared.hooks:
        watched = _watched.setdefault(hook.id, _Watched())
        for path, module, pins in _witnesses(model, selected):
            table = marks.own_table(module)
            if table is not None:
                watched.tables.add(id(table))
                _originals.setdefault(id(table), {})[hook.id] = _Original(table, path, pins)


def _witnesses(
    model: nnx.Module | None, selected: Sequence[Selected]
) -> Iterator[tuple[str, nnx.Module, dict[str, Pin]]]:
    """A table is replaced when its module gains an attribute, so each pin has two that show it."""
    pins = {pin.path: pin for _, pin in selected}
    for module, pin in selected:
        yield pin.path, module, {pin.path: pin}
    if model is None:
        return
    yield "", model, pins
    if "" in pins:
        last = graph.modules(model)[-1]  # It has no modules inside it.
        yield last.path, last.subject, pins


def _forget(hook_id: int) -> None:
    watched = _watched.get(hook_id, _Watched())
    for table in watched.tables:
        _originals.get(table, {}).pop(hook_id, None)
        if not _originals.get(table):
            _originals.pop(table, None)
    for module in list(watched.apart.values()):
        marks.set_pin(module, marks.idle_key(hook_id), None)
    _watched.pop(hook_id, None)


def _unaccounted(module: nnx.Module) -> list[tuple[int, _Original]]:
    """The hooks whose target has the table of `module`, and of which that knows nothing."""
    originals = _originals.get(id(marks.plain_table(module)))
    if not originals:
        return []
    pins = marks.pins_of(module)
    return [
        (hook_id, original)
        for hook_id, original in list(originals.items())
        if hook_id not in pins and marks.idle_key(hook_id) not in pins
    ]


def set_apart(node: Any) -> None:
    """Marks an object that is about to be flattened, unless it is marked already."""
    if not (_originals and graph.is_nnx_module(node)):
        return
    for hook_id, _ in _unaccounted(node):
        with registry.lock:
            if hook_id in registry.shared.enabled:
                _watched[hook_id].apart[id(node)] = node
                marks.set_pin(node, marks.idle_key(hook_id), _APART)


def mark_missed(merged: PyTree, is_clone: bool) -> None:
    """Marks what the hooks have missed in `merged`, which has just been made from a graphdef."""
    roots = jax.tree.leaves(merged, graph.is_node) if _originals else []
    for root in filter(graph.is_node, roots):
        modules = {site.path: site.subject for site in graph.modules(root)}
        for path, module in modules.items():
            for hook_id, original in _unaccounted(module):
                if hook_id in registry.shared.enabled:
                    _mark_missing_pins(modules, path, hook_id, original)
            if is_clone:
                _set_apart_from_disabled_hooks(module)


def _mark_missing_pins(
    modules: dict[str, nnx.Module], path: str, hook_id: int, original: _Original
) -> None:
    """The one of `modules` at `path` is a copy of `original`. They may be a part of the target."""
    for pin in original.pins.values():
        if is_under(pin.path, original.path):
            missed = modules.get(join(path, relative(pin.path, original.path)))
        elif original.path in tails(path):
            missed = modules.get(join(path.removesuffix(original.path).rstrip("."), pin.path))
        else:
            missed = None
        if missed is not None and hook_id not in marks.pins_of(missed):
            marks.set_pin_of_copy(missed, marks.idle_key(hook_id), pin)


def _set_apart_from_disabled_hooks(clone: nnx.Module) -> None:
    """A clone that is made while a hook is disabled is another model, as an earlier one is."""
    for key in marks.pins_of(clone):
        hook_id = marks.idle_key(key)
        if hook_id in _watched and hook_id not in registry.shared.enabled:
            marks.set_pin_of_copy(clone, key, _APART)


def refuse_missed_hooks(module: nnx.Module, method: str) -> None:
    """Raises if an enabled hook should apply to this call, and `module` lacks its pin."""
    for key, pin in marks.pins_of(module).items():
        hook = registry.shared.enabled.get(marks.idle_key(key))
        if hook is None or pin == _APART or hook.id in marks.pins_of(module):
            continue
        is_on_call = hook.method is None or method in hook.methods or hook.selector.functions
        # Another thread may have added the hook in the middle of this call, which is no mistake.
        is_switched_here = diagnostics[hook.selector].switched_by == threading.get_ident()
        if is_on_call and is_switched_here:
            raise HookError(
                f"{Match(hook, pin.path, pin.path)} would not fire in this copy of "
                f"{hook.target.label}, which stems from before the hook was registered or "
                "enabled: from an earlier nnx.split or nnx.cached_partial, or from a step that "
                "returned the model. Split the model again, also if it is a clone that is to stay "
                "unhooked. To reach every copy, register on the class."
            )
