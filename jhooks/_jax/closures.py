"""Finds what a function closes over, or an object holds. It only ever reads.

Warnings go by what is found here. So do two permissions: a backward hook may use the tracers that
it is found to hold, and a tool's function may change the NNX objects that it is found to hold.
For anything that is missed, JAX or NNX raises its usual error.
"""

import enum
import functools
import gc
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jhooks._jax import compat, traces, trees
from jhooks._jax.errors import is_library

_ENDS = (type, types.ModuleType, types.FrameType, types.CodeType, jax.core.Tracer, jax.Array)
_CONTAINERS = frozenset({dict, list, tuple, types.CellType})
BULK = 1000  # A container with more items is probably a data set.
_SAMPLE = 64  # How many items at each end of such a container a rough search reads.
# For each such container that has been searched in this trace, by id: its items, and the finds.
_searched: dict[int, tuple[list[Any], list[Any]]] = {}


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals, attributes and strings that `code` names, also in the functions it defines."""
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, str):
            yield const
        elif isinstance(const, types.CodeType):
            yield from names_in(const)


def is_users(fn: types.FunctionType) -> bool:
    return not is_library(fn.__globals__.get("__name__", ""))


def named_globals(fn: types.FunctionType) -> dict[str, Any]:
    """The globals that a function of the user's names. Those of a library are its own business."""
    if not is_users(fn):
        return {}
    return {name: fn.__globals__[name] for name in names_in(fn.__code__) if name in fn.__globals__}


def cell_contents(cell: types.CellType) -> list[Any]:
    """The value of a closure variable in a list, which is empty until it has been assigned."""
    return gc.get_referents(cell)


def _referents(x: Any) -> list[Any]:
    if type(x) in _CONTAINERS:
        return gc.get_referents(x)
    if isinstance(x, types.FunctionType):
        own = [x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__]
        return [*own, *named_globals(x).values()]
    if is_library(type(x).__module__) and not isinstance(x, functools.partial):
        # A library's object may lead to its caches, so only its pytree children are followed.
        inside = jax.tree.leaves(x, is_leaf=lambda child: child is not x)
    else:
        inside = gc.get_referents(x)
    return [getattr(x, "__dict__", None), *inside]


def _without_containers(items: list[Any]) -> list[Any]:
    """The objects among `items`, and in the plain containers beneath them, other than those.

    A data set may have millions of rows, so each level is handled by built-ins, in C.
    """
    found: list[Any] = []
    seen: set[int] = set()
    level = list(filter(gc.is_tracked, items))
    while level:
        by_id = dict(zip(map(id, level), level, strict=True))
        level = list(map(by_id.get, itertools.filterfalse(seen.__contains__, by_id)))
        seen.update(by_id)
        is_container = list(map(_CONTAINERS.__contains__, map(type, level)))
        found += itertools.compress(level, map(operator.not_, is_container))
        below = gc.get_referents(*itertools.compress(level, is_container))
        level = list(filter(gc.is_tracked, below))
    return found


def _search_bulk(container: object, items: list[Any]) -> list[Any]:
    """Every site of a trace asks again, so an answer stands until the items change or it ends."""
    key = id(container)
    known_items, found = _searched.get(key, ([], []))
    if trees.same(known_items, items):
        return found
    found = _without_containers(items)
    in_progress = list(traces.in_progress())
    if in_progress and compat.LOCAL_HOOKS.is_available and not tracers_in(found):
        _searched[key] = items, found
        traces.on_end(in_progress[-1], lambda: _searched.pop(key, None))
    return found


def reachable(
    root: object, stop: Callable[[Any], bool] = lambda _: False, roughly: bool = False
) -> list[Any]:
    """The objects that `root` leads to through closures, globals, attributes and containers.

    It leaves out those that lead to no other, such as numbers. For a mere warning, `roughly`
    reads only the nearest objects, and the ends of a long container, which is where hooks append.
    """
    found = [root]
    seen = {id(root)}
    limit = 2 * BULK if roughly else None
    for x in itertools.islice(found, limit):  # The list grows as it is read.
        if issubclass(type(x), _ENDS) or stop(x):
            continue
        children = _referents(x)
        if len(children) > BULK and roughly:
            children = children[:_SAMPLE] + children[-_SAMPLE:]
        elif len(children) > BULK:
            children = _search_bulk(x, children)
        for child in children:
            # Python does not track a dict while it is empty, but a hook may yet fill it.
            may_hold_others = gc.is_tracked(child) or type(child) is dict
            if may_hold_others and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def is_plain_object(leaf: object) -> bool:
    """Whether a pytree's leaf is an instance of a user's class, whose attributes may hold more."""
    cls = type(leaf)
    is_of_user = cls.__module__ != "builtins" and not is_library(cls.__module__)
    return is_of_user and not isinstance(leaf, type | enum.Enum) and not trees.is_opaque(leaf)


def tracers_in(objects: Iterable[object]) -> dict[int, Any]:
    """The tracers among `objects`, by id."""
    return {id(x): x for x in objects if issubclass(type(x), jax.core.Tracer)}


def live_tracers(root: object) -> list[Any]:
    """The tracers that `root` leads to, of the transforms that are still in progress."""
    return list(filter(traces.is_live, tracers_in(reachable(root)).values()))


def _conceals(leaf: object, constants_too: bool) -> bool:
    """Whether a pytree's leaf holds arrays that are lost to a transform, as a dataclass might.

    An object that holds only constants, such as a config, can travel as it is if it has a hash.
    """
    is_known = isinstance(leaf, jax.core.Tracer | jax.Array | jax.Ref) or trees.is_opaque(leaf)
    if is_known or not gc.is_tracked(leaf):
        return False
    objects = reachable(leaf, stop=trees.is_opaque)
    if tracers_in(objects):
        return True
    is_dropped = constants_too and not isinstance(leaf, Hashable)
    return is_dropped and any(map(trees.is_array, objects))


def blind_spot(leaves: Sequence[object], what: str, constants_too: bool = False) -> str | None:
    """Words for a message, if one of the `leaves` of `what` conceals arrays."""
    for leaf in leaves:
        if _conceals(leaf, constants_too):
            return (
                f"cannot reach the arrays in {what}, because {type(leaf).__name__} is not a "
                "pytree. Use jax.tree_util.register_dataclass or register_pytree_node, or for a "
                "function Partial."
            )
    return None


def is_constant(leaf: object) -> bool:
    """Whether a leaf that is no array can outlive its trace."""
    if not isinstance(leaf, Hashable) or trees.is_opaque(leaf):
        return False
    return not _conceals(leaf, constants_too=False)
