"""Says what a loop is over, by what it does to the parameters of a module in its body.

It follows which of the body's inputs each value comes from. So it does not matter how a counter is
spelt, or through how many calls and inner loops the parameters are passed.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from jhooks._jax import compat
from jhooks._jax.programs import interpreter, jaxprs, operations
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program

# Given an equation and something for each operand, picks those of the parameters. It gives None if
# the equation does not stand for a module.
ParametersOf: TypeAlias = Callable[[core.JaxprEqn, list[Any]], Sequence[Any] | None]

_ONE_FOR_ONE = (
    *("optimization_barrier", "device_put", "copy", "name"),
    *("sharding_constraint", "reshard"),
)
_INDEXING = ("dynamic_slice", "gather", "get")  # All but one operand are indices.
_WRITING = ("swap", "addupdate")  # The first operand is a ref.


class LoopOver(enum.Enum):
    LAYERS = enum.auto()  # It slices the parameters.
    STEPS = enum.auto()  # It updates them.
    DATA = enum.auto()  # It leaves them, as one over microbatches, time or tokens does.


class _Lineage(NamedTuple):
    """Which inputs of the body a value comes from. A set of inputs has a bit for each.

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


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _bits(numbers: Iterable[int]) -> int:
    return _union(1 << number for number in numbers)


def _computed(values: Sequence[_Lineage], indices: Sequence[_Lineage] = ()) -> _Lineage:
    chosen_by = _union(x.inputs for x in indices) | _union(x.indices for x in values)
    return _Lineage(_union(x.values for x in values), chosen_by)


def _one_of(choices: Sequence[_Lineage], indices: Sequence[_Lineage] = ()) -> _Lineage:
    is_passed_on = len(set(choices)) == 1 and choices[0].same is not None
    return choices[0] if is_passed_on else _computed(choices, indices)


def roles(loop: ScanOp | WhileOp, parameters_of: ParametersOf) -> dict[jaxprs.Path, LoopOver]:
    """What `loop` is over, for each equation in its body that stands for a module."""
    body, _ = compat.open_jaxpr(loop.body)
    numbers = list(range(len(body.invars)))
    if isinstance(loop, ScanOp):
        _, carried, scanned = loop.split(numbers)
    else:
        carried = numbers[len(numbers) - len(body.outvars) :]
        scanned = []
    gradient = 1 << len(numbers)
    flow = _Flow(parameters_of, gradient)
    outputs = flow.through_program(body, [_Lineage(1 << i, same=i) for i in numbers])

    # NNX carries a whole module, though its parameters never change.
    updates = {i: new for i, new in zip(carried, outputs, strict=False) if new.same != i}
    updates |= {i: new for i, new in flow.written.items() if i not in scanned}
    types: dict[int, Any] = {i: body.invars[i].aval for i in updates}
    weights = _union(x.values for parameters in flow.found.values() for x in parameters)
    counters = _counters(updates, types, weights & ~_bits(updates))
    # A number that is carried may also be a parameter, unless it is a single integer.
    integers = [i for i in counters if _is_integer(types[i]) and not types[i].shape]
    updated = _bits(updates.keys() - integers)
    follows_data = _bits(updates.keys() - counters)

    def is_slice(x: _Lineage, slices: int, updated: int) -> bool:
        is_chosen = x.values & slices or x.indices & (slices | _bits(counters))
        return bool(is_chosen) and not (x.values & updated or x.indices & follows_data)

    # The next layer's parameters may be fetched ahead, and carried.
    fetched = _bits(i for i, new in updates.items() if is_slice(new, _bits(scanned), updated))

    # What is carried beside a gradient and never meets it is not trained, as in a spectral norm.
    trained = updated & _reached_by(gradient, updates) if flow.has_gradient else updated
    scalars = _bits(i for i in updates if not types[i].shape)

    def is_trained(x: _Lineage) -> bool:
        """A scalar that only scales some fixed values is a step size, as in a line search."""
        has_fixed_values = x.values & ~_bits(updates)
        return bool(x.values & trained & (~scalars if has_fixed_values else trained))

    def role(parameters: Sequence[_Lineage]) -> LoopOver:
        if any(is_slice(x, _bits(scanned) | fetched, updated & ~fetched) for x in parameters):
            return LoopOver.LAYERS
        return LoopOver.STEPS if any(map(is_trained, parameters)) else LoopOver.DATA

    return {path: role(parameters) for path, parameters in flow.found.items()}


