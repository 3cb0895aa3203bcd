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
    """An array, and how many numbers it has.

    Attributes:
        is_given: False for one that is computed, and not merely changed.
        whole: The identity of the array that it is a slice of, if it is one.
    """

    identity: Hashable
    size: int
    is_given: bool = True
    whole: Hashable = None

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
    identities = {stored.identity for stored in union}
    return sum(x.size * times for x, times in union.items() if x.whole not in identities)


class Weights:
    """Follows the arrays of a program to the emits whose notes pass `is_wanted`.

    Attributes:
        found: For each of those notes, what its emits are given, in the order of the program.
    """

    def __init__(self, program: Program, is_wanted: Callable[[Any], bool]) -> None:
        self.found = collections.defaultdict[Any, list[list[Stored]]](list)
        self._is_wanted = is_wanted
        self._parameters: set[Stored] = set()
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
            parameters, _ = values_and_indices(inputs, eqn.params["axes"])
            self.found[note].append(list(parameters))
            self._parameters.update(parameters)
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
        if eqn.primitive.name in ("slice", "split") or _has_fixed_indices(eqn):
            return [_slice(eqn, inputs, number) for number in range(len(eqn.outvars))]
        if eqn.primitive.name in ("dynamic_slice", "gather", "get"):  # It may choose any layer.
            return inputs[:1]
        return [self._changed(eqn, inputs, var.aval) for var in eqn.outvars]

    def _changed(self, eqn: core.JaxprEqn, inputs: Sequence[Stored], result: Any) -> Stored:
        """A cast, a reshape, noise, a mask or an update leaves it the same parameter."""
        pairs = zip(eqn.invars, inputs, strict=True)
        alike = [x for atom, x in pairs if x.is_given and _is_kept_by(eqn, atom.aval, result)]
        known = [x for x in alike if x in self._parameters]
        if known or len(alike) == 1:
            return (known or alike)[0]
        if alike:  # Nothing tells which is the parameter, and which its mask.
            return Stored(tuple(alike), max(x.size for x in alike))
        return Stored(object(), _size(result), is_given=False)


def _is_kept_by(eqn: core.JaxprEqn, operand: Any, result: Any) -> bool:
    """Whether the result has a number, or some copies of one, for each number of the operand."""
    name = eqn.primitive.name
    if len(eqn.invars) == 1:
        return name in ("broadcast_in_dim", "all_gather") or _size(operand) == _size(result)
    own = getattr(operand, "shape", ())
    new = getattr(result, "shape", ())
    broadcasts = len(own) == len(new) and all(a in (1, b) for a, b in zip(own, new, strict=True))
    return broadcasts and name != "dot_general"


def _slice(eqn: core.JaxprEqn, inputs: Sequence[Stored], number: int) -> Stored:
    whole, *indices = inputs
    identity = whole.identity, str(eqn.params), *indices, number
    size = whole.size * _size(eqn.outvars[number].aval) // max(_size(eqn.invars[0].aval), 1)
    return Stored(identity, size, whole.is_given, whole.whole or whole.identity)


def _has_fixed_indices(eqn: core.JaxprEqn) -> bool:
    are_fixed = all(isinstance(index, core.Literal) for index in eqn.invars[1:])
    return eqn.primitive.name == "dynamic_slice" and are_fixed
