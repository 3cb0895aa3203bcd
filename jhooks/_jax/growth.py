"""A vmap over runs that are all the same up to some place in the program.

A plain vmap repeats the shared beginning for each run. Here the batch starts as one clean run, and
each group of runs joins it, as copies of that run, only where it first differs.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._jax import compat, rewrite

CLEAN = -1
_MAX_STAGES = 4  # Each size of the batch has its own kernels to compile.


def growing_vmap(fn: Callable[[list[Any]], Any], groups: Sequence[np.ndarray]) -> Any:
    """`vmap(fn)` over the numbers in `groups`, with the number given once for each group.

    What `fn` computes from its `i`-th argument must be as for `CLEAN` outside of group `i`.
    """
    numbers = [jax.ShapeDtypeStruct((), jnp.int32)] * len(groups)
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(numbers)
    if program.effects:  # A host hook or a ref would see the clean run too.
        run = functools.partial(jax.core.eval_jaxpr, *compat.open_jaxpr(program))
        outs = jax.vmap(run)(*[np.concatenate(groups)] * len(groups))
    else:
        outs = _grow(jax.make_jaxpr(functools.partial(_inlined, program))(*numbers), groups)
    return jax.tree.unflatten(jax.tree.structure(shapes), outs)


def _inlined(program: Any, *args: Any) -> list[Any]:
    """Opens each jit that says nothing of sharding, so that runs can join in the middle of it."""

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name == "jit":
            shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
            if all(sharding is compat.unspecified_sharding() for sharding in shardings):
                return _inlined(eqn.params["jaxpr"], *args)
        return rewrite.bind(eqn, *args)

    return rewrite.interpret(program, rule, *args)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [v for v in atoms if not isinstance(v, core.Literal)]


def _grow(program: Any, groups: Sequence[np.ndarray]) -> list[Any]:
    jaxpr, consts = compat.open_jaxpr(program)
    uses = [_variables(eqn.invars) for eqn in jaxpr.eqns] + [_variables(jaxpr.outvars)]
    last_use = {v: i for i, used in enumerate(uses) for v in used}
    first_use = {v: i for i, used in reversed(list(enumerate(uses))) for v in used}
    starts = [first_use.get(v, len(jaxpr.eqns)) for v in jaxpr.invars]
    order = sorted(range(len(groups)), key=starts.__getitem__)
    stages = [stage.tolist() for stage in np.array_split(order, min(len(order), _MAX_STAGES))]
    shared = dict(zip(jaxpr.constvars, consts, strict=True))
    batched, rows = dict[Any, Any](), np.array([CLEAN], np.int32)

    def run(eqns: list[core.JaxprEqn], stop: int, own: list[Any], values: list[Any]) -> list[Any]:
        """Takes the batched variables `own` through `eqns`, and leaves in it those still needed."""
        env = dict(zip(own, values, strict=True))
        for eqn in eqns:
            into = env if any(v in env for v in _variables(eqn.invars)) else shared
            args = [_read(v, env, shared) for v in eqn.invars]
            with rewrite.context_of(eqn):
                into.update(zip(eqn.outvars, rewrite.bind(eqn, *args), strict=True))
        own[:] = [v for v in env if last_use.get(v, -1) >= stop]
        return [env[v] for v in own]

    run(jaxpr.eqns[: starts[order[0]]], 0, [], [])
    for stage, following in itertools.zip_longest(stages, stages[1:]):
        is_last = following is None  # Then the clean run, in the first row, is needed no more.
        joining = np.concatenate([groups[i] for i in stage])
        given = {jaxpr.invars[i] for i in stage}
        rows, count = np.concatenate([rows[is_last:], joining]), len(joining)
        for v, x in batched.items():
            batched[v] = jnp.concatenate([x[int(is_last) :], jax.lax.broadcast(x[0], [count])])
        batched |= {v: rows for v in jaxpr.invars if v in batched or v in given}
        stop, own = len(jaxpr.eqns) if is_last else starts[following[0]], list(batched)
        segment = functools.partial(run, jaxpr.eqns[starts[stage[0]] : stop], stop, own)
        values = jax.vmap(segment)(list(batched.values()))
        batched = dict(zip(own, values, strict=True))

    def output(v: Any) -> Any:
        if isinstance(v, core.Literal) or v not in batched:
            return jax.lax.broadcast(_read(v, {}, shared), rows.shape)
        return batched[v] if order == sorted(order) else batched[v][np.argsort(rows)]

    return list(map(output, jaxpr.outvars))


def _read(v: Any, env: dict[Any, Any], shared: dict[Any, Any]) -> Any:
    return v.val if isinstance(v, core.Literal) else env[v] if v in env else shared[v]