def _reached_by(sources: int, updates: dict[int, _Lineage]) -> int:
    """The `sources`, and the inputs that come from those in this iteration or a later one."""
    while True:
        reached = sources | _bits(i for i, new in updates.items() if new.inputs & sources)
        if reached == sources:
            return reached
        sources = reached


def _is_integer(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.integer)


def _counters(updates: dict[int, _Lineage], types: dict[int, Any], weights: int) -> set[int]:
    """The scalars and integers in the carry that depend neither on its rest nor on `weights`."""
    counters = {i for i, aval in types.items() if _is_integer(aval) or not aval.shape}
    while True:
        others = weights | _bits(updates.keys() - counters)
        independent = {i for i in counters if not _sources_of_count(i, updates[i]) & others}
        if independent == counters:
            return counters
        counters = independent


def _sources_of_count(number: int, new: _Lineage) -> int:
    """A value that is made from its old one goes on counting, whichever branch of a `cond` runs."""
    return new.values if new.values & (1 << number) else new.inputs


class _Flow:
    """Follows lineages from the inputs of a program to its outputs.

    Attributes:
        found: Those of each module's parameters.
        written: Those of what is written to each input that is a ref.

    Args:
        gradient: A bit that no input has. It is given to what a backward pass computes.
    """

    def __init__(self, parameters_of: ParametersOf, gradient: int) -> None:
        self.written: dict[int, _Lineage] = {}
        self.has_gradient = False
        self._gradient = _Lineage(gradient)
        self.found: dict[jaxprs.Path, Sequence[_Lineage]] = {}
        self._parameters_of = parameters_of
        self._path: jaxprs.Path = ()

    def through_program(self, program: Program, inputs: Sequence[_Lineage]) -> list[_Lineage]:
        jaxpr, _ = compat.open_jaxpr(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Lineage:
            return _Lineage() if isinstance(atom, core.Literal) else known.get(atom, _Lineage())

        around = self._path
        for eqn in jaxpr.eqns:
            self._path = (eqn, *around)
            outputs = self._through_equation(eqn, list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, outputs, strict=True))
        self._path = around
        return list(map(read, jaxpr.outvars))

    def _through_equation(self, eqn: core.JaxprEqn, inputs: list[_Lineage]) -> list[_Lineage]:
        parameters = self._parameters_of(eqn, inputs)
        if parameters is not None:
            self.found[self._path] = parameters
        if eqn.primitive.name in _WRITING and inputs[0].same is not None:
            ref = inputs[0].same
            self.written[ref] = _computed([self.written.get(ref, _Lineage()), *inputs[1:]])
        if eqn.primitive.name in _ONE_FOR_ONE:
            return inputs
        if eqn.primitive.name in _INDEXING:
            return [_computed(inputs[:1], indices=inputs[1:])]
        if eqn.primitive is primitives.eq_p:  # As in `one_hot(i)`, or in `where(i == 0, ...)`.
            return [_computed([], indices=inputs)]
        if eqn.primitive is primitives.random_bits_p:  # Noise on a parameter makes it no other.
            return [_Lineage()]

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
        if any(map(interpreter.is_backward, self._path)):
            self.has_gradient = True
            inputs = [*inputs, self._gradient]
        return [_computed(inputs)] * len(eqn.outvars)

    def _through_loop(
        self, body: Program, consts: list[_Lineage], carry: list[_Lineage], slices: list[_Lineage]
    ) -> list[_Lineage]:
        """Runs through the body until the lineages of its carry no longer change."""
        while True:
            outputs = self.through_program(body, [*consts, *carry, *slices])
            joined = [_one_of(pair) for pair in zip(carry, outputs, strict=False)]
            if joined == carry:
                return carry + outputs[len(carry) :]
            carry = joined
