"""Gives each recorded value the name of the call that it belongs to."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from jhooks._core import Call, Match, Site, registry
from jhooks._jax import HookError, closures, collect, emit, loops, seeds, trees, warn
from jhooks._jax.rewrite import Record
from jhooks._sites.function_calls import FunctionCall, Scope

FORWARD = ("input", "kwargs", "output")
GRADIENTS = ("grad_input", "grad_output")
Numbered = list[tuple[int, Record]]  # Records, each with its position in the program.


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCall:
    """A site as it was traced. A cached trace may replay it several times."""

    hook_id: int
    path: str
    kinds: Collection[str]
    site: Literal["module", "point", "function", "scope"]
    full_path: str  # From the outermost module.
    is_seeded: bool  # Whether the capture differentiates for it.

    @property
    def label(self) -> str:
        """An `at` that selects it."""
        return self.path

    @property
    def wants_gradients(self) -> bool:
        return "grad_output" in self.kinds or ("grad_input" in self.kinds and self.site != "point")

    def seed(self, kind: str, floats: list[Any]) -> list[Any]:
        is_needed = self.is_seeded and f"grad_{kind}" in self.kinds
        return seeds.plant(floats, self.hook_id) if is_needed else floats

    def record(self, kind: str, value: Any) -> None:
        # An output always goes: it numbers the call. After the capture, nobody is listening.
        if (kind == "output" or kind in self.kinds) and self.hook_id in registry.local().internal:
            (arrays, skeleton), who = trees.split(value), f"The capture of {self.path!r}"
            is_wanted = kind in self.kinds or (kind == "output" and self.wants_gradients)
            problem = closures.blind_spot(skeleton.rest, f"its {kind}", kind in self.kinds)
            if is_wanted and problem:
                warn(f"{who} {problem}")
            loops.intercept()
            note = Note(self, kind, skeleton.blank(closures.is_constant))
            emit.emit(arrays, emit.Sink(who, note))


@dataclasses.dataclass(frozen=True, eq=False)
class TracedScope(TracedCall):
    """A module call whose function calls are captured. It has no values, and only numbers them."""

    method: str
    totals: Mapping[int, int]  # How often it called each function.


@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction(TracedCall):
    scope: TracedScope
    function: int
    number: int

    @property
    def label(self) -> str:
        return f"{self.path}#{self.number}" if self.scope.totals[self.function] > 1 else self.path


def traced(match: Match, site: Site, path: str, kinds: Collection[str], grad: bool) -> TracedCall:
    hook, rest = match.hook, (match.path, grad)
    if isinstance(site, Scope):
        return TracedScope(hook.id, f"{path}:", (), "scope", *rest, site.owner.method, site.totals)
    if isinstance(site, FunctionCall):
        scope: Any = (site.scope.counting(hook) or site.scope).recorders[hook.id]
        function, number = site.function.serial, site.number(hook)
        return TracedFunction(hook.id, path, kinds, "function", *rest, scope, function, number)
    return TracedCall(hook.id, path, kinds, "module" if isinstance(site, Call) else "point", *rest)


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    call: TracedCall
    kind: str
    skeleton: trees.Skeleton


@dataclasses.dataclass
class Event:
    """One recorded value, in program order."""

    kind: str
    call: TracedCall
    name: str  # The path, numbered if there was more than one call or backward pass.
    skeleton: trees.Skeleton
    record: Record  # With its leading axes in the order of `axes`.
    axes: list[emit.Axis]  # Outermost first.
    loop_starts: list[int]  # For each enclosing loop, the position of its first record.
    position: int
    call_position: int  # That of the output of its call.


def name_events(records: list[Record], hook_id: int) -> list[Event]:
    """Gives each record the name of the call that it belongs to."""
    own = [(i, r) for i, r in enumerate(records) if r.note.call.hook_id == hook_id]
    forward_paths = {r.note.call.path for _, r in own if r.note.kind == "output" and not r.backward}

    def is_recomputed(record: Record) -> bool:  # By the backward rule of a user's custom_vjp.
        return record.backward and record.note.call.path in forward_paths

    own = [(i, r) for i, r in own if r.note.kind in GRADIENTS or not is_recomputed(r)]
    by_key = collections.defaultdict(list)
    for i, record in own:
        by_key[record.note.call.label, record.note.kind].append((i, record))
    events = []
    for (path, kind), group in by_key.items():
        if group[0][1].note.call.site == "scope":
            continue
        calls = by_key.get((path, "output"), [])
        names = _names(path, calls, by_key)
        passes, numbers = collections.Counter[int](), _numbers(path, kind, group, calls)
        for (i, record), number in zip(group, numbers, strict=True):
            name = names[number] + (f"@{passes[number]}" if passes[number] else "")
            passes[number] += 1
            ordered, axes = collect.outermost_first(record, calls[number][1].axes)
            note, starts = record.note, [i - offset for offset in record.starts]
            when = starts, i, calls[number][0]
            events.append(Event(kind, note.call, name, note.skeleton, ordered, axes, *when))
    return sorted(events, key=lambda event: event.position)


def _names(path: str, calls: Numbered, by_key: Mapping[tuple[str, str], Numbered]) -> list[str]:
    """A name for each call. That of a function has the number of the module call that made it."""
    traced = [record.note.call for _, record in calls]
    if not (traced and all(call.site == "function" for call in traced)):
        return [f"{path}#{n}" for n in range(len(calls))] if len(calls) > 1 else [path]
    module, methods = traced[0].scope.path, {call.scope.method for call in traced}
    scopes = [r.note.call for _, r in by_key[module, "output"] if r.note.call.method in methods]
    # A cached trace replays a scope together with its calls.
    replays = {call: [n for n, x in enumerate(scopes) if x is call.scope] for call in traced}
    numbers = [replays[call].pop(0) for call in traced]
    split = len(module) - 1
    return [f"{path[:split]}#{n}{path[split:]}" if len(scopes) > 1 else path for n in numbers]


def check_distinct(events: list[Event]) -> None:
    """A module's own name may look like the number of another's call, and functions share names."""
    first: dict[str, Event] = {}
    for event in events:
        if (other := first.setdefault(event.name, event)) is not event:
            raise HookError(
                f"Cannot capture both {other.call.path!r} and {event.call.path!r}: a call of each "
                f"has the key {event.name!r}. Rename one, or capture them apart."
            )


def _numbers(path: str, kind: str, group: Numbered, calls: Numbered) -> Iterator[int]:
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
