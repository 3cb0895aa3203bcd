"""The part of a watch that runs on the host: it makes one record of all the messages of a step.

The steps' messages may be interleaved, as when a loss calls a model twice and then takes one
gradient. So a step is kept until its forward pass has ended, and each derivative that it has
announced has passed. Records are then given out in order.
"""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jhooks._core import Key
from jhooks._jax import HookError, warn
from jhooks._jax.effects.axes import Loops
from jhooks._tools.capture.results import display
from jhooks._tools.reducers.api import Histogram

Values: TypeAlias = dict[str, float | Histogram]

_OUTPUTS = ("output", "param")
# A backward pass may never come, as after `jax.vjp`. So only this many steps are kept waiting.
_MAX_WAITING = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """One call, point or read of a parameter, as it was traced.

    Attributes:
        key: For a function, it has the number of that call in the module's.
        totals: How many calls the module made in all, by the `serial` of each function.
        model: For a parameter, which model it belongs to. Two may have the same paths.
    """

    key: Key
    totals: Mapping[Hashable, int] = dataclasses.field(default_factory=dict)
    serial: Hashable = None
    is_parameter: bool = False
    model: Hashable = None

    @property
    def path(self) -> str:
        return str(self.key.unnumbered)

    @property
    def label(self) -> Key:
        is_repeated = self.totals.get(self.serial, 0) > 1
        return self.key if is_repeated else dataclasses.replace(self.key, function_call=None)


_Visit: TypeAlias = tuple[Source, tuple[int, ...]]  # With the iterations of the model's own loops.


class Message(NamedTuple):
    """The results of `reduce` on one value.

    Attributes:
        axes: The loops around it with their iterations, and the vmaps, innermost first.
        leading: The shape that the vmaps, and then a `shard_map`, have put in front of each result.
    """

    source: Source
    kind: str
    axes: Loops
    leading: tuple[int, ...]
    results: dict[str, Any]

    @property
    def iterations(self) -> list[int]:
        """Those of the loops, outermost first."""
        return [index for kind, index in reversed(self.axes) if kind != "vmap"]


@dataclasses.dataclass
class _ArrivingStep:
    outer_loops: int  # How many loops lie around the outermost module.
    messages: list[Message] = dataclasses.field(default_factory=list)
    awaited: int = 0
    has_ended: bool = False

    @property
    def is_whole(self) -> bool:
        return self.has_ended and self.awaited <= 0


class Assembler:
    """Receives the messages, and calls `deliver(values, step)` for each step in order."""

    def __init__(self, kinds: Sequence[str], deliver: Callable[[Values, int], None]) -> None:
        self._kinds = kinds
        self._deliver = deliver
        self._lock = threading.RLock()
        self._steps: dict[int, _ArrivingStep] = {}
        self._is_closed = False
        self._is_delivering = False
        self._has_warned = False

    def begin(self, number: int, loops: Loops) -> None:
        # A compiled step that fails is not counted, so the next one takes its place.
        with self._lock:
            if self._is_delivering:  # Since the lock is held, that is on this thread.
                raise HookError(
                    "The watch's `log` runs the watched model, which would be a step to log in its "
                    "turn. Run the model in the loop, or after it."
                )
            if not self._is_closed:
                self._steps[number] = _ArrivingStep(outer_loops=len(loops))

    def add(self, number: int, message: Message, awaited: int) -> None:
        with self._lock:
            if step := self._steps.get(number):
                step.messages.append(message)
                step.awaited += awaited
            elif not (self._is_closed or self._has_warned):
                self._has_warned = True
                warn(
                    f"The watch leaves out a {message.kind} of {message.source.path!r}, which came "
                    f"after step {number} was logged: from a pullback that was called again, or "
                    f"more than {_MAX_WAITING} recorded steps late. Use jhooks.capture for those."
                )

    def passed(self, number: int, loops: Loops) -> None:
        with self._lock:
            if step := self._steps.get(number):
                step.awaited -= 1
                self._deliver_whole_steps()

    def end(self, number: int, loops: Loops) -> None:
        with self._lock:
            if step := self._steps.get(number):
                step.has_ended = True
                self._deliver_whole_steps()

    def close(self) -> None:
        """Delivers the steps that are still waiting, and ignores all that comes later."""
        with self._lock:
            self._is_closed = True
            self._deliver_whole_steps()

    def _deliver_whole_steps(self) -> None:
        while self._steps:
            number, step = next(iter(self._steps.items()))
            if not (step.is_whole or self._is_closed or len(self._steps) > _MAX_WAITING):
                return
            del self._steps[number]
            self._is_delivering = True
            try:
                self._deliver(_values(step, self._kinds), number)
            finally:
                self._is_delivering = False


