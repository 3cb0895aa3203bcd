"""Traces a function now, for use where the tracers that it closes over are dead."""

import gc
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat, traces, trees
from jhooks._jax.closures import reachable, tracers_in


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


def hoist(fn: Callable[..., Any], owner: Any, objects: list[Any], *avals: Any) -> Staged | None:
    """Traces `fn` now if it computes with tracers that `owner` closes over, or else gives None.

    By the backward pass those tracers may be dead, so they have to travel there as residuals.
    `objects` is all that `owner` leads to.
    """
    before = tracers_in(objects)
    if not any(map(traces.is_live, before.values())):
        return None
    restore, staged = _snapshot(objects), Staged(fn, *avals)
    keeps_its_gradient = not tracers_in(reachable(owner)).keys() <= before.keys()
    if keeps_its_gradient or not tracers_in(staged.consts):
        restore()
        return None
    return staged
