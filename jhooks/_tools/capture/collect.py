"""Turns a program's emits into outputs."""

import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax import traces, trees
from jhooks._jax.effects.axes import Axis, in_nesting_order, values_and_indices
from jhooks._jax.effects.emit import collected, emit_p, note_of
from jhooks._jax.errors import HookError
from jhooks._jax.programs import jaxprs, operations
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Program, PyTree
from jhooks._tools.capture.records import Record


def find(program: Program, owns: Callable[[Any], bool], is_strict: bool = False) -> list[Any]:
    """The notes of the emits in `program` that `owns` accepts.

    One that is inside an operation that no value can leave is refused. Unless `is_strict`, one
    that may be lost is left out instead.
    """
    notes = []
    # Some operations, such as `lax.composite`, hide the effects of their programs. So every
    # equation is searched, whatever its `effects` say.
    for eqn, enclosing in jaxprs.walk(program.eqns):
        if not owns(note_of(eqn)):
            continue
        sink = eqn.params["sink"]
        closed = next((x for x in enclosing if not operations.shows_effects(x)), None)
        if closed is None:
            notes.append(sink.note)
        elif is_strict or not sink.may_be_lost:
            raise HookError(
                f"{sink.who} cannot get a value out of the JAX operation "
                f"{operations.name_of(closed.primitive, closed.params)!r}. Put the capture "
                "inside that operation or leave its modules out of `at`."
            )
    return notes


@dataclasses.dataclass(frozen=True, eq=False)
class Collector:
    """A `RecordMaker` for the emits whose note it `owns`, with the values of those it `keeps`."""

    owns: Callable[[Any], bool]
    keeps: Callable[[Any], bool]
    reduce_for: Callable[[Any], Callable[[jax.Array], PyTree]] | None  # It takes a note.
    cache: MutableMapping[Program, Staged] | None
    max_iterations: int | None
    is_for_types: bool

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if not eqn.effects:  # `find` has refused every emit that this could hide.
            return False
        if eqn.primitive is emit_p:
            return self.owns(note_of(eqn))
        is_open = operations.shows_effects(eqn)
        return is_open and any(map(self.wants, jaxprs.inside(eqn.params)))

    def record(self, eqn: core.JaxprEqn, args: list[Any]) -> Record:
        sink = eqn.params["sink"]
        axes = eqn.params["axes"]
        collected.add(sink)
        values: list[Any] = []
        if self.keeps(sink.note):
            values, _ = values_and_indices(args, axes)
        vmap_sizes = tuple(axis.size for axis in reversed(axes) if axis.kind == "vmap")

        # The program has been differentiated already, so a reduction that is applied here needs no
        # derivative and saves no residual.
        if self.reduce_for and values:
            reduce = self.reduce_for(sink.note)
            for _ in vmap_sizes:
                reduce = jax.vmap(reduce)
            values = [
                x if trees.is_key(x) else reduce(trees.summed(jnp.asarray(x))) for x in values
            ]

        if traces.staging():
            values = jax.tree.map(jnp.asarray, values)
        else:  # These are real buffers, which a later call might donate, so they are copied.
            values = jax.tree.map(jnp.array, values)
        return Record(
            values=values,
            runs=None,
            dropped=None,
            note=sink.note,
            leading=vmap_sizes,
            axes=axes,
            differentiated=eqn.params["differentiated"],
        )


def outermost_first(record: Record, like: Sequence[Axis]) -> tuple[Record, list[Axis]]:
    """Orders the leading axes of `record` as its transforms nest, and also returns those axes.

    `like` has the axes of the forward call, innermost first.
    """
    nested = record.axes[::-1]
    # The arrays have the axes of all loops first, and then those of the vmaps.
    stored = sorted(range(len(nested)), key=lambda i: nested[i].kind == "vmap")
    positions = in_nesting_order(nested, like[::-1])
    order = [stored.index(position) for position in positions]

    def transpose(x: jax.Array) -> jax.Array:
        return jnp.transpose(x, (*order, *range(len(order), x.ndim)))

    if order != sorted(order):
        record = jax.tree.map(transpose, record)
    return record, [nested[i] for i in positions]
