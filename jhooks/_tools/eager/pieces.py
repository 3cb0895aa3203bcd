"""Compiles the stretches of a program that lie between its stops."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jhooks._jax import cache_key
from jhooks._jax.programs import slices
from jhooks._jax.programs.slices import Slice


class Piece:
    """A compiled function. No hook is traced into it, so no change of hooks compiles it again."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        def jhooks_piece(*args: Any) -> Any:
            return fn(*args)

        self._jitted = jax.jit(jhooks_piece)

    def __call__(self, *args: Any) -> Any:
        return cache_key.without_hooks(self._jitted, *args)


# The layers of a model are alike, and so are the pieces of two traces of it.
_pieces = weakref.WeakValueDictionary[Hashable, Piece]()


def compiled(part: Slice) -> Piece:
    """The piece that computes `part`, which is shared by all that compute the same."""
    key = _structure(part)
    try:
        return _pieces.setdefault(key, Piece(part))
    except TypeError:  # A parameter has no hash.
        return Piece(part)


def _structure(part: Slice) -> Hashable:
    numbers = {var: i for i, var in enumerate(part.invars)}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return numbers[atom]

    eqns = []
    for eqn in part.eqns:
        params = tuple(eqn.params.items())
        eqns.append((eqn.primitive, params, eqn.ctx, tuple(map(name, eqn.invars))))
        numbers.update(zip(eqn.outvars, itertools.count(len(numbers)), strict=False))
    inputs = tuple(var.aval for var in part.invars)
    return inputs, tuple(eqns), tuple(map(name, part.outvars))


def divide(
    eqns: Sequence[core.JaxprEqn],
    outvars: Sequence[core.Var],
    is_stop: Callable[[core.JaxprEqn], bool],
) -> list[list[core.JaxprEqn] | core.JaxprEqn]:
    """Each stop, and between them the lists of equations that can be compiled together.

    What depends on no stop, such as a transposed or sliced weight, waits until it is needed. In the
    piece that uses it, XLA can often do without a copy.
    """
    divided: list[Any] = [[]]
    after_stop: set[core.Var] = set()
    waiting: dict[core.Var, tuple[int, core.JaxprEqn]] = {}

    def fetch(atoms: Sequence[Any]) -> None:
        wanted = slices.variables(atoms)
        found = {}
        for var in wanted:  # The list grows as it is read.
            if var in waiting:
                position, eqn = waiting[var]
                found[position] = eqn
                wanted += slices.variables(eqn.invars)
                for output in eqn.outvars:
                    del waiting[output]
        divided[-1] += [found[position] for position in sorted(found)]

    for position, eqn in enumerate(eqns):
        can_wait = not eqn.effects and after_stop.isdisjoint(slices.variables(eqn.invars))
        if can_wait and not is_stop(eqn):
            waiting.update(dict.fromkeys(eqn.outvars, (position, eqn)))
            continue
        fetch(eqn.invars)
        after_stop.update(eqn.outvars)
        if is_stop(eqn):
            divided += [eqn, []]
        else:
            divided[-1].append(eqn)
    fetch(outvars)
    return [part for part in divided if part != []]
