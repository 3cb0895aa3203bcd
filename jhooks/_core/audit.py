"""Warns of a traced hook that seems to expect concrete values at every step."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core.diagnostics import diagnostics
from jhooks._core.site import Match
from jhooks._jax import closures, compat, traces, trees

Arrays = Callable[[], list[Any]]
_CALLS_ALWAYS_AUDITED = 8


def traced(match: Match, run: Callable[..., Any], args: Sequence[Any], state: Arrays) -> Any:
    """Returns `run(*args)`, and looks at what that did."""
    hook, notes = match.hook, diagnostics[match.hook.selector]
    notes.traced_calls += 1
    is_trusted = notes.has_acted and notes.traced_calls > _CALLS_ALWAYS_AUDITED
    if hook.host is False or "traced" in notes.warned or is_trusted or traces.current() is None:
        return run(*args)

    def kept() -> dict[int, Any]:
        return closures.tracers_in(closures.reachable(hook.fn, trees.is_opaque, roughly=True))

    def contents() -> list[Any]:
        return [] if notes.has_acted else [*jax.tree.leaves(args, trees.is_opaque), *state()]

    def complain(problem: str) -> None:
        fix = "To get values out, pass host=True or use jhooks.capture."
        message = f"{match} {problem} {fix} If this is what you meant, pass host=False."
        diagnostics.warn_once(hook, "traced", message)

    def complain_if_idle() -> None:
        if not (notes.has_acted or sys.exception()):
            complain(
                "changes nothing, and under jit it runs only while tracing, not at each step. To "
                "change the value, return the new one."
            )

    can_tell_if_idle = compat.IDLE_WARNING.is_available and compat.LOCAL_HOOKS.is_available
    kept_before = kept()
    before = contents()
    added_effect = traces.watch_effects() if can_tell_if_idle else lambda: True
    result = run(*args)
    if not kept().keys() <= kept_before.keys():
        complain("keeps a tracer, which has no value once its transform returns.")
    elif result is not None or not trees.same(contents(), before) or added_effect():
        notes.has_acted = True
    elif staging := traces.staging():
        traces.on_end(staging[-1], complain_if_idle)  # It may yet act on another module.
    return result
