"""Checks a parameter's gradient where JAX adds up its shares, or casts it to a narrower type.

A probe sees the share of one read. The sum over a loop, or over two runs of the model, is made
outside any module, and may overflow though no share does. So it is found in the finished program.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax.programs import interpreter, jaxprs, lineage, rewrite
from jhooks._jax.programs.jaxprs import Path
from jhooks._jax.programs.lineage import Flow, Lineage
from jhooks._jax.types import Program
from jhooks._tools.nonfinite.probes import Probe, probe_p

# What these make of a gradient is still that gradient.
_KEEPING = ("add_any", "convert_element_type", "transpose", "reshape", "squeeze", "pad", "rev")


def _may_overflow(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name != "convert_element_type":
        return eqn.primitive.name == "add_any"
    old = cast(Any, eqn.invars[0].aval).dtype
    new = eqn.params["new_dtype"]
    are_floats = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in (old, new))
    return are_floats and jnp.finfo(new).maxexp < jnp.finfo(old).maxexp


class _Shares(Flow):
    """Follows the gradients that leave the probes of parameters. Each probe has a bit.

    Attributes:
        to_check: For each operation in which one may overflow, the latest probe of each tool.
    """

    def __init__(self) -> None:
        super().__init__()
        self.to_check: dict[Path, list[Probe]] = {}
        self._numbers: dict[Probe, int] = {}

    def through_operation(self, eqn: core.JaxprEqn, inputs: list[Lineage]) -> list[Lineage]:
        shares = lineage.union(x.values for x in inputs)
        if eqn.primitive is probe_p:
            probe = eqn.params["probe"]
            if probe.tool_of_parameter is not None and probe.is_exit:
                shares |= 1 << self._numbers.setdefault(probe, len(self._numbers))
            return [Lineage(shares)]
        if eqn.primitive.name in lineage.ONE_FOR_ONE:
            return inputs
        if not shares or eqn.primitive.name not in _KEEPING:
            return [Lineage()] * len(eqn.outvars)

        is_by_jax = any(map(interpreter.is_backward, self.path))
        if is_by_jax and _may_overflow(eqn) and all(map(rewrite.can_enter, self.path[1:])):
            probes = list(self._numbers)
            own = [probes[number] for number in lineage.numbers_in(shares)]
            self.to_check[self.path] = list({x.tool_of_parameter: x for x in own}.values())
        return [Lineage(shares)]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _SumChecker(rewrite.Visitor):
    to_check: Mapping[Path, Sequence[Probe]]
    wanted: frozenset[Path]
    around: Path = ()

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return (eqn, *self.around) in self.wanted

    def enter(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        inside = dataclasses.replace(self, around=(eqn, *self.around))
        return rewrite.Visitor.enter(inside, eqn, args)

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        (result,) = interpreter.bind(eqn, *args)
        # What was bad before may have come from the loss, as by a penalty on the parameter.
        were_finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, args))
        new = jnp.where(were_finite, result, jnp.zeros_like(result))
        for probe in self.to_check[eqn, *self.around]:
            probe.show(new, probe, False)
        return [result]


def with_checks(program: Program) -> Program:
    if not jaxprs.has_any(program, {probe_p}):
        return program
    shares = _Shares()
    shares.through_program(program, [Lineage()] * len(program.in_avals))
    if not shares.to_check:
        return program
    wanted = frozenset(path[i:] for path in shares.to_check for i in range(len(path)))
    return rewrite.rewritten(program, _SumChecker(shares.to_check, wanted))
