"""Turns a program's emits into outputs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax import compat, traces, trees
from jhooks._jax.emit import Axis, collected, emit_p, values_and_indices
from jhooks._jax.errors import HookError
from jhooks._jax.rewrite import Record, Result, Visitor, is_understood

_KINDS = "scan", "while", "vmap"


def _programs(value: Any) -> Iterator[core.Jaxpr]:
    """The jaxprs in a parameter, also where an object holds them among its own `params`."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield compat.open_jaxpr(value)[0]
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _programs(item)
    elif isinstance(params := getattr(value, "params", None), dict):
        yield from _programs(params)


def equations(
    eqns: Iterable[core.JaxprEqn], closed: core.JaxprEqn | None = None
) -> Iterator[tuple[core.JaxprEqn, core.JaxprEqn | None]]:
    """Each equation at any depth, with the nearest around it that the rewriter cannot enter.

    It does not go by effects, because some operations hide those of their programs.
    """
    for eqn in eqns:
        yield eqn, closed
        for inner in _programs(eqn.params):
            yield from equations(inner.eqns, closed if is_understood(eqn) else eqn)


def find(program: Any, owns: Callable[[Any], bool]) -> list[Any]:
    """The notes in `program` that are owned. Raises if one of them could not be got out."""
    found = []
    for eqn, closed in equations(program.eqns):
        if eqn.primitive is emit_p and owns((sink := eqn.params["sink"]).note):
            if closed:
                raise HookError(
                    f"{sink.who} cannot get a value out of the JAX operation "
                    f"{compat.operation_name(closed)!r}. Put the capture inside that operation or "
                    "leave its modules out of `at`."
                )
            found.append(sink.note)
    return found


def _notes(eqns: Iterable[core.JaxprEqn]) -> Iterator[Any]:
    """Yields the note of each emit that the effects of `eqns` lead to."""
    for eqn in eqns:
        if eqn.primitive is emit_p:
            yield eqn.params["sink"].note
        for inner in core.jaxprs_in_params(eqn.params) if eqn.effects else ():
            yield from _notes(inner.eqns)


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
        return bool(eqn.effects) and any(map(self.owns, _notes([eqn])))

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
