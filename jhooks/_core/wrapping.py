"""What may stand between a call's pre-hooks and its forward hooks: wrappers, and remat."""

import functools
from typing import Any

from jhooks._core import stack
from jhooks._core.dispatch import run_plainly
from jhooks._core.site import Call, Match, Run
from jhooks._jax import HookError, traces


def wrap(site: Call, body: Run, wrappers: list[Match], remats: list[Match]) -> Run:
    """`body` inside `wrappers`, of which the first is outermost. Remat is innermost."""
    if remats and traces.current() is not None:  # Else there is no backward pass to save for.
        body = site.rematerialised(body, policy=remats[0].hook.fn())

    def chain(forward: Run) -> Run:
        for match in reversed(wrappers):
            forward = functools.partial(_run, match, site, stack.thread.entries, forward)
        return forward

    return site.wrapped(chain, body) if wrappers else body


def _run(match: Match, site: Call, entries: Any, inner: Run, /, *args: Any, **kwargs: Any) -> Any:
    gave_none = False

    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal gave_none
        output = stack.resuming(entries, lambda: inner(*args, **kwargs))
        gave_none = output is None
        return output

    output = run_plainly(match, site.module, forward, args, kwargs)
    if output is None and not gave_none:
        raise HookError(
            f"{match} returned None, but what a wrapper returns is the output. To keep that as it "
            "is, return forward(*args, **kwargs)."
        )
    return output
