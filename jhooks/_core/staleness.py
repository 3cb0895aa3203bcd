"""Warns when compiled code has kept the old value of a variable that a hook reads."""

import dataclasses
import weakref
from typing import Any

import jax

from jhooks._core.diagnostics import diagnostics
from jhooks._core.hook import Hook
from jhooks._jax import bindings, frames, refs, traces, trees
from jhooks._jax.bindings import Binding


@dataclasses.dataclass(frozen=True)
class _Read:
    bindings: list[Binding]
    trace: weakref.ref[Any]
    is_kept: bool  # Whether a jit keeps that trace. Others, as of a capture, are made each time.


def note_run(hook: Hook) -> None:
    """Called before a hook runs that outlives the trace in progress, if there is one."""
    if not (staging := traces.staging()):
        return
    notes = diagnostics[hook.selector]
    last = notes.read
    if last and last.trace() is staging[-1]:
        return
    if last and last.is_kept:
        _report(hook, last)
    is_kept = bool(last and last.is_kept) or frames.is_in_jit()
    notes.read = _Read(bindings.find([hook.fn]), weakref.ref(staging[-1]), is_kept)


def check(hook: Hook) -> None:
    """Called as a hook is removed."""
    if last := diagnostics[hook.selector].read:
        _report(hook, last)


def _is_stale(binding: Binding) -> bool:
    old, new = binding.value, binding.get()
    # Other items and attributes are more often what the hook writes than what it reads.
    is_read = (
        binding.is_variable or trees.is_array(old) or isinstance(old, int | float | complex | str)
    )
    is_traced = isinstance(old, jax.core.Tracer) or isinstance(new, jax.core.Tracer)
    return is_read and not (is_traced or new is bindings.UNBOUND or bindings.is_same(old, new))


def _report(hook: Hook, read: _Read) -> None:
    if stale := next(filter(_is_stale, read.bindings), None):
        diagnostics.warn_once(
            hook,
            "stale",
            f"{hook.name} reads `{stale.name}`, which was bound anew after the hook was traced. "
            "Compiled code keeps the old value. Keep a value that changes in a ref: make it with "
            "jax.new_ref(x), and read and write it as ref[...]. To count the steps of a loop, use "
            "loop_index().",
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
