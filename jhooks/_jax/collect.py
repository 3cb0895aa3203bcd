"""Turns a program's emits into outputs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax import trees
from jhooks._jax.emit import Axis, emit_p, values_and_indices
from jhooks._jax.rewrite import Record, Result


def notes(eqns: Iterable[core.JaxprEqn]) -> Iterator[Any]:
    """Yields the note of each emit in `eqns`, at any depth."""
    for eqn in eqns:
        if eqn.primitive is emit_p:
            yield eqn.params["sink"].note
        for inner in core.jaxprs_in_params(eqn.params) if eqn.effects else ():
            yield from notes(inner.eqns)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Collector:
    """Removes the emits whose note it `owns`, and records the values of those it `keeps`."""

    owns: Callable[[Any], bool]
    keeps: Callable[[Any], bool]
    reduce: Callable[[Any], Any] | None
    cache: MutableMapping[Any, Any]

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return any(map(self.owns, notes([eqn])))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        note, axes = eqn.params["sink"].note, eqn.params["axes"]
        values = values_and_indices(args, axes)[0] if self.keeps(note) else []
        vmaps = tuple(axis.size for axis in reversed(axes) if axis.kind == "vmap")
        if self.reduce:
            # Applied here, after differentiation, so it needs no derivative and saves no residual.
            reduce = functools.reduce(lambda fn, _: jax.vmap(fn), vmaps, self.reduce)
            values = [x if trees.is_key(x) else reduce(jnp.asarray(x)) for x in values]
        values = jax.tree.map(jnp.asarray, values)
        return [], [Record(values, None, note, vmaps, axes, eqn.params["differentiated"])]

    def inside_scan(self) -> "Collector":
        return self


def outermost_first(record: Record, like: Sequence[Axis]) -> tuple[Record, list[Axis]]:
    """Moves the leading axes of `record` into the order in which its transforms nest; lists them.

    The backward pass applies a vmap inside the scans that it enclosed going forward, so the
    nesting is read from `like`, the axes of the forward call.
    """
    nested = record.axes[::-1]
    physical = sorted(nested, key=lambda axis: axis.kind != "scan")
    slots = {k: [i for i, a in enumerate(physical) if a.kind == k] for k in ("scan", "vmap")}
    inner = [slots[axis.kind].pop() for axis in like if slots[axis.kind]]
    order = [slots[axis.kind].pop(0) for axis in nested if slots[axis.kind]] + inner[::-1]

    def transpose(x: jax.Array) -> jax.Array:
        return jnp.transpose(x, (*order, *range(len(order), x.ndim)))

    ordered = record if order == sorted(order) else jax.tree.map(transpose, record)
    return ordered, [physical[i] for i in order]
