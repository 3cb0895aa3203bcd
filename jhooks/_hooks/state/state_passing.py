"""Passes the states of a program's folds in and out of it.

They are its hidden arguments and results (`_jax/effects/passing.py`), which are added when its
loops and devices are all known. At each call, it is given the arrays that the cells hold.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core.primitives import cond_p
from jax.interpreters import batching

from jhooks._hooks.state import devices, folds, positions
from jhooks._hooks.state.cells import Cell
from jhooks._hooks.state.folds import Fold, fold_p
from jhooks._hooks.state.positions import StatePlace, locate_p, refusal, state_effect
from jhooks._jax import meshes
from jhooks._jax.effects import passing
from jhooks._jax.effects.axes import count_loops, values_and_indices
from jhooks._jax.patches import LastingPatches, Patches, completely
from jhooks._jax.programs import jaxprs, loop_roles, operations, rewrite
from jhooks._jax.programs.interpreter import bind
from jhooks._jax.programs.loop_roles import LoopOver
from jhooks._jax.programs.operations import CustomDerivativeOp, ScanOp, ShardMapOp, WhileOp
from jhooks._jax.types import Program, Run

_Equations = tuple[core.JaxprEqn, ...]


def _uses_of_state(eqns: Sequence[core.JaxprEqn]) -> Iterator[tuple[core.JaxprEqn, _Equations]]:
    """Each `locate` and fold, with the equations around it, innermost first."""
    for eqn, around in jaxprs.walk(eqns):
        if eqn.primitive in (locate_p, fold_p):
            yield eqn, around


def first_user(program: Program) -> str | None:
    """Names the first hook that updates a state in `program`, if there is one."""
    uses = (eqn for eqn, _ in _uses_of_state(program.eqns) if eqn.primitive is fold_p)
    return next((eqn.params["place"].who for eqn in uses), None)


def _check_can_enter(outer: core.JaxprEqn, place: StatePlace) -> None:
    operation = operations.of(outer)
    if not operations.shows_effects(outer):
        name = operations.name_of(outer.primitive, outer.params)
        raise refusal(place.who, f"the JAX operation {name!r}")
    if isinstance(operation, WhileOp) and operation.has_batched_condition:
        raise refusal(
            place.who,
            "a while_loop whose condition is batched by vmap",
            "JAX keeps running the body on finished examples. Use lax.map in place of the vmap.",
        )
    if isinstance(operation, WhileOp) and state_effect in operation.condition.effects:
        fix = "Call the module in the body, and carry its result."
        raise refusal(place.who, "the condition of a while_loop", fix)
    if isinstance(operation, ScanOp) and place.is_cut_off:
        raise refusal(
            place.who,
            "a custom derivative's rule in a scan",
            "JAX traces the rule apart from the module whose parameters tell the layers apart. "
            "Hook a module that has parameters of its own.",
        )


def _parameters_of(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    if eqn.primitive is not locate_p:
        return None
    parameters, _ = values_and_indices(operands, eqn.params["axes"])
    return parameters


def _stacked_places(loop: ScanOp | WhileOp) -> set[StatePlace]:
    """Those for which `loop` is over layers."""
    by_path = loop_roles.roles(loop, _parameters_of)
    roles = [(path[0].params["place"], role) for path, role in by_path.items()]
    stacked = {place for place, role in roles if role is LoopOver.LAYERS}
    for place, role in roles:
        if place in stacked and role is not LoopOver.LAYERS:
            raise positions.two_layouts(place.who, "both with a scan's axis of layers and without")
    return stacked


class _Layout:
    """The leading axes of each state in a program."""

    def __init__(self) -> None:
        self._stacked: dict[int, set[StatePlace]] = {}  # By the id of a loop.

    def layers(self, place: StatePlace, loop: core.JaxprEqn) -> int | None:
        """The length of `loop`, if it is a scan over layers for that place."""
        operation = operations.of(loop)
        assert isinstance(operation, ScanOp | WhileOp)
        if id(loop) not in self._stacked:
            self._stacked[id(loop)] = _stacked_places(operation)
        if place not in self._stacked[id(loop)]:
            return None
        if isinstance(operation, WhileOp):
            fix = "Each needs a row, and their number is not known. Use scan, or fixed bounds."
            raise refusal(place.who, "a while_loop over layers", fix)
        return operation.length

    def axes(
        self, eqn: core.JaxprEqn, loops: Sequence[tuple[core.JaxprEqn, Any]]
    ) -> list[tuple[int, Any]]:
        """The size and index of each axis at a `locate`, outermost first. A vmap has no index.

        `loops` has the equation and the index of each loop around it, innermost first.
        """
        remaining = iter(loops)
        found: list[tuple[int, Any]] = []

        def add(some_loops: Iterator[tuple[core.JaxprEqn, Any]]) -> None:
            for loop, index in some_loops:
                layers = self.layers(eqn.params["place"], loop)
                if layers is not None:
                    found.append((layers, index))

        # The equation lists the loops too, which says how they nest among the vmaps.
        for axis in eqn.params["axes"]:
            if axis.kind == "vmap":
                found.append((axis.size, None))
            else:
                add(itertools.islice(remaining, 1))
        add(remaining)  # It has not been told of the loops around a custom derivative.
        return found[::-1]


def _settle_places(program: Program, layout: _Layout) -> None:
    """Gives each place its leading axes. A cached trace may put one in a program many times."""
    settled: dict[StatePlace, tuple[int, ...]] = {}
    outermost_maps: dict[core.JaxprEqn, None] = {}
    for eqn, around in _uses_of_state(program.eqns):
        place = eqn.params["place"]
        for outer in around:
            _check_can_enter(outer, place)
        maps = [outer for outer in around if isinstance(operations.of(outer), ShardMapOp)]
        outermost_maps.update(dict.fromkeys(maps[-1:]))
        if eqn.primitive is locate_p:
            loops = [(outer, 0) for outer in around if operations.is_loop(outer)]
            axes = layout.axes(eqn, loops)
            place.leading = tuple(size for size, _ in axes)
            if settled.setdefault(place, place.leading) != place.leading:
                how = f"with the leading axes {settled[place]} and also {place.leading}"
                raise positions.two_layouts(place.who, how)
            has_both_kinds = len({index is None for _, index in axes}) > 1
            is_told_of_loops = count_loops(eqn.params["axes"]) == len(loops)
            if has_both_kinds and (place.is_in_rule or not is_told_of_loops):
                raise refusal(
                    place.who,
                    "a custom derivative, in both a scan and a vmap over parameters",
                    "JAX does not tell which of those is the outer one. Use lax.map for the vmap.",
                )
    for shard_map in outermost_maps:
        devices.check(shard_map)


def _open_cells(program: Program) -> dict[Fold, Cell]:
    """Each fold's place has been settled: in this program, or in that of the forward pass."""
    found = [eqn.params for eqn, _ in _uses_of_state(program.eqns) if eqn.primitive is fold_p]
    return {params["fold"]: params["fold"].open_cell(params["place"].leading) for params in found}


