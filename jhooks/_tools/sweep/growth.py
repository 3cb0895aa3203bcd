"""A vmap over runs that are all the same up to some place in the program.

A plain vmap repeats the shared beginning for each run. Here the batch starts as one *clean* run,
which has no intervention. Each group of runs joins the batch, as copies of the clean run, only when
it is about to differ from it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.programs import interpreter, rewrite, slices
from jhooks._jax.types import Program, PyTree

CLEAN = -1  # The number of the clean run.
# Each batch size has its own kernels to compile, so the groups join in at most this many stages.
_MAX_STAGES = 4


def growing_vmap(fn: Callable[[list[Any]], PyTree], groups: Sequence[np.ndarray]) -> PyTree:
    """Maps `fn` over the run numbers in `groups`, as `vmap` would.

    `fn` takes a list that repeats the run's number once for each group. Its first use of item `i`
    marks where the runs of group `i` begin to differ. So for any number outside group `i`, what
    `fn` computes from that item must be the same as for `CLEAN`.
    """
    numbers = [jax.ShapeDtypeStruct((), jnp.int32)] * len(groups)
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(numbers)
    if program.effects:
        # A host hook or a ref would see the extra clean run, so this takes a plain vmap.
        run = functools.partial(jax.core.eval_jaxpr, *compat.open_jaxpr(program))
        all_numbers = jnp.asarray(np.concatenate(groups))
        outs = jax.vmap(run)(*[all_numbers] * len(groups))
    else:
        # Runs can join only between equations.
        inlined = jax.make_jaxpr(functools.partial(rewrite.with_jits_inlined, program))(*numbers)
        outs = _grow(inlined, groups)
    return jax.tree.unflatten(jax.tree.structure(shapes), outs)


def _first_and_last_uses(jaxpr: core.Jaxpr) -> tuple[dict[core.Var, int], dict[core.Var, int]]:
    """The positions of the equations that read each variable. An output is read after the last."""
    first_use: dict[core.Var, int] = {}
    last_use: dict[core.Var, int] = {}
    reads = [eqn.invars for eqn in jaxpr.eqns] + [jaxpr.outvars]
    for position, atoms in enumerate(reads):
        for var in slices.variables(atoms):
            first_use.setdefault(var, position)
            last_use[var] = position
    return first_use, last_use


def _grow(program: Program, groups: Sequence[np.ndarray]) -> list[Any]:
    """Evaluates `program` in stages, each a vmap over the runs that have joined so far."""
    jaxpr, consts = compat.open_jaxpr(program)
    end = len(jaxpr.eqns)
    first_use, last_use = _first_and_last_uses(jaxpr)
    # Group `i` has to join by equation `starts[i]`. A stage lists the groups that join together.
    starts = [first_use.get(var, end) for var in jaxpr.invars]
    order = sorted(range(len(groups)), key=lambda group: starts[group])
    num_stages = min(len(order), _MAX_STAGES)
    stages = [stage.tolist() for stage in np.array_split(order, num_stages)]

    shared = dict(zip(jaxpr.constvars, consts, strict=True))  # The same in every run.
    batched: dict[core.Var, Any] = {}  # These values have one row for each run in `numbers`.
    numbers = np.array([CLEAN], np.int32)

    def evaluate(eqns: Sequence[core.JaxprEqn], env: dict[core.Var, Any]) -> None:
        for eqn in eqns:
            args = [_read(atom, env, shared) for atom in eqn.invars]
            with interpreter.context_of(eqn):
                env.update(zip(eqn.outvars, interpreter.bind(eqn, *args), strict=True))

    def advance(start: int, stop: int) -> dict[core.Var, Any]:
        """Evaluates equations `start` to `stop`. Returns the batched values still needed."""
        # What all runs share is computed outside the vmap, whose tracers must not outlive it.
        differing = dict.fromkeys(batched)
        of_each_run = []
        for eqn in jaxpr.eqns[start:stop]:
            if any(var in differing for var in slices.variables(eqn.invars)):
                differing.update(dict.fromkeys(eqn.outvars))
                of_each_run.append(eqn)
            else:
                evaluate([eqn], shared)
        needed = [var for var in differing if last_use.get(var, -1) >= stop]

        def one_run(values: list[Any]) -> list[Any]:
            env = dict(zip(batched, values, strict=True))
            evaluate(of_each_run, env)
            return [env[var] for var in needed]

        return dict(zip(needed, jax.vmap(one_run)(list(batched.values())), strict=True))

    evaluate(jaxpr.eqns[: starts[order[0]]], shared)  # All runs share this beginning.
    for stage, next_stage in itertools.zip_longest(stages, stages[1:]):
        if next_stage is None:
            stop = end
            first_kept_row = 1  # No later stage will copy the clean run, which is row 0.
        else:
            stop = starts[next_stage[0]]
            first_kept_row = 0

        joining = np.concatenate([groups[group] for group in stage])
        numbers = np.concatenate([numbers[first_kept_row:], joining])
        for var, rows in batched.items():
            kept_rows = rows[first_kept_row:]
            clean_copies = jax.lax.broadcast(rows[0], [len(joining)])
            batched[var] = jnp.concatenate([kept_rows, clean_copies])
        # The program's inputs are the one thing in which a new row differs from the clean run.
        new_inputs = {jaxpr.invars[group] for group in stage}
        for var in jaxpr.invars:
            if var in batched or var in new_inputs:
                batched[var] = jnp.asarray(numbers)

        batched = advance(starts[stage[0]], stop)

    def output(atom: Any) -> Any:
        if isinstance(atom, core.Literal) or atom not in batched:
            return jax.lax.broadcast(_read(atom, {}, shared), numbers.shape)
        if order == sorted(order):
            return batched[atom]
        return batched[atom][np.argsort(numbers)]  # The rows are in the order in which they joined.

    return list(map(output, jaxpr.outvars))


def _read(atom: Any, env: dict[core.Var, Any], shared: dict[core.Var, Any]) -> Any:
    if isinstance(atom, core.Literal):
        return atom.val
    if atom in env:
        return env[atom]
    return shared[atom]
