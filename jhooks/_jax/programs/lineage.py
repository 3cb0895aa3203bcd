"""Follows which of a program's inputs each value comes from, also through nested programs."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import core
from jax.extend.core import primitives

from jhooks._jax import compat
from jhooks._jax.programs import interpreter, jaxprs, operations
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program

# Given an equation and something for each operand, picks those of the parameters. It gives None if
# the equation does not stand for a module.
ParametersOf: TypeAlias = Callable[[core.JaxprEqn, list[Any]], Sequence[Any] | None]

ONE_FOR_ONE = (
    *("optimization_barrier", "device_put", "copy", "name", "jhooks_probe"),
    *("sharding_constraint", "reshard", "layout_constraint", "pvary", "stop_gradient"),
)
_INDEXING = ("dynamic_slice", "gather", "get")  # All but one operand are indices.
_WRITING = ("swap", "addupdate")  # The first operand is a ref.


class Lineage(NamedTuple):
    """Which inputs a value comes from. A set of inputs has a bit for each.

    Attributes:
        values: Those that it is computed from.
        indices: Those that only choose among others.
        same: The number of the input that it is, unchanged.
    """

    values: int = 0
    indices: int = 0
    same: int | None = None

    @property
    def inputs(self) -> int:
        return self.values | self.indices


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def bits(numbers: Iterable[int]) -> int:
    return union(1 << number for number in numbers)


def numbers_in(inputs: int) -> list[int]:
    return [number for number in range(inputs.bit_length()) if inputs >> number & 1]


def of_inputs(count: int) -> list[Lineage]:
    return [Lineage(1 << number, same=number) for number in range(count)]


def _computed(values: Sequence[Lineage], indices: Sequence[Lineage] = ()) -> Lineage:
    chosen_by = union(x.inputs for x in indices) | union(x.indices for x in values)
    return Lineage(union(x.values for x in values), chosen_by)


def _one_of(choices: Sequence[Lineage], indices: Sequence[Lineage] = ()) -> Lineage:
    is_passed_on = len(set(choices)) == 1 and choices[0].same is not None
    return choices[0] if is_passed_on else _computed(choices, indices)


class Flow:
    """Follows lineages from the inputs of a program to its outputs.

    Attributes:
        path: That of the equation which is being read.
        found: Those of each module's parameters.
        written: Those of what is written to each input that is a ref.

    Args:
        gradient: A bit that no input has. It is given to what a backward pass computes.
    """

    def __init__(self, parameters_of: ParametersOf = lambda *_: None, gradient: int = 0) -> None:
        self.written: dict[int, Lineage] = {}
        self.has_gradient = False
        self._gradient = Lineage(gradient)
        self.found: dict[jaxprs.Path, Sequence[Lineage]] = {}
        self._parameters_of = parameters_of
        self.path: jaxprs.Path = ()

    def through_program(self, program: Program, inputs: Sequence[Lineage]) -> list[Lineage]:
        jaxpr, _ = compat.open_jaxpr(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Lineage:
            return Lineage() if isinstance(atom, core.Literal) else known.get(atom, Lineage())

        around = self.path
        for eqn in jaxpr.eqns:
            self.path = (eqn, *around)
            outputs = self._through_equation(eqn, list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, outputs, strict=True))
        self.path = around
        return list(map(read, jaxpr.outvars))

    def _through_equation(self, eqn: core.JaxprEqn, inputs: list[Lineage]) -> list[Lineage]:
        parameters = self._parameters_of(eqn, inputs)
        if parameters is not None:
            self.found[self.path] = parameters

        # NNX's transforms pass a module's parameters in and out, beside its activations. So each
        # output of a nested program has to be followed on its own.
        match operation := operations.of(eqn):
            case ScanOp():
                consts, carry, scanned = operation.split(inputs)
                slices = [_computed([x]) for x in scanned]
                outputs = self._through_loop(operation.body, consts, carry, slices)
                return outputs[: len(carry)] + [_computed([x]) for x in outputs[len(carry) :]]
            case WhileOp():
                _, consts, carry = operation.split(inputs)
                return self._through_loop(operation.body, consts, carry, [])
            case CondOp():
                branches = [self.through_program(x, inputs[1:]) for x in operation.branches]
                return [_one_of(choices, inputs[:1]) for choices in zip(*branches, strict=True)]
            case CallOp() | ShardMapOp():
                return self.through_program(operation.body, inputs)
        return self.through_operation(eqn, inputs)

    def through_operation(self, eqn: core.JaxprEqn, inputs: list[Lineage]) -> list[Lineage]:
        """The outputs of an equation that runs no program."""
        if eqn.primitive.name in _WRITING and inputs[0].same is not None:
            ref = inputs[0].same
            self.written[ref] = _computed([self.written.get(ref, Lineage()), *inputs[1:]])
        if eqn.primitive.name in ONE_FOR_ONE:
            return inputs
        if eqn.primitive.name in _INDEXING:
            return [_computed(inputs[:1], indices=inputs[1:])]
        if eqn.primitive is primitives.eq_p:  # As in `one_hot(i)`, or in `where(i == 0, ...)`.
            return [_computed([], indices=inputs)]
        if eqn.primitive is primitives.random_bits_p:  # Noise on a parameter makes it no other.
            return [Lineage()]
        if any(map(interpreter.is_backward, self.path)):
            self.has_gradient = True
            inputs = [*inputs, self._gradient]
        return [_computed(inputs)] * len(eqn.outvars)

    def _through_loop(
        self, body: Program, consts: list[Lineage], carry: list[Lineage], slices: list[Lineage]
    ) -> list[Lineage]:
        """Runs through the body until the lineages of its carry no longer change."""
        while True:
            outputs = self.through_program(body, [*consts, *carry, *slices])
            joined = [_one_of(pair) for pair in zip(carry, outputs, strict=False)]
            if joined == carry:
                return carry + outputs[len(carry) :]
            carry = joined
