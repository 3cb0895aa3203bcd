"""The part of a watch that runs on the host: it makes one record of the readings of a step."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

import jax
import numpy as np

from jhooks._core import Hook, diagnostics
from jhooks._jax import HookError
from jhooks._tools.capture import events
from jhooks._tools.capture.records import Record
from jhooks._tools.capture.results import display
from jhooks._tools.reducers.api import Histogram
from jhooks._tools.steps.gauges import EMPTY, OVERFLOWED
from jhooks._tools.steps.parts import Reading
from jhooks._tools.watch.gauges import WatchGauge

Values: TypeAlias = dict[str, float | Histogram]


class _Named(NamedTuple):
    """The key of a reading, its position among those of the step, and that of its call's output."""

    name: str
    position: int
    output: int


class Assembled(NamedTuple):
    """The values of a step, and an error if a `while_loop` has had more than there was room for."""

    values: Values
    error: HookError | None


def _gauge(reading: Reading) -> WatchGauge:
    return cast(WatchGauge, reading.slot.gauge)


def _has_entries(reading: Reading) -> bool:
    return reading.words is not None and bool(reading.words[..., 0].any())


class Assembler:
    """Names the readings as a capture of the step would."""

    hook: Hook

    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        # The slots of the latest step, and their names. A loop runs the same program each time.
        self._slots: list[object] = []
        self._names: list[_Named] = []

    def assemble(self, readings: Sequence[Reading]) -> Assembled:
        # A program with a loop of steps has several stretches, of which one has made this step.
        stretches = {(x.part, x.slot.stretch) for x in readings if _has_entries(x)}
        parts = {part for part, _ in stretches}
        readings = [
            x for x in readings if x.part not in parts or (x.part, x.slot.stretch) in stretches
        ]
        slots: list[object] = [reading.slot for reading in readings]
        if slots != self._slots:
            self._names = self._named(readings)
            self._slots = slots

        timed = []
        error = None
        for name, position, output in self._names:
            reading = readings[position]
            if reading.words is None or not reading.is_new:
                continue
            kind = self._kinds.index(_gauge(reading).kind)
            for index, values in _entries(reading, name):
                timed.append(((kind, *_time(readings[output], index, reading), position), values))
            if (reading.words[..., 0] == OVERFLOWED).any():
                error = _overflow(name, reading)
        timed.sort(key=lambda pair: pair[0])
        return Assembled({key: x for _, values in timed for key, x in values.items()}, error)

    def _named(self, readings: Sequence[Reading]) -> list[_Named]:
        by_site: dict[object, list[int]] = {}
        for position, reading in enumerate(readings):
            call = _gauge(reading).note.call
            # A function's call is named after that of its module, so they are taken together.
            by_site.setdefault((call.hook_id, call.key.path), []).append(position)

        named = []
        distinct = collections.defaultdict[str, list[events.Event]](list)
        for positions in by_site.values():
            repeats = _repeated_reads(readings, positions)
            counted = [position for position in positions if position not in repeats]
            names = {}
            for event in self._events([readings[position] for position in counted]):
                position = counted[event.position]
                names[position] = event.name
                named.append(_Named(event.name, position, counted[event.call_position]))
                distinct[_gauge(readings[position]).kind].append(event)
            named += [_Named(names[twin], x, x) for x, twin in repeats.items() if twin in names]
        for of_kind in distinct.values():
            events.check_distinct(of_kind)
        return named

    def _events(self, readings: Sequence[Reading]) -> list[events.Event]:
        """Those of the readings at one path that `at` selects, now that their numbers are known."""
        call = _gauge(readings[0]).note.call
        records = list(map(_as_record, readings))
        try:
            found = events.name_events(records, call.hook_id)
        except HookError as error:
            problem = f"The watch leaves out the gradients at {call.key.path!r}. {error}"
            diagnostics.cannot_reach(self.hook, "gradients", problem)
            unnamed = dataclasses.replace(call, hook_id=0)
            for i, record in enumerate(records):
                if record.note.kind in events.GRADIENTS:
                    note = dataclasses.replace(record.note, call=unnamed)
                    records[i] = dataclasses.replace(record, note=note)
            found = events.name_events(records, call.hook_id)

        selector = self.hook.selector
        if call.hook_id != self.hook.id or not selector.has_call_numbers:
            return found
        shadowed = diagnostics.shadowed(selector)
        diagnostics[selector].reached.update(i for event in found for i in event.parts)
        return [event for event in found if event.parts - shadowed]


def _repeated_reads(readings: Sequence[Reading], positions: list[int]) -> dict[int, int]:
    """The reads of one parameter that get no number, each with the read whose name it takes.

    In one run of a model they all have the same value. So only those with a gradient count, or
    else the first.
    """
    gauges = {position: _gauge(readings[position]) for position in positions}
    with_gradient = {gauge.note.call for gauge in gauges.values() if gauge.is_gradient}
    by_use = collections.defaultdict[Hashable, list[int]](list)
    for position, gauge in gauges.items():
        if gauge.kind == "param":
            by_use[gauge.use].append(position)

    repeats = {}
    for reads in by_use.values():
        calls = {position: gauges[position].note.call for position in reads}
        counting = with_gradient.intersection(calls.values()) or {calls[reads[0]]}
        counted = [position for position in reads if calls[position] in counting]
        for read in set(reads).difference(counted):
            # JAX may use one trace for several runs, and the nearest read is of the same run.
            repeats[read] = min((abs(other - read), other) for other in counted)[1]
    return repeats


def _as_record(reading: Reading) -> Record:
    """What a capture would know of it, but for its arrays."""
    note = _gauge(reading).note
    is_differentiated = reading.slot.is_differentiated
    return Record([], None, None, note, (), (), is_differentiated, backward=reading.is_backward)


def _time(output: Reading, index: tuple[int, ...], reading: Reading) -> list[int]:
    """Sorts an entry by its call in the forward pass, so that a scan's layers come one by one."""
    iterations = [i for x, i in zip(reading.slot.kept, index, strict=False) if not x.is_vmap]
    loops = [x for x in output.slot.kept if not x.is_vmap]
    time = [output.part]
    for loop, iteration in list(zip(loops[::-1], iterations[::-1], strict=False))[::-1]:
        time += loop.start, iteration
    return [*time, output.slot.position, -1]


def _entries(reading: Reading, name: str) -> Iterator[tuple[tuple[int, ...], Values]]:
    """For each index that has an entry, its values by key."""
    assert reading.words is not None
    gauge = _gauge(reading)
    labelled = gauge.labelled(reading.slot.packing.unpack(reading.words))
    for indices in np.argwhere(reading.words[..., 0] != EMPTY).tolist():
        index = tuple(indices)
        values: Values = {}
        for label, result in labelled.items():
            if isinstance(result, Histogram):
                own = jax.tree.map(lambda x, index=index: x[index].copy(), result)
                values[display.scalar_key(gauge.kind, name, index, label)] = own
                continue
            for inner, number in np.ndenumerate(result[index]):
                values[display.scalar_key(gauge.kind, name, index + inner, label)] = float(number)
        yield index, values


def _overflow(name: str, reading: Reading) -> HookError:
    sizes = zip(reading.slot.kept, reading.slot.shape(), strict=False)
    room = next(size for dimension, size in sizes if dimension.axis.kind == "while")
    return HookError(
        f"The watch keeps an index for each iteration of the while_loop around {name!r}, but has "
        f"room for only {room}, and has left out the rest. Use scan, or the default `reduce`, "
        "which pools them."
    )
