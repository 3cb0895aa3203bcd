"""Finds what a function closes over, and turns the tracers among it into arguments."""

import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat, traces, trees
from jhooks._jax.errors import is_library

_ENDS = (type, types.ModuleType, types.FrameType, types.CodeType, jax.core.Tracer, jax.Array)
_CONTAINERS = frozenset({dict, list, tuple, types.CellType})


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _global_names(const)


def _referents(x: Any) -> list[Any]:
    if isinstance(x, types.FunctionType):
        is_users = not is_library(x.__globals__.get("__name__", ""))
        named = map(x.__globals__.get, _global_names(x.__code__)) if is_users else ()
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__, *named]
    if type(x) in _CONTAINERS:
        return gc.get_referents(x)
    # A library's object may lead to its caches, so of those only what it shows is followed.
    is_closed = is_library(type(x).__module__) and not isinstance(x, functools.partial)
    inside = jax.tree.leaves(x, lambda child: child is not x) if is_closed else gc.get_referents(x)
    return [getattr(x, "__dict__", None), *inside]


def reachable(root: Any, stop: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """The objects that `root` leads to through closures, globals, attributes and containers.

    It leaves out those that can lead to no other, such as numbers, but no container that can grow.
    """
    found, seen = [root], {id(root)}
    for x in found:
        if not (issubclass(type(x), _ENDS) or stop(x)):
            for child in _referents(x):
                if (gc.is_tracked(child) or type(child) is dict) and id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
    return found


def tracers_in(objects: Sequence[Any]) -> dict[int, Any]:
    return {id(x): x for x in objects if isinstance(x, jax.core.Tracer)}


def live_tracers(root: Any) -> list[Any]:
    return list(filter(traces.is_live, tracers_in(reachable(root)).values()))


def conceals_arrays(leaf: Any) -> bool:
    """Whether a pytree's leaf holds arrays that are lost to a transform, as a dataclass might.

    A hashable object that holds only constants, such as a config, can travel as it is.
    """
    is_known = (
        isinstance(leaf, jax.core.Tracer | jax.Ref) or trees.is_opaque(leaf) or callable(leaf)
    )
    if is_known or trees.is_array(leaf) or not gc.is_tracked(leaf):
        return False
    wanted = jax.core.Tracer if isinstance(leaf, Hashable) else (jax.core.Tracer, jax.Array)
    return any(issubclass(type(x), wanted) for x in reachable(leaf, stop=trees.is_opaque))


def blind_spot(leaves: Iterable[Any], what: str) -> str | None:
    """Words for a message, if one of the `leaves` of `what` conceals arrays."""
    name = next((type(x).__name__ for x in leaves if conceals_arrays(x)), None)
    return name and (
        f"cannot reach the arrays in {what}, because {name} is not a pytree. Register that class "
        "with jax.tree_util.register_dataclass or register_pytree_node."
    )


def is_constant(leaf: Any) -> bool:
    """Whether a leaf that is no array can outlive its trace."""
    return isinstance(leaf, Hashable) and not (trees.is_opaque(leaf) or conceals_arrays(leaf))


def _snapshot(objects: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that puts the containers among `objects` back as they are now."""

    def read(x: Any) -> list[Any]:
        return gc.get_referents(x) if isinstance(x, types.CellType) else trees.contents(x)

    saved = [(x, read(x)) for x in objects if isinstance(x, dict | list | deque | types.CellType)]

    def restore() -> None:
        for x, old in saved:
            if trees.same(read(x), old):
                continue
            if isinstance(x, types.CellType):
                x.cell_contents = old[0] if old else None
            else:
                trees.set_contents(x, old)

    return restore


class Staged:
    """`fn`, traced once. Its jaxpr takes `consts` first, so that it holds no tracer."""

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        closed, out = jax.make_jaxpr(fn, return_shape=True)(*args)
        self.jaxpr, self.consts = compat.without_consts(closed)
        self.closed = core.ClosedJaxpr(self.jaxpr, ())
        self.tree: Any = jax.tree.structure(out)
        self.types = jax.tree.unflatten(self.tree, closed.out_avals)

    def __call__(self, *args: Any, consts: Sequence[Any] | None = None) -> Any:
        consts = self.consts if consts is None else consts
        return self.tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *consts, *args))


def hoist(fn: Callable[..., Any], owner: Any, *avals: Any) -> Staged | None:
    """Traces `fn` now if it computes with tracers that `owner` closes over, or else gives None.

    By the backward pass those tracers may be dead, so they have to travel there as residuals.
    """
    objects = reachable(owner)
    before = tracers_in(objects)
    if not any(map(traces.is_live, before.values())):
        return None
    restore, staged = _snapshot(objects), Staged(fn, *avals)
    keeps_its_gradient = not tracers_in(reachable(owner)).keys() <= before.keys()
    if keeps_its_gradient or not tracers_in(staged.consts):
        restore()
        return None
    return staged
