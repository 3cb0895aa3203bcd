"""PyTorch's forward pre-hooks and forward hooks, as attachments to a call."""

import sys
from collections.abc import Iterator
from typing import Any

from jhooks._core.attachments import Attachment
from jhooks._core.dispatch import dispatch
from jhooks._core.registration import registry
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.running import add_note, run
from jhooks._core.sites.site import Call
from jhooks._jax import HookError, warn
from jhooks._jax.types import Args, Kwargs, PyTree


class PreHook(Attachment):
    def __init__(self, site: Call, match: Match) -> None:
        self._site = site
        self._match = match
        self._has_changed_count = False

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        result = _run(self._site, self._match, args, kwargs)
        if result is None:
            return args, kwargs
        if not self._match.hook.with_kwargs:
            returned = result if isinstance(result, tuple) else (result,)
            self._has_changed_count = len(returned) != len(args)
            return returned, kwargs
        match result:
            case tuple([tuple() | list() as new_args, dict() as new_kwargs]):
                return tuple(new_args), new_kwargs
        raise HookError(
            f"{self._match} must return None or a tuple of (new_args, new_kwargs), because it has "
            f"with_kwargs=True, but returned {type(result).__name__}."
        )

    def on_error(self, args: Args, kwargs: Kwargs) -> None:
        error = sys.exception()
        if self._has_changed_count and isinstance(error, TypeError):
            add_note(
                error,
                f"{self._match} has changed the number of arguments. To replace only the first, "
                "return (new, *args[1:]).",
            )


class ForwardHooks(Attachment):
    """All those of a call together, since the call itself may add or remove one."""

    def __init__(self, site: Call, matches: list[Match]) -> None:
        self._site = site
        self._matches = matches
        self._view = registry.view()
        self._remaining: Iterator[Match] | None = None
        self._output: PyTree = None

    def after(self, args: Args, kwargs: Kwargs, output: PyTree) -> PyTree:
        self._output = output
        for match in self._remaining_hooks():
            self._run_on_output(match, args, kwargs)
        return self._output

    def on_error(self, args: Args, kwargs: Kwargs) -> None:
        """Runs the hooks with `always_call=True` that have yet to run."""
        for match in self._remaining_hooks():
            if not match.hook.always_call:
                continue
            try:
                self._run_on_output(match, args, kwargs)
            except Exception as error:
                warn(f"{match} has always_call=True and raised during another error: {error!r}")

    def _remaining_hooks(self) -> Iterator[Match]:
        """Always the same iterator, so that `on_error` goes on from where `after` stopped."""
        if self._remaining is None:
            matches = self._matches
            if registry.view() is not self._view:
                # A pre-hook or the module's body has added or removed a hook.
                matches = dispatch(self._site, Kind.FORWARD)
            self._remaining = iter(matches)
        return self._remaining

    def _run_on_output(self, match: Match, args: Args, kwargs: Kwargs) -> None:
        result = _run(self._site, match, args, kwargs, self._output)
        if result is not None:
            self._output = result


def _run(site: Call, match: Match, args: Args, kwargs: Kwargs, *output: PyTree) -> Any:
    """Calls `hook(module, args[, kwargs][, output])`."""
    inputs = (args, kwargs) if match.hook.with_kwargs else (args,)
    # A host hook runs after the trace has ended, when the module's tracers are dead.
    module = site.stand_in() if match.hook.runner.is_on_host else site.module
    return run(match, *inputs, *output, module=(module,), held=site.arrays)
