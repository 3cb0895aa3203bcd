"""What one program gives of its steps, and how the host reads that."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jhooks._tools.steps.gauges import Presence
from jhooks._tools.steps.layout import GaugeSlot

OFF = -1  # In place of the number of a step, it says that nothing is due.


@dataclasses.dataclass(eq=False)
class PartPlan:
    """What is known of a program before it runs.

    Its result has the number of its first step, that of the step after its last, and then the
    buffer of each slot `with_entries`.

    Attributes:
        checks_all: Whether evaluations have entries too.
        rows: For how many steps each buffer has room.
        step_count: How many steps it makes. It is None if only the result tells.
        first_process: If several processes run it, the one that has its first device.
        is_program: False for an emit that runs alone.
    """

    slots: list[GaugeSlot]
    every: int
    checks_all: bool
    rows: int = 1
    step_count: int | None = 1
    takes_gradient: bool = False
    has_loop_of_steps: bool = False
    first_process: int | None = None
    is_program: bool = True

    @property
    def spans_processes(self) -> bool:
        return self.first_process is not None

    @functools.cached_property
    def with_entries(self) -> list[GaugeSlot]:
        return [slot for slot in self.slots if slot.gauge.has_entry]

    @functools.cached_property
    def is_differentiated(self) -> bool:
        return any(slot.is_differentiated for slot in self.slots)

    @functools.cached_property
    def has_gradients(self) -> bool:
        return any(slot.gauge.is_gradient for slot in self.slots)

    @functools.cached_property
    def is_pullback(self) -> bool:
        """Whether it is a piece of a backward pass, whose forward pass has run earlier."""
        return bool(self.slots) and (self.slots[0].gauge.is_gradient or self.slots[0].is_backward)

    def due_steps(self, first: int, count: int) -> range:
        return range(first + -first % self.every, first + count, self.every)

    def has_due_step(self, first: int) -> bool:
        """False if a call that is given this number is sure to have no entry."""
        if first == OFF:
            return False
        is_unknown = self.step_count is None or self.spans_processes
        return is_unknown or self.checks_all or bool(self.due_steps(first, self.step_count or 0))

    @staticmethod
    def cut(words: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        """Arrays of those shapes, which lie one after another along the last axis of `words`."""
        ends = itertools.accumulate(map(math.prod, shapes), initial=0)
        spans = zip(itertools.pairwise(ends), shapes, strict=True)
        leading = words.shape[:-1]
        return [words[..., a:b].reshape((*leading, *shape)) for (a, b), shape in spans]

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(2,), *((self.rows, *slot.shape()) for slot in self.with_entries)]


class Reading(NamedTuple):
    """A slot in one step.

    Attributes:
        words: Its packed entries, if it has any.
        part: How many parts of the run came before the one that it lies in.
        is_backward: Whether it ran in a backward pass.
        is_new: False if the tool has had it before. A late pullback adds to a step.
    """

    slot: GaugeSlot
    words: np.ndarray | None
    part: int
    is_backward: bool
    is_new: bool


@dataclasses.dataclass(eq=False)
class RunPart:
    """One call of a program. Its `result` is kept only if a step may be due."""

    plan: PartPlan
    result: Any
    is_backward: bool

    @functools.cached_property
    def _arrays(self) -> list[np.ndarray]:
        return self.plan.cut(np.asarray(self.result), self.plan.shapes)

    def steps(self) -> tuple[int, int]:
        """The number of its first step, and how many it has made. It waits for the result."""
        first, upcoming = self._arrays[0].tolist()
        return first, upcoming - first

    def readings(self, row: int, number: int, is_new: bool) -> list[Reading]:
        buffers = {}
        if self.result is not None:
            buffers = dict(zip(self.plan.with_entries, self._arrays[1:], strict=True))
        readings = []
        for slot in self.plan.slots:
            if isinstance(slot.gauge, Presence):
                continue
            words = buffers[slot][row] if slot in buffers else None
            is_backward = self.is_backward or slot.is_backward
            readings.append(Reading(slot, words, number, is_backward, is_new))
        return readings
