"""Finds what a function closes over, and turns the tracers among it into arguments."""

import contextlib
import dataclasses
import functools
import itertools
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jhooks._jax import compat, trees
from jhooks._jax.errors import LIBRARIES

_MAX_OBJECTS = 2000
_MAX_ITEMS = 64  # Of a long container only the end is read, which is where hooks append.
_ATOMS = (type, types.ModuleType, str, bytes, int, float, type(None))

Grads = list[Any]  # One array, or None, for each floating-point leaf of some value.


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _global_names(const)


def _referents(x: Any) -> list[Any]:
    if isinstance(x, jax.Array | np.ndarray):
        return []
    if isinstance(x, types.FunctionType):
        found = [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, x.__dict__]
        package = x.__globals__.get("__name__", "").partition(".")[0]
        if package not in LIBRARIES:
            found += [x.__globals__.get(name) for name in _global_names(x.__code__)]
        return found
    if isinstance(x, types.CellType):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            return [x.cell_contents]
    elif isinstance(x, types.MethodType | types.BuiltinMethodType):
        return [x.__self__, getattr(x, "__func__", None)]
    elif isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    elif isinstance(x, dict | list | tuple | deque):
        with contextlib.suppress(RuntimeError):  # Another thread is changing it.
            items = x.values() if isinstance(x, dict) else x
            return list(itertools.islice(reversed(items), _MAX_ITEMS))
    else:
        children, _ = jax.tree.flatten(x, is_leaf=lambda child: child is not x)
        return [getattr(x, "__dict__", None), *children]
    return []


def reachable(root: Any, stop: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """The objects nearest to `root`, through closures, globals, attributes and containers."""
    found, seen = [root], {id(root)}
    for x in found:
        if len(found) < _MAX_OBJECTS and not stop(x):
            for child in _referents(x):
                if id(child) not in seen and not isinstance(child, _ATOMS):
                    seen.add(id(child))
                    found.append(child)
    return found


def tracers_in(objects: Sequence[Any]) -> dict[int, Any]:
    return {id(x): x for x in objects if isinstance(x, jax.core.Tracer)}


def live_tracers(root: Any) -> list[Any]:
    return list(filter(compat.is_live, tracers_in(reachable(root)).values()))


def _snapshot(objects: Sequence[Any]) -> Callable[[], None]:
    """Returns a function that puts the containers among `objects` back as they are now."""

    def read(x: Any) -> list[Any]:
        return _referents(x) if isinstance(x, types.CellType) else trees.contents(x)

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


@dataclasses.dataclass(frozen=True)
class Hoisted:
    """A function of gradients, traced ahead of the backward pass. It holds no tracer."""

    jaxpr: core.Jaxpr
    avals: Sequence[Sequence[Any]]
    out_tree: Any

    def __call__(self, consts: Sequence[Any], *grads: Grads) -> Any:
        args = [
            trees.zeros(aval) if g is None else g
            for avals, group in zip(self.avals, grads, strict=True)
            for aval, g in zip(avals, group, strict=True)
        ]
        return self.out_tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *consts, *args))


def hoist(
    fn: Callable[..., Any], owner: Any, *avals: Sequence[Any]
) -> tuple[Hoisted, list[Any]] | None:
    """Traces `fn` now if it computes with tracers that `owner` closes over.

    By the backward pass those tracers may be dead, so they have to travel there as residuals.
    Returns the traced function and its constants, or None if `fn` can simply run later.
    """
    if compat.current_trace() is None:
        return None
    objects = reachable(owner)
    before = tracers_in(objects)
    if not any(map(compat.is_live, before.values())):
        return None
    restore = _snapshot(objects)
    closed, out = jax.make_jaxpr(fn, return_shape=True)(*map(list, avals))
    keeps_its_gradient = not tracers_in(reachable(owner)).keys() <= before.keys()
    if keeps_its_gradient or not tracers_in(closed.consts):
        restore()
        return None
    jaxpr, consts = compat.without_consts(closed)
    return Hoisted(jaxpr, avals, jax.tree.structure(out)), list(consts)
