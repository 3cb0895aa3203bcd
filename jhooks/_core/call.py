"""Runs a call with its hooks."""

from collections.abc import Iterator
from typing import Any

from jhooks._core.dispatch import dispatch, run
from jhooks._core.gradients.backward import Backward
from jhooks._core.recorder import Recorder
from jhooks._core.registration import registry
from jhooks._core.registration.kinds import OBSERVERS, Kind
from jhooks._core.registration.matches import Match
from jhooks._core.sites import numbering, outermost, stack
from jhooks._core.sites.site import Call
from jhooks._hooks.state import stateful
from jhooks._hooks.wrappers import wrapping
from jhooks._jax import HookError, warn
from jhooks._jax.types import Args, Kwargs, PyTree, Run
from jhooks._tools.eager.pausing import Pauses

_KINDS = (
    *OBSERVERS,
    Kind.EAGER,
    Kind.FORWARD_PRE,
    Kind.WRAPPER,
    Kind.REMAT,
    Kind.FORWARD,
    Kind.BACKWARD_PRE,
    Kind.BACKWARD,
)


def call(site: Call, body: Run, args: Args, kwargs: Kwargs) -> PyTree:
    """Runs `body(*args, **kwargs)` with the hooks that apply to `site`."""
    outer = stack.thread.entries
    if numbering.thread.call is None:
        return outermost.run(site, lambda: call(site, body, args, kwargs))
    # A frame that stays on Python's stack while `body` runs is repeated for every level of a deep
    # model. So this function calls `body` itself, and pushes the site without `stack.within`.
    try:
        stack.thread.entries = (site, *outer)
        matches = dispatch(site, *_KINDS)
        if not matches:
            return body(*args, **kwargs)
        hooked = HookedCall(site, matches, args, kwargs)
        try:
            site.without_parent(hooked.before)
            forward = hooked.wrap(body)
            output = forward(*hooked.args, **hooked.kwargs)
            site.without_parent(hooked.after, output)
        except Exception:
            site.without_parent(hooked.on_error)
            raise
        return site.without_parent(hooked.finish)
    finally:
        stack.thread.entries = outer


class HookedCall:
    """One call that has hooks: its arguments and output, as the hooks so far have left them."""

    def __init__(self, site: Call, matches: list[Match], args: Args, kwargs: Kwargs) -> None:
        self.args = args
        self.kwargs = kwargs
        self._output: PyTree = None
        self._site = site
        self._view = registry.view()
        self._remaining: Iterator[Match] | None = None
        self._hooks = {kind: [m for m in matches if m.hook.kind is kind] for kind in _KINDS}
        observers = [match for kind in OBSERVERS for match in self._hooks[kind]]
        self._recorders: list[Recorder] = [match.hook.fn(match, site) for match in observers]
        self._pauses = Pauses.of(site, self._hooks[Kind.EAGER])
        self._backward = Backward(
            site,
            pre_hooks=self._hooks[Kind.BACKWARD_PRE],
            hooks=self._hooks[Kind.BACKWARD],
            recorders=self._recorders,
            pauses=self._pauses,
        )

    def before(self) -> None:
        """Runs the pre-hooks, then records and taps the arguments that they have left."""
        if self._pauses:
            self.args, self.kwargs = self._pauses.before(self.args, self.kwargs)
        for match in self._hooks[Kind.FORWARD_PRE]:
            result = self._run(match)
            if result is not None:
                self.args, self.kwargs = _new_arguments(match, result, self.kwargs)
        for recorder in self._recorders:
            recorder.record("input", self.args)
            recorder.record("kwargs", self.kwargs)
        self.args = self._backward.tap_inputs(self.args, self.kwargs)
        if self._pauses:
            self.args, self.kwargs = self._pauses.inside(self.args, self.kwargs)

    def wrap(self, body: Run) -> Run:
        return wrapping.wrap(self._site, body, self._hooks[Kind.WRAPPER], self._hooks[Kind.REMAT])

    def after(self, output: PyTree) -> None:
        """Runs the forward hooks."""
        self._output = self._pauses.after(output) if self._pauses else output
        for match in self._remaining_forward_hooks():
            self._run_on_output(match)

    def on_error(self) -> None:
        """Runs the forward hooks with `always_call=True` that have yet to run."""
        for match in self._remaining_forward_hooks():
            if not match.hook.always_call:
                continue
            try:
                self._run_on_output(match)
            except Exception as error:
                warn(f"{match} has always_call=True and raised during another error: {error!r}")

    def finish(self) -> PyTree:
        """Taps, records and returns the output that the forward hooks have left."""
        output = self._backward.tap_output(self._output)
        if self._pauses:
            self._pauses.finish()
        for recorder in self._recorders:
            recorder.record("output", output)
        return output

    def _remaining_forward_hooks(self) -> Iterator[Match]:
        """Always the same iterator, so that `on_error` goes on from where `after` stopped."""
        if self._remaining is None:
            matches = self._hooks[Kind.FORWARD]
            if registry.view() is not self._view:
                # A pre-hook or the module's body has added or removed a hook.
                matches = dispatch(self._site, Kind.FORWARD)
            self._remaining = iter(matches)
        return self._remaining

    def _run_on_output(self, match: Match) -> None:
        result = self._run(match, self._output)
        if result is not None:
            self._output = result

    def _run(self, match: Match, *output: PyTree) -> Any:
        """Calls `hook(module, args[, kwargs][, output])`."""
        site = self._site
        inputs = (self.args, self.kwargs) if match.hook.with_kwargs else (self.args,)
        # A host hook runs after the trace has ended, when the module's tracers are dead.
        module = site.stand_in() if match.hook.host else site.module
        position = stateful.locate(match)
        return run(
            match, *inputs, *output, module=(module,), watched=site.arrays, position=position
        )


def _new_arguments(match: Match, result: Any, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The call's arguments, after a pre-hook has returned `result`."""
    if not match.hook.with_kwargs:
        args = result if isinstance(result, tuple) else (result,)
        return args, kwargs
    match result:
        case tuple([tuple() | list() as new_args, dict() as new_kwargs]):
            return tuple(new_args), new_kwargs
    raise HookError(
        f"{match} must return None or a tuple of (new_args, new_kwargs), because it has "
        f"with_kwargs=True, but returned {type(result).__name__}."
    )
