"""Makes sure that every device of a `shard_map` computes the same new state.

JAX's types would tell, but not under `check_vma=False`, which `pmap` uses, and not of a branch that
only some devices take. So this follows along which mesh axes each value may differ.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core

from jhooks._hooks.state.folds import fold_p
from jhooks._hooks.state.positions import differs_between_devices, locate_p
from jhooks._jax import compat
from jhooks._jax.programs import operations
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program

_Axes: TypeAlias = frozenset[Any]

_SAME: _Axes = frozenset()
_AGREEING = ("psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant")
_SCATTERING = ("axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "reduce_scatter")


def check(eqn: core.JaxprEqn) -> None:
    """Raises if the states that are updated in `eqn`, a `shard_map`, may come to differ."""
    _through_equation(eqn, [_SAME] * len(eqn.invars), control=_SAME)


def _union(sets: Iterable[_Axes]) -> _Axes:
    return _SAME.union(*sets)


def _names(axes: Any) -> _Axes:
    """Those in a `PartitionSpec`, or in the parameter of a collective."""
    return frozenset(jax.tree.leaves(tuple(axes) if isinstance(axes, jax.P) else axes))


def _through_program(program: Program, inputs: Sequence[_Axes], control: _Axes) -> list[_Axes]:
    """`control` has the axes along which devices may differ in whether, or how often, this runs."""
    jaxpr, _ = compat.open_jaxpr(program)
    known: dict[Any, _Axes] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Axes:
        return _SAME if isinstance(atom, core.Literal) else known.get(atom, _SAME)

    for eqn in jaxpr.eqns:
        outputs = _through_equation(eqn, list(map(read, eqn.invars)), control)
        known.update(zip(eqn.outvars, outputs, strict=True))
        for var in eqn.invars if eqn.effects else ():
            # Any operand may have been written to a ref.
            if isinstance(var.aval, jax.ref.AbstractRef):
                known[var] = control.union(*map(read, eqn.invars))
    return list(map(read, jaxpr.outvars))


def _through_equation(eqn: core.JaxprEqn, inputs: list[_Axes], control: _Axes) -> list[_Axes]:
    match operation := operations.of(eqn):
        case ShardMapOp():
            pairs = zip(inputs, operation.in_specs, strict=True)
            outputs = _through_program(operation.body, [x | _names(s) for x, s in pairs], control)
            return [x - set(operation.axes) for x in outputs]
        case CallOp():
            return _through_program(operation.body, inputs, control)
        case CondOp():
            index, *operands = inputs
            branches = [_through_program(x, operands, control | index) for x in operation.branches]
            return [index | _union(choices) for choices in zip(*branches, strict=True)]
        case ScanOp() | WhileOp():
            return _through_loop(operation, inputs, control)

    axes = _union(inputs)
    if eqn.primitive is fold_p:
        update = eqn.params["fold"].update
        values = inputs[1 : eqn.params["fold"].operand_count]
        new = _through_program(update, [*[_SAME] * len(update.outvars), *values], control)
        if control | _union(new):
            raise differs_between_devices(eqn.params["place"].who, control | _union(new))
    if eqn.primitive in (fold_p, locate_p):
        axes = _SAME
    elif eqn.primitive.name in _SCATTERING:
        axes |= _names(eqn.params["axis_name"])
    elif eqn.primitive.name in _AGREEING and not eqn.params.get("axis_index_groups"):
        axes -= _names(eqn.params.get("axes", eqn.params.get("axis_name")))
    return [axes] * len(eqn.outvars)


def _through_loop(loop: ScanOp | WhileOp, inputs: list[_Axes], control: _Axes) -> list[_Axes]:
    """Runs through the body until the axes of its carry no longer grow."""
    if isinstance(loop, ScanOp):
        consts, carry, scanned = loop.split(inputs)
    else:
        of_condition, consts, carry = loop.split(inputs)
        scanned = []
    while True:
        count = _SAME
        if isinstance(loop, WhileOp):
            (count,) = _through_program(loop.condition, [*of_condition, *carry], control)
        outputs = _through_program(loop.body, [*consts, *carry, *scanned], control | count)
        grown = [old | new | count for old, new in zip(carry, outputs, strict=False)]
        if grown == carry:
            return carry + outputs[len(carry) :]
        carry = grown
