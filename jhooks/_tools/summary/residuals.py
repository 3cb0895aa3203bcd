"""Finds the arrays that each site keeps for a backward pass: those that its part of that reads."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jhooks._jax import compat
from jhooks._jax.programs import operations
from jhooks._jax.programs.operations import CallOp, CondOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program
from jhooks._tools.capture.scopes import Whereabouts
from jhooks._tools.summary.attribution import Account, Attribution, name_of


@dataclasses.dataclass(eq=False)
class _Buffer:
    """One array, whatever variables stand for it in nested programs.

    Attributes:
        bytes: 0 for an argument or a constant, which takes no memory by being kept.
        backward_pass: The one that has made it, if any.
        is_primal: Whether a site or a differentiated function makes or reads it.
            The gradient that a user gives a pullback is not.
    """

    bytes: int
    backward_pass: int | None = None
    is_primal: bool = False


class _Zeros(NamedTuple):
    shape: tuple[int, ...]
    accounts: set[Account]


def saved_bytes(whole: Program, used: Program, attribution: Attribution) -> dict[Account, int]:
    """`used` is the `whole` program without its dead code."""
    finder = _ResidualFinder(used, attribution)
    kept = finder.kept
    # The derivative of a `where` or a ReLU keeps an array of zeros, which its transpose ignores.
    unread = _ResidualFinder(whole, attribution).unread_zeros if finder.selected_shapes else {}
    for zeros, made in unread.items():
        for account in made.accounts:
            if made.shape in finder.selected_shapes[account]:
                kept[account].add(zeros)
    return {account: sum(x.bytes for x in buffers) for account, buffers in kept.items()}


def _makes_zeros(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is not primitives.broadcast_in_dim_p:
        return False
    return isinstance(eqn.invars[0], core.Literal) and not np.any(eqn.invars[0].val)


def _shape(eqn: core.JaxprEqn) -> tuple[int, ...]:
    result: Any = eqn.outvars[0].aval
    return result.shape


def bytes_of(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


class _ResidualFinder:
    """Follows the arrays of one program.

    Attributes:
        kept: What the backward pass of each account reads.
        selected_shapes: Those among which it selects.
        unread_zeros: The arrays of zeros that the forward pass makes, and that nothing reads.
    """

    def __init__(self, program: Program, attribution: Attribution) -> None:
        self.kept = collections.defaultdict[Account, set[_Buffer]](set)
        self.unread_zeros: dict[_Buffer, _Zeros] = {}
        self.selected_shapes = collections.defaultdict[Account, set[Any]](set)
        self._attribution = attribution
        jaxpr, _ = compat.open_jaxpr(program)
        self._through(jaxpr, [_Buffer(0) for _ in jaxpr.invars], name="", shards=1)

    def _through(
        self, program: Program, inputs: Sequence[_Buffer], name: str, shards: int
    ) -> list[_Buffer]:
        jaxpr, _ = compat.open_jaxpr(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Buffer:
            return known[atom] if isinstance(atom, core.Var) and atom in known else _Buffer(0)

        for eqn in jaxpr.eqns:
            outputs = self._outputs(eqn, list(map(read, eqn.invars)), name_of(eqn, name), shards)
            known.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _outputs(
        self, eqn: core.JaxprEqn, inputs: list[_Buffer], name: str, shards: int
    ) -> list[_Buffer]:
        where = Whereabouts.of(name)
        is_primal = where.is_differentiated or bool(where.scopes)
        new = [
            _Buffer(shards * bytes_of(var.aval), where.backward_pass, is_primal)
            for var in eqn.outvars
        ]
        match operation := operations.of(eqn):
            case CallOp():
                return self._through(operation.body, inputs, name, shards)
            case ShardMapOp():
                return self._through(operation.body, inputs, name, shards * operation.size)
            case ScanOp():
                consts, carry, stacks = operation.split(inputs)
                for x in consts:  # What JAX has hoisted out of the scan has lost its names.
                    x.is_primal |= where.is_differentiated
                if not where.is_differentiated:
                    # Any gradient is taken inside one iteration, as for a microbatch.
                    stacks = [_Buffer(x.bytes // max(operation.length, 1)) for x in stacks]
                results = self._through(operation.body, [*consts, *carry, *stacks], name, shards)
                return _unless_handed_on(results[: len(carry)], carry, new)
            case WhileOp():
                _, consts, carry = operation.split(inputs)
                results = self._through(operation.body, [*consts, *carry], name, shards)
                return _unless_handed_on(results, carry, new)
            case CondOp():
                self._note_reads(inputs[:1], where)
                for branch in operation.branches:
                    self._through(branch, inputs[1:], name, shards)
                return new
        self._note_reads(inputs, where)
        if eqn.primitive.name == "stop_gradient":  # A frozen parameter is still an argument.
            return inputs
        if eqn.primitive is primitives.select_n_p and where.is_backward:
            for account in self._attribution.accounts(where):
                self.selected_shapes[account].add(_shape(eqn))
        if _makes_zeros(eqn) and not where.is_backward:
            self.unread_zeros[new[0]] = _Zeros(_shape(eqn), self._attribution.accounts(where))
        return new

    def _note_reads(self, inputs: Sequence[_Buffer], where: Whereabouts) -> None:
        for x in inputs:
            self.unread_zeros.pop(x, None)
        if not where.is_backward:
            for x in inputs:
                x.is_primal |= where.is_differentiated
            return
        kept = [x for x in inputs if x.is_primal and x.backward_pass != where.backward_pass]
        for account in self._attribution.accounts(where):
            self.kept[account].update(kept)


def _unless_handed_on(
    results: Sequence[_Buffer], carry: Sequence[_Buffer], new: list[_Buffer]
) -> list[_Buffer]:
    """The `new` outputs of a loop, but for that part of its carry which it leaves as it is."""
    same = {i for i, (result, x) in enumerate(zip(results, carry, strict=True)) if result is x}
    return [carry[i] if i in same else x for i, x in enumerate(new)]
