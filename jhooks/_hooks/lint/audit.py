"""Warns about a traced hook that seems to expect concrete values at every step.

Under `jit` a hook's Python runs only while tracing. A hook that appends its output to a list
therefore keeps a tracer, and one that prints does so only once. JAX reports neither mistake.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._hooks.lint import observations
from jhooks._jax import closures, compat, traces, trees
from jhooks._jax.types import Args

ListArrays: TypeAlias = Callable[[], list[Any]]

# An audit searches everything that the hook can reach, which is slow. After this many calls, a hook
# that has had an effect is no longer audited.
_CALLS_ALWAYS_AUDITED = 8


def run_audited(match: Match, args: Args, held_arrays: ListArrays, run: Callable[[], Any]) -> Any:
    """Returns `run()`, which calls the hook with `args`, and warns of a kept tracer or no effect.

    `held_arrays` lists the arrays that the hook might replace instead of returning something.
    """
    hook = match.hook
    notes = observations.of(hook)
    notes.traced_calls += 1
    is_trusted = notes.has_acted and notes.traced_calls > _CALLS_ALWAYS_AUDITED
    is_warned = "traced" in diagnostics[hook.selector].warned
    is_exempt = hook.runner.is_quiet or is_warned or is_trusted
    if is_exempt or traces.current() is None:
        return run()

    def held_tracers() -> dict[int, Any]:
        held = closures.reachable(hook.fn, trees.is_opaque, roughly=True)
        return closures.tracers_in(held)

    def replaceable_values() -> list[Any]:
        if notes.has_acted:
            return []
        return [*jax.tree.leaves(args, trees.is_opaque), *held_arrays()]

    def warn_if_idle() -> None:
        # If the trace is ending with an error, the hook may not have had its chance.
        if not notes.has_acted and not sys.exception():
            _warn(
                match,
                "changes nothing, and under jit it runs only while tracing, not at each step. To "
                "change the value, return the new one.",
            )

    tracers_before = held_tracers()
    values_before = replaceable_values()
    has_added_effect = _effect_detector()
    result = run()

    keeps_new_tracer = not held_tracers().keys() <= tracers_before.keys()
    if keeps_new_tracer:
        _warn(match, "keeps a tracer, which has no value once its transform returns.")
    elif (
        result is not None
        or hook.runner.has_state
        or not trees.same(replaceable_values(), values_before)
        or has_added_effect()
    ):
        notes.has_acted = True
    elif staging := traces.staging():
        # The hook may yet act on another module, so it is judged when the outermost trace ends.
        traces.on_end(staging[-1], warn_if_idle)
    return result


def _effect_detector() -> Callable[[], bool]:
    """Returns a test of whether an effect, such as `jax.debug.print`, has been staged since."""
    if compat.HOOK_EFFECTS.is_available and compat.LOCAL_HOOKS.is_available:
        new_equations = traces.equations_from_here()
        return lambda: any(getattr(eqn, "effects", None) for eqn in new_equations())
    # This version of JAX gives no way to tell, so the hook is assumed to have had an effect.
    return lambda: True


def _warn(match: Match, problem: str) -> None:
    fix = (
        "To run it as plain Python, use jhooks.eager. To remember values, pass `state=`. To get "
        "them out, pass host=True or use jhooks.capture."
    )
    message = f"{match} {problem} {fix} If this is what you meant, pass host=False."
    diagnostics.warn_once(match.hook, "traced", message)
