"""Finds the sites for which a scan is one over layers: those whose parameters it slices."""

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jhooks._jax import compat, emit, rewrite
from jhooks._jax.positions import Place, locate_p
from jhooks._jax.types import Program


class _Source(enum.IntEnum):
    """Where a value in a scan's body comes from. Of several sources, the highest counts."""

    CONSTANT = 0
    SCANNED = 1
    CARRIED = 2  # As the parameters are in a scan over training steps.


_INDEXING = ("dynamic_slice", "gather")
_ONE_FOR_ONE = ("optimization_barrier", "device_put")


def stacked_places(scan: core.JaxprEqn) -> set[Place]:
    num_consts, num_carry = compat.scan_counts(scan.params)
    num_scanned = len(scan.invars) - num_consts - num_carry
    sources = [_Source.CONSTANT] * num_consts
    sources += [_Source.CARRIED] * num_carry
    sources += [_Source.SCANNED] * num_scanned
    flow = _Flow()
    flow.through_program(scan.params["jaxpr"], sources)
    return {place for place, is_stacked in flow.is_stacked.items() if is_stacked}


class _Flow:
    """Follows sources from the inputs of a program to its outputs, and notes each `locate`."""

    def __init__(self) -> None:
        self.is_stacked: dict[Place, bool] = {}

    def through_program(self, program: Program, inputs: Sequence[_Source]) -> list[_Source]:
        jaxpr, _ = compat.open_jaxpr(program)
        sources = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> _Source:
            if isinstance(var, core.Literal):
                return _Source.CONSTANT
            return sources.get(var, _Source.CONSTANT)

        for eqn in jaxpr.eqns:
            outputs = self._through_equation(eqn, list(map(read, eqn.invars)))
            sources.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _through_equation(self, eqn: core.JaxprEqn, inputs: list[_Source]) -> list[_Source]:
        name = eqn.primitive.name
        params = eqn.params
        highest = max(inputs, default=_Source.CONSTANT)
        if eqn.primitive is locate_p:
            parameters, _ = emit.values_and_indices(inputs, params["axes"])
            self.is_stacked[params["place"]] = _Source.SCANNED in parameters
        elif name in _INDEXING and inputs[0] is not _Source.CARRIED:
            # `stack[i]` is a layer, even if the counter is carried, as that of `fori_loop` is.
            highest = min(highest, _Source.SCANNED)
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
        return [highest] * len(eqn.outvars)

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
