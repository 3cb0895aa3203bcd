"""Runs a backward pass such that XLA unpacks each array only when it is needed.

An unpacking depends on no gradient, so XLA is free to do them all in the forward pass.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jhooks._hooks.saved.pairs import PackedArray, Pair
from jhooks._jax.programs import interpreter, slices
from jhooks._jax.programs.slices import Slice
from jhooks._jax.programs.staging import Staged


def run(backward: Staged, pair: Pair, residuals: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    """Calls `backward(residuals, grads)`, where some of the residuals are packed."""
    jaxpr = backward.jaxpr
    needed = slices.needed_for(jaxpr.eqns, jaxpr.outvars, with_effects=True)
    on_gradients = set(slices.following(needed, jaxpr.invars[-len(grads) :]))
    unpacked: dict[PackedArray, Any] = {}
    latest_gradient = grads[0]

    def read(x: Any) -> Any:
        if not isinstance(x, PackedArray):
            return x
        if x not in unpacked:
            arrays = [_after_p.bind(array, latest_gradient) for array in x.arrays]
            unpacked[x] = pair.unpack(dataclasses.replace(x, arrays=arrays))
        return unpacked[x]

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        nonlocal latest_gradient
        outputs = interpreter.bind(eqn, *map(read, operands))
        if eqn in on_gradients and outputs:
            latest_gradient = outputs[0]
        return outputs

    program = Slice(jaxpr.invars, _as_late_as_possible(needed, on_gradients), jaxpr.outvars)
    return interpreter.interpret(program, rule, *backward.consts, *residuals, *grads)


def _as_late_as_possible(
    eqns: Sequence[core.JaxprEqn], fixed: set[core.JaxprEqn]
) -> list[core.JaxprEqn]:
    """Moves each equation that is not `fixed`, and has no effect, up to its first reader."""
    first_read: dict[core.Var, int] = {}
    position = {}
    for i, eqn in reversed(list(enumerate(eqns))):
        reads = [first_read[var] for var in eqn.outvars if var in first_read]
        position[eqn] = i if eqn in fixed or eqn.effects else min(reads, default=i)
        for var in slices.variables(eqn.invars):
            first_read[var] = min(first_read.get(var, len(eqns)), position[eqn])
    return sorted(eqns, key=position.__getitem__)


# It gives its first operand, but not before the second has been computed. Unlike
# `optimization_barrier`, it leaves the type of the first as it is under `vmap` and `shard_map`.
_after_p = core.Primitive("jhooks_after")
_after_p.def_impl(lambda x, earlier: x)
_after_p.def_abstract_eval(lambda x, earlier: x)
ad.primitive_jvps[_after_p] = lambda primals, tangents: (_after_p.bind(*primals), tangents[0])
batching.primitive_batchers[_after_p] = lambda args, dims: (_after_p.bind(*args), dims[0])


def _as_barrier(ctx: mlir.LoweringRuleContext, x: Any, earlier: Any) -> list[Any]:
    return [stablehlo.OptimizationBarrierOp([x, earlier]).results[0]]


def _as_call(x: Any, earlier: Any) -> Any:
    """For a CPU, XLA removes barriers before it schedules, and in JAX 0.10 before it fuses."""
    with set_xla_metadata(inlineable="false"):
        return jax.jit(lambda x, earlier: x)(x, earlier)


mlir.register_lowering(_after_p, _as_barrier)
mlir.register_lowering(_after_p, mlir.lower_fun(_as_call, multiple_results=False), platform="cpu")
