"""Splits a segment into a forward pass, its residuals, and a backward pass.

The pullback of `jax.vjp` would do, but that takes zeros for an output which no gradient reaches.
Those would make NaNs of infinite residuals, and would fire gradient hooks further back.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._hooks.saved import remaking, views
from jhooks._jax.programs import lineage, rewrite, slices
from jhooks._jax.programs.slices import Slice
from jhooks._jax.programs.staging import Staged


def merged(flags: Iterable[bool], chosen: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`others`, with the next of `chosen` wherever there is a flag."""
    chosen = iter(chosen)
    return [next(chosen) if flag else x for flag, x in zip(flags, others, strict=True)]


def _pruned(jaxpr: core.Jaxpr, outvars: Sequence[Any]) -> Slice:
    return Slice(jaxpr.invars, slices.needed_for(jaxpr.eqns, outvars, with_effects=True), outvars)


class Linearized:
    """A segment, of which the `perturbed` inputs are differentiated.

    Attributes:
        moving: For each output of the segment, whether it has a tangent.
        are_parameters: For each residual, whether it is a view of a parameter.
    """

    def __init__(
        self, piece: Slice, are_parameters: Sequence[bool], perturbed: Sequence[bool]
    ) -> None:
        self._perturbed = perturbed
        self._output_count = len(piece.outvars)
        self._is_inexact = [jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in piece.outvars]
        inputs = [var.aval for var in piece.invars]
        self._tangents = [x.to_tangent_aval() for x in itertools.compress(inputs, perturbed)]

        def forward(*inputs: Any) -> tuple[list[Any], Any]:
            def of_perturbed(*changed: Any) -> tuple[list[Any], list[Any]]:
                outputs = piece(*merged(perturbed, changed, inputs))
                return list(itertools.compress(outputs, self._is_inexact)), outputs

            changed = itertools.compress(inputs, perturbed)
            _, linear, outputs = jax.linearize(of_perturbed, *changed, has_aux=True)
            return outputs, linear

        traced = Staged(forward, *inputs)
        self._output_types, linear_function = traced.types
        self._linear_tree: Any = jax.tree.structure(linear_function)
        # A residual that a jit of `jax.nn` returns would not show how it is made.
        inlined = functools.partial(rewrite.with_jits_inlined, traced.jaxpr, *traced.consts)
        flat = Staged(inlined, *inputs)
        outputs = flat.jaxpr.outvars[: self._output_count]
        self._remake = remaking.from_fewer(flat.jaxpr, flat.jaxpr.outvars[self._output_count :])
        kept = self._remake.invars
        self._residual_types = [var.aval for var in kept]
        self._consts = flat.consts
        self._forward = _pruned(flat.jaxpr, [*outputs, *kept])
        flags = views.of_parameters(self._forward, [*[False] * len(flat.consts), *are_parameters])
        self.are_parameters = flags[self._output_count :]

        # Each set has a bit for every tangent that the output is computed from.
        linear = Staged(self._linear, self._residual_types, self._tangents)
        first_tangent = len(linear.jaxpr.invars) - len(self._tangents)
        sets = [x >> first_tangent for x in views.dependencies(linear.jaxpr)]
        self._tangent_sets = merged(self._is_inexact, sets, [0] * self._output_count)
        self.moving = list(map(bool, self._tangent_sets))

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs and the residuals."""
        results = self._forward(*self._consts, *inputs)
        return results[: self._output_count], results[self._output_count :]

    def _linear(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """The tangents of the inexact outputs."""
        return self._linear_tree.unflatten(self._remake(*residuals))(*tangents)

    def backward(self, reached: Sequence[bool]) -> tuple[Staged, list[bool]]:
        """The backward pass from the outputs that a gradient has `reached`.

        Returns:
            A program from the residuals and those gradients to the gradients of some inputs, and
            a flag for each input, which says if it is one of them.
        """
        numbers = lineage.union(itertools.compress(self._tangent_sets, reached))
        gets_gradient = [bool(numbers >> i & 1) for i in range(len(self._tangents))]
        wanted = list(itertools.compress(reached, self._is_inexact))

        def transposed(residuals: list[Any], cotangents: list[Any]) -> list[Any]:
            def linear(*tangents: Any) -> list[Any]:
                return list(itertools.compress(self._linear(residuals, tangents), wanted))

            grads = jax.linear_transpose(linear, *self._tangents)(cotangents)
            return list(itertools.compress(grads, gets_gradient))

        cotangents = [x.to_ct_aval() for x in itertools.compress(self._output_types, reached)]
        program = Staged(transposed, self._residual_types, cotangents)
        return program, merged(self._perturbed, gets_gradient, self._perturbed)
