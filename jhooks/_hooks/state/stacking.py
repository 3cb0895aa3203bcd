"""Finds the sites for which a scan is one over layers: those whose parameters it slices."""

import enum
from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax.extend import core

from jhooks._hooks.state.positions import StatePlace, locate_p, two_layouts
from jhooks._jax import compat
from jhooks._jax.effects.axes import values_and_indices
from jhooks._jax.programs import operations
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, WhileOp
from jhooks._jax.types import Program


class _Provenance(enum.IntEnum):
    """Where a value in a scan's body comes from. Of several sources, the highest counts."""

    CONSTANT = 0
    SCANNED = 1
    CARRIED = 2  # As the parameters are in a scan over training steps.


_ONE_FOR_ONE = ("optimization_barrier", "device_put")


def stacked_places(scan: ScanOp) -> set[StatePlace]:
    body, _ = compat.open_jaxpr(scan.body)
    consts, carry, scanned = scan.split(body.invars)
    sources = [_Provenance.CONSTANT] * len(consts)
    passed_on = _passed_on(body)
    for i, var in enumerate(carry):
        if passed_on[i] is var:  # NNX carries a whole module, though its parameters never change.
            sources.append(_Provenance.CONSTANT)
        elif _is_counter(body, var, body.outvars[i]):  # As in `fori_loop`, for `stack[i]`.
            sources.append(_Provenance.SCANNED)
        else:
            sources.append(_Provenance.CARRIED)
    sources += [_Provenance.SCANNED] * len(scanned)
    flow = _Flow()
    flow.through_program(body, sources)

    stacked = {place for (place, _), is_stacked in flow.is_stacked.items() if is_stacked}
    for (place, _), is_stacked in flow.is_stacked.items():
        if place in stacked and not is_stacked:
            raise two_layouts(place.who, "both with a scan's axis of layers and without")
    return stacked


def _passed_on(jaxpr: core.Jaxpr) -> list[Any]:
    """For each output, the input that it is, or else a variable that the program computes."""
    same: dict[Any, Any] = {}

    def resolve(atom: Any) -> Any:
        return atom if isinstance(atom, core.Literal) else same.get(atom, atom)

    for eqn in jaxpr.eqns:
        operation = operations.of(eqn)
        if isinstance(operation, CallOp):
            inner, _ = compat.open_jaxpr(operation.body)
            operands = dict(zip(inner.invars, eqn.invars, strict=True))
            for var, source in zip(eqn.outvars, _passed_on(inner), strict=True):
                if not isinstance(source, core.Literal) and source in operands:
                    same[var] = resolve(operands[source])
    return list(map(resolve, jaxpr.outvars))


def _is_counter(body: core.Jaxpr, old: core.Var, new: Any) -> bool:
    """Whether the carry `old` is an integer to which each iteration adds a fixed number."""
    additions = (eqn for eqn in body.eqns if eqn.primitive.name == "add" and eqn.outvars[0] is new)
    is_stepped = any(
        eqn.invars[0] is old and isinstance(eqn.invars[1], core.Literal) for eqn in additions
    )
    return is_stepped and jnp.issubdtype(cast(Any, old.aval).dtype, jnp.integer)


class _Flow:
    """Follows sources from the inputs of a program to its outputs, and notes each `locate`."""

    def __init__(self) -> None:
        # JAX may use one trace in several calls, so a `locate` is known by the calls around it too.
        self.is_stacked: dict[tuple[StatePlace, tuple[core.JaxprEqn, ...]], bool] = {}
        self._around: tuple[core.JaxprEqn, ...] = ()

    def through_program(self, program: Program, inputs: Sequence[_Provenance]) -> list[_Provenance]:
        jaxpr, _ = compat.open_jaxpr(program)
        sources = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> _Provenance:
            if isinstance(var, core.Literal):
                return _Provenance.CONSTANT
            return sources.get(var, _Provenance.CONSTANT)

        around = self._around
        for eqn in jaxpr.eqns:
            self._around = (eqn, *around)
            outputs = self._through_equation(eqn, list(map(read, eqn.invars)))
            sources.update(zip(eqn.outvars, outputs, strict=True))
        self._around = around
        return list(map(read, jaxpr.outvars))

    def _through_equation(self, eqn: core.JaxprEqn, inputs: list[_Provenance]) -> list[_Provenance]:
        if eqn.primitive is locate_p:
            parameters, _ = values_and_indices(inputs, eqn.params["axes"])
            self.is_stacked[eqn.params["place"], self._around] = _Provenance.SCANNED in parameters
        if eqn.primitive.name in _ONE_FOR_ONE:
            return inputs

        # NNX's transforms pass a module's parameters in and out, beside its activations. So each
        # output of a nested program has to be followed on its own.
        match operation := operations.of(eqn):
            case ScanOp():
                consts, carry, _ = operation.split(inputs)
                return self._through_loop(operation.body, inputs, len(consts), len(carry))
            case WhileOp():
                _, consts, carry = operation.split(inputs)
                return self._through_loop(operation.body, consts + carry, len(consts), len(carry))
            case CondOp():
                branches = [self.through_program(x, inputs[1:]) for x in operation.branches]
                return [max(sources) for sources in zip(*branches, strict=True)]
            case CallOp():
                return self.through_program(operation.body, inputs)
        return [max(inputs, default=_Provenance.CONSTANT)] * len(eqn.outvars)

    def _through_loop(
        self, body: Program, inputs: list[_Provenance], num_consts: int, num_carry: int
    ) -> list[_Provenance]:
        """Runs through the body until the sources of its carry no longer change."""
        inputs = list(inputs)
        carry = slice(num_consts, num_consts + num_carry)
        while True:
            outputs = self.through_program(body, inputs)
            joined = list(map(max, inputs[carry], outputs))
            if joined == inputs[carry]:
                return joined + outputs[num_carry:]
            inputs[carry] = joined
