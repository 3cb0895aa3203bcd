"""Deals with writes to refs in code that JAX runs twice.

Remat repeats a write when it recomputes, and cannot be kept from that. So a marker is put beside
the write, which raises when remat comes to repeat it. In a trial trace, hooks write nothing.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from jhooks._jax import compat, traces, trees
from jhooks._jax.effects import coming_flags
from jhooks._jax.errors import HookError
from jhooks._jax.patches import Patches
from jhooks._jax.types import Run

# True while a hook runs in a trial. Being a user context, it is part of the key of an inner jit.
_skipping = jax.make_user_context(False)


@functools.cache
def _example_writes() -> list[core.JaxprEqn]:
    """JAX exports neither the primitives that write a ref nor their effects. A trace has both."""

    def write(ref: Any) -> None:
        # A Python number would be an int64 if this is first called under `jax_enable_x64`.
        ref[...] = jnp.int32(0)
        jax.ref.addupdate(ref, (), jnp.int32(0))

    program = jax.make_jaxpr(lambda: write(jax.new_ref(jnp.int32(0))))()
    return [eqn for eqn in program.eqns if eqn.primitive.name in ("swap", "addupdate")]


def _writes(effects: Iterable[object]) -> list[object]:
    write_types = tuple(type(effect) for eqn in _example_writes() for effect in eqn.effects)
    return [effect for effect in effects if isinstance(effect, write_types)]


def by_hook(is_hook: bool) -> contextlib.AbstractContextManager[Any]:
    """Says whose code runs. In a trial a hook's writes are skipped, and the model's are not."""
    return _skipping(is_hook) if traces.in_trial.value else contextlib.nullcontext()


def _bind_write(
    primitive: core.Primitive, bind: Run, ref: Any, value: Any, *args: Any, **params: Any
) -> Any:
    if not _skipping.value:
        return bind(ref, value, *args, **params)
    # A swap returns what the ref held, which has the type of the new value.
    return [] if primitive.multiple_results else trees.zeros(jax.typeof(value))


def _install(patches: Patches) -> None:
    for eqn in _example_writes():
        primitive = eqn.primitive
        patches.set(primitive, "bind", functools.partial(_bind_write, primitive, primitive.bind))


patches = Patches(_install)


_marker_p = core.Primitive("jhooks_ref_written")
_marker_p.multiple_results = True
_marker_p.def_impl(lambda *, who: [])
_marker_p.def_abstract_eval(lambda *, who: [])
mlir.register_lowering(_marker_p, lambda ctx, *, who: [], cacheable=False)


def _refusal(who: str) -> HookError:
    return HookError(
        f"{who} runs a write to a ref, which remat would repeat when it recomputes. Keep the value "
        "in the hook's `state=`, which is updated once, or make the write outside the remat."
    )


def _split_for_remat(policy: Any, unknown: Any, recomputed: Any, eqn: core.JaxprEqn) -> Any:
    # A policy that saves even the marker saves everything, and then nothing is recomputed.
    if not compat.is_saved(policy(eqn.primitive, **eqn.params)):
        raise _refusal(eqn.params["who"])
    return eqn, None, [], [], []


def _check_under_flag(eqn: core.JaxprEqn, flag: str) -> None:
    if flag == coming_flags.REMAT:
        raise _refusal(eqn.params["who"])


partial_eval.partial_eval_jaxpr_custom_rules[_marker_p] = _split_for_remat
coming_flags.checks[_marker_p] = _check_under_flag


def mark(who: str) -> None:
    """Marks a write that `who` has just staged."""
    coming_flags.guard()
    _marker_p.bind(who=who)


def detector() -> Callable[[], bool]:
    """Returns a test of whether a write to a ref from outside has been staged since this call."""
    new_equations = traces.equations_from_here()

    def has_written() -> bool:
        eqns = [eqn for eqn in new_equations() if getattr(eqn, "effects", None)]
        # A ref that is made here is made again by the recomputation, so its writes do no harm.
        own_refs = {var for eqn in eqns if eqn.primitive.name == "new_ref" for var in eqn.outvars}
        written = [compat.ref_of(effect) for eqn in eqns for effect in _writes(eqn.effects)]
        return any(ref not in own_refs for ref in written)

    return has_written
