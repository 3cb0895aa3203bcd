"""Identities that act when they are differentiated.

Two make up for habits of `jax.custom_vjp`. That refuses forward mode without saying whose it is.
And it counts all its results as differentiated if one argument is, which would make gradient hooks
fire in frozen layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import zero_from_primal
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax import HookError
from jhooks._jax.programs import jaxprs
from jhooks._jax.types import Run

# A `custom_jvp` would not do: JAX drops that from a scan which it has differentiated once.
_gate_p = core.Primitive("jhooks_gate")


def _evaluate(x: Any, *, on_tangent: Run, refusal: str | None) -> Any:
    if refusal:
        raise HookError(refusal)
    return x


def _jvp(primals: Any, tangents: Any, *, on_tangent: Run, refusal: str | None) -> Any:
    return *primals, on_tangent(*tangents)


def _batch(args: Any, dims: Any, **params: Any) -> Any:
    return _gate_p.bind(_evaluate(*args, **params), **params), *dims


_gate_p.def_impl(_evaluate)
_gate_p.def_abstract_eval(lambda x, **params: x)
mlir.register_lowering(_gate_p, lambda _, x, **params: [_evaluate(x, **params)], cacheable=False)
batching.primitive_batchers[_gate_p] = _batch
ad.primitive_jvps[_gate_p] = _jvp
ad.primitive_transposes[_gate_p] = lambda cotangent, x, **params: [cotangent]


def gate(x: Any, on_tangent: Run) -> Any:
    """`x`, whose tangent goes through `on_tangent`."""
    return _gate_p.bind(x, on_tangent=on_tangent, refusal=None)


def reverse_only(x: Any, who: str) -> Any:
    """`x`, whose tangent may only be transposed. Anything else is an error that names `who`."""

    def refusing(tangent: Any) -> Any:
        refusal = (
            f"{who} needs reverse mode, and cannot be under forward-mode differentiation (jvp, "
            "jacfwd), which saves nothing. Disable it for that."
        )
        return _gate_p.bind(tangent, on_tangent=refusing, refusal=refusal)

    return gate(x, refusing)


def _signature(tangent: Any) -> Any:
    return tangent


def sign() -> None:
    """Marks the function that is being traced as a part of a segment."""
    gate(np.float32(0), _signature)


def is_of_a_segment(eqn: core.JaxprEqn) -> bool:
    """Whether the function of this custom derivative has called `sign`."""
    return any(inner.params.get("on_tangent") is _signature for inner in jaxprs.inside(eqn.params))


def only_moving(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    moving: Callable[[tuple[bool, ...]], Sequence[bool]],
) -> list[Any]:
    """`outputs`, of which only some have a tangent. `moving` says which, given that of `inputs`."""

    @jax.custom_jvp
    def identity(inputs: list[Any], outputs: list[Any]) -> list[Any]:
        sign()
        return outputs

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        _, outputs = primals
        of_inputs, of_outputs = tangents
        moves = moving(tuple(not is_zero(x) for x in of_inputs))
        triples = zip(outputs, of_outputs, moves, strict=True)
        kept = [t if flag else zero_from_primal(x, symbolic_zeros=True) for x, t, flag in triples]
        return outputs, kept

    identity.defjvp(rule, symbolic_zeros=True)
    return identity(list(inputs), list(outputs))


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)
