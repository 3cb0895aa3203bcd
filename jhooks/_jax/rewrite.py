"""Re-evaluates a program, letting a visitor replace some of its equations.

A visitor may turn an emit into a `Record`. The rules here carry records out of each kind of
nested program as extra outputs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, source_info_util

from jhooks._jax import compat, trees
from jhooks._jax.emit import Axis, count_loops
from jhooks._jax.errors import HookError
from jhooks._jax.staging import Staged


def static(**options: Any) -> Any:
    """A dataclass field that is not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Record:
    """The values of one emit, on their way out.

    Attributes:
        values: Their leading axes are the loops left so far, then the vmaps, outermost first.
        runs: Under `cond` or `while_loop`, how often the emit ran; otherwise None.
        dropped: With `max_iterations`, how many of those runs are not among the values.
        leading: The sizes of those leading axes.
        axes: The loops and vmaps around the emit, innermost first.
        starts: For each loop left so far, outermost first, how many of its records came earlier.
        backward: Whether the emit ran in a backward pass.
    """

    values: Any
    runs: Any
    dropped: Any
    note: Any = static()
    leading: tuple[int, ...] = static()
    axes: tuple[Axis, ...] = static()
    differentiated: bool = static()
    starts: tuple[int, ...] = static(default=())
    backward: bool = static(default=False)


Result = tuple[list[Any], list[Record]]
# What JAX puts on the name stack of a backward pass. A `named_scope` is of another type.
(_TRANSPOSE,) = source_info_util.new_name_stack().transform("transpose").stack


class Visitor:
    """A pytree, so that it can take arrays into a `shard_map`.

    Attributes:
        cache: Rewritten jits, by the original's jaxpr.
        max_iterations: How many iterations of a `while_loop` to record. By default, the last.
    """

    cache: MutableMapping[Any, Any] | None = None
    max_iterations: int | None = None

    def wants(self, eqn: core.JaxprEqn) -> bool:
        """Whether `eqn` is to be visited, or has such an equation in one of its programs."""
        return False

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        raise NotImplementedError

    def inside_loop(self) -> Self:
        return self


def context_of(eqn: core.JaxprEqn) -> contextlib.ExitStack:
    """In this, what is bound in place of `eqn` keeps its source line, scopes and settings."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    context = contextlib.ExitStack()
    traceback = eqn.source_info.traceback
    context.enter_context(source_info_util.user_context(traceback, name_stack=name_stack))
    context.enter_context(eqn.ctx.manager)
    return context


def interpret(
    program: Any, rule: Callable[[core.JaxprEqn, list[Any]], Any], *args: Any
) -> list[Any]:
    """Evaluates a program, with `rule(eqn, operands)` giving the results of each equation."""
    jaxpr, consts = compat.open_jaxpr(program)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    last_use: dict[int, Any] = {id(v): eqn for eqn in jaxpr.eqns for v in eqn.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(v: Any) -> Any:
        return v.val if isinstance(v, core.Literal) else env[v]

    for eqn in jaxpr.eqns:
        with context_of(eqn):
            env.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
        for v in eqn.invars:  # Outside jit these are real buffers.
            if last_use[id(v)] is eqn and not isinstance(v, core.Literal):
                env.pop(v, None)
    return list(map(read, jaxpr.outvars))


def evaluate(program: Any, visitor: Visitor, *args: Any) -> Result:
    records: list[Record] = []

    def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        if not visitor.wants(eqn):
            return bind(eqn, *operands)
        if eqn.primitive.name not in _RULES:
            outs, new = visitor.visit(eqn, operands)
        else:
            outs, new = _RULES[eqn.primitive.name](eqn, visitor, operands)
        records.extend(replace(r, backward=True) if is_backward(eqn) else r for r in new)
        return outs

    return interpret(program, rule, *args), records


def is_backward(eqn: core.JaxprEqn) -> bool:
    stack = eqn.source_info.name_stack.stack
    return any(type(entry) is type(_TRANSPOSE) and entry == _TRANSPOSE for entry in stack)


def is_understood(eqn: core.JaxprEqn) -> bool:
    """Whether a rule can carry records out of the programs of `eqn`, which show their effects."""
    return eqn.primitive.name in _RULES and bool(eqn.effects)


def can_enter(eqn: core.JaxprEqn) -> bool:
    """Whether a visitor's arrays can be taken into the programs of `eqn`."""
    if eqn.primitive.name == "while":
        return not _is_batched(eqn)
    return _RULES.get(eqn.primitive.name, _custom) is not _custom


def bind(eqn: core.JaxprEqn, *args: Any, **changes: Any) -> list[Any]:
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(out) if eqn.primitive.multiple_results else [out]


def _rewritten(program: Any, visitor: Visitor) -> Staged:
    avals = [v.aval for v in compat.open_jaxpr(program)[0].invars]
    return Staged(functools.partial(evaluate, program, visitor), *avals)


