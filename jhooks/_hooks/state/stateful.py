"""Runs a hook that has state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._core.registration.matches import Match
from jhooks._core.sites import numbering, stack
from jhooks._core.sites.site import Call, Site
from jhooks._hooks.state import folds, positions, states
from jhooks._hooks.state.addresses import Address
from jhooks._hooks.state.cells import Cell
from jhooks._hooks.state.positions import Position, StatePlace
from jhooks._hooks.state.states import States, Template
from jhooks._jax import HookError, compat, frames, meshes, traces, trees
from jhooks._jax.effects import loops
from jhooks._jax.programs import slices
from jhooks._jax.programs.slices import Slice
from jhooks._jax.types import Args, PyTree, Run


class KnowsPosition:
    """A site whose hooks are run from Python after its trace, in which `locate` was called."""

    position: Position | None


def locate(all_states: States, found: Match, parameters: Sequence[Any] | None) -> Position:
    """In the forward pass, where the hook finds its state.

    The `parameters` tell one layer from the next. By default they are those of the nearest module.
    """
    hook = found.hook
    site = stack.innermost(Site)
    if isinstance(site, KnowsPosition) and traces.current() is None:
        return _position_at(site, found)
    place = StatePlace(str(found), frames.is_in_rule())
    if call := stack.innermost(Call):
        place.model = call.identity()
    if frames.is_in_unrolled_loop():
        raise HookError(
            f"{found} has state, and under jax.disable_jit() cannot tell a scan over layers from "
            "another loop. Leave jit on."
        )
    if traces.in_trial.value or traces.current() is None:
        return Position(place, 0)
    if parameters is not None:
        return positions.locate(place, parameters)

    calls = [entry for entry in stack.thread.entries if isinstance(entry, Call)]
    for outer in calls:
        if parameters := outer.parameters():
            all_states.with_parameters.add(found.key)
            return _locate_in(outer, found, place, parameters)
    if calls:
        # The next caller of a jitted helper around this site may have parameters.
        numbering.keep_counting(hook)
    place.is_cut_off = found.key in all_states.with_parameters and place.is_in_rule
    return positions.locate(place, [])


def _position_at(stop: KnowsPosition, found: Match) -> Position:
    if stop.position is None:
        raise HookError(
            f"{found} has state, but was registered during a call of an eager function. Register "
            "it before the call, so that the layers can be told apart."
        )
    return stop.position


def _locate_in(call: Call, found: Match, place: StatePlace, parameters: Sequence[Any]) -> Position:
    """A transform may lie between `call` and the site, and is given only the integer.

    It would differentiate the parameters too if it closed over those, which a `custom_vjp` refuses.
    """
    if call.trace() is not core.find_top_trace(()):
        numbering.keep_counting(found.hook)  # A trace that closes over a tracer is good only once.
    with core.set_current_trace(call.trace()):
        return positions.locate(place, parameters)


def run(all_states: States, found: Match, position: Position, args: Args) -> Any:
    """Calls the hook with its state, stores the new one, and returns its result."""
    template = _template(all_states.initial, found, args)
    address = Address.of(found, position.place.model)
    open_cell = functools.partial(all_states.open, str(found), address, template)
    if traces.current() is None and not traces.in_trial.value:
        return _run_eagerly(found, args, template, open_cell(position.place.leading), position)
    return _run_traced(found, args, template, open_cell, position)


def _run_eagerly(
    found: Match, args: Args, template: Template, cell: Cell, position: Position
) -> Any:
    index = jnp.unravel_index(position.index_in_state, cell.leading) if cell.leading else ()
    with cell.lock:
        arrays = meshes.beside(cell.latest(), jax.tree.leaves(args))
        old = [x[index] for x in arrays] if index else arrays
        result, new = _call(found, args, template, old)
        if index:
            new = [x.at[index].set(row) for x, row in zip(arrays, new, strict=True)]
        # The new state may be an argument itself, which the caller is free to donate.
        cell.push([meshes.copy(jax.lax.stop_gradient(x)) for x in new])
    return result


def _run_traced(
    found: Match,
    args: Args,
    template: Template,
    open_cell: Callable[[tuple[int, ...]], Cell],
    position: Position,
) -> Any:
    skeletons = []

    def on_state(old: list[Any]) -> list[Any]:
        result, new = _call(found, args, template, old)
        traced, skeleton = trees.split(result, lambda x: isinstance(x, jax.core.Tracer))
        skeletons.append(skeleton)
        return [*new, *traced]

    program = jax.make_jaxpr(on_state)(jax.tree.leaves(template.like))
    arguments, _ = trees.split(args)
    return skeletons[0].fill(folds.run(program, position, arguments, open_cell))


def _call(found: Match, args: Args, template: Template, old: list[Any]) -> tuple[Any, list[Any]]:
    """The hook's result, and the arrays of its new state, which have the types of the old."""
    like = template.like
    returned = found.hook.fn(*args, jax.tree.unflatten(jax.tree.structure(like), old))
    if not (type(returned) is tuple and len(returned) == 2):
        raise HookError(
            f"{found} has state, so it must return a pair (result, new_state), but it returned "
            f"{states.show(returned)}. To keep the value as it is, return (None, new_state)."
        )
    result, new_state = returned
    structure: object
    arrays, structure = jax.tree.flatten(new_state)
    types, old_structure = jax.tree.flatten(like)

    def fits(x: Any, want: Any, is_weak: bool) -> bool:
        # A state that began as `0.0` names no dtype. It holds a bfloat16 value, and loses nothing.
        is_widened = is_weak and states.is_narrower(x, want.dtype)
        return (is_widened or states.is_of_dtype(x, want.dtype)) and jnp.shape(x) == want.shape

    is_alike = structure == old_structure and all(map(fits, arrays, types, template.is_weak))
    if not is_alike:
        raise HookError(
            f"{found} returned the new state {states.show(new_state)}, but its state is "
            f"{states.show(like)}. Return (result, new_state) with the same structure, shapes and "
            "dtypes, or start from another `state`: a function can take shapes from the arguments."
        )
    if varying := frozenset().union(*map(trees.varying_axes, arrays)):
        raise positions.differs_between_devices(str(found), varying)
    pairs = zip(arrays, types, strict=True)
    return result, [meshes.whole(jnp.asarray(x, want.dtype)) for x, want in pairs]


