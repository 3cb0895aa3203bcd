"""Counts the arithmetic that a program does for each site.

XLA's cost analysis is asked about one operation at a time, since for a whole program it counts the
body of a loop once. Products have formulas here: XLA leaves out the padding of a convolution, which
PyTorch and published figures count, and on a CPU it makes a ragged product dense.
"""

import math
from collections.abc import Hashable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax import compat, meshes
from jhooks._jax.programs import jaxprs, operations
from jhooks._jax.programs.interpreter import bind
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program
from jhooks._tools.capture.scopes import Whereabouts
from jhooks._tools.summary.attribution import Account, Attribution, name_of

# These move or label arrays, and cannot be lowered away from their mesh.
_PLACEMENTS = frozenset(
    {"sharding_constraint", "reshard", "device_put", "mesh_cast", "pvary", "layout_constraint"}
)


_Measure: TypeAlias = Literal["flops", "backward_flops", "equations"]
_Amounts: TypeAlias = dict[tuple[_Measure, Account], int]


class Costs:
    """The costs in one program, with all the iterations of its scans.

    Attributes:
        uncounted: The operations inside a site whose cost is not known.
        has_while_loop: Whether a site has or lies in one, of which one iteration is counted.
    """

    def __init__(self, program: Program, attribution: Attribution) -> None:
        self.uncounted: set[str] = set()
        self.has_while_loop = False
        self._attribution = attribution
        self._amounts: _Amounts = {}
        self._by_xla: dict[Hashable, int | None] = {}
        self._convolutions: dict[Hashable, int] = {}
        self._add_program(program, name="", times=1)

    def of(self, measure: _Measure) -> dict[Account, int]:
        return {account: x for (own, account), x in self._amounts.items() if own == measure}

    def _add_program(self, program: Program, name: str, times: int) -> None:
        jaxpr, _ = compat.open_jaxpr(program)
        for eqn in jaxpr.eqns:
            self._add_equation(eqn, name_of(eqn, name), times)

    def _add_equation(self, eqn: core.JaxprEqn, name: str, times: int) -> None:
        match operation := operations.of(eqn):
            case CallOp():
                self._add_program(operation.body, name, times)
            case ScanOp():
                self._add_program(operation.body, name, times * operation.length)
            case ShardMapOp():
                self._add_program(operation.body, name, times * operation.size)
            case WhileOp():
                before = dict(self._amounts)
                self._add_program(operation.condition, name, times)
                self._add_program(operation.body, name, times)
                self.has_while_loop |= self._amounts != before
            case CondOp():
                self._add_dearest(operation.branches, name, times)
            case _ if (solver := operations.solver_of(eqn)) is not None:
                self._add_program(solver, name, times)
            case _ if not eqn.primitive.name.startswith("jhooks_"):
                self._add_operation(eqn, Whereabouts.of(name), times)

    def _add_dearest(self, branches: tuple[Program, ...], name: str, times: int) -> None:
        """Each site is charged for the branch that costs it most."""
        before = self._amounts
        dearest = dict(before)
        for branch in branches:
            self._amounts = dict(before)
            self._add_program(branch, name, times)
            for key, amount in self._amounts.items():
                dearest[key] = jax.core.max_dim(dearest.get(key, 0), amount)
        self._amounts = dearest

    def _add_operation(self, eqn: core.JaxprEqn, where: Whereabouts, times: int) -> None:
        accounts = self._attribution.accounts(where)
        # JAX books the sum of a value's gradients to whichever of its readers came first.
        if not accounts or (where.is_backward and eqn.primitive.name == "add_any"):
            return
        is_convolution = eqn.primitive.name == "conv_general_dilated"
        flops = self._convolution_flops(eqn, where) if is_convolution else self._flops(eqn)
        measure: _Measure = "backward_flops" if where.is_backward else "flops"
        for account in accounts:
            self._add(measure, account, times * flops)
            self._add("equations", account, 1)

    def _add(self, measure: _Measure, account: Account, amount: int) -> None:
        self._amounts[measure, account] = self._amounts.get((measure, account), 0) + amount

    def _convolution_flops(self, eqn: core.JaxprEqn, where: Whereabouts) -> int:
        """A gradient has as many multiplications for each pair of features as the convolution.

        Its own padding and strides would overcount. It is known by the extents of its three arrays.
        """
        numbers = eqn.params["dimension_numbers"]
        arrays = zip((*eqn.invars, *eqn.outvars), numbers, strict=True)
        extents = [[_shape(var)[axis] for axis in spec[2:]] for var, spec in arrays]
        key = where.scopes, tuple(sorted(map(str, extents)))
        if not (where.is_backward and key in self._convolutions):
            of_input, of_kernel, of_output = map(math.prod, extents)
            # The whole kernel is applied at each position of the output, or else of the input.
            self._convolutions[key] = of_kernel * (of_input if _is_transposed(eqn) else of_output)
        batch, features = (_shape(eqn.outvars[0])[axis] for axis in numbers.out_spec[:2])
        inputs_per_feature = _shape(eqn.invars[1])[numbers.rhs_spec[1]]
        return 2 * batch * features * inputs_per_feature * self._convolutions[key]

    def _flops(self, eqn: core.JaxprEqn) -> int:
        name = eqn.primitive.name
        if name in _FORMULAS:
            return _FORMULAS[name](eqn)
        if declared := eqn.params.get("cost_estimate"):  # That of a Pallas kernel.
            return declared.flops + declared.transcendentals
        if eqn.effects and any(jaxprs.inside(eqn.params)):
            self.uncounted.add(name)
        has_floats = any(_is_float(var.aval) for var in (*eqn.invars, *eqn.outvars))
        if eqn.effects or name in _PLACEMENTS or not has_floats:
            return 0
        types = tuple(jax.ShapeDtypeStruct(*_shape_and_dtype(var)) for var in eqn.invars)
        key = eqn.primitive, types, str(eqn.params)
        if key not in self._by_xla:
            self._by_xla[key] = _ask_xla(eqn, types)
        if self._by_xla[key] is None:
            self.uncounted.add(name)
        return self._by_xla[key] or 0


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def _shape_and_dtype(var: Any) -> tuple[tuple[int, ...], Any]:
    return var.aval.shape, var.aval.dtype


