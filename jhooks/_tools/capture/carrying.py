"""Carries records out of the operations that they are made in.

A value inside a `jit`, `scan` or `cond` can leave only as an output of that operation. So each
kind of operation has a rule here, which evaluates its programs and returns their records too.
"""

import functools
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jhooks._jax import HookError, trees
from jhooks._jax.effects.axes import Axis
from jhooks._jax.programs import operations
from jhooks._jax.programs.interpreter import bind, interpret, is_backward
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
from jhooks._tools.capture.records import (
    Record,
    keep_first,
    keep_last,
    leave_loop,
    placeholders,
    with_run_counts,
)

# The outputs of an equation or a program, and the records that were made inside it.
Result = tuple[list[Any], list[Record]]


class RecordMaker(Protocol):
    """Chooses emits, and makes a record of each."""

    @property
    def cache(self) -> MutableMapping[Program, Staged] | None:
        """The rewritten bodies of jits, by their original jaxpr, if they may be used again."""

    @property
    def max_iterations(self) -> int | None:
        """How many iterations of a `while_loop` to record. None stands for the last."""

    @property
    def is_for_types(self) -> bool:
        """Whether the new program is never run, so that only its types have to be right."""

    def wants(self, eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` is one of those emits, or has one in its programs."""

    def record(self, eqn: core.JaxprEqn, args: list[Any]) -> Record: ...


def evaluate(program: Program, maker: RecordMaker, *args: Any) -> Result:
    """Evaluates `program` on `args`, with a record in place of each emit that `maker` wants."""
    records: list[Record] = []

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if not maker.wants(eqn):
            return bind(eqn, *operands)
        outs, new_records = _evaluate_equation(eqn, maker, operands)
        for record in new_records:
            if is_backward(eqn):
                record = replace(record, backward=True)
            records.append(record)
        return outs

    outs = interpret(program, rule, *args)
    return outs, records


def _evaluate_equation(eqn: core.JaxprEqn, maker: RecordMaker, args: list[Any]) -> Result:
    match operation := operations.of(eqn):
        case JitOp():
            cache = {} if maker.cache is None else maker.cache
            if operation.body not in cache:
                cache[operation.body] = _stage(operation.body, maker)
            return operation.run_with(cache[operation.body], args)
        case RematOp():
            return operation.run_with(_stage(operation.body, maker), args)
        case CustomDerivativeOp():
            return _custom_derivative(operation, maker, args)
        case CallOp():
            return evaluate(operation.body, maker, *args)
        case ScanOp():
            return _scan(operation, maker, args)
        case WhileOp() if maker.is_for_types:
            return _one_iteration(operation, maker, args)
        case WhileOp():
            return _while(operation, maker, args)
        case CondOp():
            return _cond(operation, maker, args)
        case ShardMapOp():
            return _shard_map(operation, maker, args)
    return [], [maker.record(eqn, args)]


def _stage(program: Program, maker: RecordMaker) -> Staged:
    """Traces the rewritten `program`, which returns a `Result`."""
    return Staged.in_place_of(program, functools.partial(evaluate, program, maker))


def _record_types(body: Staged) -> list[Record]:
    """The records that a rewritten body returns, with abstract values for leaves."""
    return body.types[1]


def _leaving(loop: Axis, records: list[Record]) -> list[Record]:
    return [leave_loop(loop, record, i) for i, record in enumerate(records)]


def _scan(scan: ScanOp, maker: RecordMaker, args: list[Any]) -> Result:
    def body(_: None, *operands: Any) -> Result:
        return evaluate(scan.body, maker, *operands)

    outs, records = scan.run_with(body, args, extra_xs=None)
    return outs, _leaving(Axis("scan", scan.length, scan.is_reversed), records)


def _cond(cond: CondOp, maker: RecordMaker, args: list[Any]) -> Result:
    """All branches must return the same types, so each returns placeholders for the others."""
    bodies = [_stage(branch, maker) for branch in cond.branches]
    index = args[0]

    def complete(taken: Staged, result: Result) -> Result:
        outs, own_records = result
        records = []
        for body in bodies:
            if body is taken:
                records += with_run_counts(own_records)
            else:
                records += placeholders(_record_types(body))
        # Inside `shard_map`, devices that take different branches get different records.
        return outs, trees.vary(records, trees.varying_axes(index))

    return cond.run_with(bodies, args, complete)


def _while(loop: WhileOp, maker: RecordMaker, args: list[Any]) -> Result:
    """A `while_loop` cannot stack outputs as a scan does, so the records travel in its carry."""
    if loop.has_batched_condition:
        raise HookError(
            "Cannot capture inside a while_loop whose condition is batched by vmap: JAX keeps "
            "running the body on finished examples. Put the capture inside the vmap, as in "
            "vmap(capture(fn)), or use lax.scan."
        )
    condition_consts, body_consts, init = loop.split(args)
    condition = _stage(loop.condition, maker)
    body = _stage(loop.body, maker)
    if _record_types(condition):
        raise HookError(
            "Cannot capture a module that is called in the condition of a while_loop. Call it "
            "in the body and carry its result, or leave it out of `at`."
        )

    # With a capacity, each record has a row for each of the first iterations. Without one, it
    # holds the last iteration alone, and the loop needs no counter.
    capacity = maker.max_iterations or 0
    empty = placeholders(_record_types(body))
    if capacity:
        empty = [replace(record, dropped=record.runs) for record in empty]
        empty = jax.tree.map(lambda x: jax.lax.broadcast(x, [capacity]), empty)
    # Inside `shard_map`, devices that stop at different iterations get different records.
    varying_axes = loop.condition.out_avals[0].manual_axis_type.varying
    empty = trees.vary(empty, varying_axes)
    first_iteration = jnp.int32(0) if capacity else None

    def should_continue(state: PyTree) -> jax.Array:
        carry, _, _ = state
        outs, _ = condition(*condition_consts, *carry)
        return outs[0]

    def step(state: PyTree) -> PyTree:
        carry, kept, iteration = state
        carry, records = body(*body_consts, *carry)
        pairs = zip(kept, with_run_counts(records), strict=True)
        if capacity:
            return carry, [keep_first(old, new, iteration) for old, new in pairs], iteration + 1
        return carry, [keep_last(old, new) for old, new in pairs], None

    outs, records, _ = jax.lax.while_loop(should_continue, step, (init, empty, first_iteration))
    return outs, _leaving(Axis("while", capacity), records)


def _one_iteration(loop: WhileOp, maker: RecordMaker, args: list[Any]) -> Result:
    """Has the types of a `while_loop` that keeps its last iteration, whatever its condition is."""
    condition_consts, body_consts, init = loop.split(args)
    _, in_condition = evaluate(loop.condition, maker, *condition_consts, *init)
    outs, in_body = evaluate(loop.body, maker, *body_consts, *init)
    return outs, _leaving(Axis("while", 0), in_condition + in_body)


def _shard_map(operation: ShardMapOp, maker: RecordMaker, args: list[Any]) -> Result:
    """Each device has its own values, so the records gain an axis along which those are stacked."""

    def body(_: None, *args: Any) -> tuple[Args, list[Record]]:
        outs, records = evaluate(operation.body, maker, *args)
        return tuple(outs), jax.tree.map(lambda x: jnp.expand_dims(x, 0), records)

    def move_device_axis(record: Record) -> Record:
        """The axes of loops and vmaps have to stay in front."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, len(record.leading)), record)

    mapped = operation.like(body, first_in=jax.P(), last_out=jax.P(operation.axes))
    outs, records = mapped(None, *args)
    return list(outs), [move_device_axis(record) for record in records]


def _custom_derivative(call: CustomDerivativeOp, maker: RecordMaker, args: list[Any]) -> Result:
    """The user's derivative rule knows nothing of the records, which are new outputs.

    So the call is wrapped in a `custom_jvp` that keeps the user's rule for the original outputs,
    and differentiates the function's body for the records.
    """
    rewritten = _stage(call.body, maker)
    without_records = jax.make_jaxpr(lambda *args: rewritten(*args)[0])(*call.body.in_avals)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Result, Result]:
        nonzero_tangents = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        perturbed_primals = {i: primals[i] for i in nonzero_tangents}

        def outputs_and_records(perturbed: dict[int, Any]) -> Result:
            args = [perturbed.get(i, x) for i, x in enumerate(primals)]
            outs = call.run_with(without_records, args)
            _, records = rewritten(*args)
            return outs, records

        return jax.jvp(outputs_and_records, (perturbed_primals,), (nonzero_tangents,))

    with_rule = jax.custom_jvp(lambda *args: rewritten(*args))
    with_rule.defjvp(derivative, symbolic_zeros=True)
    return with_rule(*args)