def _jit(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    params, cache = eqn.params, {} if visitor.cache is None else visitor.cache
    if (body := cache.get(params["jaxpr"])) is None:
        body = cache[params["jaxpr"]] = _rewritten(params["jaxpr"], visitor)
    before, after = len(body.consts), len(body.jaxpr.outvars) - len(eqn.outvars)
    outs = bind(
        eqn,
        *body.consts,
        *args,
        jaxpr=body.closed,
        in_shardings=(compat.unspecified_sharding(),) * before + params["in_shardings"],
        out_shardings=params["out_shardings"] + (compat.unspecified_sharding(),) * after,
        in_layouts=(None,) * before + params["in_layouts"],
        out_layouts=params["out_layouts"] + (None,) * after,
        donated_invars=(False,) * before + params["donated_invars"],
    )
    return body.tree.unflatten(outs)


def _call(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    return evaluate(eqn.params["call_jaxpr"], visitor, *args)


def _remat(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    body, prevent_cse = _rewritten(eqn.params["jaxpr"], visitor), eqn.params["prevent_cse"]
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(body.consts) + prevent_cse
    outs = bind(eqn, *body.consts, *args, jaxpr=body.jaxpr, prevent_cse=prevent_cse)
    return body.tree.unflatten(outs)


def rescan(
    params: dict[str, Any], args: Sequence[Any], visitor: Callable[[Any], Visitor], extra: Any
) -> Result:
    """Runs a scan again, its body rewritten by `visitor(this iteration's slice of extra)`."""
    num_consts, num_carry = compat.scan_counts(params)
    end = num_consts + num_carry
    consts, init, sliced = args[:num_consts], list(args[num_consts:end]), list(args[end:])

    def body(carry: Any, sliced: Any) -> tuple[Any, Any]:
        xs, extra = sliced
        outs, records = evaluate(params["jaxpr"], visitor(extra), *consts, *carry, *xs)
        return outs[:num_carry], (outs[num_carry:], records)

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, (ys, records) = jax.lax.scan(body, init, (sliced, extra), **options)
    return [*carry, *ys], records


def _scan(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    outs, records = rescan(eqn.params, args, lambda _: visitor.inside_loop(), None)
    axis = Axis("scan", eqn.params["length"], eqn.params["reverse"])
    return outs, [_out_of(axis, record, i) for i, record in enumerate(records)]


def _out_of(loop: Axis, r: Record, position: int) -> Record:
    """A record that leaves `loop`. If that has a size, the values have gained an axis for it."""
    # An emit inside a custom derivative has not been told of its loops.
    axes = list(r.axes if count_loops(r.axes) > len(r.starts) else (*r.axes, loop))
    place = [i for i, axis in enumerate(axes) if axis.kind != "vmap"][len(r.starts)]
    if loop.kind == "while" and not loop.size:
        return replace(r, axes=(*axes[:place], *axes[place + 1 :]))
    axes[place], leading = loop, (loop.size, *r.leading)
    return replace(r, leading=leading, starts=(position, *r.starts), axes=tuple(axes))


def _ran(rs: list[Record]) -> list[Record]:
    return [replace(r, runs=jnp.ones(r.leading, jnp.int32)) if r.runs is None else r for r in rs]


def _filler(aval: Any) -> jax.Array:
    zeros = trees.zeros(aval)
    if jnp.issubdtype(aval.dtype, jnp.integer):
        return zeros + aval.dtype.type(jnp.iinfo(aval.dtype).max)
    is_nan = jnp.issubdtype(aval.dtype, jnp.inexact) and not jax.debug_nans.value
    return zeros + jnp.nan if is_nan else zeros


def _did_not_run(types: list[Record]) -> list[Record]:
    filled = _ran(jax.tree.map(_filler, types))
    zeros = functools.partial(jax.tree.map, jnp.zeros_like)
    return [replace(r, runs=zeros(r.runs), dropped=zeros(r.dropped)) for r in filled]


def _cond(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    bodies = [_rewritten(branch, visitor) for branch in eqn.params["branches"]]
    index, *operands = args
    consts = [list(body.consts) for body in bodies]

    def branch(taken: Staged, consts: list[Any], operands: list[Any]) -> Result:
        outs, own = taken(*operands, consts=consts[bodies.index(taken)])
        groups = [_ran(own) if body is taken else _did_not_run(body.types[1]) for body in bodies]
        records = [record for group in groups for record in group]
        return outs, trees.vary(records, trees.varying_axes(index))

    stage: Any = functools.partial(jax.make_jaxpr, return_shape=True)
    staged = [stage(functools.partial(branch, body))(consts, operands) for body in bodies]
    flat = jax.tree.leaves((consts, operands))
    outs = bind(eqn, index, *flat, branches=tuple(jaxpr for jaxpr, _ in staged))
    return jax.tree.unflatten(jax.tree.structure(staged[0][1]), outs)


def _is_batched(loop: core.JaxprEqn) -> bool:
    return bool(loop.params["cond_jaxpr"].out_avals[0].shape)


def while_operands(params: dict[str, Any], args: Sequence[Any]) -> list[list[Any]]:
    """The constants of a `while_loop`'s condition, those of its body, and its carry."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return [list(args[:first]), list(args[first:second]), list(args[second:])]


def _keep_last(old: Record, new: Record) -> Record:
    def choose(before: Any, after: Any) -> Any:
        ran = (new.runs > 0).reshape(new.runs.shape + (1,) * (after.ndim - new.runs.ndim))
        return jnp.where(ran, after, before)

    values = jax.tree.map(choose, old.values, new.values)
    return replace(new, values=values, runs=old.runs + new.runs)


def _keep_first(old: Record, new: Record, i: Any) -> Record:
    """Puts iteration `i` into `old`. Those for which it has no room count in its last entry."""
    has_room, slot = i < len(old.runs), jnp.minimum(i, len(old.runs) - 1)

    def put(all: Any, one: Any) -> Any:
        return jax.lax.dynamic_update_index_in_dim(all, one, slot, 0)

    values = jax.tree.map(
        lambda a, x: put(a, jnp.where(has_room, x, a[slot])), old.values, new.values
    )
    dropped = jnp.where(has_room, 0 if new.dropped is None else new.dropped, new.runs)
    runs, dropped = (
        put(old.runs, old.runs[slot] + new.runs),
        put(old.dropped, old.dropped[slot] + dropped),
    )
    return replace(old, values=values, runs=runs, dropped=dropped)


def _while(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    params = eqn.params
    if _is_batched(eqn):
        raise HookError(
            "Cannot capture inside a while_loop whose condition is batched by vmap: JAX keeps "
            "running the body on finished examples. Put the capture inside the vmap, as in "
            "vmap(capture(fn)), or use lax.scan."
        )
    test_consts, step_consts, start = while_operands(params, args)
    inside, size = visitor.inside_loop(), visitor.max_iterations
    test, step = (_rewritten(params[name], inside) for name in ("cond_jaxpr", "body_jaxpr"))
    if test.types[1]:
        raise HookError(
            "Cannot capture a module that is called in the condition of a while_loop. Call it "
            "in the body and carry its result, or leave it out of `at`."
        )
    axes = params["cond_jaxpr"].out_avals[0].manual_axis_type.varying

    empty = _did_not_run(step.types[1])
    if size:
        empty = [replace(record, dropped=record.runs) for record in empty]
        empty = jax.tree.map(lambda x: jax.lax.broadcast(x, [size]), empty)

    def body(state: Any) -> Any:
        carry, kept, i = state
        carry, records = step(*step_consts, *carry)
        keep: Any = functools.partial(_keep_first, i=i) if size else _keep_last
        return carry, list(map(keep, kept, _ran(records))), i + 1 if size else None

    state = start, trees.vary(empty, axes), jnp.int32(0) if size else None
    outs, records, _ = jax.lax.while_loop(lambda s: test(*test_consts, *s[0])[0][0], body, state)
    return outs, [_out_of(Axis("while", size or 0), record, i) for i, record in enumerate(records)]


def _shard_map(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    params = eqn.params
    axes = tuple(a for a in params["mesh"].axis_names if a in params["newly_manual_axes"])

    def body(visitor: Visitor, *args: Any) -> tuple[tuple[Any, ...], list[Record]]:
        outs, records = evaluate(params["jaxpr"], visitor, *args)
        return tuple(outs), jax.tree.map(lambda x: jnp.expand_dims(x, 0), records)

    outs, records = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(jax.P(), *params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), jax.P(axes)),
        axis_names=set(axes),
        check_vma=params["check_vma"],
    )(visitor, *args)
    behind_leading = [
        jax.tree.map(functools.partial(jnp.moveaxis, source=0, destination=len(r.leading)), r)
        for r in records
    ]
    return list(outs), behind_leading


def _custom(eqn: core.JaxprEqn, visitor: Visitor, args: list[Any]) -> Result:
    """Keeps the user's derivative for the outputs, and differentiates the records as written."""
    rewritten = _rewritten(eqn.params["call_jaxpr"], visitor)
    silent = jax.make_jaxpr(lambda *args: rewritten(*args)[0])(*(v.aval for v in eqn.invars))

    def derivative(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Result, Result]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def both(changed: dict[int, Any]) -> Result:
            args = [changed.get(i, x) for i, x in enumerate(primals)]
            return bind(eqn, *args, call_jaxpr=silent), rewritten(*args)[1]

        return jax.jvp(both, ({i: primals[i] for i in moving},), (moving,))

    call = jax.custom_jvp(lambda *args: rewritten(*args))
    call.defjvp(derivative, symbolic_zeros=True)
    return call(*args)


_RULES: dict[str, Callable[[core.JaxprEqn, Visitor, list[Any]], Result]] = {
    "jit": _jit,
    "closed_call": _call,
    "eval_jaxpr": _call,
    "remat2": _remat,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom,
    "custom_vjp_call": _custom,
}
