"""Rewrites a program so that its gauges write to buffers, which leave it as one result."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._jax import meshes, traces
from jhooks._jax.effects import passing
from jhooks._jax.effects.axes import Axis, values_and_indices
from jhooks._jax.effects.effect_types import returned_effect
from jhooks._jax.effects.emit import Returned, emit_p
from jhooks._jax.programs import interpreter, jaxprs, operations, rewrite
from jhooks._jax.programs.jaxprs import Path
from jhooks._jax.programs.loop_roles import LoopOver
from jhooks._jax.programs.operations import CustomDerivativeOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program, PyTree
from jhooks._tools.steps import layout
from jhooks._tools.steps.gauges import EMPTY, OVERFLOWED, Gauge, ParameterMark
from jhooks._tools.steps.layout import GaugeSlot, StepLayout, Stretch
from jhooks._tools.steps.meter import Meter
from jhooks._tools.steps.parts import OFF, PartPlan

# Each adds to a program the emits whose place shows only once that is finished.
completers: list[Callable[[Program], Program]] = []


class ToolNote(NamedTuple):
    """That of a tool's emit."""

    meter: Meter
    subject: Gauge | ParameterMark


def _note_of(eqn: core.JaxprEqn) -> ToolNote | None:
    sink = eqn.params["sink"] if eqn.primitive is emit_p else None
    return sink.note if isinstance(sink, Returned) else None


def _measure(
    slot: GaugeSlot, arrays: Sequence[Any], step: Any, indices: Sequence[Any]
) -> jax.Array:
    """The words of one visit to `slot`, with an axis for each vmap that keeps its index."""
    pairs = zip(slot.loops, indices, strict=True)
    times = [-index if loop.axis.reverse else index for loop, index in pairs]

    def measure(arrays: Sequence[Any]) -> PyTree:
        return slot.gauge.measure(arrays, step, times)

    vmaps = [x for x in slot.dimensions if x.is_vmap and not x.axis.is_skipped]
    kept = [position for position, vmap in enumerate(vmaps) if vmap.is_kept]
    sizes = tuple(vmaps[position].axis.size for position in kept)
    for outer_count, position in reversed(list(enumerate(kept))):
        in_axes = position - outer_count
        measure = jax.vmap(measure, in_axes, axis_size=sizes[outer_count])
    entries = meshes.untyped(measure([jnp.asarray(x) for x in arrays]))
    with meshes.typeless():
        return slot.packing.pack(jax.tree.map(meshes.whole, entries), sizes)


def _merged(slot: GaugeSlot, old: jax.Array, new: jax.Array) -> jax.Array:
    """The words for two sets of entries, any of which may be empty."""
    entries = slot.gauge.merge(slot.packing.unpack(old), slot.packing.unpack(new))
    both = slot.packing.pack(entries, old.shape[:-1], jnp.maximum(old[..., 0], new[..., 0]))
    return jnp.where(new[..., :1] == EMPTY, old, jnp.where(old[..., :1] == EMPTY, new, both))


def _is_merged_over_loops(slot: GaugeSlot) -> bool:
    """Whether a loop may bring it other values for an entry that it has written."""
    unindexed = [loop for loop in slot.loops if not loop.is_kept]
    if slot.gauge.is_constant:
        unindexed = [loop for loop in unindexed if loop.role is not LoopOver.DATA]
    return slot.gauge.can_merge and bool(unindexed)


def _over_devices(slot: GaugeSlot, words: jax.Array) -> jax.Array:
    """Merges or places the first axis of `words`, which has a buffer from each device."""
    if not slot.gauge.can_merge:
        return jnp.moveaxis(words, 0, 1 + len(slot.kept))
    while len(words) > 1:
        half = len(words) // 2
        pairs = _merged(slot, words[:half], words[half : 2 * half])
        words = jnp.concatenate([pairs, words[2 * half :]])
    return words[0]


