"""A primitive that updates a state, once, and returns the state from before.

A ref would not do. Remat repeats a write, vmap cannot fold its examples into one, and a ref's shape
and devices must be known when it is made. A fold has no operand for its state. That is passed in by
state_passing.py, when every transform is done and the program is about to be compiled.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jhooks._hooks.state import positions
from jhooks._hooks.state.cells import Cell
from jhooks._hooks.state.positions import Position, StatePlace
from jhooks._jax import compat, meshes, trees
from jhooks._jax.errors import HookError
from jhooks._jax.programs import slices
from jhooks._jax.programs.slices import Slice
from jhooks._jax.types import Program


class _FoldedVmap(NamedTuple):
    """A vmap around a fold, and whether it maps the position and each of the update's values."""

    size: int
    maps: tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Fold:
    """What a fold does.

    Attributes:
        open_cell: Gives the cell of the state, which has the given leading axes.
        update: Takes the arrays of one state and then some values, and gives the new state.
        vmaps: Outermost first. An operand has a leading axis for each that maps it.
    """

    open_cell: Callable[[tuple[int, ...]], Cell] = dataclasses.field(repr=False)
    update: Slice = dataclasses.field(repr=False)
    vmaps: tuple[_FoldedVmap, ...] = ()

    @property
    def operand_count(self) -> int:
        """That of the position and the update's values."""
        return 1 + len(self.update.invars) - len(self.update.outvars)

    def apply(self, rows: list[Any], operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The new `rows`, which hold the state of each position, and the old state at this one."""
        operands = operands[: self.operand_count]
        pairs = zip(rows, self.update.outvars, strict=True)
        rows = [meshes.on_mesh_of(x, var.aval) for x, var in pairs]
        old = [_take(x, operands[0]) for x in rows]
        return self._over_examples(self.vmaps, rows, operands), old

    def _over_examples(
        self, vmaps: Sequence[_FoldedVmap], rows: list[Any], operands: Sequence[Any]
    ) -> list[Any]:
        if not vmaps:
            position, *values = operands
            new = self.update(*(_take(x, position) for x in rows), *values)
            pairs = zip(rows, new, strict=True)
            return [jax.lax.dynamic_update_index_in_dim(x, row, position, 0) for x, row in pairs]
        size, maps = vmaps[0]

        def one_example(rows: list[Any], example: list[Any]) -> tuple[list[Any], None]:
            sliced = iter(example)
            pairs = zip(operands, maps, strict=True)
            own = [next(sliced) if is_mapped else x for x, is_mapped in pairs]
            return self._over_examples(vmaps[1:], rows, own), None

        mapped = [meshes.whole(x, axes=1) for x in itertools.compress(operands, maps)]
        rows, _ = jax.lax.scan(one_example, rows, mapped, length=size)
        return rows


def _take(rows: Any, position: Any) -> Any:
    if jnp.ndim(position):
        return rows[position]
    return jax.lax.dynamic_index_in_dim(rows, position, keepdims=False)


def as_rows(cell: Cell, arrays: Sequence[Any]) -> list[Any]:
    """The arrays of `cell`, with its leading axes made into one."""
    count = math.prod(cell.leading)
    return [x.reshape(count, *x.shape[len(cell.leading) :]) for x in arrays]


def from_rows(cell: Cell, rows: Sequence[Any]) -> list[Any]:
    return [x.reshape(like.shape) for x, like in zip(rows, cell.types, strict=True)]


def _fold_types(position: Any, *args: Any, fold: Fold, **params: Any) -> list[Any]:
    state_vars = fold.update.invars[: len(fold.update.outvars)]
    types = [var.aval for var in state_vars]
    return [_with_leading(aval, position.shape) for aval in types]


def _with_leading(aval: Any, leading: tuple[int, ...]) -> Any:
    spec = jax.P(*[None] * (len(leading) + aval.ndim))
    return aval.update(shape=(*leading, *aval.shape), sharding=aval.sharding.update(spec=spec))


# Operands: the position, the update's values, the arguments of the call, then one index per loop.
# The arguments show whether a vmap maps the call. The indices keep `grad` from hoisting the fold
# out of a loop. Parameters: the `fold`, the `place` of its position, and the loops' `axes`.
fold_p = positions.state_primitive("jhooks_fold", _fold_types)


def run(
    program: Program,
    position: Position,
    arguments: Sequence[Any],
    open_cell: Callable[[tuple[int, ...]], Cell],
) -> list[Any]:
    """Evaluates a program that maps a state to a new state and results. Returns the results.

    The fold gets only what needs the old state in order to make the new one. So a vmap computes the
    rest for all examples at once, and the results can be differentiated and recomputed.
    """
    jaxpr, consts = compat.open_jaxpr(program)
    state_vars = jaxpr.invars
    new_vars = jaxpr.outvars[: len(state_vars)]
    result_vars = jaxpr.outvars[len(state_vars) :]
    on_state = set(slices.following(jaxpr.eqns, state_vars))
    for_results = slices.needed_for(jaxpr.eqns, result_vars, with_effects=True)
    for_state = slices.needed_for(jaxpr.eqns, new_vars)

    update = Slice.of([eqn for eqn in for_state if eqn in on_state], new_vars, first=state_vars)
    if any(map(slices.has_effect, update.eqns)):
        raise HookError(
            f"{position.place.who} makes its new state with an operation that both depends on the "
            "old state and has an effect, such as a cond that prints or calls scan_index(). Move "
            "the effect out of that operation."
        )
    values = dict(zip(jaxpr.constvars, consts, strict=True))
    early = [eqn for eqn in for_results if eqn not in on_state]
    early_vars = [var for eqn in early for var in eqn.outvars]
    values.update(zip(early_vars, Slice.of(early, early_vars).on(values), strict=True))

    # No gradient flows into a state, so what only the state needs is never differentiated.
    done = on_state.union(early)
    preparation = Slice.of(
        [eqn for eqn in for_state if eqn not in done], update.invars[len(state_vars) :]
    )
    operands = preparation(*(jax.lax.stop_gradient(values[var]) for var in preparation.invars))
    traced_arguments = [x for x in arguments if isinstance(x, jax.core.Tracer)]
    old = fold_p.stage(
        position.index_in_state,
        *operands,
        *traced_arguments,
        fold=Fold(open_cell, update),
        place=position.place,
    )
    # Under `jax_debug_key_reuse`, a key from an operation that JAX does not know counts as used.
    old = [jax.random.clone(x) if trees.is_key(x) else x for x in old]
    values.update(zip(state_vars, old, strict=True))
    return Slice.of([eqn for eqn in for_results if eqn in on_state], result_vars).on(values)


@fold_p.def_impl
def _fold_eagerly(*operands: Any, fold: Fold, place: StatePlace, **params: Any) -> list[Any]:
    cell = fold.open_cell(place.leading)
    with cell.lock:
        rows = as_rows(cell, meshes.beside(cell.latest(), operands))
        rows, old = fold.apply(rows, operands)
        cell.push(from_rows(cell, rows))
    return old


def _fold_batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, fold: Fold, **params: Any
) -> Any:
    # JAX makes a call only once if a vmap maps nothing in it, as with the forward pass of `jacfwd`.
    if all(dim is None for dim in dims):
        outs = fold_p.bind(*args, fold=fold, **params)
        return outs, [None] * len(outs)
    count = fold.operand_count
    pairs = zip(args[:count], dims[:count], strict=True)
    operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    maps = tuple(dim is not None for dim in dims[:count])
    fold = dataclasses.replace(fold, vmaps=(_FoldedVmap(axis.size, maps), *fold.vmaps))
    outs = fold_p.bind(*operands, *args[count:], fold=fold, **params)
    return outs, [0 if maps[0] else None] * len(outs)


batching.fancy_primitive_batchers[fold_p] = _fold_batch
