"""Evaluates a program again, letting a visitor replace some of its equations at any depth."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax.errors import HookError
from jhooks._jax.programs import operations
from jhooks._jax.programs.interpreter import bind, interpret
from jhooks._jax.programs.operations import (
    CallOp,
    CondOp,
    CustomDerivativeOp,
    JitOp,
    RematOp,
    ScanOp,
    ShardMapOp,
    WhileOp,
)
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Args, Program, PyTree


class Visitor:
    """Chooses equations and replaces them. This base class chooses none.

    A visitor enters a `shard_map` as an argument, so that it can take arrays along. A subclass
    must therefore be a pytree.
    """

    def wants(self, eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` is to be visited, or has such an equation in one of its programs."""
        return False

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        """Runs in place of an equation that is wanted for its own sake."""
        raise NotImplementedError

    def inside_loop(self) -> Self:
        """The visitor for the body of a nested loop."""
        return self

    def enter(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        """Runs an operation that is wanted, with its programs rewritten."""
        match operation := operations.of(eqn):
            case JitOp() | RematOp():
                return operation.run_with(_staged(operation.body, self), args)
            case CustomDerivativeOp():
                return operation.run_with(rewritten(operation.body, self), args)
            case CallOp():
                return evaluate(operation.body, self, *args)
            case ScanOp():
                return rescan(operation, args, lambda _: self.inside_loop(), extra_xs=None)
            case WhileOp():
                return _while(operation, self.inside_loop(), args)
            case CondOp():
                bodies = [_staged(branch, self) for branch in operation.branches]
                return operation.run_with(bodies, args)
            case ShardMapOp():
                return _shard_map(operation, self, args)
        raise AssertionError(f"{eqn.primitive} is no known operation.")


def evaluate(program: Program, visitor: Visitor, *args: Any) -> list[Any]:
    """Evaluates `program` on `args`, with the equations that `visitor` wants replaced."""

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if not visitor.wants(eqn):
            return bind(eqn, *operands)
        if operations.of(eqn):
            return visitor.enter(eqn, operands)
        return visitor.visit(eqn, operands)

    return interpret(program, rule, *args)


def rewritten(program: Program, visitor: Visitor) -> Program:
    """A program of the same types, with the equations that `visitor` wants replaced."""
    return jax.make_jaxpr(functools.partial(evaluate, program, visitor))(*program.in_avals)


def with_jits_inlined(program: Program, *args: Any) -> list[Any]:
    """Evaluates `program`, with the body of each jit in its place, unless that has shardings."""

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        operation = operations.of(eqn)
        if isinstance(operation, JitOp) and not operation.has_shardings:
            return with_jits_inlined(operation.body, *operands)
        return bind(eqn, *operands)

    return interpret(program, rule, *args)


def can_enter(eqn: core.JaxprEqn) -> bool:
    """Whether a visitor's arrays can be taken into the programs of `eqn`."""
    operation = operations.of(eqn)
    if isinstance(operation, WhileOp):
        return not operation.has_batched_condition
    return operation is not None and not isinstance(operation, CustomDerivativeOp)


def rescan(
    scan: ScanOp, args: Sequence[Any], make_visitor: Callable[[Any], Visitor], extra_xs: PyTree
) -> list[Any]:
    """Runs a scan again with a rewritten body.

    `extra_xs` is scanned along with the scan's own inputs, and `make_visitor` gets each slice.
    """

    def body(extra_x: PyTree, *operands: Any) -> tuple[list[Any], None]:
        return evaluate(scan.body, make_visitor(extra_x), *operands), None

    outs, _ = scan.run_with(body, args, extra_xs)
    return outs


def _staged(program: Program, visitor: Visitor) -> Staged:
    return Staged.in_place_of(program, functools.partial(evaluate, program, visitor))


def rewhile(
    loop: WhileOp, args: Sequence[Any], make_visitor: Callable[[Any], Visitor]
) -> list[Any]:
    """Runs a `while_loop` again with rewritten programs. `make_visitor` gets each one's number."""
    condition_consts, body_consts, init = loop.split(args)

    def should_continue(state: tuple[jax.Array, list[Any]]) -> jax.Array:
        index, carry = state
        (flag,) = evaluate(loop.condition, make_visitor(index), *condition_consts, *carry)
        return flag

    def step(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        index, carry = state
        next_index = index + 1
        return next_index, evaluate(loop.body, make_visitor(index), *body_consts, *carry)

    _, outs = jax.lax.while_loop(should_continue, step, (jnp.int32(0), init))
    return outs


def _while(loop: WhileOp, visitor: Visitor, args: list[Any]) -> list[Any]:
    if loop.has_batched_condition:
        raise HookError(
            "A hook cannot run inside this while_loop, whose condition is batched by vmap: JAX "
            "keeps running the body on finished examples. Use lax.map in place of the vmap."
        )
    return rewhile(loop, args, lambda _: visitor)


def _shard_map(operation: ShardMapOp, visitor: Visitor, args: list[Any]) -> list[Any]:
    def body(visitor: Visitor, *args: Any) -> tuple[Args, None]:
        return tuple(evaluate(operation.body, visitor, *args)), None

    outs, _ = operation.like(body, first_in=jax.P(), last_out=None)(visitor, *args)
    return list(outs)