class _Clock(NamedTuple):
    """Where the program stands.

    Attributes:
        first: The number of the call's first step, or `OFF`.
        upcoming: That of the next step.
        step: That of the stretch which is running. An evaluation has that of the next step.
        row: Where that stretch has its entries, if it `is_due`.
    """

    first: Any
    upcoming: Any
    step: Any
    row: Any
    is_due: Any


def _ticked(clock: _Clock, stretch: Stretch, plan: PartPlan) -> _Clock:
    step = clock.upcoming
    # That is how many multiples of `every` the earlier steps of this call have had.
    row = (step - 1) // plan.every - (clock.first - 1) // plan.every
    is_due = (clock.first != OFF) & (step % plan.every == 0) & (row < plan.rows)
    row = jnp.minimum(row, plan.rows - 1)
    return _Clock(clock.first, step + int(stretch.is_step), step, row, is_due)


@dataclasses.dataclass(frozen=True)
class _Writer(rewrite.Visitor):
    """Replaces each emit by a write to its buffer. Its own arrays are all `untyped`.

    Attributes:
        clock: A ref for each field.
        around: The path of the operation whose program it is in.
        indices: That of each loop around that program, outermost first.
        depth: How many `shard_map`s lie around it.
    """

    layout: StepLayout
    plan: PartPlan
    clock: _Clock
    buffers: Mapping[GaugeSlot, Any]
    around: Path = ()
    indices: tuple[Any, ...] = ()
    depth: int = 0

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return (eqn, *self.around) in self.layout.wanted

    def _time(self) -> _Clock:
        return jax.tree.map(lambda ref: ref[...], self.clock)

    def _set_time(self, time: _Clock) -> None:
        for ref, value in zip(self.clock[1:], time[1:], strict=True):
            ref[...] = value

    def _tick(self, path: Path) -> None:
        if stretch := self.layout.ticks.get(path):
            with meshes.typeless():
                self._set_time(_ticked(self._time(), stretch, self.plan))

    def enter(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        path = eqn, *self.around
        self._tick(path)
        inside = dataclasses.replace(self, around=path)

        def in_iteration(index: Any) -> _Writer:
            return dataclasses.replace(inside, indices=(*self.indices, meshes.untyped(index)))

        match operation := operations.of(eqn):
            case ScanOp():
                indices = jnp.arange(operation.length, dtype=jnp.int32)
                return rewrite.rescan(operation, args, in_iteration, indices)
            case WhileOp():
                return rewrite.rewhile(operation, args, in_iteration)
            case ShardMapOp():
                return inside._in_shard_map(operation, args)
            case CustomDerivativeOp():  # Nothing is differentiated any more, so it is only a call.
                return rewrite.evaluate(operation.body, inside, *args)
        return rewrite.Visitor.enter(inside, eqn, args)

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        path = eqn, *self.around
        self._tick(path)
        slot = self.layout.slots.get(path)
        if slot is not None and slot in self.buffers:
            arrays, _ = values_and_indices(args, eqn.params["axes"])
            mesh = jax.sharding.get_abstract_mesh()

            def measure(step: Any) -> jax.Array:
                with jax.sharding.use_abstract_mesh(mesh):
                    return _measure(slot, arrays, step, self.indices)

            with meshes.typeless():
                self._write(slot, measure)
        return []

    def _write(self, slot: GaugeSlot, measure: Callable[[Any], jax.Array]) -> None:
        index = [self.clock.row[...] if self.plan.rows > 1 else 0]
        has_room = True
        for dimension, size in zip(slot.kept, slot.shape(), strict=False):
            if dimension.is_vmap:
                index.append(slice(dimension.axis.size))
                continue
            iteration = self.indices[dimension.number]
            if dimension.axis.kind == "while":
                has_room &= iteration < size
                iteration = jnp.minimum(iteration, size - 1)
            index.append(iteration)
        step = self.clock.step[...]

        def add(old: jax.Array) -> jax.Array:
            new = measure(step)
            if _is_merged_over_loops(slot):
                new = _merged(slot, old, new)
            return (
                new
                if has_room is True
                else jnp.where(has_room, new, old.at[..., 0].set(OVERFLOWED))
            )

        buffer = self.buffers[slot]
        old = buffer[tuple(index)]
        if self.plan.checks_all:
            buffer[tuple(index)] = add(old)
        else:
            buffer[tuple(index)] = jax.lax.cond(self.clock.is_due[...], add, lambda x: x, old)

    def _in_shard_map(self, operation: ShardMapOp, args: list[Any]) -> list[Any]:
        """Each device has buffers of its own, so none waits for another inside the map.

        Those are brought together afterwards, and only if something is due.
        """
        size = len(self.around)
        slots = [x for path, x in self.layout.slots.items() if path[-size:] == self.around]
        slots = [slot for slot in slots if slot in self.buffers]
        depth = self.depth + 1

        def body(outer: tuple[_Clock, tuple[Any, ...]], *args: Any) -> Any:
            time, indices = meshes.untyped(outer)
            with meshes.typeless():
                clock = jax.tree.map(jax.new_ref, time)
                buffers = _new_buffers(slots, self.plan, depth)
            inside = _Writer(self.layout, self.plan, clock, buffers, self.around, indices, depth)
            outs = rewrite.evaluate(operation.body, inside, *args)
            with meshes.typeless():
                words = _joined([clock.upcoming, *buffers.values()])
            return tuple(outs), words[None]

        with meshes.typeless():
            time = self._time()
        mapped = operation.like(body, first_in=jax.P(), last_out=jax.P(operation.axes))
        outs, stacked = mapped((time, self.indices), *args)
        stacked = meshes.untyped(stacked)
        with meshes.typeless():
            self._gather(slots, stacked)
        return list(outs)

    def _gather(self, slots: list[GaugeSlot], stacked: jax.Array) -> None:
        """Adds the buffers of all devices, which are the rows of `stacked`, to our own."""

        def add(old: list[jax.Array]) -> list[jax.Array]:
            shapes = [(), *((self.plan.rows, *slot.shape(self.depth + 1)) for slot in slots)]
            _, *each = self.plan.cut(stacked, shapes)
            return list(map(_added, slots, old, map(_over_devices, slots, each)))

        old = [self.buffers[slot][...] for slot in slots]
        has_steps = self.layout.has_steps_in(self.around)
        if has_steps or self.plan.checks_all:
            new = add(old)
        else:
            new = jax.lax.cond(self.clock.is_due[...], add, lambda old: old, old)
        for slot, words in zip(slots, new, strict=True):
            self.buffers[slot][...] = words
        if has_steps:
            self.clock.upcoming[...] = stacked[:, 0].max()


def _added(slot: GaugeSlot, old: jax.Array, new: jax.Array) -> jax.Array:
    if _is_merged_over_loops(slot):
        return _merged(slot, old, new)
    return jnp.where(new[..., :1] == EMPTY, old, new)


def _new_buffers(slots: Sequence[GaugeSlot], plan: PartPlan, depth: int) -> dict[GaugeSlot, Any]:
    empty = [jnp.full((plan.rows, *slot.shape(depth)), EMPTY, jnp.int32) for slot in slots]
    return dict(zip(slots, map(jax.new_ref, empty), strict=True))


def _joined(refs: Sequence[Any]) -> jax.Array:
    return jnp.concatenate([jax.freeze(ref).ravel() for ref in refs])


@dataclasses.dataclass
class _StepPassenger(passing.Passenger):
    """Gives a program the number of its first step.

    Where several processes run it, each device is given a number, and all go by the first one's.
    So they agree on what is due, whatever their hosts have counted, and run the same collectives.
    """

    meter: Meter
    plan: PartPlan
    mesh: jax.sharding.Mesh | None  # Only if it spans processes.

    def __post_init__(self) -> None:
        self.who = self.meter.who
        self.argument_specs = [jax.P(self.mesh.axis_names) if self.mesh else jax.P()]
        self.result_count = 1
        self.shape = (self.mesh.size,) if self.mesh else ()

    def ride(self, launch: passing.Launch) -> None:
        def run(first: int) -> Any:
            # The number is no data of the user's, which is what the guard is for.
            with jax.transfer_guard_host_to_device("allow"):
                (words,) = launch([np.full(self.shape, first, np.int32)])
            return words

        self.meter.run_part(self.plan, run)


def _with_tallies(
    program: Program, meter: Meter, mesh: jax.sharding.Mesh | None
) -> tuple[Program, passing.Passenger]:
    def subject_of(eqn: core.JaxprEqn) -> Gauge | ParameterMark | None:
        note = _note_of(eqn)
        return note.subject if note and note.meter is meter else None

    found = StepLayout(program, subject_of)
    shared = mesh if mesh and mesh.is_multi_process else None
    most_rows = math.ceil(min(found.most_steps, 2**31) / meter.every)
    if meter.checks_all:
        # The last row takes all the later steps too, and an evaluation after the last.
        most_rows = min(most_rows + found.has_loop_of_steps, meter.most_rows)
    elif math.isinf(found.most_steps):
        most_rows = meter.most_rows
    plan = PartPlan(
        slots=[x for x in found.slots.values() if x.stretch.is_step or meter.checks_all],
        every=meter.every,
        checks_all=meter.checks_all,
        rows=max(most_rows, 1),
        step_count=found.step_count,
        takes_gradient=found.takes_gradient,
        has_loop_of_steps=found.has_loop_of_steps,
        first_process=shared.devices.flat[0].process_index if shared else None,
    )
    passenger = _StepPassenger(meter, plan, shared)

    def run(args: list[Any], numbers: jax.Array) -> tuple[list[Any], jax.Array]:
        with meshes.typeless():
            first = meshes.untyped(numbers).ravel()[0]
            time = _Clock(first, first, first, row=jnp.int32(0), is_due=jnp.bool(False))
            clock = jax.tree.map(jax.new_ref, time)
            buffers = _new_buffers(plan.with_entries, plan, depth=0)
        outs = rewrite.evaluate(program, _Writer(found, plan, clock, buffers), *args)
        with meshes.typeless():
            return outs, _joined([clock.first, clock.upcoming, *buffers.values()])

    numbers = jax.ShapeDtypeStruct(passenger.shape, jnp.int32)
    return jax.make_jaxpr(run)(program.in_avals, numbers), passenger


def _with_all_tallies(
    program: Program, mesh: jax.sharding.Mesh | None
) -> tuple[Program, list[passing.Passenger]]:
    for complete in completers:
        program = complete(program)
    notes = filter(None, (_note_of(eqn) for eqn, _ in jaxprs.walk(program.eqns)))
    passengers = []
    for meter in dict.fromkeys(note.meter for note in notes):
        program, passenger = _with_tallies(program, meter, mesh)
        passengers.append(passenger)
    return program, passengers


passing.rewriters[returned_effect] = _with_all_tallies


def run_now(
    note: ToolNote, arrays: list[Any], axes: Sequence[Axis], is_differentiated: bool
) -> None:
    """Runs an emit that lies in no program, as a part of its own. Only vmaps can be around it."""
    meter, subject = note
    vmaps = layout.nested(axes, loops=[])
    if isinstance(subject, ParameterMark):
        layout.settle_mark(subject, vmaps, of_loops=[])
        return
    slot = GaugeSlot(
        gauge=subject,
        dimensions=layout.dimensions(subject, vmaps, loops=[]),
        devices=(),
        stretch=Stretch(has_gauges=True, is_step=True),
        position=0,
        is_backward=interpreter.is_backward(),
        is_differentiated=is_differentiated,
    )
    plan = PartPlan(
        [slot],
        meter.every,
        meter.checks_all,
        takes_gradient=subject.is_gradient,
        is_program=False,
    )

    def run(first: int) -> Any:
        header = np.array([first, first + 1], np.int32)
        if not (plan.with_entries and plan.has_due_step(first)):
            return header
        with traces.evaluating():
            words = _measure(slot, arrays, first, indices=())
            return jnp.concatenate([header, words.ravel()])

    meter.run_part(plan, run)
