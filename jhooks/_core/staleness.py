"""Warns when compiled code has kept the old value of a variable that a hook reads."""

import dataclasses
import weakref
from typing import Any

import jax

from jhooks._core import registry
from jhooks._core.diagnostics import diagnostics
from jhooks._core.hook import Hook
from jhooks._jax import bindings, frames, refs, traces, trees
from jhooks._jax.bindings import Binding


@dataclasses.dataclass(frozen=True)
class _Read:
    bindings: list[Binding]
    weights: list[tuple[Binding, list[weakref.ref[Any]]]]  # NNX objects change in place.
    trace: weakref.ref[Any]
    is_kept: bool  # Whether a jit keeps that trace. Others, as of a capture, are made each time.


def note_run(hook: Hook, fn: Any) -> None:
    """Called before `fn`, which is `hook`'s, runs in what may be a program that is compiled."""
    if hook.id not in registry.shared.hooks or not (staging := traces.staging()):
        return
    notes = diagnostics[hook.selector]
    if notes.read and notes.read.trace() is staging[-1]:
        return
    if is_kept := bool(notes.read and notes.read.is_kept):
        check(hook)
    found = bindings.find([fn])
    # A hook often names its own target, and seldom for the weights.
    objects = (b for b in found if trees.is_opaque(b.value) and b.value is not hook.target.given())
    weights = [(b, list(map(weakref.ref, _arrays(b.value)))) for b in objects]
    notes.read = _Read(found, weights, weakref.ref(staging[-1]), is_kept or frames.is_in_jit())


def _arrays(x: Any) -> list[Any]:
    arrays = (leaf for leaf in jax.tree.leaves(x) if isinstance(leaf, jax.Array))
    return [leaf for leaf in arrays if not isinstance(leaf, jax.core.Tracer)]


def _is_stale(binding: Binding) -> bool:
    old, new = binding.value, binding.get()
    # Other items and attributes are more often what the hook writes than what it reads.
    is_value = trees.is_array(old) or isinstance(old, int | float | complex | str | tuple | None)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in bindings.leaves((old, new))[0])
    is_same = new is bindings.UNBOUND or bindings.is_same(old, new)
    return (is_value or binding.kind in ("cell", "global")) and not (is_traced or is_same)


def check(hook: Hook) -> None:
    """Called when a hook is traced again, and when it is removed."""
    notes = diagnostics[hook.selector]
    if not notes.read or "traced" in notes.warned:  # That warning has said as much.
        return
    stale = [b for b in notes.read.bindings if b.get() is not b.value and _is_stale(b)]
    for binding, old in notes.read.weights:
        stale += [] if trees.same(_arrays(binding.value), [ref() for ref in old]) else [binding]
    if stale:
        diagnostics.warn_once(
            hook,
            "stale",
            f"{hook.name} reads `{stale[0].name}`, which was bound anew after the hook was traced. "
            "Compiled code that has run since has used the old value. Keep a value that changes in "
            "a ref: make it with jax.new_ref(x), and read and write it as ref[...]. To count the "
            "steps of a loop, use loop_index().",
        )


def check_refs(hook: Hook) -> None:
    """JAX's own error, which follows, does not say what is wrong."""
    is_sharded = jax.sharding.get_abstract_mesh().manual_axes
    if is_sharded and refs.any_in(binding.value for binding in bindings.find([hook.fn])):
        diagnostics.warn_once(
            hook,
            "ref",
            f"{hook.name} closes over a ref, which JAX cannot use inside shard_map. Read the ref "
            "before the shard_map, and register the hook there, inside the jitted function.",
        )
