"""Puts wrappers and remat around a call's body, between its pre-hooks and its forward hooks."""

import functools
from typing import Any

from jhooks._core.dispatch import run_plainly
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import stack
from jhooks._core.sites.site import Call
from jhooks._hooks.wrappers import checkpoint
from jhooks._jax import HookError, closures, traces, trees
from jhooks._jax.effects import ref_writes
from jhooks._jax.types import PyTree, Run


def wrap(site: Call, body: Run, wrappers: list[Match], remats: list[Match]) -> Run:
    """`body` inside `wrappers`, of which the first is outermost. Remat is innermost."""
    # Outside every transform there is no backward pass, so remat would save nothing.
    if remats and traces.current() is not None:
        body = _rematerialised(site, body, remats[0])

    def chain(forward: Run) -> Run:
        for match in reversed(wrappers):
            forward = functools.partial(_run_wrapper, match, site, stack.thread.entries, forward)
        return forward

    return site.wrapped(chain, body) if wrappers else body


def _rematerialised(site: Call, body: Run, remat: Match) -> Run:
    """`body` under remat, with a warning if one of its tracers escapes."""
    options = checkpoint.Options(remat.hook.fn(), diagnostics.on_repeated_write(remat))
    under_remat = site.rematerialised(body, options)

    def dead_tracers(root: object) -> set[int]:
        held = closures.tracers_in(closures.reachable(root, stop=trees.is_opaque, roughly=True))
        return {key for key, tracer in held.items() if not traces.is_live(tracer)}

    def run(*args: Any, **kwargs: Any) -> PyTree:
        dead_before = dead_tracers((args, kwargs))
        output = under_remat(*args, **kwargs)
        if dead_tracers((args, kwargs, output)) - dead_before:
            diagnostics.warn_once(
                remat.hook,
                "leak",
                f"{remat} cannot hand on an array that the call has put into a closure, a slot or "
                "a new object that is no pytree, and JAX will refuse to use it. Return it in a "
                "pytree, or narrow `at`.",
            )
        return output

    return run


def _run_wrapper(
    match: Match, site: Call, entries: stack.Entries, inner: Run, /, *args: Any, **kwargs: Any
) -> PyTree:
    inner_returned_none = False

    def forward(*args: Any, **kwargs: Any) -> PyTree:
        nonlocal inner_returned_none
        # The wrapper is on top of our stack, so the module's body would seem to be a hook's code.
        # It runs with the stack as it was before the wrapper began.
        with ref_writes.by_hook(False):
            output = stack.resuming(entries, lambda: inner(*args, **kwargs))
        inner_returned_none = output is None
        return output

    output = run_plainly(match, site.module, forward, args, kwargs)
    if output is None and not inner_returned_none:
        raise HookError(
            f"{match} returned None, but what a wrapper returns is the output. To keep that as it "
            "is, return forward(*args, **kwargs)."
        )
    return output
