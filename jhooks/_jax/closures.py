"""Finds what a function closes over, or an object holds."""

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
_BULK = 1000  # So many items are probably a data set, and are searched in a faster way.
_searched: dict[int, tuple[list[Any], list[Any]]] = {}  # By a container's id: items, and finds.


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _global_names(const)


def _referents(x: Any) -> list[Any]:
    if type(x) in _CONTAINERS:
        return gc.get_referents(x)
    if isinstance(x, types.FunctionType):
        is_users = not is_library(x.__globals__.get("__name__", ""))
        named = map(x.__globals__.get, _global_names(x.__code__)) if is_users else ()
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__, *named]
    # A library's object may lead to its caches, so of those only what it shows is followed.
    is_closed = is_library(type(x).__module__) and not isinstance(x, functools.partial)
    inside = jax.tree.leaves(x, lambda child: child is not x) if is_closed else gc.get_referents(x)
    return [getattr(x, "__dict__", None), *inside]


def _in_bulk(container: Any, items: list[Any]) -> list[Any]:
    """What lies in `items` and the plain containers beneath them, found without a Python loop.

    Every site of a trace asks again, so the answer stands until the items change or it ends.
    """
    known, found = _searched.get(id(container), ([], []))
    if trees.same(known, items):
        return found
    level, found, seen = items, [], set[int]()
    while level := list(filter(gc.is_tracked, level)):
        new = dict(zip(map(id, level), level, strict=True))
        level = list(map(new.get, itertools.filterfalse(seen.__contains__, new)))
        seen.update(new)
        is_plain = list(map(_CONTAINERS.__contains__, map(type, level)))
        found += itertools.compress(level, map(operator.not_, is_plain))
        level = gc.get_referents(*itertools.compress(level, is_plain))
    in_progress = list(traces.in_progress())
    if in_progress and compat.LOCAL_HOOKS.is_available and not tracers_in(found):
        _searched[key := id(container)] = items, found
        traces.on_end(in_progress[-1], lambda: _searched.pop(key, None))
    return found


def reachable(
    root: Any, stop: Callable[[Any], bool] = lambda _: False, roughly: bool = False
) -> list[Any]:
    """The objects that `root` leads to through closures, globals, attributes and containers.

    It leaves out those that lead to no other, such as numbers. For a mere warning, `roughly`
    reads only the nearest objects, and the end of a long container, which is where hooks append.
    """
    found, seen = [root], {id(root)}
    for x in itertools.islice(found, 2 * _BULK if roughly else None):
        children = [] if issubclass(type(x), _ENDS) or stop(x) else _referents(x)
        if len(children) > _BULK:
            children = children[:64] + children[-64:] if roughly else _in_bulk(x, children)
        for child in children:
            if (gc.is_tracked(child) or type(child) is dict) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def tracers_in(objects: Sequence[Any]) -> dict[int, Any]:
    return {id(x): x for x in objects if issubclass(type(x), jax.core.Tracer)}


def live_tracers(root: Any) -> list[Any]:
    return list(filter(traces.is_live, tracers_in(reachable(root)).values()))


def _conceals(leaf: Any, constants_too: bool) -> bool:
    """Whether a pytree's leaf holds arrays that are lost to a transform, as a dataclass might.

    An object that holds only constants, such as a config, can travel as it is if it has a hash.
    """
    is_known = isinstance(leaf, jax.core.Tracer | jax.Array | jax.Ref) or trees.is_opaque(leaf)
    if is_known or not gc.is_tracked(leaf):
        return False
    objects = reachable(leaf, stop=trees.is_opaque)
    is_dropped = constants_too and not isinstance(leaf, Hashable)
    return bool(tracers_in(objects)) or (is_dropped and any(map(trees.is_array, objects)))


def blind_spot(leaves: Iterable[Any], what: str, constants_too: bool = False) -> str | None:
    """Words for a message, if one of the `leaves` of `what` conceals arrays."""
    name = next((type(x).__name__ for x in leaves if _conceals(x, constants_too)), None)
    return name and (
        f"cannot reach the arrays in {what}, because {name} is not a pytree. Use "
        "jax.tree_util.register_dataclass or register_pytree_node, or for a function Partial."
    )


def is_constant(leaf: Any) -> bool:
    """Whether a leaf that is no array can outlive its trace."""
    return isinstance(leaf, Hashable) and not (trees.is_opaque(leaf) or _conceals(leaf, False))
