"""Gives each recorded value the name of the call that it belongs to.

A module that is called once is named by its path. Several calls are `block#0` and `block#1`, and
the gradient from a second backward pass is `block@1`.

JAX reuses traces, so the Python that ran while tracing does not tell how many calls there were. The
program does: every call emits exactly one output. So the outputs of a path are its calls, and each
input and gradient is paired with one of them.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias, cast

from jhooks._core import Key
from jhooks._jax import HookError, trees
from jhooks._jax.effects.axes import Axis
from jhooks._tools.capture import collect
from jhooks._tools.capture.records import Record
from jhooks._tools.capture.traced_calls import START, TracedCall, TracedFunction, TracedScope

FORWARD = ("input", "kwargs", "output")
GRADIENTS = ("grad_input", "grad_output")


@dataclasses.dataclass
class Event:
    """One recorded value, with its name.

    Attributes:
        key: It is numbered if there was more than one call or backward pass.
        record: The arrays, with their leading axes in the order of `axes`.
        axes: The loops and vmaps that those axes come from, outermost first.
        loop_starts: For each enclosing loop, the position of its first record.
        position: The index of the record among all those of the program.
        call_position: The position of the output of the same call.
    """

    kind: str
    call: TracedCall
    key: Key
    skeleton: trees.Skeleton
    record: Record
    axes: list[Axis]
    loop_starts: list[int]
    position: int
    call_position: int

    @property
    def name(self) -> str:
        return str(self.key)

    @property
    def call_number(self) -> int:
        """Which call of the module it belongs to."""
        return self.key.call or 0

    @property
    def parts(self) -> set[int]:
        """The indices of the parts of `at` that select it, now that its number is known."""
        wanted = self.call.wanted_calls.items()
        return {i for i, number in wanted if number in (None, self.call_number)}


class _Emitted(NamedTuple):
    """A record, with its index among all those of the program."""

    position: int
    record: Record

    @property
    def call(self) -> TracedCall:
        return self.record.note.call

    @property
    def kind(self) -> str:
        return self.record.note.kind


_Groups: TypeAlias = Mapping[tuple[Key, str], list[_Emitted]]  # By label and kind.


def name_events(records: list[Record], hook_id: int) -> list[Event]:
    """Names the records of one capture's hook, and returns them in program order."""
    everything = [_Emitted(position, record) for position, record in enumerate(records)]
    own = [emitted for emitted in everything if emitted.call.hook_id == hook_id]
    groups = collections.defaultdict(list)
    for emitted in _without_recomputed(own):
        groups[emitted.call.label, emitted.kind].append(emitted)

    events: list[Event] = []
    for (label, kind), group in groups.items():
        # A scope only serves to number its function calls.
        if group[0].call.site != "scope" and kind != START:
            events.extend(_name_group(label, kind, groups))
    return sorted(events, key=lambda event: event.position)


def check_distinct(events: list[Event]) -> None:
    """Raises if two events have one name, since one value would silently replace the other.

    That happens if a module is really called `block#1`, or if two functions have the same name.
    """
    first_by_name: dict[str, Event] = {}
    for event in events:
        first = first_by_name.setdefault(event.name, event)
        if first is not event:
            raise HookError(
                f"Cannot capture both {str(first.call.key)!r} and {str(event.call.key)!r}: a "
                f"call of each has the key {event.name!r}. Rename one, or capture them apart."
            )


def _without_recomputed(own: list[_Emitted]) -> Iterator[_Emitted]:
    """Leaves out the forward values that the backward pass computes a second time.

    The backward rule of a user's `custom_vjp` may run a module again. That is not another call, so
    only its gradients are kept.
    """
    forward_keys = set()
    for emitted in own:
        if emitted.kind == "output" and not emitted.record.backward:
            forward_keys.add(emitted.call.key)
    for emitted in own:
        is_recomputed = emitted.record.backward and emitted.call.key in forward_keys
        if emitted.kind in GRADIENTS or not is_recomputed:
            yield emitted


def _name_group(label: Key, kind: str, groups: _Groups) -> Iterator[Event]:
    """Makes an event of each record that has this label and kind."""
    group = groups[label, kind]
    outputs = groups.get((label, "output"), [])
    calls = _name_calls(label, outputs, groups)
    if kind in FORWARD:
        call_numbers = _pair_forward_values(group, outputs)
    else:
        call_numbers = _pair_gradients(label, group, outputs)

    passes = collections.Counter[int]()  # How many backward passes have reached each call so far.
    for (position, record), number in zip(group, call_numbers, strict=True):
        key = dataclasses.replace(calls[number], backward_pass=passes[number])
        passes[number] += 1
        output = outputs[number]
        transposed, axes = collect.outermost_first(record, like=output.record.axes)
        yield Event(
            kind=kind,
            call=record.note.call,
            key=key,
            skeleton=record.note.skeleton,
            record=transposed,
            axes=axes,
            loop_starts=[position - offset for offset in record.starts],
            position=position,
            call_position=output.position,
        )


