"""Cuts a program into segments, between the operations that must stay as they are."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jhooks._jax.programs import jaxprs, operations, slices
from jhooks._jax.programs.operations import RematOp, ScanOp
from jhooks._jax.programs.slices import Slice


def parts(jaxpr: core.Jaxpr) -> Iterator[Slice | core.JaxprEqn]:
    """Each segment, and each equation that stands alone.

    One without results, such as an emit, waits for the end of the segment that it lies in. So a
    hook that only observes changes nothing of what is packed.
    """
    readers = collections.defaultdict[core.Var, set[core.JaxprEqn | None]](set)
    for eqn in jaxpr.eqns:
        for var in slices.variables(eqn.invars):
            readers[var].add(eqn)
    for var in slices.variables(jaxpr.outvars):
        readers[var].add(None)

    def finished(segment: list[core.JaxprEqn]) -> list[Slice]:
        inside = set(segment)
        results = [var for eqn in segment for var in eqn.outvars]
        return _independent(segment, [var for var in results if not readers[var] <= inside])

    segment: list[core.JaxprEqn] = []
    waiting: list[core.JaxprEqn] = []
    for eqn in jaxpr.eqns:
        if not _stands_alone(eqn):
            segment.append(eqn)
        elif not eqn.outvars:
            waiting.append(eqn)
        else:
            yield from finished(segment)
            yield from [*waiting, eqn]
            segment = []
            waiting = []
    yield from finished(segment)
    yield from waiting


def _stands_alone(eqn: core.JaxprEqn) -> bool:
    """Whether it is or holds a hook's operation, an effect, a scan or a remat."""
    if isinstance(operations.of(eqn), ScanOp | RematOp):
        return True
    if eqn.primitive.name.startswith("jhooks_") or slices.has_effect(eqn):
        return True
    return any(map(_stands_alone, jaxprs.inside(eqn.params)))


def _independent(eqns: Sequence[core.JaxprEqn], outvars: Sequence[core.Var]) -> list[Slice]:
    """A segment for each group of `outvars` that shares no differentiable operation with another.

    JAX can then drop the derivative of one that leads nowhere, such as a metric's. Else its arrays
    would be kept, and JAX 0.10 could not transpose a scan whose stacked output it reads.
    """
    inputs: Sequence[Any] = Slice.of(eqns, outvars).invars
    floats = [var for var in inputs if jnp.issubdtype(var.aval.dtype, jnp.inexact)]
    later: dict[core.Var, core.Var] = {}  # From each variable to a later one of its group.

    def last(var: core.Var) -> core.Var:
        passed = []
        while later[var] is not var:
            passed.append(var)
            var = later[var]
        later.update(dict.fromkeys(passed, var))
        return var

    for eqn in slices.following(slices.needed_for(eqns, outvars), floats):
        joined = [last(var) for var in slices.variables(eqn.invars) if var in later]
        later.update(dict.fromkeys([*joined, *eqn.outvars], eqn.outvars[0]))

    groups = collections.defaultdict[core.Var | None, list[core.Var]](list)
    for var in outvars:
        groups[last(var) if var in later else None].append(var)
    return [Slice.of(slices.needed_for(eqns, group), group) for group in groups.values()]
