"""Puts wrappers and remat around a call's body, between its pre-hooks and its forward hooks."""

import functools
from typing import Any

import jax

from jhooks._core import Attachment, Kind, Need, Stage
from jhooks._core.lifting import Lift
from jhooks._core.registration.matches import Match
from jhooks._core.running import run_plainly
from jhooks._core.sites import stack
from jhooks._core.sites.site import Call
from jhooks._jax import HookError
from jhooks._jax.effects import ref_writes
from jhooks._jax.types import PyTree, Run


class _Wrappers(Attachment):
    """All the wrappers of a call, of which the first is outermost. A library sets them up once."""

    def __init__(self, site: Call, matches: list[Match]) -> None:
        self._site = site
        self._matches = matches

    def wrap(self, body: Run) -> Run:
        return self._site.wrapped(self._chain, body)

    def _chain(self, forward: Run) -> Run:
        entries = stack.thread.entries
        for match in reversed(self._matches):
            forward = functools.partial(_run_wrapper, match, self._site, entries, forward)
        return forward


class _Remat(Lift):
    stage = Stage.LAST  # So another transform sees what the remat keeps.

    def transform(self, fn: Run) -> Run:
        def marked(*args: Any) -> PyTree:
            has_written_ref = ref_writes.detector()
            output = fn(*args)
            if has_written_ref():
                ref_writes.mark(str(self.match))
            return output

        return jax.checkpoint(marked, policy=self.match.hook.fn())


WRAPPER = Kind(
    "forward wrapper",
    ("module", "forward", "args", "kwargs"),
    attach=lambda site, matches: [_Wrappers(site, matches)],
    needs=Need.CALLS_IN_INIT,  # A wrapper may create parameters.
    blame="was running",  # An error that passes through it may well come from the module inside.
)
# Its function gives the policy. A call that is selected twice has the first.
REMAT = Kind(
    "remat",
    attach=lambda site, matches: [_Remat(matches[0])],
    needs=Need.LIFTS,
    is_internal=True,
)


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
