"""Runs a program as compiled pieces, with Python at the pauses between them.

A loop or `cond` that has pauses is prepared in both ways. It runs in Python if one of its sites is
of interest just then, and otherwise compiled, whole. But a short scan, such as one over layers,
always runs in Python, as its unrolled form would. To compile it twice would double the first call.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._jax import compat, meshes
from jhooks._jax.effects.axes import Loops
from jhooks._jax.programs import jaxprs, operations, slices
from jhooks._jax.programs.interpreter import bind
from jhooks._jax.programs.operations import CondOp, ScanOp, WhileOp
from jhooks._jax.programs.slices import Slice
from jhooks._jax.types import Program
from jhooks._tools.eager import pauses, pieces
from jhooks._tools.eager.flattening import Flat
from jhooks._tools.eager.pieces import Piece


class StopHandler(Protocol):
    """The Python that runs between the pieces."""

    def wants(self, sites: Set[Any]) -> bool:
        """Whether it has anything to do at one of `sites`."""

    def stop(self, eqn: core.JaxprEqn, operands: list[Any], loops: Loops) -> list[Any]:
        """The results of a pause, or of its derivative, at a site that it wants."""

    def refuse(self, sites: Set[Any], where: str) -> None:
        """Raises, because one of those sites is wanted but lies where Python cannot run."""


class _Deaf(StopHandler):
    def wants(self, sites: Set[Any]) -> bool:
        return False

    def stop(self, eqn: core.JaxprEqn, operands: list[Any], loops: Loops) -> list[Any]:
        raise AssertionError("It wants no site.")

    def refuse(self, sites: Set[Any], where: str) -> None:
        raise AssertionError("It wants no site.")


_Run = Callable[[list[Any], StopHandler, Loops], Sequence[Any]]


# Finds an array that is at hand during a whole run, given the inputs of the outermost program. It
# is None for one that is computed, or sliced from a stack.
_Origin = Callable[[Sequence[Any]], Any] | None


class _Instruction(NamedTuple):
    run: _Run
    inputs: Sequence[core.Var]
    outputs: Sequence[core.Var]
    last_uses: list[core.Var]  # The variables that no later step reads.


@dataclasses.dataclass
class Plan:
    """What all the schedules of one program share.

    Attributes:
        is_cut: Whether to stop at a pause or its derivative, rather than compile it.
        parameters: For each module that has been noted, the origin of each of its arrays.
        moving_parameters: The modules with a parameter that is differentiated.
        constants: The ids of the arrays that the schedules keep from one run to the next.
    """

    is_cut: Callable[[core.JaxprEqn], bool]
    parameters: dict[Any, list[_Origin]] = dataclasses.field(default_factory=dict)
    moving_parameters: set[Any] = dataclasses.field(default_factory=set)
    constants: set[int] = dataclasses.field(default_factory=set)

    def note_parameters(self, eqn: core.JaxprEqn, origins: list[_Origin]) -> None:
        module = eqn.params["module"]
        pairs = zip(origins, self.parameters.get(module, origins), strict=True)
        self.parameters[module] = [new if new is old else None for new, old in pairs]
        if eqn.params["is_moving"]:
            self.moving_parameters.add(module)

    def parameters_of(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        """Its arrays in a run on `inputs`, with None for each that is not at hand."""
        return [origin and origin(inputs) for origin in self.parameters.get(module, ())]

    def cut_sites(self, eqn: core.JaxprEqn) -> frozenset[Any]:
        inside = (inner for inner, _ in jaxprs.walk([eqn]) if pauses.site_of(inner))
        return frozenset(map(pauses.site_of, filter(self.is_cut, inside)))


class Schedule:
    """A program, as a list of steps.

    `origins` has those of the first inputs. The last inputs, of the types `scanned`, are given
    as whole stacks, and are followed by the index of a slice.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        origins: Sequence[_Origin],
        scanned: Sequence[Any] = (),
    ) -> None:
        self._plan = plan
        flat = Flat(plan.is_cut)
        jaxpr, _ = compat.open_jaxpr(program)
        whole = [core.Var(var.aval) for var in jaxpr.invars[: len(jaxpr.invars) - len(scanned)]]
        stacks = [core.Var(aval) for aval in scanned]
        index = core.Var(jax.typeof(np.int32(0)))
        self._inputs = [*whole, *stacks, index] if stacks else whole
        self._origins = dict(zip(whole, origins, strict=False))
        sliced = flat.add_function(_slices_at, [index, *stacks]) if stacks else []
        self._outputs = list(map(flat.variable, flat.add(program, [*whole, *sliced])))

        for var, value in flat.constants.items():
            self._origins[var] = functools.partial(_constant, value)
        eqns = []
        for eqn in flat.eqns:
            if eqn.primitive is pauses.parameters_p:
                plan.note_parameters(eqn, [self._origins.get(flat.variable(x)) for x in eqn.invars])
            else:
                eqns.append(eqn)
        stops = {eqn for eqn in eqns if _makes_ref(eqn) or plan.cut_sites(eqn)}
        # A forward derivative has no effect, but a later one may need the tangents that it sees.
        roots = [var for eqn in stops for var in eqn.outvars]
        eqns = slices.needed_for(eqns, [*self._outputs, *roots], with_effects=True)
        parts = pieces.divide(eqns, self._outputs, stops.__contains__)
        self._steps = self._make_steps(parts, flat)
        with meshes.no_mesh():
            self._constants = {var: _on_device(x, var.aval) for var, x in flat.constants.items()}
        plan.constants.update(map(id, self._constants.values()))

    @classmethod
    def of(cls, program: Program, plan: Plan) -> "Schedule":
        """The schedule of an outermost program."""
        return cls(program, plan, [operator.itemgetter(i) for i in range(len(program.in_avals))])

    @property
    def length(self) -> int:
        """How many steps Python takes to run it, if no site is wanted."""
        return sum(step.run.length if isinstance(step.run, _Nested) else 1 for step in self._steps)

    def _make_steps(self, parts: list[Any], flat: Flat) -> list[_Instruction]:
        """It goes backwards, so that it knows which results of each part are read later."""
        steps = []
        read_later = set(self._outputs)
        for part in reversed(parts):
            if isinstance(part, list):
                outputs = [var for eqn in part for var in eqn.outvars if var in read_later]
                piece = Slice.of(part, outputs)
                run: _Run = functools.partial(_run_piece, pieces.compiled(piece))
                inputs = piece.invars
            else:
                outputs = part.outvars
                inputs = list(map(flat.variable, part.invars))
                run = self._make_stop(part, inputs)
            last_uses = [var for var in {*inputs, *outputs} if var not in read_later]
            read_later.update(inputs)
            steps.append(_Instruction(run, inputs, outputs, last_uses))
        return steps[::-1]

    def _make_stop(self, eqn: core.JaxprEqn, inputs: list[core.Var]) -> _Run:
        if _makes_ref(eqn):
            return lambda operands, handler, loops: bind(eqn, *operands)
        if site := pauses.site_of(eqn):
            pause = eqn.params.get("pause")
            ticket = pause and pauses.no_ticket(pause)
            return functools.partial(_run_pause, eqn, frozenset([site]), ticket)
        origins = [self._origins.get(var) for var in inputs]
        match operation := operations.of(eqn):
            case ScanOp():
                return _NestedScan(eqn, self._plan, operation, origins)
            case WhileOp():
                return _NestedWhile(eqn, self._plan, operation, origins)
            case CondOp():
                return _NestedCond(eqn, self._plan, operation, origins)
        return _Nested(eqn, self._plan)

    def __call__(self, args: Sequence[Any], handler: StopHandler, loops: Loops) -> list[Any]:
        values = dict(self._constants)
        values.update(zip(self._inputs, args, strict=True))
        for run, inputs, outputs, last_uses in self._steps:
            # The operands and results get no local names, which would keep their buffers alive.
            values.update(
                zip(outputs, run([values[var] for var in inputs], handler, loops), strict=True)
            )
            for var in last_uses:
                del values[var]
        return [values[var] for var in self._outputs]


