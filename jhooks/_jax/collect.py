"""Turns a program's emits into outputs."""

import dataclasses
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax import compat, jaxprs, traces, trees
from jhooks._jax.emit import Axis, collected, emit_p, values_and_indices
from jhooks._jax.errors import HookError
from jhooks._jax.rewrite import Record, Result, Visitor, is_understood

_KINDS = "scan", "while", "vmap"


def find(program: Any, owns: Callable[[Any], bool]) -> list[Any]:
    """The notes in `program` that are owned. Raises if one of them could not be got out."""
    found = []
    # This does not go by effects, because some operations hide those of their programs.
    for eqn, around in jaxprs.walk(program.eqns):
        if eqn.primitive is emit_p and owns((sink := eqn.params["sink"]).note):
            if closed := next((outer for outer in around if not is_understood(outer)), None):
                raise HookError(
                    f"{sink.who} cannot get a value out of the JAX operation "
                    f"{compat.operation_name(closed.primitive, closed.params)!r}. Put the capture "
                    "inside that operation or leave its modules out of `at`."
                )
            found.append(sink.note)
    return found


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Collector(Visitor):
    """Removes the emits whose note it `owns`, and records the values of those it `keeps`."""

    owns: Callable[[Any], bool]
    keeps: Callable[[Any], bool]
    reduce: Callable[[Any, Any], Any] | None  # Of a note and an array.
    cache: MutableMapping[Any, Any] | None = None
    max_iterations: int | None = None

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if not eqn.effects:
            return False
        if eqn.primitive is emit_p:
            return self.owns(eqn.params["sink"].note)
        return any(map(self.wants, jaxprs.inside(eqn.params)))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        collected.add(eqn.params["sink"])
        note, axes = eqn.params["sink"].note, eqn.params["axes"]
        values = values_and_indices(args, axes)[0] if self.keeps(note) else []
        vmaps = tuple(axis.size for axis in reversed(axes) if axis.kind == "vmap")
        if self.reduce:
            one = functools.partial(self.reduce, note)
            # Applied here, after differentiation, so it needs no derivative and saves no residual.
            reduce = functools.reduce(lambda fn, _: jax.vmap(fn), vmaps, one)
            values = [x if trees.is_key(x) else reduce(jnp.asarray(x)) for x in values]
        # Outside jit these are real buffers, which a later call might donate.
        values = jax.tree.map(jnp.asarray if traces.staging() else jnp.array, values)
        return [], [Record(values, None, None, note, vmaps, axes, eqn.params["differentiated"])]


def outermost_first(record: Record, like: Sequence[Axis]) -> tuple[Record, list[Axis]]:
    """Moves the leading axes of `record` into the order in which its transforms nest; lists them.

    The backward pass applies a vmap inside the scans that it enclosed going forward, so the
    nesting is read from `like`, the axes of the forward call.
    """
    nested = record.axes[::-1]
    physical = sorted(nested, key=lambda axis: axis.kind == "vmap")
    slots = {k: [i for i, a in enumerate(physical) if a.kind == k] for k in _KINDS}
    inner = [slots[axis.kind].pop() for axis in like if slots[axis.kind]]
    order = [slots[axis.kind].pop(0) for axis in nested if slots[axis.kind]] + inner[::-1]

    def transpose(x: jax.Array) -> jax.Array:
        return jnp.transpose(x, (*order, *range(len(order), x.ndim)))

    ordered = record if order == sorted(order) else jax.tree.map(transpose, record)
    return ordered, [physical[i] for i in order]
