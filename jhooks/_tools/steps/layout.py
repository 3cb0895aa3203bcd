"""Reads from a program where its steps begin, and which entries each gauge has in a step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.effects.axes import Axis, in_nesting_order, values_and_indices
from jhooks._jax.effects.effect_types import returned_effect
from jhooks._jax.programs import interpreter, jaxprs, loop_roles, operations
from jhooks._jax.programs.jaxprs import Path
from jhooks._jax.programs.loop_roles import LoopOver
from jhooks._jax.programs.operations import CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program
from jhooks._tools.steps.gauges import Gauge, Packing, ParameterMark, Roles

# A result has a fixed size. This many iterations of a `while_loop` can keep an index in one step.
MAX_ITERATIONS = 1024


@dataclasses.dataclass(eq=False)
class Stretch:
    """Some equations of one program, none of which has a loop of steps in it."""

    has_gauges: bool = False
    takes_gradient: bool = False
    is_step: bool = False


class Dimension(NamedTuple):
    """A loop or vmap around a slot.

    Attributes:
        number: Its place among the loops, or among the vmaps, outermost first.
        start: For a loop, the position of the first slot in it.
    """

    axis: Axis
    role: LoopOver
    is_kept: bool
    number: int
    start: int

    @property
    def is_vmap(self) -> bool:
        return self.axis.kind == "vmap"


@dataclasses.dataclass(eq=False)
class GaugeSlot:
    """A gauge, at one place in a program.

    Attributes:
        dimensions: Outermost first, as they nest in the forward pass.
        devices: The size of each `shard_map` around it, outermost first.
        position: How many slots come before it in the program.
    """

    gauge: Gauge
    dimensions: list[Dimension]
    devices: tuple[int, ...]
    stretch: Stretch
    position: int
    is_backward: bool
    is_differentiated: bool

    @functools.cached_property
    def kept(self) -> list[Dimension]:
        return [x for x in self.dimensions if x.is_kept]

    @functools.cached_property
    def loops(self) -> list[Dimension]:
        return sorted((x for x in self.dimensions if not x.is_vmap), key=lambda x: x.number)

    @functools.cached_property
    def packing(self) -> Packing:
        return Packing(self.gauge.entry_types(len(self.loops)))

    def shape(self, depth: int = 0) -> tuple[int, ...]:
        """That of its words in one step, inside the first `depth` of its `shard_map`s."""
        whiles = [x for x in self.kept if x.axis.kind == "while"]
        capacity = round(MAX_ITERATIONS ** (1 / max(len(whiles), 1)))
        sizes = [capacity if x in whiles else max(x.axis.size, 1) for x in self.kept]
        devices = () if self.gauge.can_merge else self.devices[depth:]
        return *sizes, *devices, self.packing.width


class Enclosing(NamedTuple):
    """A loop around the equations that are being read."""

    axis: Axis
    start: int
    path: Path
    is_of_steps: bool


def nested(axes: Sequence[Axis], loops: Sequence[Enclosing]) -> list[Axis]:
    """The loops and vmaps around an emit that has those `axes`, outermost first.

    An emit in a custom derivative has not been told of the loops around that.
    """
    remaining = [loop.axis for loop in loops]
    inner = []
    for axis in axes:
        if axis.kind == "vmap":
            inner.append(axis)
        elif remaining:
            inner.append(remaining.pop())
    return [*remaining, *reversed(inner)]


def _numbers(axes: Sequence[Axis]) -> list[int]:
    """The place of each among the loops, or among the vmaps."""
    is_vmap = [axis.kind == "vmap" for axis in axes]
    return [is_vmap[:i].count(is_vmap[i]) for i in range(len(axes))]


def _split(roles: Roles) -> dict[bool, Roles]:
    """By whether it is a vmap."""
    return {x: [entry for entry in roles if (entry[0].kind == "vmap") == x] for x in (False, True)}


def settle_mark(mark: ParameterMark, axes: Sequence[Axis], of_loops: Sequence[LoopOver]) -> None:
    """A vmap that maps parameters is over the members of an ensemble, which are like layers."""
    mark.roles = []
    for axis, number in zip(axes, _numbers(axes), strict=True):
        of_vmap = LoopOver.DATA if axis.is_skipped else LoopOver.LAYERS
        mark.roles.append((axis, of_vmap if axis.kind == "vmap" else of_loops[number]))


def _forward_roles(gauge: Gauge, axes: Sequence[Axis]) -> Roles:
    """The loops and vmaps of the mark are the outermost. Any others leave its parameters alone."""
    mark = gauge.origin.mark
    known = _split(mark.roles if mark else [])
    roles = []
    for axis, number in zip(axes, _numbers(axes), strict=True):
        of_kind = known[axis.kind == "vmap"]
        roles.append((axis, of_kind[number][1] if number < len(of_kind) else LoopOver.DATA))
    forward = gauge.origin.forward
    forward[:] = [*(other for other in forward if other != roles), roles]
    return roles


def _forward_pass_of(gauge: Gauge, axes: Sequence[Axis]) -> Roles:
    """The latest whose loops and vmaps a gradient has too. JAX may use one trace in several."""
    own = _split([(axis, LoopOver.DATA) for axis in axes])

    def is_like(forward: Roles) -> bool:
        parts = _split(forward)
        pairs = [pair for x in own for pair in zip(own[x][::-1], parts[x][::-1], strict=False)]
        return all(ours.size == theirs.size for (ours, _), (theirs, _) in pairs)

    fitting = list(filter(is_like, reversed(gauge.origin.forward)))
    return max(fitting, key=lambda roles: len(roles) * (len(roles) <= len(axes)), default=[])


def dimensions(gauge: Gauge, axes: Sequence[Axis], loops: Sequence[Enclosing]) -> list[Dimension]:
    """Those of a gauge inside `axes`, which are given outermost first."""
    like = _forward_pass_of(gauge, axes) if gauge.is_gradient else _forward_roles(gauge, axes)
    numbers = _numbers(axes)
    unmatched = _split(like)
    found = []
    for position in reversed(in_nesting_order(axes, [axis for axis, _ in like])):
        axis = axes[position]
        of_kind = unmatched[axis.kind == "vmap"]
        role = of_kind.pop()[1] if of_kind else LoopOver.DATA
        loop = None if axis.kind == "vmap" else loops[numbers[position]]
        has_index = not (loop.is_of_steps if loop else axis.is_skipped)
        is_kept = has_index and gauge.keeps(role)
        found.append(Dimension(axis, role, is_kept, numbers[position], loop.start if loop else 0))
    return found[::-1]


def _bodies(eqn: core.JaxprEqn) -> Sequence[Program]:
    """The programs of `eqn` that a buffer can be written in."""
    operation: Any = operations.of(eqn)
    if operation is None or returned_effect not in eqn.effects:
        return []
    if isinstance(operation, WhileOp) and operation.has_batched_condition:
        return []
    return operation.branches if isinstance(operation, CondOp) else [operation.body]


def _equations(program: Program) -> Sequence[core.JaxprEqn]:
    return compat.open_jaxpr(program)[0].eqns


class _Count(NamedTuple):
    """The least and the most steps that some part of a program may make."""

    least: float = 0
    most: float = 0


class StepLayout:
    """The slots and steps of one tool in one program.

    Attributes:
        slots: By the path of their emit, in program order.
        ticks: The stretches, by the path of the first equation of each that has an emit in it.
        wanted: The paths of the tool's emits, and of the operations around those.
        step_count: How many steps a call makes. It is None if that shows only as it runs.
        most_steps: How many it may make, which can be infinite.
    """

    def __init__(self, program: Program, note_of: Callable[[core.JaxprEqn], Any]) -> None:
        self._note_of = note_of
        self.slots: dict[Path, GaugeSlot] = {}
        self.ticks: dict[Path, Stretch] = {}
        self.wanted: set[Path] = set()
        self._roles: dict[Path, dict[Path, LoopOver]] = {}  # By the path of each loop.
        self._with_steps: set[Path] = set()  # Each loop of steps, and the operations around those.

        for path in self._emits(program, ()):
            self.wanted.update(path[i:] for i in range(len(path)))
        for path in list(self.wanted):
            if operations.is_loop(path[0]):
                self._read_loop(path)
        self._read(program, (), [], stretch=None)

        stretches = [stretch for stretch in self.ticks.values() if stretch.has_gauges]
        self.takes_gradient = any(stretch.takes_gradient for stretch in stretches)
        for stretch in stretches:  # Beside steps that train, any other stretch is an evaluation.
            stretch.is_step = stretch.takes_gradient or not self.takes_gradient
        least, self.most_steps = self._count(program, ())
        self.step_count = int(least) if least == self.most_steps else None

    @property
    def has_loop_of_steps(self) -> bool:
        return bool(self._with_steps)

    def has_steps_in(self, path: Path) -> bool:
        return path in self._with_steps

    def _emits(self, program: Program, around: Path) -> Iterator[Path]:
        for eqn in _equations(program):
            if self._note_of(eqn) is not None:
                yield eqn, *around
            for body in _bodies(eqn):
                yield from self._emits(body, (eqn, *around))

    def _read_loop(self, path: Path) -> None:
        def parameters_of(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
            if not isinstance(self._note_of(eqn), ParameterMark):
                return None
            return values_and_indices(operands, eqn.params["axes"])[0]

        loop = operations.of(path[0])
        assert isinstance(loop, ScanOp | WhileOp)
        self._roles[path] = roles = loop_roles.roles(loop, parameters_of)
        # In meta-learning, a gradient is taken of the updates, and they are all part of one step.
        is_differentiated = any(map(interpreter.is_differentiated, path))
        if LoopOver.STEPS in roles.values() and not is_differentiated:
            self._with_steps.update(path[i:] for i in range(len(path)))

    def _read(
        self, program: Program, around: Path, loops: list[Enclosing], stretch: Stretch | None
    ) -> None:
        """Reads a program that lies in `stretch`, or is itself cut into stretches."""
        is_cut = stretch is None
        current = stretch or Stretch()
        has_tick = not is_cut
        for eqn in _equations(program):
            path = eqn, *around
            if path in self._with_steps:
                self._enter(path, loops, stretch=None)
                current = Stretch()
                has_tick = False
                continue
            if is_cut and not current.takes_gradient:
                inside = (inner for inner, _ in jaxprs.walk([eqn]))
                current.takes_gradient = any(map(interpreter.is_backward, inside))
            if path not in self.wanted:
                continue
            if not has_tick:
                self.ticks[path] = current
                has_tick = True
            if operations.of(eqn):
                self._enter(path, loops, current)
            else:
                self._read_emit(path, loops, current)

    def _enter(self, path: Path, loops: list[Enclosing], stretch: Stretch | None) -> None:
        operation = operations.of(path[0])
        if isinstance(operation, ScanOp | WhileOp):
            axis = Axis("while", 0)
            if isinstance(operation, ScanOp):
                axis = Axis("scan", operation.length, operation.is_reversed)
            loops = [*loops, Enclosing(axis, len(self.slots), path, is_of_steps=stretch is None)]
        for body in _bodies(path[0]):
            self._read(body, path, loops, stretch)

    def _read_emit(self, path: Path, loops: list[Enclosing], stretch: Stretch) -> None:
        eqn = path[0]
        note = self._note_of(eqn)
        axes = nested(eqn.params["axes"], loops)
        if isinstance(note, ParameterMark):
            roles = [self._roles[x.path][path[: len(path) - len(x.path)]] for x in loops]
            settle_mark(note, axes, roles)
            return
        stretch.has_gauges = True
        stretch.takes_gradient = stretch.takes_gradient or note.is_gradient
        around = map(operations.of, reversed(path))
        self.slots[path] = GaugeSlot(
            gauge=note,
            dimensions=dimensions(note, axes, loops),
            devices=tuple(x.size for x in around if isinstance(x, ShardMapOp)),
            stretch=stretch,
            position=len(self.slots),
            is_backward=any(map(interpreter.is_backward, path)),
            is_differentiated=eqn.params["differentiated"]
            or any(map(interpreter.is_differentiated, path)),
        )

    def _count(self, program: Program, around: Path) -> _Count:
        counts = []
        for eqn in _equations(program):
            path = eqn, *around
            if path in self._with_steps:
                counts.append(self._count_operation(path))
            elif path in self.ticks and self.ticks[path].is_step:
                counts.append(_Count(1, 1))
        return _Count(sum(x.least for x in counts), sum(x.most for x in counts))

    def _count_operation(self, path: Path) -> _Count:
        counts = [self._count(body, path) for body in _bodies(path[0])]
        least = min(x.least for x in counts)
        most = max(x.most for x in counts)
        operation = operations.of(path[0])
        if isinstance(operation, WhileOp):
            return _Count(0, math.inf if most else 0)
        if isinstance(operation, ScanOp):
            length = operation.length
            return _Count(least * length, most * length) if length else _Count()
        return _Count(least, most)
