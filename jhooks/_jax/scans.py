"""Tells the emits and indices in a scan's body which iteration they are in.

This has to happen as the scan is bound, before any transform sees it. An emit that does not
depend on the iteration would be hoisted out of the loop by `grad`, and would lose its place
among the enclosing vmaps.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import scan_p

from jhooks._jax import compat, rewrite
from jhooks._jax.emit import Axis, count_scans, discarding, emit_p, index_p
from jhooks._jax.rewrite import Result, static


def _waiting(eqns: list[core.JaxprEqn], depth: int) -> set[int]:
    """The levels of the indices that `eqns` need from a scan `depth` scans out."""
    levels = set()
    for eqn in (eqn for eqn in eqns if eqn.effects):
        if eqn.primitive is index_p:
            levels.add(eqn.params["level"])
        elif eqn.primitive is emit_p and count_scans(eqn.params["axes"]) < depth:
            levels.add(0)
        elif rewrite.can_enter(eqn):
            for inner in core.jaxprs_in_params(eqn.params):
                levels |= _waiting(inner.eqns, depth + (eqn.primitive is scan_p))
    return levels


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Indexer:
    indices: dict[int, Any]  # By level.
    axis: Axis = static()
    depth: int = static(default=1)
    cache = None

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return bool(_waiting([eqn], self.depth))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        if eqn.primitive is index_p:
            return [self.indices[eqn.params["level"]]], []
        axes = (*eqn.params["axes"], self.axis)
        return emit_p.bind(*args, self.indices[0], **{**eqn.params, "axes": axes}), []

    def inside_scan(self) -> "_Indexer":
        return dataclasses.replace(self, depth=self.depth + 1)


@functools.cache
def intercept() -> None:
    """From now on, rewrites each scan that waits for an index. Other scans pass untouched.

    It is never undone: a cached body may be scanned, or a scan transposed, after its hook has gone.
    """
    bind = scan_p.bind

    def bind_with_index(*args: Any, **params: Any) -> Any:
        body, _ = compat.open_jaxpr(params["jaxpr"])
        levels = body.effects and _waiting(body.eqns, 1)
        if not levels:
            return bind(*args, **params)
        outer = {level: scan_index(level - 1) for level in levels if level}
        axis = Axis("scan", params["length"], params["reverse"])
        positions = jnp.arange(axis.size, dtype=jnp.int32)
        return rewrite.rescan(params, args, lambda i: _Indexer({0: i, **outer}, axis), positions)[0]

    scan_p.bind = bind_with_index  # type: ignore[method-assign]


def scan_index(level: int = 0) -> jax.Array:
    """The position of the `level`-th enclosing scan along its axis."""
    if discarding.value:
        return jnp.int32(0)
    intercept()
    return index_p.bind(level=level)[0]