def _slices_at(index: jax.Array, *stacks: jax.Array) -> list[jax.Array]:
    options = {"keepdims": False, "allow_negative_indices": False}
    return [jax.lax.dynamic_index_in_dim(stack, index, 0, **options) for stack in stacks]


def _constant(value: Any, inputs: Sequence[Any]) -> jax.Array:
    return jnp.asarray(value)


def _on_device(constant: Any, aval: Any) -> Any:
    if isinstance(constant, jax.Array | jax.Ref) or aval.dtype == jax.dtypes.float0:
        return constant
    return meshes.copy(constant)


def _makes_ref(eqn: core.JaxprEqn) -> bool:
    """A compiled function can take a ref, but can neither return nor freeze one."""
    return eqn.primitive.name in ("new_ref", "empty_ref", "freeze", "free_ref")


def _run_piece(piece: Piece, operands: list[Any], handler: StopHandler, loops: Loops) -> Any:
    return piece(*operands)


def _run_pause(
    eqn: core.JaxprEqn,
    sites: Set[Any],
    ticket: Any,
    operands: list[Any],
    handler: StopHandler,
    loops: Loops,
) -> list[Any]:
    if handler.wants(sites):
        return handler.stop(eqn, operands, loops)
    return pauses.passing(eqn, operands, ticket)


class _Nested:
    """An operation with pauses in its programs. This base class can only run it whole."""

    length = 1  # How many steps Python takes to run it, if none of its sites is wanted.

    def __init__(self, eqn: core.JaxprEqn, plan: Plan) -> None:
        self.sites = plan.cut_sites(eqn)
        self._where = f"the JAX operation {operations.name_of(eqn.primitive, eqn.params)!r}"
        self._whole = Piece(functools.partial(bind, eqn))
        self._is_rehearsed = False
        self._can_rehearse = pauses.has_no_other_effect(eqn)

    def __call__(self, operands: list[Any], handler: StopHandler, loops: Loops) -> Sequence[Any]:
        if self.length > 1 or handler.wants(self.sites):
            return self.in_python(operands, handler, loops)
        if self._can_rehearse and not self._is_rehearsed:
            self.rehearse(operands)
            self._is_rehearsed = True
        return self._whole(*operands)

    def in_python(self, operands: list[Any], handler: StopHandler, loops: Loops) -> Sequence[Any]:
        handler.refuse(self.sites, self._where)
        return self._whole(*operands)

    def rehearse(self, operands: list[Any]) -> None:
        """Runs its pieces once and drops the results, so that a first hook compiles nothing."""