def _values(step: _ArrivingStep, kinds: Sequence[str]) -> Values:
    """The record of a step. Within each kind, the sites are in the order of the forward pass."""
    outputs = [message for message in step.messages if message.kind in _OUTPUTS]
    shared = _shared_paths(outputs)
    names = _names(step.messages, shared)
    nestings = {message.source: _nesting(message.axes, step.outer_loops) for message in outputs}

    def visit_of(message: Message) -> _Visit:
        count = len([kind for kind in nestings[message.source] if kind != "vmap"])
        iterations = message.iterations
        return message.source, tuple(iterations[max(len(iterations) - count, 0) :])

    visits: dict[_Visit, list[Message]] = {visit_of(message): [] for message in outputs}
    for message in step.messages:
        if message.source in nestings:  # A call that has raised has no output.
            visits.setdefault(visit_of(message), []).append(message)

    values: Values = {}
    for kind in kinds:
        for (source, iterations), messages in visits.items():
            of_kind = [message for message in messages if message.kind == kind]
            for repeat, message in enumerate(of_kind):
                is_one_value = kind == "param" and source.path not in shared
                key = source.key if is_one_value else names[source]
                name = str(dataclasses.replace(key, backward_pass=repeat))
                values.update(_entries(message, name, nestings[source], iterations))
    return values


def _shared_paths(messages: Sequence[Message]) -> set[str]:
    """The paths at which more than one model has a parameter."""
    read = {(m.source.path, m.source.model) for m in messages if m.source.is_parameter}
    models = collections.Counter(path for path, _ in read)
    return {path for path, count in models.items() if count > 1}


def _names(messages: Sequence[Message], shared: set[str]) -> dict[Source, Key]:
    """As in a capture, the calls of a module that is used twice are `fc#0` and `fc#1`.

    Each read of a parameter has the same value, so those count only if they get a gradient, or if
    their path is `shared`.
    """
    with_gradient = {message.source for message in messages if message.kind == "param_grad"}
    by_label = collections.defaultdict[tuple[Key, bool], list[Source]](list)
    for source in dict.fromkeys(m.source for m in messages if m.kind in _OUTPUTS):
        if source in with_gradient or source.path in shared or not source.is_parameter:
            by_label[source.label, source.is_parameter].append(source)
    names = {}
    for (label, _), calls in by_label.items():
        for number, source in enumerate(calls):
            names[source] = dataclasses.replace(label, call=number) if len(calls) > 1 else label
    return names


def _nesting(axes: Loops, outer_loops: int) -> list[str]:
    """The kinds of the axes that a key has an index for, innermost first.

    A loop around the model has none, since each of its iterations is a step.
    """
    kinds = []
    for kind, _ in reversed(axes):
        if kind != "vmap" and outer_loops:
            outer_loops -= 1
        else:
            kinds.append(kind)
    return kinds[::-1]


def _entries(
    message: Message, name: str, nesting: list[str], iterations: tuple[int, ...]
) -> Iterator[tuple[str, float | Histogram]]:
    vmap_count = len(message.axes) - len(message.iterations)
    for leading in np.ndindex(message.leading):
        index = _merged(nesting, iterations, leading[:vmap_count]) + leading[vmap_count:]
        for label, result in message.results.items():
            own = jax.tree.map(lambda x, leading=leading: x[leading], result)
            if isinstance(own, Histogram):
                yield display.scalar_key(message.kind, name, index, label), own
                continue
            for inner, number in np.ndenumerate(own):
                yield display.scalar_key(message.kind, name, index + inner, label), float(number)


def _merged(
    nesting: list[str], iterations: tuple[int, ...], examples: tuple[int, ...]
) -> tuple[int, ...]:
    """Orders the indices of loops and vmaps as those nest in the forward pass, outermost first.

    A backward pass applies each vmap inside every scan, and may have further vmaps around it.
    """
    loops = list(iterations)
    vmaps = list(examples)
    inner = []
    for kind in nesting:
        unplaced = vmaps if kind == "vmap" else loops
        if unplaced:
            inner.append(unplaced.pop())
    return *vmaps, *reversed(inner)
