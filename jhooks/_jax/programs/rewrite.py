"""Evaluates a program again, letting a visitor replace some of its equations at any depth.

A visitor may turn an emit into a `Record`. But a value inside a `jit`, `scan` or `cond` can leave
only as an output of that operation. So each kind of nested program has a rule here, which calls
`evaluate` on the body and carries the records out as extra outputs.
"""

import functools
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jhooks._jax import compat, trees
from jhooks._jax.effects.emit import Axis
from jhooks._jax.errors import HookError
from jhooks._jax.programs.interpreter import bind, interpret, is_backward
from jhooks._jax.programs.records import (
    Record,
    keep_first,
    keep_last,
    leave_loop,
    placeholders,
    with_run_counts,
)
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Args, Kwargs, Program, PyTree, Run

# The outputs of an equation or a program, and the records that were made inside it.
Result = tuple[list[Any], list[Record]]
Rule = Callable[[core.JaxprEqn, Any, list[Any]], Result]  # It takes a visitor second.
# The operations that run one program once, on all their operands.
CALLS = frozenset(
    {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
)


class Visitor:
    """Chooses equations and replaces them. This base class chooses none.

    A visitor enters a `shard_map` as an argument, so that it can take arrays along. A subclass
    must therefore be a pytree.

    Attributes:
        cache: The rewritten bodies of jits, by their original jaxpr.
        max_iterations: How many iterations of a `while_loop` to record. By default, the last.
        is_for_types: Whether the new program is never run, so that only its types have to be right.
    """

    cache: MutableMapping[Program, Staged] | None = None
    max_iterations: int | None = None
    is_for_types: bool = False

    def wants(self, eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` is to be visited, or has such an equation in one of its programs."""
        return False

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        """Runs in place of an equation that is wanted for its own sake."""
        raise NotImplementedError

    def rule_for(self, eqn: core.JaxprEqn) -> Rule | None:
        """How to enter the programs of an equation that is wanted, if it has any."""
        return RULES.get(eqn.primitive.name)

    def inside_loop(self) -> Self:
        """The visitor for the body of a nested loop."""
        return self


def evaluate(program: Program, visitor: Visitor, *args: Any) -> Result:
    """Evaluates `program` on `args`, with the equations that `visitor` wants replaced."""
    records: list[Record] = []

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if not visitor.wants(eqn):
            return bind(eqn, *operands)
        if enter := visitor.rule_for(eqn):
            outs, new_records = enter(eqn, visitor, operands)
        else:
            outs, new_records = visitor.visit(eqn, operands)
        for record in new_records:
            if is_backward(eqn):
                record = replace(record, backward=True)
            records.append(record)
        return outs

    outs = interpret(program, rule, *args)
    return outs, records


def can_carry_records_out(eqn: core.JaxprEqn) -> bool:
    """Whether records can be carried out of the programs of `eqn`, which contain an emit.

    That takes a rule. It also takes an equation that shows the emit's effect, because visitors
    find emits by their effects.
    """
    return eqn.primitive.name in RULES and bool(eqn.effects)


def called(eqn: core.JaxprEqn) -> Program:
    """The program of one of the `CALLS`."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def can_enter(eqn: core.JaxprEqn) -> bool:
    """Whether a visitor's arrays can be taken into the programs of `eqn`."""
    if eqn.primitive.name == "while":
        return not has_batched_condition(eqn.params)
    rule = RULES.get(eqn.primitive.name)
    return rule is not None and rule is not _custom_derivative


def _stage_rewritten(program: Program, visitor: Visitor) -> Staged:
    """Traces the rewritten `program`, which returns a `Result`."""
    jaxpr, _ = compat.open_jaxpr(program)
    avals = [var.aval for var in jaxpr.invars]
    return Staged(functools.partial(evaluate, program, visitor), *avals)


def _record_types(body: Staged) -> list[Record]:
    """The records that a rewritten body returns, with abstract values for leaves."""
    return body.types[1]


def _jit(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    params = eqn.params
    cache = {} if visitor.cache is None else visitor.cache
    body = cache.get(params["jaxpr"])
    if body is None:
        body = _stage_rewritten(params["jaxpr"], visitor)
        cache[params["jaxpr"]] = body

    # The new body takes its constants first and returns its records last. Each parameter that has
    # an entry per input or output is padded to match.
    extra_inputs = len(body.consts)
    extra_outputs = len(body.jaxpr.outvars) - len(eqn.outvars)
    unspecified = compat.unspecified_sharding()
    outs = bind(
        eqn,
        *body.consts,
        *args,
        jaxpr=body.closed,
        in_shardings=(unspecified,) * extra_inputs + params["in_shardings"],
        out_shardings=params["out_shardings"] + (unspecified,) * extra_outputs,
        in_layouts=(None,) * extra_inputs + params["in_layouts"],
        out_layouts=params["out_layouts"] + (None,) * extra_outputs,
        donated_invars=(False,) * extra_inputs + params["donated_invars"],
    )
    return body.tree.unflatten(outs)


def inline(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    return evaluate(eqn.params["call_jaxpr"], visitor, *args)


def _remat(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    body = _stage_rewritten(eqn.params["jaxpr"], visitor)
    prevent_cse = eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):  # It has one flag for each input.
        prevent_cse = (False,) * len(body.consts) + prevent_cse
    outs = bind(eqn, *body.consts, *args, jaxpr=body.jaxpr, prevent_cse=prevent_cse)
    return body.tree.unflatten(outs)


def rescan(
    params: Kwargs, args: Sequence[Any], make_visitor: Callable[[Any], Visitor], extra_xs: PyTree
) -> Result:
    """Runs a scan again with a rewritten body.

    `extra_xs` is scanned along with the scan's own inputs, and `make_visitor` gets each slice.
    """
    num_consts, num_carry = compat.scan_counts(params)
    first_x = num_consts + num_carry
    consts = args[:num_consts]
    init = list(args[num_consts:first_x])
    xs = list(args[first_x:])

    def body(carry: list[Any], slices: PyTree) -> tuple[list[Any], PyTree]:
        x, extra_x, _ = slices
        outs, records = evaluate(params["jaxpr"], make_visitor(extra_x), *consts, *carry, *x)
        return outs[:num_carry], (outs[num_carry:], records)

    # `scan` refuses a symbolic `length`, but takes one from the arrays that it is given.
    counter = jnp.arange(params["length"]) if jax.export.is_symbolic_dim(params["length"]) else None
    carry, (ys, records) = jax.lax.scan(
        body,
        init,
        (xs, extra_xs, counter),
        length=params["length"] if counter is None else None,
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *ys], records


def _scan(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    outs, records = rescan(eqn.params, args, lambda _: visitor.inside_loop(), None)
    axis = Axis("scan", eqn.params["length"], eqn.params["reverse"])
    return outs, [leave_loop(axis, record, i) for i, record in enumerate(records)]


def _cond(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    """All branches must return the same types, so each returns placeholders for the others."""
    bodies = [_stage_rewritten(branch, visitor) for branch in eqn.params["branches"]]
    index, *operands = args
    # All branches must also take the same inputs, so each gets the constants of all. One that
    # they share is passed once, since it may be a ref.
    consts = list({id(x): x for body in bodies for x in body.consts}.values())
    numbers = {id(x): i for i, x in enumerate(consts)}

    def branch(taken: Staged, consts: list[Any], operands: list[Any]) -> Result:
        own_consts = [consts[numbers[id(x)]] for x in taken.consts]
        outs, own_records = taken(*operands, consts=own_consts)
        records = []
        for body in bodies:
            if body is taken:
                records += with_run_counts(own_records)
            else:
                records += placeholders(_record_types(body))
        # Inside `shard_map`, devices that take different branches get different records.
        return outs, trees.vary(records, trees.varying_axes(index))

    branches = []
    shapes = []
    for body in bodies:
        trace_branch = jax.make_jaxpr(functools.partial(branch, body), return_shape=True)
        program, shape = trace_branch(consts, operands)
        branches.append(program)
        shapes.append(shape)
    flat_args = jax.tree.leaves((consts, operands))
    outs = bind(eqn, index, *flat_args, branches=tuple(branches))
    return jax.tree.unflatten(jax.tree.structure(shapes[0]), outs)


def has_batched_condition(params: Kwargs) -> bool:
    """Whether vmap has given a `while_loop` one condition for each example."""
    return bool(params["cond_jaxpr"].out_avals[0].shape)


def while_operands(params: Kwargs, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants of a `while_loop`'s condition, those of its body, and its carry."""
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    return list(args[:body_start]), list(args[body_start:carry_start]), list(args[carry_start:])


def _while(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    """A `while_loop` cannot stack outputs as a scan does, so the records travel in its carry."""
    params = eqn.params
    if visitor.is_for_types:
        return _one_iteration(params, visitor.inside_loop(), args)
    if has_batched_condition(params):
        raise HookError(
            "Cannot capture inside a while_loop whose condition is batched by vmap: JAX keeps "
            "running the body on finished examples. Put the capture inside the vmap, as in "
            "vmap(capture(fn)), or use lax.scan."
        )
    cond_consts, body_consts, init = while_operands(params, args)
    inner_visitor = visitor.inside_loop()
    cond = _stage_rewritten(params["cond_jaxpr"], inner_visitor)
    body = _stage_rewritten(params["body_jaxpr"], inner_visitor)
    if _record_types(cond):
        raise HookError(
            "Cannot capture a module that is called in the condition of a while_loop. Call it "
            "in the body and carry its result, or leave it out of `at`."
        )

    # With a capacity, each record has a row for each of the first iterations. Without one, it
    # holds the last iteration alone, and the loop needs no counter.
    capacity = visitor.max_iterations or 0
    empty = placeholders(_record_types(body))
    if capacity:
        empty = [replace(record, dropped=record.runs) for record in empty]
        empty = jax.tree.map(lambda x: jax.lax.broadcast(x, [capacity]), empty)
    # Inside `shard_map`, devices that stop at different iterations get different records.
    varying_axes = params["cond_jaxpr"].out_avals[0].manual_axis_type.varying
    empty = trees.vary(empty, varying_axes)
    first_iteration = jnp.int32(0) if capacity else None

    def should_continue(state: PyTree) -> jax.Array:
        carry, _, _ = state
        outs, _ = cond(*cond_consts, *carry)
        return outs[0]

    def step(state: PyTree) -> PyTree:
        carry, kept, iteration = state
        carry, records = body(*body_consts, *carry)
        pairs = zip(kept, with_run_counts(records), strict=True)
        if capacity:
            return carry, [keep_first(old, new, iteration) for old, new in pairs], iteration + 1
        return carry, [keep_last(old, new) for old, new in pairs], None

    outs, records, _ = jax.lax.while_loop(should_continue, step, (init, empty, first_iteration))
    axis = Axis("while", capacity)
    return outs, [leave_loop(axis, record, i) for i, record in enumerate(records)]


def _one_iteration(params: Kwargs, visitor: Visitor, args: list[Any]) -> Result:
    """Has the types of a `while_loop` that keeps its last iteration, whatever its condition is."""
    cond_consts, body_consts, init = while_operands(params, args)
    _, in_condition = evaluate(params["cond_jaxpr"], visitor, *cond_consts, *init)
    outs, in_body = evaluate(params["body_jaxpr"], visitor, *body_consts, *init)
    records = in_condition + in_body
    return outs, [leave_loop(Axis("while", 0), record, i) for i, record in enumerate(records)]


def shard_map_like(params: Kwargs, body: Run, first_in: Any, last_out: Any) -> Run:
    """A `shard_map` with those `params`, for a `body` that has one more argument and result."""
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(first_in, *params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), last_out),
        axis_names=set(params["newly_manual_axes"]),
        check_vma=params["check_vma"],
    )


def _shard_map(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    """Each device has its own values, so the records gain an axis along which those are stacked."""
    params = eqn.params
    axes = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])

    def body(visitor: Visitor, *args: Any) -> tuple[Args, list[Record]]:
        outs, records = evaluate(params["jaxpr"], visitor, *args)
        return tuple(outs), jax.tree.map(lambda x: jnp.expand_dims(x, 0), records)

    def move_device_axis(record: Record) -> Record:
        """The axes of loops and vmaps have to stay in front."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, len(record.leading)), record)

    mapped = shard_map_like(params, body, first_in=jax.P(), last_out=jax.P(axes))
    outs, records = mapped(visitor, *args)
    return list(outs), [move_device_axis(record) for record in records]


def _custom_derivative(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    """The user's derivative rule knows nothing of the records, which are new outputs.

    So the call is wrapped in a `custom_jvp` that keeps the user's rule for the original outputs,
    and differentiates the function's body for the records.
    """
    rewritten = _stage_rewritten(eqn.params["call_jaxpr"], visitor)
    avals = [var.aval for var in eqn.invars]
    without_records = jax.make_jaxpr(lambda *args: rewritten(*args)[0])(*avals)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Result, Result]:
        nonzero_tangents = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        perturbed_primals = {i: primals[i] for i in nonzero_tangents}

        def outputs_and_records(perturbed: dict[int, Any]) -> Result:
            args = [perturbed.get(i, x) for i, x in enumerate(primals)]
            outs = bind(eqn, *args, call_jaxpr=without_records)
            _, records = rewritten(*args)
            return outs, records

        return jax.jvp(outputs_and_records, (perturbed_primals,), (nonzero_tangents,))

    call = jax.custom_jvp(lambda *args: rewritten(*args))
    call.defjvp(derivative, symbolic_zeros=True)
    return call(*args)


RULES: dict[str, Rule] = {
    "jit": _jit,
    "closed_call": inline,
    "eval_jaxpr": inline,
    "remat2": _remat,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
