"""Runs a segment as a `jax.custom_vjp` whose residuals are packed."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jhooks._hooks.saved import gates, scheduling
from jhooks._hooks.saved.linearizing import Linearized, merged
from jhooks._hooks.saved.pairs import Pair, is_packable
from jhooks._jax import trees
from jhooks._jax.programs.slices import Slice


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Residuals:
    """Each of the `values` is a `PackedArray`, or an array that is kept as it is."""

    values: list[Any]
    closed_over: list[Any]
    perturbed: tuple[bool, ...] = trees.static()


class Segment:
    """Some operations as a function. `are_parameters` has a flag for each of its inputs."""

    def __init__(self, piece: Slice, pair: Pair, are_parameters: Sequence[bool]) -> None:
        self._piece = piece
        self._pair = pair
        self._linearized = functools.cache(functools.partial(Linearized, piece, are_parameters))

    def __call__(self, *inputs: Any) -> list[Any]:
        if not any(map(_may_be_differentiated, inputs)):
            return self._piece(*inputs)
        who = self._pair.who
        inputs = tuple(
            gates.reverse_only(x, who) if _may_be_differentiated(x) else x for x in inputs
        )
        packing = jax.custom_vjp(self._without_gradient)
        packing.defvjp(self._forward, self._backward, symbolic_zeros=True)
        outputs = packing(list(inputs), jax.lax.stop_gradient(self._pair.closed_over))
        return gates.only_moving(inputs, outputs, lambda flags: self._linearized(flags).moving)

    def _without_gradient(self, inputs: list[Any], closed_over: list[Any]) -> list[Any]:
        gates.sign()
        return self._piece(*inputs)

    def _forward(self, inputs: list[Any], closed_over: list[Any]) -> tuple[list[Any], _Residuals]:
        # With `symbolic_zeros`, each argument comes wrapped.
        perturbed = tuple(x.perturbed for x in inputs)
        closed_over = [x.value for x in closed_over]
        pair = self._pair.given(closed_over)
        linearized = self._linearized(perturbed)
        outputs, residuals = linearized.forward([x.value for x in inputs])
        kept = []
        for x, is_parameter in zip(residuals, linearized.are_parameters, strict=True):
            is_packed = is_packable(jax.typeof(x)) and not is_parameter
            kept.append(pair.pack(x) if is_packed else x)
        return outputs, _Residuals(kept, closed_over, perturbed)

    def _backward(self, residuals: _Residuals, cotangents: list[Any]) -> tuple[list[Any], None]:
        linearized = self._linearized(residuals.perturbed)
        pairs = zip(cotangents, linearized.moving, strict=True)
        reached = [moves and not gates.is_zero(x) for x, moves in pairs]
        nothing = [None] * len(residuals.perturbed)
        if not any(reached):
            return nothing, None
        program, have_gradients = linearized.backward(reached)
        given = list(itertools.compress(cotangents, reached))
        pair = self._pair.given(residuals.closed_over)
        grads = scheduling.run(program, pair, residuals.values, given)
        return merged(have_gradients, grads, nothing), None


def _may_be_differentiated(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and trees.is_float(x)
