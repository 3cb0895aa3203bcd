"""Makes one list of equations from a program and the calls nested in it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._core.gradients import taps
from jhooks._jax import compat
from jhooks._jax.programs import operations
from jhooks._jax.programs.operations import CallOp
from jhooks._jax.types import Program
from jhooks._tools.eager import pauses


class Flat:
    """Equations over new variables. It is for a program that no transform will see again.

    So a `jit`, a `remat` or a custom derivative is only a call, and a tap is the identity. So is a
    pause that is not to be cut at.

    Attributes:
        constants: The value of each variable that stands for a constant.
    """

    def __init__(self, is_cut: Callable[[core.JaxprEqn], bool]) -> None:
        self.eqns: list[core.JaxprEqn] = []
        self.constants: dict[core.Var, Any] = {}
        self._is_cut = is_cut

    def constant(self, value: Any, aval: Any) -> core.Var:
        var = core.Var(aval)
        self.constants[var] = value
        return var

    def variable(self, atom: Any) -> core.Var:
        """A variable in place of a literal."""
        if isinstance(atom, core.Literal):
            return self.constant(atom.val, atom.aval)
        return atom

    def add(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """Adds the equations of `program`, applied to `inputs`, and returns its outputs."""
        jaxpr, consts = compat.open_jaxpr(program)
        renamed = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            renamed[var] = self.constant(value, var.aval)

        def read(atom: Any) -> Any:
            return atom if isinstance(atom, core.Literal) else renamed[atom]

        for eqn in jaxpr.eqns:
            outputs = self._add_equation(eqn, list(map(read, eqn.invars)))
            renamed.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def add_function(self, fn: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
        return self.add(jax.make_jaxpr(fn)(*(atom.aval for atom in inputs)), inputs)

    def _add_equation(self, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        operation = operations.of(eqn)
        if isinstance(operation, CallOp):
            return self.add(operation.body, inputs)
        if taps.is_identity(eqn):
            return eqn.params["tap"](*inputs)
        if pauses.site_of(eqn) and not self._is_cut(eqn):
            ticket = None
            if eqn.primitive is pauses.pause_p:
                ticket = self.constant(pauses.no_ticket(eqn.params["pause"]), eqn.outvars[0].aval)
            return pauses.passing(eqn, inputs, ticket)
        outputs = [core.Var(var.aval) for var in eqn.outvars]
        self.eqns.append(eqn.replace(invars=inputs, outvars=outputs))
        return outputs
