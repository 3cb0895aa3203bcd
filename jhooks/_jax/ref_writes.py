"""Deals with writes to refs in code that JAX runs twice.

Remat repeats a write when it recomputes, and cannot be kept from that. So a marker is put beside
the write, which reports when remat comes to repeat it. From a trial trace, writes are left out.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir, partial_eval

from jhooks._jax import coming_flags, compat, interpreter, rewrite, traces, trees
from jhooks._jax.types import Program


@functools.cache
def _write_effect_types() -> tuple[type, ...]:
    """JAX exports the effect of neither a write nor an update, so they are taken from a trace."""

    def write(ref: Any) -> None:
        ref[...] = 0
        jax.ref.addupdate(ref, (), 0)

    program = jax.make_jaxpr(lambda: write(jax.new_ref(jnp.int32(0))))()
    writes = [eqn for eqn in program.eqns if eqn.primitive.name in ("swap", "addupdate")]
    return tuple(type(effect) for eqn in writes for effect in eqn.effects)


def _writes(effects: Iterable[object]) -> list[object]:
    return [effect for effect in effects if isinstance(effect, _write_effect_types())]


class _WriteDropper(rewrite.Visitor):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        return bool(_writes(eqn.effects))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> rewrite.Result:
        return [trees.zeros(var.aval) for var in eqn.outvars], []


def evaluate_without(program: Program, *args: Any) -> list[Any]:
    """Evaluates `program`. If it writes to a ref from outside, that is done without any writes."""
    if not _writes(program.effects):
        return interpreter.interpret(program, lambda eqn, xs: interpreter.bind(eqn, *xs), *args)
    outs, _ = rewrite.evaluate(program, _WriteDropper(), *args)
    return outs


_marker_p = core.Primitive("jhooks_ref_written")
_marker_p.multiple_results = True
_marker_p.def_impl(lambda *, on_repeat: [])
_marker_p.def_abstract_eval(lambda *, on_repeat: [])
mlir.register_lowering(_marker_p, lambda ctx, *, on_repeat: [], cacheable=False)


def _split_for_remat(policy: Any, unknown: Any, recomputed: Any, eqn: core.JaxprEqn) -> Any:
    # A policy that saves even the marker saves everything, and then nothing is recomputed.
    if not compat.is_saved(policy(eqn.primitive, **eqn.params)):
        eqn.params["on_repeat"]()
    return eqn, None, [], [], []


def _check_under_flag(eqn: core.JaxprEqn, flag: str) -> None:
    if flag == coming_flags.REMAT:
        eqn.params["on_repeat"]()


partial_eval.partial_eval_jaxpr_custom_rules[_marker_p] = _split_for_remat
coming_flags.checks[_marker_p] = _check_under_flag


def watch() -> Callable[[Callable[[], None]], None]:
    """Begins to watch for writes. Returns a function that ends the watch, given `on_repeat`.

    If a ref from outside was written in between, `on_repeat` is called when remat repeats that.
    """
    new_equations = traces.watch_equations() if compat.HOOK_EFFECTS.is_available else list

    def end(on_repeat: Callable[[], None]) -> None:
        eqns = [eqn for eqn in new_equations() if getattr(eqn, "effects", None)]
        # A ref that is made here is made again by the recomputation, so its writes do no harm.
        own_refs = {var for eqn in eqns if eqn.primitive.name == "new_ref" for var in eqn.outvars}
        written = [compat.ref_of(effect) for eqn in eqns for effect in _writes(eqn.effects)]
        if any(ref not in own_refs for ref in written):
            coming_flags.guard()
            _marker_p.bind(on_repeat=on_repeat)

    return end
