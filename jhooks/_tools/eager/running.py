"""Calls the hooks at one stop of an eager function, by the same code that calls traced ones."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jhooks._core import Call, Kind, Match, diagnostics
from jhooks._core.call import HookedCall
from jhooks._core.gradients import backward, gradient_steps
from jhooks._core.sites import points
from jhooks._hooks.indices.api import InPythonLoops
from jhooks._hooks.state.positions import Position
from jhooks._hooks.state.stateful import KnowsPosition
from jhooks._hooks.state.states import is_of_dtype, show
from jhooks._jax import HookError, meshes, trees
from jhooks._jax.effects.axes import Loops
from jhooks._jax.types import PyTree
from jhooks._tools.eager.edits import Example
from jhooks._tools.eager.pauses import Pause
from jhooks._tools.eager.pausing import GradientShape, Shape

_FIX = (
    "Return the same structure, shapes and dtypes, since the rest of the model is compiled. "
    "If the model can take such a change, call it without `eager`."
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StoppedCall(Call, InPythonLoops, KnowsPosition):
    """A call or point at which `eager` has stopped. Its subject is the site that was traced.

    Attributes:
        loops: Where the loops around it stand.
        position: Where a hook finds its state.
    """

    loops: Loops
    position: Position | None

    def stand_in(self) -> Any:
        return self.module


def row(x: Any, example: Example) -> jax.Array:
    x = jnp.asarray(x)
    return meshes.whole(x, axes=len(example))[example] if example else x


@dataclasses.dataclass
class Stop:
    """One example at one pause. Its arrays are taken from the batch only if a hook needs them.

    Attributes:
        first_ticket: The ticket of the batch's first example.
    """

    pause: Pause
    operands: list[Any]
    example: Example
    loops: Loops
    ticket: int
    first_ticket: int

    def __post_init__(self) -> None:
        self._values = self.operands[: self.pause.values]
        others = self.operands[self.pause.values : self.pause.operands]
        self._ticket_of_seen, self._position, *self._seen = others

    @functools.cached_property
    def values(self) -> list[Any]:
        return [row(x, self.example) for x in self._values]

    @functools.cached_property
    def seen(self) -> list[Any]:
        return [row(x, self.example) for x in self._seen]

    @property
    def ticket_of_seen(self) -> int:
        return int(jax.device_get(self._ticket_of_seen)[self.example])

    @property
    def position(self) -> int:
        return int(jax.device_get(self._position)[self.example])

    @property
    def shares_state(self) -> bool:
        """Whether another example has the same state. The members of an ensemble do not."""
        positions = jax.device_get(self._position)
        return int((positions == self.position).sum()) > 1


def run(call: StoppedCall, matches: list[Match], stop: Stop, who: str) -> list[Any]:
    """The stop's values, as `matches` leave them. None stands for a gradient that is cut off."""
    note = stop.pause.note
    if isinstance(note.value, GradientShape):
        return _on_gradients(call, matches, stop, who)
    for match in matches:
        diagnostics.refuse_blind_spot(match, note.value.blind_spot)
    value = note.value.skeleton.fill(stop.values)
    if note.kind is points.VALUE:
        value = points.run_value_hooks(matches, value)
    elif note.kind is Kind.FORWARD_PRE:
        hooked = HookedCall(call, matches, *value)
        hooked.before()
        value = hooked.args, hooked.kwargs
    else:
        hooked = HookedCall(call, matches, *note.seen.skeleton.fill(stop.seen))
        try:
            hooked.after(value)
        except Exception:
            hooked.on_error()
            raise
        value = hooked.finish()
        _require_unchanged((hooked.args, hooked.kwargs), note.seen, stop.seen, who)
    return _arrays_of(value, note.value, stop.values, who)


def _on_gradients(call: StoppedCall, matches: list[Match], stop: Stop, who: str) -> list[Any]:
    note = stop.pause.note
    layouts = [shape.layout for shape in (note.value, note.seen) if shape]
    module = () if note.kind is points.TENSOR else (call.module,)
    residuals: list[Any] = []
    steps = [
        gradient_steps.prepare(match, layouts, residuals, module_later=lambda _: module)
        for match in matches
    ]
    grads = note.value.fill(stop.values)
    if note.kind is points.TENSOR:
        grads = points.run_tensor_hooks(steps, layouts[0], residuals, grads)
    elif note.kind is Kind.BACKWARD_PRE:
        grads = backward.run_pre_hooks(steps, residuals, grads)
    else:
        grads = backward.run_hooks(steps, residuals, grads, note.seen.fill(stop.seen))

    pairs = list(zip(grads, note.value.is_present, strict=True))
    if any(grad is not None and not is_present for grad, is_present in pairs):
        raise HookError(f"{who} returned a gradient where it was given None. {_FIX}")
    return [grad for grad, is_present in pairs if is_present]


def _arrays_of(value: PyTree, shape: Shape, old_arrays: Sequence[Any], who: str) -> list[Any]:
    """The leaves of `value` that stand where `old_arrays` stood. All else must be as it was."""
    old_value = shape.skeleton.fill(old_arrays)
    old_structure: object
    old_leaves, old_structure = jax.tree.flatten(old_value, trees.is_opaque)
    leaves, structure = jax.tree.flatten(value, trees.is_opaque)

    def changed_type() -> HookError:
        return HookError(f"{who} gave {show(value)} in place of {show(old_value)}. {_FIX}")

    if old_structure != structure:
        raise changed_type()
    arrays: list[Any] = []
    for old, new in zip(old_leaves, leaves, strict=True):
        is_operand = len(arrays) < len(old_arrays) and old is old_arrays[len(arrays)]
        if is_operand:
            if not is_of_dtype(new, old.dtype) or jnp.shape(new) != old.shape:
                raise changed_type()
            arrays.append(new)
        elif not _is_same_constant(old, new):
            raise HookError(
                f"{who} changed a constant of the traced function, of type {type(old).__name__}. "
                "Pass it to the function as an array, or call that without `eager`."
            )
    return arrays


def _require_unchanged(arguments: PyTree, shape: Shape, arrays: Sequence[Any], who: str) -> None:
    old_structure: object
    old_leaves, old_structure = jax.tree.flatten(shape.skeleton.fill(arrays), trees.is_opaque)
    leaves, structure = jax.tree.flatten(arguments, trees.is_opaque)
    if old_structure != structure or not trees.same(leaves, old_leaves):
        raise HookError(
            f"{who} changed an argument in place after the call, but under `eager` that is a copy. "
            "Change it in a pre-hook, or call the function without `eager`."
        )


def _is_same_constant(old: object, new: object) -> bool:
    if old is new:
        return True
    return not trees.is_array(old) and type(old) is type(new) and old == new
