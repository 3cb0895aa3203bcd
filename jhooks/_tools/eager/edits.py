"""The derivatives of what Python has done at the pauses of one run.

An edit may use any value that Python has been given, also at an earlier pause, as a forward hook
uses its module's arguments. The gradient for such a value is held until the backward pass comes to
that pause. One that never arrives there is an error, never a missing term.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._jax import trees
from jhooks._jax.errors import HookError
from jhooks._tools.eager.pauses import Linear, Pause
from jhooks._tools.eager.tape import Node, Replay, Tape

Example = tuple[int, ...]  # An index for each vmap.


class ValueName(NamedTuple):
    """A value: the ticket of the stop that it came to, which of its values, and of what example."""

    ticket: int
    number: int
    example: Example

    def of(self, example: Example) -> "ValueName":
        """The name of its tangent. A vmap may map the tangents alone, as `jacfwd` does."""
        return ValueName(self.ticket, self.number, example)


UNREACHABLE = ValueName(0, 0, ())  # For a value that comes to no stop, such as a parameter.


@dataclasses.dataclass(frozen=True)
class _Edit:
    who: str
    nodes: dict[int, Node | None]  # For each value that was replaced. None stands for a constant.

    def replay(self, indices: Sequence[int]) -> tuple[list[int], Replay]:
        """Those of `indices` that have been replaced by no constant, and how to compute them."""
        nodes = {i: node for i in indices if (node := self.nodes.get(i))}
        return list(nodes), Replay(list(nodes.values()))


def _no_gradient(who: str, why: str, fix: str = "") -> HookError:
    fix = (
        fix
        or "Call the function without `eager`, or stop that gradient with jax.lax.stop_gradient."
    )
    return HookError(f"{who} makes an edit that `eager` cannot differentiate: {why}. {fix}")


def _out_of_reach(who: str) -> HookError:
    why = (
        "it uses a parameter of `module`, or an array that the gradient reaches in no other way, "
        "such as an output that the loss ignores or a value kept from another pass"
    )
    return _no_gradient(who, why)


class Edits:
    """Keeps each edit by its ticket, and applies its derivative.

    Attributes:
        has_cut: Whether an edit has sent zeros where, in a trace, there would be no gradient.
    """

    def __init__(self) -> None:
        self.tape = Tape()
        self.has_cut = False
        self.new_ticket = itertools.count(1).__next__
        self._edits: dict[int, _Edit] = {}
        self._tangents: dict[ValueName, Any] = {}
        self._held: dict[ValueName, tuple[str, Any]] = {}

    def note(self, who: str, pause: Pause, ticket: int, edited: dict[int, Any]) -> None:
        """Called with the new values, by their numbers, that a stop is about to return."""
        nodes = {}
        for i, value in edited.items():
            node = self.tape.node_of(value) if self.tape.has_gradient(value) else None
            if node and i not in pause.moving:
                why = "it puts a differentiated value in place of one that is not"
                raise _no_gradient(who, why)
            if i in pause.moving:
                if isinstance(value, np.ndarray | np.generic):
                    fix = "Compute it with jax.numpy, or pass a constant through jnp.asarray."
                    raise _no_gradient(who, "it returns a NumPy array", fix)
                nodes[i] = node
        if nodes and pause.order > 1:
            raise _no_gradient(who, "a second derivative is taken", "Call it without `eager`.")
        if nodes:
            self._edits[ticket] = _Edit(who, nodes)

    def mixes_examples(self, example: Example, ticket: int, values: Iterable[Any]) -> bool:
        """Whether `values` depend on what another stop has seen of another example.

        `ticket` is that of the stop's first example.
        """
        nodes = [node for x in values if (node := self.tape.node_of(x))]
        names = (source.name for source in Replay(nodes).all_sources)
        earlier = (name.example for name in names if name.ticket < ticket)
        return any(len(other) == len(example) and other != example for other in earlier)

    def apply(
        self, linear: Linear, ticket: int, example: Example, tangents: list[Any]
    ) -> list[Any]:
        """The results of a pause's derivative, for one example."""
        by_number = dict(zip(linear.indices, tangents, strict=True))
        if linear.is_transposed:
            results = self._backward(ticket, example, by_number)
        else:
            results = self._forward(ticket, example, by_number)
        return [
            results[i] if i in results else jnp.zeros_like(by_number[i]) for i in linear.indices
        ]

    def _forward(self, ticket: int, example: Example, tangents: dict[int, Any]) -> dict[int, Any]:
        for i, tangent in tangents.items():
            self._tangents[ValueName(ticket, i, example)] = tangent
        edit = self._edits.get(ticket)
        if edit is None:
            return tangents
        results = {i: tangent for i, tangent in tangents.items() if i not in edit.nodes}
        numbers, replay = edit.replay(list(tangents))
        keys = [source.name.of(example) for source in replay.sources]
        if not all(key in self._tangents for key in keys):
            raise _out_of_reach(edit.who)
        primals = [source.value for source in replay.sources]
        _, outs = jax.jvp(replay, primals, [self._tangents[key] for key in keys])
        return results | dict(zip(numbers, outs, strict=True))

    def _backward(self, ticket: int, example: Example, grads: dict[int, Any]) -> dict[int, Any]:
        results = dict(grads)
        if edit := self._edits.get(ticket):
            results = {i: grad for i, grad in grads.items() if i not in edit.nodes}
            numbers, replay = edit.replay(list(grads))
            _, pullback = jax.vjp(replay, *(source.value for source in replay.sources))
            of_sources = pullback([grads[i] for i in numbers])
            for source, grad in zip(replay.sources, of_sources, strict=True):
                self._hold(edit.who, source.name.of(example), grad)
        for i in grads:
            if held := self._held.pop(ValueName(ticket, i, example), None):
                _, grad = held
                results[i] = results[i] + grad if i in results else grad
        self.has_cut = self.has_cut or len(results) < len(grads)
        return results

    def _hold(self, who: str, key: ValueName, grad: Any) -> None:
        if key in self._held:
            grad = grad + self._held[key][1]
        self._held[key] = who, grad

    def check_all_arrived(self) -> None:
        for who, grad in self._held.values():
            if not is_zero([grad]):
                raise _out_of_reach(who)


def is_zero(arrays: Sequence[Any]) -> bool:
    return not any(trees.summed(x).any() for x in arrays)
