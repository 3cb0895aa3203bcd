"""Gives each recorded value the name of the call that it belongs to."""

import collections
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from jhooks._core import registry
from jhooks._jax import HookError, closures, collect, emit, scans, trees, warn
from jhooks._jax.rewrite import Record

FORWARD = ("input", "kwargs", "output")
GRADIENTS = ("grad_input", "grad_output")


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCall:
    """A module call or a point, as traced. A cached trace may replay it several times."""

    hook_id: int
    path: str
    kinds: Collection[str]
    is_point: bool

    @property
    def wants_gradients(self) -> bool:
        return "grad_output" in self.kinds or ("grad_input" in self.kinds and not self.is_point)

    def record(self, kind: str, value: Any) -> None:
        # An output always goes: it numbers the call. After the capture, nobody is listening.
        if (kind == "output" or kind in self.kinds) and self.hook_id in registry.local().internal:
            (arrays, skeleton), who = trees.split(value), f"The capture of {self.path!r}"
            is_wanted = kind in self.kinds or (kind == "output" and self.wants_gradients)
            problem = closures.blind_spot(skeleton.rest, f"its {kind}", kind in self.kinds)
            if is_wanted and problem:
                warn(f"{who} {problem}")
            scans.intercept()
            note = Note(self, kind, skeleton.blank(closures.is_constant))
            emit.emit(arrays, emit.Sink(who, note))


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    call: TracedCall
    kind: str
    skeleton: trees.Skeleton


@dataclasses.dataclass
class Event:
    """One recorded value, in program order."""

    kind: str
    path: str
    name: str  # The path, numbered if there was more than one call or backward pass.
    is_point: bool
    skeleton: trees.Skeleton
    record: Record  # With its leading axes in the order of `axes`.
    axes: list[emit.Axis]  # Outermost first.
    loop_starts: list[int]  # For each enclosing scan, the position of its first record.
    position: int


def name_events(records: list[Record], hook_id: int) -> list[Event]:
    """Gives each record the name of the call that it belongs to."""
    own = [(i, r) for i, r in enumerate(records) if r.note.call.hook_id == hook_id]
    forward_paths = {r.note.call.path for _, r in own if r.note.kind == "output" and not r.backward}

    def is_recomputed(record: Record) -> bool:  # By the backward rule of a user's custom_vjp.
        return record.backward and record.note.call.path in forward_paths

    own = [(i, r) for i, r in own if r.note.kind in GRADIENTS or not is_recomputed(r)]
    by_key = collections.defaultdict(list)
    for i, record in own:
        by_key[record.note.call.path, record.note.kind].append((i, record))
    events = []
    for (path, kind), group in by_key.items():
        calls = by_key.get((path, "output"), [])
        passes, numbers = collections.Counter[int](), _numbers(path, kind, group, calls)
        for (i, record), number in zip(group, numbers, strict=True):
            name = f"{path}#{number}" if len(calls) > 1 else path
            name += f"@{passes[number]}" if passes[number] else ""
            passes[number] += 1
            ordered, axes = collect.outermost_first(record, calls[number][1].axes)
            note, starts = record.note, [i - offset for offset in record.starts]
            events.append(
                Event(kind, path, name, note.call.is_point, note.skeleton, ordered, axes, starts, i)
            )
    return sorted(events, key=lambda event: event.position)


def check_distinct(events: list[Event]) -> None:
    """A module's own name may look like the number of another's call."""
    paths: dict[str, str] = {}
    for event in events:
        if (other := paths.setdefault(event.name, event.path)) != event.path:
            raise HookError(
                f"Cannot capture both {other!r} and {event.path!r}: a call of each has the key "
                f"{event.name!r}. Rename one, or capture them apart."
            )


def _numbers(
    path: str, kind: str, group: list[tuple[int, Record]], calls: list[tuple[int, Record]]
) -> Iterator[int]:
    """For each record of one path and kind, the number of its call."""
    traced_as = collections.defaultdict(list)
    for number, (_, output) in enumerate(calls):
        traced_as[output.note.call].append(number)
    used: collections.Counter[int] = collections.Counter()
    count = collections.Counter(record.note.call for _, record in group)
    for position, record in group:
        numbers = traced_as.get(record.note.call)
        if kind in FORWARD:
            number = min(numbers or [0], key=lambda n: used[n])
        else:
            if numbers is None:  # The call was recomputed; the original stands for it.
                numbers = [n for n, (_, r) in enumerate(calls) if r.note.call not in count]
                expected = sum(n for call, n in count.items() if call not in traced_as)
            else:
                numbers = [n for n in numbers if calls[n][1].differentiated] or numbers
                expected = count[record.note.call]
            earlier = [n for n in numbers if calls[n][0] < position]
            if not earlier or expected % len(numbers):
                raise HookError(
                    f"Cannot tell which call of {path!r} a gradient belongs to: one traced "
                    f"function is called {len(numbers)} times, and gradients pass through only "
                    "some. Apply stop_gradient to the inputs and parameters of the others."
                )
            number = min(reversed(earlier), key=lambda n: used[n])  # Last in, first out.
        used[number] += 1
        yield number