def _template(initial: Template | Run, found: Match, args: Args) -> Template:
    if isinstance(initial, Template):
        return initial
    arrays, skeleton = trees.split(args)
    is_weak: list[bool] = []

    def make(arrays: list[Any]) -> PyTree:
        state = initial(*skeleton.fill(arrays))
        typed = jax.tree.map(lambda x: states.as_array(x, str(found)), state)
        is_weak.extend(states.weak_leaves(state))
        return typed

    reads_values = HookError(
        f"{found} has a `state` function that reads values, but the initial state is made before "
        "any step runs. Use only shapes and dtypes, as in jnp.zeros(x.shape[-1]), and let the hook "
        "fill in the values."
    )
    try:
        with meshes.no_mesh():
            program, like = jax.make_jaxpr(make, return_shape=True)(states.types_of(arrays))
    except jax.errors.JAXTypeError as error:  # As from `float(x)` or `if x > 0`.
        raise reads_values from error

    jaxpr, consts = compat.open_jaxpr(program)
    needed = Slice.of(slices.needed_for(jaxpr.eqns, jaxpr.outvars), jaxpr.outvars)
    pairs = zip(jaxpr.constvars, consts, strict=True)
    known = {var: x for var, x in pairs if not isinstance(x, jax.core.Tracer | jax.Ref)}
    if not known.keys() >= set(needed.invars) or loops.is_asked_in(needed.eqns):
        raise reads_values
    return Template(states.types_of(like), functools.partial(needed.on, known), is_weak)
