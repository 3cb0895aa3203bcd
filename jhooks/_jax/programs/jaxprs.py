"""Walks the programs that are nested in a program."""

import weakref
from collections.abc import Iterable, Iterator, Set
from typing import Any, TypeAlias

import jax
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.types import Program

# An equation and those around it, innermost first. JAX may use one trace in several calls, so the
# equation alone does not say which is meant.
Path: TypeAlias = tuple[core.JaxprEqn, ...]


def subprograms(value: Any) -> Iterator[core.Jaxpr]:
    """The jaxprs in an equation's parameters, or in one of those.

    Unlike `jaxprs_in_params`, it also looks into hijax operations, which are objects with `params`
    of their own.
    """
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        yield compat.open_jaxpr(value)[0]
    elif isinstance(value, jax.stages.Traced):
        yield from subprograms(value.jaxpr)
    elif isinstance(value, dict):
        for item in value.values():
            yield from subprograms(item)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from subprograms(item)
    elif isinstance(getattr(value, "params", None), dict):
        yield from subprograms(value.params)


def inside(params: dict[str, Any]) -> list[core.JaxprEqn]:
    """The equations one level down from an equation that has these parameters."""
    return [eqn for program in subprograms(params) for eqn in program.eqns]


def walk(
    eqns: Iterable[core.JaxprEqn], around: tuple[core.JaxprEqn, ...] = ()
) -> Iterator[tuple[core.JaxprEqn, tuple[core.JaxprEqn, ...]]]:
    """Each equation at any depth, with the equations around it, innermost first."""
    for eqn in eqns:
        yield eqn, around
        yield from walk(inside(eqn.params), (eqn, *around))


def programs(params: dict[str, Any]) -> Iterator[Program]:
    """The programs that are among `params` themselves, with their constants."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
                yield item


def constants(params: dict[str, Any]) -> Iterator[Any]:
    """The arrays that the programs among `params` close over, at any depth."""
    for program in programs(params):
        jaxpr, consts = compat.open_jaxpr(program)
        yield from consts
        for eqn in jaxpr.eqns:
            yield from constants(eqn.params)


_primitives = weakref.WeakKeyDictionary[core.Jaxpr, frozenset[core.Primitive]]()


def _primitives_in(jaxpr: core.Jaxpr) -> frozenset[core.Primitive]:
    """Outside `jit` a loop is bound at each call with the same body, so the answer is kept."""
    found = _primitives.get(jaxpr)
    if found is None:
        own = frozenset(eqn.primitive for eqn in jaxpr.eqns)
        nested = subprograms([eqn.params for eqn in jaxpr.eqns])
        found = _primitives[jaxpr] = own.union(*map(_primitives_in, nested))
    return found


def has_any(value: Any, primitives: Set[core.Primitive]) -> bool:
    """Whether the programs in `value`, as `subprograms` finds them, use one of `primitives`."""
    return any(not _primitives_in(jaxpr).isdisjoint(primitives) for jaxpr in subprograms(value))