def _shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def _ask_xla(eqn: core.JaxprEqn, types: tuple[jax.ShapeDtypeStruct, ...]) -> int | None:
    """The operation is lowered for one CPU, so that every machine gets the same number."""
    unsharded = {k: None for k, value in eqn.params.items() if isinstance(value, jax.NamedSharding)}
    alone = jax.jit(lambda *args: bind(eqn, *args, **unsharded))
    try:
        with meshes.no_mesh(), jax.default_device(jax.devices("cpu")[0]):
            lowered = alone.lower(*types)
            analysis = lowered.cost_analysis()
    except Exception:  # A kernel for another device may raise anything.
        return None
    # XLA cannot see into a custom call, and counts only what lies around it.
    if analysis is None or "custom_call" in lowered.as_text():
        return None
    return int(analysis.get("flops", 0) + analysis.get("transcendentals", 0))


def _product(eqn: core.JaxprEqn, dimensions: Any, groups: tuple[int, ...] = ()) -> int:
    """Each entry on the left is multiplied, and added, once for each column on the right."""
    (_, contracted), (_, batch) = dimensions
    left, right = map(_shape, eqn.invars[:2])
    columns = [size for i, size in enumerate(right) if i not in (*contracted, *batch, *groups)]
    return 2 * math.prod(left) * math.prod(columns)


def _dot(eqn: core.JaxprEqn) -> int:
    return _product(eqn, eqn.params["dimension_numbers"])


def _ragged_dot(eqn: core.JaxprEqn) -> int:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    return _product(eqn, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)


def _is_transposed(eqn: core.JaxprEqn) -> bool:
    """With a stride of 1, only its source tells a transposed convolution from a padded one."""
    if max(eqn.params["lhs_dilation"], default=1) > 1:
        return True
    source: Any = eqn.source_info.traceback
    callers = [frame.function_name for frame in source.frames] if source else []
    if "conv_general_dilated" in callers:
        return "conv_transpose" in callers
    # JAX has given it the source of something else. Without padding of its own, a transposed
    # convolution is one that is padded by all but one entry of the kernel.
    _, _, *spatial = eqn.params["dimension_numbers"].rhs_spec
    sizes = [_shape(eqn.invars[1])[axis] for axis in spatial]
    full = [
        ((size - 1) * step,) * 2
        for size, step in zip(sizes, eqn.params["rhs_dilation"], strict=True)
    ]
    return list(eqn.params["padding"]) == full and max(eqn.params["window_strides"], default=1) == 1


_FORMULAS = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
}