def _name_calls(label: Key, outputs: list[_Emitted], groups: _Groups) -> list[Key]:
    """Names each call that has this label."""
    if outputs and all(isinstance(output.call, TracedFunction) for output in outputs):
        return _name_function_calls(label, outputs, groups)
    if len(outputs) > 1:
        return [dataclasses.replace(label, call=number) for number in range(len(outputs))]
    return [label]


def _name_function_calls(label: Key, outputs: list[_Emitted], groups: _Groups) -> list[Key]:
    """Names each function call after the module call that made it, as in `block#1:relu`."""
    calls = [cast(TracedFunction, output.call) for output in outputs]
    methods = {call.scope.method for call in calls}
    all_scopes = groups.get((calls[0].scope.key, "output"), [])
    scopes = [scope for scope in all_scopes if cast(TracedScope, scope.call).method in methods]
    if len(scopes) <= 1:
        return [label] * len(calls)

    # A cached trace repeats a scope together with the function calls in it. So a function call
    # belongs to the next appearance of its scope, or in a backward pass to the last.
    appearances = _call_numbers_by_trace(scopes)
    keys = []
    for output, call in zip(outputs, calls, strict=True):
        numbers = appearances.get(call.scope, [0])
        later = (number for number in numbers if scopes[number].position > output.position)
        keys.append(dataclasses.replace(label, call=next(later, numbers[-1])))
    return keys


def _call_numbers_by_trace(outputs: list[_Emitted]) -> dict[TracedCall, list[int]]:
    """The calls that each `TracedCall` stands for. It has several if JAX reused its trace."""
    numbers = collections.defaultdict(list)
    for number, output in enumerate(outputs):
        numbers[output.call].append(number)
    return dict(numbers)


def _pair_forward_values(group: list[_Emitted], outputs: list[_Emitted]) -> Iterator[int]:
    """For each forward value, the number of its call. Calls that share a trace take turns."""
    numbers_by_trace = _call_numbers_by_trace(outputs)
    times_paired = collections.Counter[int]()
    for emitted in group:
        candidates = numbers_by_trace.get(emitted.call, [0])  # A call that raised has no output.
        number = min(candidates, key=lambda candidate: times_paired[candidate])
        times_paired[number] += 1
        yield number


def _pair_gradients(label: Key, group: list[_Emitted], outputs: list[_Emitted]) -> Iterator[int]:
    """For each gradient, the number of its call.

    A gradient knows its trace, but several calls may share that. The backward pass visits them in
    reverse, so a gradient belongs to the latest call before it that has had the fewest gradients.
    """
    numbers_by_trace = _call_numbers_by_trace(outputs)
    gradient_counts = collections.Counter(gradient.call for gradient in group)
    times_paired = collections.Counter[int]()
    for gradient in group:
        if gradient.call in numbers_by_trace:
            same_trace = numbers_by_trace[gradient.call]
            differentiated = [n for n in same_trace if outputs[n].record.differentiated]
            candidates = differentiated or same_trace
            gradients_to_pair = gradient_counts[gradient.call]
        else:
            # This gradient is of a recomputed call, whose output was left out. It belongs to one of
            # the original calls, which are those that have no gradients of their own.
            candidates = [n for n, out in enumerate(outputs) if out.call not in gradient_counts]
            recomputed = [call for call in gradient_counts if call not in numbers_by_trace]
            gradients_to_pair = sum(gradient_counts[call] for call in recomputed)

        earlier = [n for n in candidates if outputs[n].position < gradient.position]
        # The order identifies a call only if each backward pass reaches every candidate.
        if not earlier or gradients_to_pair % len(candidates) != 0:
            raise HookError(
                f"Cannot tell which call of {str(label)!r} a gradient belongs to: one traced "
                f"function is called {len(candidates)} times, and gradients pass through only "
                "some. Apply stop_gradient to the inputs and parameters of the others."
            )
        number = min(reversed(earlier), key=lambda candidate: times_paired[candidate])
        times_paired[number] += 1
        yield number