@Piece
def _stack(rows: list[list[Any]]) -> list[jax.Array]:
    return [jnp.stack(column) for column in zip(*rows, strict=True)]


_STEPS_OF_SHORT_SCAN = 5000  # That is about 150 layers of a transformer.


class _NestedScan(_Nested):
    def __init__(
        self, eqn: core.JaxprEqn, plan: Plan, scan: ScanOp, origins: list[_Origin]
    ) -> None:
        super().__init__(eqn, plan)
        self._scan = scan
        of_consts, _, _ = scan.split(origins)
        _, _, scanned = scan.split([var.aval for var in eqn.invars])
        self._body = Schedule(scan.body, plan, of_consts, scanned)
        unrolled = scan.length * self._body.length
        if unrolled <= _STEPS_OF_SHORT_SCAN:
            self.length = unrolled

    def _iterate(
        self, operands: list[Any], indices: Sequence[int], handler: StopHandler, loops: Loops
    ) -> tuple[list[Any], list[list[Any]]]:
        consts, carry, stacks = self._scan.split(operands)
        num_carry = len(carry)
        rows = []
        for index in indices:
            scanned = [*stacks, np.int32(index)] if stacks else []
            outs = self._body([*consts, *carry, *scanned], handler, [("scan", index), *loops])
            carry = outs[:num_carry]
            rows.append(outs[num_carry:])
        return carry, rows

    def _order(self) -> slice:
        return slice(None, None, -1 if self._scan.is_reversed else 1)

    def in_python(self, operands: list[Any], handler: StopHandler, loops: Loops) -> Sequence[Any]:
        if not self._scan.length:
            return self._whole(*operands)
        indices = range(self._scan.length)[self._order()]
        carry, rows = self._iterate(operands, indices, handler, loops)
        return [*carry, *_stacked(rows[self._order()])]

    def rehearse(self, operands: list[Any]) -> None:
        # The second iteration may differ from the first in where its carry is placed.
        indices = range(self._scan.length)[self._order()]
        self._iterate(operands, indices[:2], _Deaf(), [])


_ROWS_AT_ONCE = 64  # XLA takes long to compile an operation with thousands of operands.


def _stacked(rows: list[list[Any]]) -> list[jax.Array]:
    if not rows[0]:
        return []
    parts = [_stack(rows[i : i + _ROWS_AT_ONCE]) for i in range(0, len(rows), _ROWS_AT_ONCE)]
    return parts[0] if len(parts) == 1 else list(map(jnp.concatenate, zip(*parts, strict=True)))


class _NestedWhile(_Nested):
    def __init__(
        self, eqn: core.JaxprEqn, plan: Plan, loop: WhileOp, origins: list[_Origin]
    ) -> None:
        super().__init__(eqn, plan)
        self._loop = loop
        of_cond, of_body, _ = loop.split(origins)
        self._cond = Schedule(loop.condition, plan, of_cond)
        self._body = Schedule(loop.body, plan, of_body)

    def _iterate(
        self, operands: list[Any], handler: StopHandler, loops: Loops, limit: int | None = None
    ) -> list[Any]:
        cond_consts, body_consts, carry = self._loop.split(operands)
        index = 0
        while index != limit:
            inner = [("while", index), *loops]
            if not self._cond([*cond_consts, *carry], handler, inner)[0]:
                break
            carry = self._body([*body_consts, *carry], handler, inner)
            index += 1
        return carry

    def in_python(self, operands: list[Any], handler: StopHandler, loops: Loops) -> Sequence[Any]:
        if self._loop.has_batched_condition:
            handler.refuse(self.sites, "a while_loop whose condition is batched by vmap")
        return self._iterate(operands, handler, loops)

    def rehearse(self, operands: list[Any]) -> None:
        if not self._loop.has_batched_condition:
            self._iterate(operands, _Deaf(), [], limit=2)


class _NestedCond(_Nested):
    def __init__(
        self, eqn: core.JaxprEqn, plan: Plan, cond: CondOp, origins: list[_Origin]
    ) -> None:
        super().__init__(eqn, plan)
        self._branches = [Schedule(branch, plan, origins[1:]) for branch in cond.branches]

    def in_python(self, operands: list[Any], handler: StopHandler, loops: Loops) -> Sequence[Any]:
        index, *args = operands
        return self._branches[int(index)](args, handler, loops)

    def rehearse(self, operands: list[Any]) -> None:
        self.in_python(operands, _Deaf(), [])
