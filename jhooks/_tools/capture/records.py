"""The values of an emit on their way out of a program, and what loops and branches do to them."""

import dataclasses
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jhooks._jax import trees
from jhooks._jax.effects.axes import Axis, count_loops
from jhooks._jax.trees import static
from jhooks._jax.types import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """The values of one emit, on their way out.

    Attributes:
        values: Arrays whose leading axes are the loops that the record has left so far, and then
            the vmaps, outermost first.
        runs: Under `cond` or `while_loop`, how often the emit ran; otherwise None.
        dropped: With `max_iterations`, how many of those runs are not among the values.
        note: The note of the emit's `Sink`.
        leading: The sizes of the leading axes of `values`.
        axes: The loops and vmaps around the emit, innermost first.
        differentiated: Whether a transform has differentiated the emitted values.
        starts: For each loop left so far, outermost first, how many of its records came earlier.
        backward: Whether the emit ran in a backward pass.
    """

    values: PyTree
    runs: Any
    dropped: Any
    note: Any = static()
    leading: tuple[int, ...] = static()
    axes: tuple[Axis, ...] = static()
    differentiated: bool = static()
    starts: tuple[int, ...] = static(default=())
    backward: bool = static(default=False)


def leave_loop(loop: Axis, record: Record, position: int) -> Record:
    """Updates the metadata of `record`, the `position`-th in the body of `loop`, as it leaves.

    The values have gained a leading axis, unless `loop` is a `while_loop` without a size, of which
    only the last iteration is kept.
    """
    axes = list(record.axes)
    loops_left = len(record.starts)
    if count_loops(axes) <= loops_left:
        # loops.py cannot reach into a custom derivative, so an emit there does not list its loops.
        axes.append(loop)
    loop_slots = [i for i, axis in enumerate(axes) if axis.kind != "vmap"]
    slot = loop_slots[loops_left]

    if loop.kind == "while" and not loop.size:
        del axes[slot]
        return replace(record, axes=tuple(axes))
    axes[slot] = loop
    return replace(
        record,
        leading=(loop.size, *record.leading),
        starts=(position, *record.starts),
        axes=tuple(axes),
    )


def with_run_counts(records: list[Record]) -> list[Record]:
    """Gives a count of one run to each record that does not count its runs yet."""
    counted = []
    for record in records:
        if record.runs is None:
            record = replace(record, runs=jnp.ones(record.leading, jnp.int32))
        counted.append(record)
    return counted


def placeholders(types: list[Record]) -> list[Record]:
    """Records for emits that did not run, made from records whose leaves are abstract values."""
    empty = []
    for record in with_run_counts(jax.tree.map(_filler, types)):
        runs = jax.tree.map(jnp.zeros_like, record.runs)
        dropped = jax.tree.map(jnp.zeros_like, record.dropped)
        empty.append(replace(record, runs=runs, dropped=dropped))
    return empty


def _filler(aval: Any) -> jax.Array:
    """An array that is hard to mistake for data: NaN or the largest integer, where possible."""
    zeros = trees.zeros(aval)
    if jnp.issubdtype(aval.dtype, jnp.integer):
        return zeros + aval.dtype.type(jnp.iinfo(aval.dtype).max)
    # Under `jax_debug_nans`, a NaN of ours would be reported as the user's bug.
    if jnp.issubdtype(aval.dtype, jnp.inexact) and not jax.debug_nans.value:
        return zeros + jnp.nan
    return zeros


def keep_last(kept: Record, new: Record) -> Record:
    """Takes the values of a new iteration where its emit ran, and the `kept` ones elsewhere."""

    def choose(before: jax.Array, after: jax.Array) -> jax.Array:
        trailing = (1,) * (after.ndim - new.runs.ndim)
        has_run = (new.runs > 0).reshape(new.runs.shape + trailing)
        return jnp.where(has_run, after, before)

    values = jax.tree.map(choose, kept.values, new.values)
    return replace(new, values=values, runs=kept.runs + new.runs)


def keep_first(kept: Record, new: Record, iteration: jax.Array) -> Record:
    """Writes an iteration into its row of `kept`.

    An iteration beyond the last row loses its values, and is counted as dropped in that row.
    """
    capacity = len(kept.runs)
    has_room = iteration < capacity
    row = jnp.minimum(iteration, capacity - 1)

    def set_row(rows: jax.Array, value: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(rows, value, row, 0)

    def set_row_if_room(rows: jax.Array, value: jax.Array) -> jax.Array:
        return set_row(rows, jnp.where(has_room, value, rows[row]))

    values = jax.tree.map(set_row_if_room, kept.values, new.values)
    dropped_by_inner_loops = 0 if new.dropped is None else new.dropped
    newly_dropped = jnp.where(has_room, dropped_by_inner_loops, new.runs)
    runs = set_row(kept.runs, kept.runs[row] + new.runs)
    dropped = set_row(kept.dropped, kept.dropped[row] + newly_dropped)
    return replace(kept, values=values, runs=runs, dropped=dropped)
