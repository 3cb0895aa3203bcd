"""Finds the sites for which a scan is one over layers: those whose parameters it slices."""

import enum
from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax.extend import core

from jhooks._hooks.state.positions import Place, locate_p, two_layouts
from jhooks._jax import compat
from jhooks._jax.effects import emit
from jhooks._jax.programs import rewrite
from jhooks._jax.types import Program


class _Source(enum.IntEnum):
    """Where a value in a scan's body comes from. Of several sources, the highest counts."""

    CONSTANT = 0
    SCANNED = 1
    CARRIED = 2  # As the parameters are in a scan over training steps.


_ONE_FOR_ONE = ("optimization_barrier", "device_put")


def stacked_places(scan: core.JaxprEqn) -> set[Place]:
    body, _ = compat.open_jaxpr(scan.params["jaxpr"])
    num_consts, num_carry = compat.scan_counts(scan.params)
    sources = [_Source.CONSTANT] * num_consts
    passed_on = _passed_on(body)
    for i, var in enumerate(body.invars[num_consts : num_consts + num_carry]):
        if passed_on[i] is var:  # NNX carries a whole module, though its parameters never change.
            sources.append(_Source.CONSTANT)
        elif _is_counter(body, var, body.outvars[i]):  # As in `fori_loop`, for `stack[i]`.
            sources.append(_Source.SCANNED)
        else:
            sources.append(_Source.CARRIED)
    sources += [_Source.SCANNED] * (len(body.invars) - len(sources))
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
        if eqn.primitive.name in rewrite.CALLS:
            inner, _ = compat.open_jaxpr(rewrite.called(eqn))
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
        self.is_stacked: dict[tuple[Place, tuple[core.JaxprEqn, ...]], bool] = {}
        self._around: tuple[core.JaxprEqn, ...] = ()

    def through_program(self, program: Program, inputs: Sequence[_Source]) -> list[_Source]:
        jaxpr, _ = compat.open_jaxpr(program)
        sources = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> _Source:
            if isinstance(var, core.Literal):
                return _Source.CONSTANT
            return sources.get(var, _Source.CONSTANT)

        around = self._around
        for eqn in jaxpr.eqns:
            self._around = (eqn, *around)
            outputs = self._through_equation(eqn, list(map(read, eqn.invars)))
            sources.update(zip(eqn.outvars, outputs, strict=True))
        self._around = around
        return list(map(read, jaxpr.outvars))

    def _through_equation(self, eqn: core.JaxprEqn, inputs: list[_Source]) -> list[_Source]:
        name = eqn.primitive.name
        params = eqn.params
        if eqn.primitive is locate_p:
            parameters, _ = emit.values_and_indices(inputs, params["axes"])
            self.is_stacked[params["place"], self._around] = _Source.SCANNED in parameters
        elif name in _ONE_FOR_ONE:
            return inputs
        # NNX's transforms pass a module's parameters in and out, beside its activations. So each
        # output of a nested program has to be followed on its own.
        elif name == "scan":
            num_consts, num_carry = compat.scan_counts(params)
            return self._through_loop(params["jaxpr"], inputs, num_consts, num_carry)
        elif name == "while":
            _, consts, carry = rewrite.while_operands(params, inputs)
            return self._through_loop(params["body_jaxpr"], consts + carry, len(consts), len(carry))
        elif name == "cond":
            branches = [self.through_program(branch, inputs[1:]) for branch in params["branches"]]
            return [max(sources) for sources in zip(*branches, strict=True)]
        elif name in rewrite.CALLS:
            return self.through_program(rewrite.called(eqn), inputs)
        return [max(inputs, default=_Source.CONSTANT)] * len(eqn.outvars)

    def _through_loop(
        self, body: Program, inputs: list[_Source], num_consts: int, num_carry: int
    ) -> list[_Source]:
        """Runs through the body until the sources of its carry no longer change."""
        inputs = list(inputs)
        carry = slice(num_consts, num_consts + num_carry)
        while True:
            outputs = self.through_program(body, inputs)
            joined = list(map(max, inputs[carry], outputs))
            if joined == inputs[carry]:
                return joined + outputs[num_carry:]
            inputs[carry] = joined
