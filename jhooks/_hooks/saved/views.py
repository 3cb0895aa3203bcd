"""Tells which values of a program are views of its inputs, and which depend on none."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._core.gradients import taps
from jhooks._jax import compat
from jhooks._jax.programs import jaxprs, lineage
from jhooks._jax.programs.lineage import Flow, Lineage
from jhooks._jax.types import Program, Run

_ONE_FOR_ONE = frozenset({*lineage.ONE_FOR_ONE, "all_gather", "get", "jhooks_gate"})
_OF_FIRST_OPERAND = frozenset(
    {"reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "reduce_precision"}
    | {"pvary", "reshard", "sharding_constraint", "copy", "name"}
    | {"slice", "dynamic_slice", "split", "unstack"}
)


class _Views(Flow):
    """To this flow, a view of an input is the `same` as that input."""

    def through_operation(self, eqn: core.JaxprEqn, inputs: list[Lineage]) -> list[Lineage]:
        if eqn.primitive.name in _ONE_FOR_ONE:
            return inputs[: len(eqn.outvars)]
        if taps.is_identity(eqn):  # Its parameter picks its results among its operands.
            return eqn.params["tap"](*inputs)
        # As an LSTM joins the kernels of its gates.
        joins_views = eqn.primitive.name == "concatenate" and None not in [x.same for x in inputs]
        same = inputs[0].same if makes_view(eqn) or joins_views else None
        return [Lineage(lineage.union(x.inputs for x in inputs), same=same)] * len(eqn.outvars)


def makes_view(eqn: core.JaxprEqn) -> bool:
    """Whether its results are views of its first operand."""
    if eqn.primitive.name == "convert_element_type":
        return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)
    return eqn.primitive.name in _OF_FIRST_OPERAND


def dependencies(program: Program) -> list[int]:
    """For each output, the set of the inputs that it depends on, with a bit for each."""
    jaxpr, _ = compat.open_jaxpr(program)
    outputs = _Views().through_program(program, lineage.of_inputs(len(jaxpr.invars)))
    return [x.inputs for x in outputs]


def of_parameters(program: Program, are_parameters: Sequence[bool]) -> list[bool]:
    """Which outputs are views of the inputs that `are_parameters`."""
    inputs = [Lineage(same=i if flag else None) for i, flag in enumerate(are_parameters)]
    return [x.same is not None for x in _Views().through_program(program, inputs)]


def is_differentiable_view(fn: Run, aval: Any) -> bool:
    """Whether `fn` returns a view of its one argument, with the same view of its tangent."""
    program = jax.make_jaxpr(fn)(aval)
    names = {eqn.primitive.name for eqn, _ in jaxprs.walk(program.eqns)}
    has_own_rule = not names.isdisjoint({"stop_gradient", "custom_jvp_call", "custom_vjp_call"})
    return all(of_parameters(program, [True])) and not has_own_rule
