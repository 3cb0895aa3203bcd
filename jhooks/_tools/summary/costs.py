"""Counts the arithmetic that a program does between pairs of its emits.

XLA's cost analysis is asked about one operation at a time, since for a whole program it counts the
body of a loop once. Products have formulas here: XLA leaves out the padding of a convolution, which
PyTorch and published figures count, and on a CPU it makes a ragged product dense.
"""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax import compat, meshes
from jhooks._jax.effects.emit import emit_p, note_of
from jhooks._jax.programs import jaxprs, operations, slices
from jhooks._jax.programs.interpreter import bind
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program

# These move or label arrays, and cannot be lowered away from their mesh.
_PLACEMENTS = frozenset(
    {"sharding_constraint", "reshard", "device_put", "mesh_cast", "pvary", "layout_constraint"}
)


class Cost(NamedTuple):
    flops: int = 0
    equations: int = 0


class Span(NamedTuple):
    """What lies between two emits, with all the iterations of the scans around them."""

    cost: Cost
    around: tuple[Hashable, ...]  # The keys of the spans that it lies in, outermost first.


class SpanEdge(NamedTuple):
    """What an emit stands for: the start or the end of the span with that key."""

    key: Hashable
    is_start: bool


class Costs:
    """The costs in one program. `mark_of` is given the note of each emit.

    Attributes:
        total: The cost of all that lies in some span.
        spans: For each key, its spans in the order of the program.
        uncounted: The operations inside a span whose cost is not known.
        has_while_loop: Whether a span has or lies in one, of which one iteration is counted.
    """

    def __init__(self, program: Program, mark_of: Callable[[Any], SpanEdge | None]) -> None:
        self.spans = collections.defaultdict[Hashable, list[Span]](list)
        self.uncounted: set[str] = set()
        self.has_while_loop = False
        self._mark_of = mark_of
        self.total = Cost()
        self._open: dict[Hashable, Cost] = {}  # The total at the start of each span in progress.
        self._by_xla: dict[Hashable, int | None] = {}
        self._add_program(program, times=1)

    def _add_program(self, program: Program, times: int) -> None:
        jaxpr, _ = compat.open_jaxpr(program)
        # XLA would drop what is unused, such as the initialisers that `ToLinen` runs at each call.
        for eqn in slices.needed_for(jaxpr.eqns, jaxpr.outvars, with_effects=True):
            self._add_equation(eqn, times)

    def _add_equation(self, eqn: core.JaxprEqn, times: int) -> None:
        match operation := operations.of(eqn):
            case CallOp():
                self._add_program(operation.body, times)
            case ScanOp():
                self._add_program(operation.body, times * operation.length)
            case ShardMapOp():
                self._add_program(operation.body, times * operation.size)
            case WhileOp():
                self._add_while_loop(operation.condition, operation.body, times)
            case CondOp():
                self._add_dearest(operation.branches, times)
            case _ if (solver := operations.solver_of(eqn)) is not None:
                self._add_program(solver, times)
            case _ if eqn.primitive is emit_p:
                self._note(self._mark_of(note_of(eqn)))
            case _ if self._open and not eqn.primitive.name.startswith("jhooks_"):
                flops = self.total.flops + times * self._flops(eqn)
                self.total = Cost(flops, self.total.equations + 1)

    def _add_while_loop(self, condition: Program, body: Program, times: int) -> None:
        before = self.total
        self._add_program(condition, times)
        self._add_program(body, times)
        self.has_while_loop |= self.total != before

    def _add_dearest(self, branches: tuple[Program, ...], times: int) -> None:
        before = self.total
        totals = []
        for branch in branches:
            self.total = before
            self._add_program(branch, times)
            totals.append(self.total)
        self.total = max(totals)

    def _note(self, mark: SpanEdge | None) -> None:
        if mark is None:
            return
        if mark.is_start:
            self._open[mark.key] = self.total
            return
        start = self._open.get(mark.key, self.total)
        # A call that raised, and whose caller went on, has no end of its own.
        while mark.key in self._open:
            self._open.popitem()
        cost = Cost(self.total.flops - start.flops, self.total.equations - start.equations)
        self.spans[mark.key].append(Span(cost, around=tuple(self._open)))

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


def _convolution(eqn: core.JaxprEqn) -> int:
    """The whole kernel is applied at each position of the output, or if transposed of the input."""
    numbers = eqn.params["dimension_numbers"]
    is_transposed = _is_transposed(eqn)
    shape = _shape(eqn.invars[0] if is_transposed else eqn.outvars[0])
    _, features, *_ = numbers.lhs_spec if is_transposed else numbers.out_spec
    positions = [size for i, size in enumerate(shape) if i != features]
    return 2 * math.prod(positions) * math.prod(_shape(eqn.invars[1]))


_FORMULAS = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
}