@dataclasses.dataclass(frozen=True)
class _Passer(rewrite.Visitor):
    """Replaces each `locate` by its index, and given `refs`, each fold by a read and a write."""

    layout: _Layout
    refs: Mapping[Fold, list[Any]] | None
    loops: tuple[tuple[core.JaxprEqn, Any], ...] = ()

    def enter(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        match operation := operations.of(eqn):
            case ScanOp():
                indices = jnp.arange(operation.length, dtype=jnp.int32)
                return rewrite.rescan(operation, args, functools.partial(self.inside, eqn), indices)
            case WhileOp():
                return rewrite.Visitor.enter(self.inside(eqn, None), eqn, args)
            case ShardMapOp():
                return self._enter_shard_map(eqn, operation, args)
            case CustomDerivativeOp():  # Nothing is differentiated any more, so it is only a call.
                return rewrite.evaluate(operation.body, self, *args)
        return super().enter(eqn, args)

    def _enter_shard_map(
        self, eqn: core.JaxprEqn, operation: ShardMapOp, args: list[Any]
    ) -> list[Any]:
        """Its body cannot close over a ref, so the states are passed in and out, unsharded."""
        used = [use.params["fold"] for use, _ in _uses_of_state([eqn]) if use.primitive is fold_p]
        outer = {id(ref): ref for fold in used for ref in (self.refs or {}).get(fold, ())}

        def body(states: dict[int, Any], *args: Any) -> Any:
            inner = jax.tree.map(jax.new_ref, states)
            refs = self.refs and {f: [inner[id(ref)] for ref in self.refs[f]] for f in used}
            outs = rewrite.evaluate(operation.body, dataclasses.replace(self, refs=refs), *args)
            return tuple(outs), {key: jax.freeze(ref) for key, ref in inner.items()}

        mapped = operation.like(body, first_in=jax.P(), last_out=jax.P())
        outs, states = mapped({key: ref[...] for key, ref in outer.items()}, *args)
        for key, ref in outer.items():
            ref[...] = states[key]
        return list(outs)

    def inside(self, loop: core.JaxprEqn, index: Any) -> "_Passer":
        return dataclasses.replace(self, loops=((loop, index), *self.loops))

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return state_effect in eqn.effects

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive is locate_p:
            return [positions.flat_index(self.layout.axes(eqn, self.loops))]
        fold = eqn.params["fold"]
        if self.refs is None:
            return bind(eqn, *args)
        refs = self.refs[fold]
        rows, old = fold.apply([ref[...] for ref in refs], args)
        for ref, new in zip(refs, rows, strict=True):
            ref[...] = new
        return old


def with_positions(program: Program) -> Program:
    """`program` with an index for each `locate`, as needed before its scans are taken apart."""
    if state_effect not in program.effects:
        return program
    passer = _Passer(_Layout(), refs=None)
    _settle_places(program, passer.layout)
    return rewrite.rewritten(program, passer)


def _with_states(
    program: Program, mesh: jax.sharding.Mesh | None
) -> tuple[Program, list[passing.Passenger]]:
    """`program` without folds. The arrays of the cells are its last arguments and results."""
    layout = _Layout()
    _settle_places(program, layout)
    cell_of = _open_cells(program)
    cells = list(dict.fromkeys(cell_of.values()))

    def run(args: list[Any], states: list[list[Any]]) -> tuple[list[Any], list[list[Any]]]:
        refs = {
            cell: [jax.new_ref(rows) for rows in folds.as_rows(cell, arrays)]
            for cell, arrays in zip(cells, states, strict=True)
        }
        passer = _Passer(layout, {fold: refs[cell] for fold, cell in cell_of.items()})
        outs = rewrite.evaluate(program, passer, *args)
        return outs, [folds.from_rows(cell, list(map(jax.freeze, refs[cell]))) for cell in cells]

    rewritten = jax.make_jaxpr(run)(program.in_avals, [cell.types for cell in cells])
    if mesh is not None and mesh.is_multi_process:
        for cell in cells:
            cell.share_over(mesh)
    with_arrays = [cell for cell in cells if cell.types]
    return rewritten, [_StatePassenger(with_arrays, mesh)] if with_arrays else []


class _StatePassenger(passing.Passenger):
    def __init__(self, cells: list[Cell], mesh: jax.sharding.Mesh | None) -> None:
        self.who = f"{cells[0].who} has state, and"
        self.result_count = sum(len(cell.types) for cell in cells)
        self.argument_specs = [jax.P()] * self.result_count
        self._cells = cells
        self._mesh = mesh
        self._locks = sorted({cell.lock for cell in cells}, key=id)

    def ride(self, launch: passing.Launch) -> None:
        with contextlib.ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            arrays = [x for cell in self._cells for x in cell.latest()]
            new_arrays = iter(launch(meshes.for_processes_of(arrays, self._mesh)))
            states = [list(itertools.islice(new_arrays, len(cell.types))) for cell in self._cells]

            def store() -> None:
                for cell, state in zip(self._cells, states, strict=True):
                    cell.push(state)

            if not passing.is_inspecting():
                completely(store)


def _batch_cond(batch: Run, *args: Any, **params: Any) -> Any:
    """If each example has its own predicate, JAX runs every branch, and no `cond` is left."""
    if not jaxprs.has_any(params, {locate_p, fold_p}):
        return batch(*args, **params)
    _, _, dims = args
    if dims[0] is not None:
        eqn, _ = next(_uses_of_state(jaxprs.inside(params)))
        raise refusal(
            eqn.params["place"].who,
            "a cond whose predicate is batched by vmap",
            "JAX runs every branch on every example. Use lax.map in place of the vmap.",
        )
    return batch(*args, **params)


def _install(patches: Patches) -> None:
    batchers = batching.fancy_primitive_batchers
    patches.set(batchers, cond_p, functools.partial(_batch_cond, batchers[cond_p]))


_patches = LastingPatches(_install)
passing.rewriters[state_effect] = _with_states


def intercept() -> None:
    """Has the states passed in and out of every later program that updates one."""
    passing.intercept()
    _patches.install()
