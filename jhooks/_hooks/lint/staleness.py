"""Warns when compiled code has kept the old value of a variable that a hook reads."""

import dataclasses
import weakref
from typing import Any

import jax

from jhooks._core.gradients import refs
from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._hooks.lint import hook_variables, observations
from jhooks._hooks.lint.hook_variables import UNBOUND, Variable
from jhooks._jax import closures, frames, meshes, traces, trees

_Scalar = int | float | complex | str


@dataclasses.dataclass(frozen=True)
class _Read:
    """What a hook could read when it was last traced.

    Attributes:
        weights: For each variable that holds a module, the arrays in that. They change in place.
        is_kept: Whether a jit keeps that trace. Others, as of a capture, are made at each call.
    """

    variables: list[Variable]
    weights: list[tuple[Variable, list[weakref.ref[jax.Array]]]]
    trace: weakref.ref[Any]
    is_kept: bool


def note_run(hook: Hook, fn: object) -> None:
    """Called before `fn`, which is `hook`'s, runs in what may be a program that is compiled."""
    if hook.id not in registry.shared.hooks:
        return
    staging = traces.staging()
    notes = observations.of(hook)
    if not staging or (notes.read and notes.read.trace() is staging[-1]):
        return
    was_kept = bool(notes.read and notes.read.is_kept)
    if was_kept:
        check(hook)
    variables = hook_variables.of(fn)
    weights = [
        (variable, list(map(weakref.ref, arrays)))
        for variable in variables
        # A hook often names its own target, and seldom for the weights.
        if trees.is_opaque(variable.value) and variable.value is not hook.target.given()
        # A tool may be tracing the module, and then passes its weights in at each call.
        if (arrays := _arrays(variable.value))
    ]
    is_kept = was_kept or frames.is_in_jit()
    notes.read = _Read(variables, weights, weakref.ref(staging[-1]), is_kept)


def _arrays(module: object) -> list[jax.Array]:
    arrays = (leaf for leaf in jax.tree.leaves(module) if isinstance(leaf, jax.Array))
    return [array for array in arrays if not isinstance(array, jax.core.Tracer)]


def _is_stale(variable: Variable) -> bool:
    old = variable.value
    new = variable.current()
    if new is old or new is UNBOUND:
        return False
    if type(new) is type(old) and isinstance(old, _Scalar) and new == old:
        return False
    # Other items and attributes are more often what the hook writes than what it reads.
    is_value = trees.is_array(old) or isinstance(old, _Scalar | tuple | None)
    if variable.is_member and not is_value:
        return False
    # A variable that holds a tracer is one that the trace itself has set.
    held = closures.reachable([old, new], stop=trees.is_opaque, roughly=True)
    return not closures.tracers_in(held)


def check(hook: Hook) -> None:
    """Called when a hook is traced again, and when it is removed."""
    notes = observations.of(hook)
    is_warned = "traced" in diagnostics[hook.selector].warned  # That warning has said as much.
    if not notes.read or is_warned:
        return
    stale = list(filter(_is_stale, notes.read.variables))
    for variable, old_arrays in notes.read.weights:
        if not trees.same(_arrays(variable.value), [ref() for ref in old_arrays]):
            stale.append(variable)
    if stale:
        diagnostics.warn_once(
            hook,
            "stale",
            f"{hook.name} reads `{stale[0].name}`, which was reassigned after the hook was traced. "
            "Compiled code that has run since has used the old value. Keep a value that changes in "
            "the hook's `state=`, or in a ref: make it with jax.new_ref(x), and read and write it "
            "as ref[...]. To count the steps of a loop, use loop_index(). Under jhooks.eager a "
            "hook reads its variables at each call.",
        )


def check_refs(hook: Hook, fn: object) -> None:
    """Names a hook that uses a ref in `shard_map`. JAX's own error, which follows, does not."""
    if not meshes.is_in_shard_map():
        return
    if refs.any_in(variable.value for variable in hook_variables.of(fn)):
        diagnostics.warn_once(
            hook,
            "ref",
            f"{hook.name} closes over a ref, which JAX cannot use inside shard_map. Read the ref "
            "before the shard_map, and register the hook there, inside the jitted function.",
        )
