"""Evaluates a call's program part by part, and enters the control flow among those parts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._hooks.saved import checkpoints, cutting, gates, views
from jhooks._hooks.saved.pairs import Pair
from jhooks._hooks.saved.segments import Segment
from jhooks._jax import compat
from jhooks._jax.programs import interpreter, operations
from jhooks._jax.programs.operations import (
    CallOp,
    CondOp,
    CustomDerivativeOp,
    JitOp,
    RematOp,
    ScanOp,
    ShardMapOp,
)
from jhooks._jax.programs.slices import Slice
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Program


def evaluate(program: Program, pair: Pair, are_parameters: Sequence[bool], *args: Any) -> list[Any]:
    """Evaluates `program`, such that `pair` packs what that keeps for the backward pass."""
    jaxpr, consts = compat.open_jaxpr(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    parameters = _parameters_in(jaxpr, are_parameters)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for part in cutting.parts(jaxpr):
        operands = list(map(read, part.invars))
        flags = [isinstance(atom, core.Var) and atom in parameters for atom in part.invars]
        if isinstance(part, Slice):
            outputs = Segment(part, pair, flags)(*operands)
        else:
            with interpreter.context_of(part):
                outputs = _alone(part, pair, flags, operands)
        values.update(zip(part.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _parameters_in(jaxpr: core.Jaxpr, are_parameters: Sequence[bool]) -> set[core.Var]:
    """The variables that are parameters, or views of those."""
    variables = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    flags = views.of_parameters(Slice(jaxpr.invars, jaxpr.eqns, variables), are_parameters)
    return {var for var, flag in zip(variables, flags, strict=True) if flag}


def _alone(
    eqn: core.JaxprEqn, pair: Pair, are_parameters: list[bool], args: list[Any]
) -> list[Any]:
    """Runs an equation that stands alone, with its programs cut into segments too."""

    def staged(program: Program, are_parameters: Sequence[bool]) -> Staged:
        packing = functools.partial(evaluate, program, pair, are_parameters)
        return Staged.in_place_of(program, packing)

    match operation := operations.of(eqn):
        case JitOp():
            return operation.run_with(staged(operation.body, are_parameters), args)
        case RematOp() if checkpoints.has_pair(operation):  # That of a call further in.
            return interpreter.bind(eqn, *args)
        case RematOp():
            return checkpoints.run(operation, pair, are_parameters, args)
        case CustomDerivativeOp():
            return _custom_derivative(eqn, pair, are_parameters, args)
        case CallOp():
            return evaluate(operation.body, pair, are_parameters, *args)
        case CondOp():
            bodies = [staged(branch, are_parameters[1:]) for branch in operation.branches]
            return operation.run_with(bodies, args)
        case ScanOp():
            consts, carry, scanned = operation.split(are_parameters)
            in_body = [*consts, *[False] * len(carry), *scanned]

            def step(_: None, *operands: Any) -> tuple[list[Any], None]:
                return evaluate(operation.body, pair, in_body, *operands), None

            return operation.run_with(step, args, extra_xs=None)[0]
        case ShardMapOp():

            def on_device(_: None, *operands: Any) -> tuple[Any, None]:
                return tuple(evaluate(operation.body, pair, are_parameters, *operands)), None

            outputs, _ = operation.like(on_device, first_in=jax.P(), last_out=None)(None, *args)
            return list(outputs)
    return interpreter.bind(eqn, *args)


def _custom_derivative(
    eqn: core.JaxprEqn, pair: Pair, are_parameters: list[bool], args: list[Any]
) -> list[Any]:
    """Its rule says what it keeps, so it is a segment, whatever lies in it."""
    has_refs = any(isinstance(var.aval, jax.ref.AbstractRef) for var in eqn.invars)
    if has_refs or gates.is_of_a_segment(eqn):  # That has the pair of a call further in.
        return interpreter.bind(eqn, *args)
    invars: list[Any] = [core.Var(atom.aval) for atom in eqn.invars]
    piece = Slice(invars, [eqn.replace(invars=invars)], eqn.outvars)
    return Segment(piece, pair, are_parameters)(*args)
