"""Finds the stored array behind each parameter that a module is given.

A module sees one layer of a stack, one member of an ensemble, or a cast of what is stored. The same
array may also reach several modules, or one module several times.
"""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.effects.axes import values_and_indices
from jhooks._jax.effects.emit import note_of
from jhooks._jax.programs import operations
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program


class Stored(NamedTuple):
    """An array, and how many numbers it has. `is_given` is False for one that is computed."""

    identity: Hashable
    size: int
    is_given: bool = True

    @classmethod
    def of(cls, array: Any) -> "Stored":
        return cls(id(array), _size(array))


def _size(x: Any) -> int:
    return math.prod(getattr(x, "shape", ()))


def count(modules: Iterable[Sequence[Stored]]) -> int:
    """An array counts once, unless one module holds it as several parameters, as after a clone."""
    union = collections.Counter[Stored]()
    for parameters in modules:
        union |= collections.Counter(parameters)
    return sum(stored.size * times for stored, times in union.items())


class Weights:
    """Follows the arrays of a program to the emits whose notes pass `is_wanted`.

    Attributes:
        found: For each of those notes, what its emits are given, in the order of the program.
    """

    def __init__(self, program: Program, is_wanted: Callable[[Any], bool]) -> None:
        self.found = collections.defaultdict[Any, list[list[Stored]]](list)
        self._is_wanted = is_wanted
        self._through(program, [Stored(object(), _size(x)) for x in program.in_avals])

    def _through(self, program: Program, inputs: Sequence[Stored]) -> list[Stored]:
        jaxpr, constants = compat.open_jaxpr(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(Stored.of, constants), strict=False))

        def read(atom: Any) -> Stored:
            if isinstance(atom, core.Literal):
                return Stored(str(atom.val), _size(atom.aval), is_given=False)
            return known[atom]

        for eqn in jaxpr.eqns:
            outputs = self._through_equation(eqn, list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _through_equation(self, eqn: core.JaxprEqn, inputs: list[Stored]) -> list[Stored]:
        note = note_of(eqn)
        if note is not None and self._is_wanted(note):
            self.found[note].append(list(values_and_indices(inputs, eqn.params["axes"])[0]))
        match operation := operations.of(eqn):
            case ScanOp() | CallOp() | ShardMapOp():
                return self._through(operation.body, inputs)
            case WhileOp():
                for_condition, for_body, carry = operation.split(inputs)
                self._through(operation.condition, [*for_condition, *carry])
                return self._through(operation.body, [*for_body, *carry])
            case CondOp():
                results = [self._through(branch, inputs[1:]) for branch in operation.branches]
                return results[0]
        return [_made_from(eqn, inputs, number) for number in range(len(eqn.outvars))]


def _made_from(eqn: core.JaxprEqn, inputs: Sequence[Stored], number: int) -> Stored:
    """That of the equation's result of that number."""
    result = eqn.outvars[number].aval
    operands = [(atom.aval, x) for atom, x in zip(eqn.invars, inputs, strict=True)]
    name = eqn.primitive.name
    if name in ("slice", "split") or (name == "dynamic_slice" and _has_fixed_indices(eqn)):
        aval, whole = operands[0]
        part = str(eqn.params), *inputs[1:], number
        size = whole.size * _size(result) // max(_size(aval), 1)
        return Stored((whole.identity, part), size, whole.is_given)
    # An index that is not fixed may choose any layer.
    if name in ("dynamic_slice", "gather", "get"):
        return inputs[0]
    # A cast, a reshape, noise or an update leaves it the same parameter.
    for aval, x in operands:
        is_alike = len(operands) == 1 or getattr(aval, "shape", None) == getattr(
            result, "shape", ()
        )
        if x.is_given and is_alike and _size(aval) <= _size(result):
            return x
    return Stored(object(), _size(result), is_given=False)


def _has_fixed_indices(eqn: core.JaxprEqn) -> bool:
    return all(isinstance(index, core.Literal) for index in eqn.invars[1:])
