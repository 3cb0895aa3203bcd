"""Runs a call with its hooks."""

from collections.abc import Callable, Iterator
from typing import Any

from jhooks._core import registry, stack, wrapping
from jhooks._core.backward import Backward
from jhooks._core.dispatch import dispatch, run
from jhooks._core.kinds import Kind
from jhooks._core.site import Call, Match, Recorder
from jhooks._jax import HookError, warn

_KINDS = (
    *(Kind.CAPTURE, Kind.ANOMALY, Kind.FORWARD_PRE, Kind.WRAPPER, Kind.REMAT, Kind.FORWARD),
    *(Kind.BACKWARD_PRE, Kind.BACKWARD),
)


def call(site: Call, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `body(*args, **kwargs)` with the hooks that apply to `site`."""
    outer = stack.thread.entries
    if stack.thread.outermost is None:
        return stack.as_outermost(registry.view().by_id, lambda: call(site, body, args, kwargs))
    try:  # Not `stack.within`: each frame here is repeated for every level of a deep model.
        stack.thread.entries = (site, *outer)
        if not (matches := dispatch(site, *_KINDS)):
            return body(*args, **kwargs)
        hooked = _Hooked(site, matches, args, kwargs)
        try:
            site.aside(hooked.before)
            site.aside(hooked.after, hooked.wrap(body)(*hooked.args, **hooked.kwargs))
        except Exception:
            site.aside(hooked.on_error)
            raise
        return site.aside(hooked.finish)
    finally:
        stack.thread.entries = outer


class _Hooked:
    """One call that has hooks: its arguments and output, as the hooks so far have left them."""

    def __init__(self, site: Call, matches: list[Match], args: Any, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs, self._output = args, kwargs, None
        self._site, self._view = site, registry.view()
        self._waiting: Iterator[Match] | None = None
        self._hooks = hooks = {kind: [m for m in matches if m.hook.kind is kind] for kind in _KINDS}
        observers = hooks[Kind.CAPTURE] + hooks[Kind.ANOMALY]
        self._recorders: list[Recorder] = [m.hook.fn(m, site) for m in observers]
        pre, full = hooks[Kind.BACKWARD_PRE], hooks[Kind.BACKWARD]
        self._backward = Backward(site, pre, full, self._recorders)

    def before(self) -> None:
        for match in self._hooks[Kind.FORWARD_PRE]:
            if (result := self._run(match)) is not None:
                self.args, self.kwargs = _new_arguments(match, result, self.kwargs)
        for recorder in self._recorders:
            recorder.record("input", self.args)
            recorder.record("kwargs", self.kwargs)
        self.args = self._backward.tap_inputs(self.args, self.kwargs)

    def wrap(self, body: Callable[..., Any]) -> Callable[..., Any]:
        return wrapping.wrap(self._site, body, self._hooks[Kind.WRAPPER], self._hooks[Kind.REMAT])

    def after(self, output: Any) -> None:
        self._output = output
        for match in self._forward_hooks():
            self._run_on_output(match)

    def on_error(self) -> None:
        for match in (match for match in self._forward_hooks() if match.hook.always_call):
            try:
                self._run_on_output(match)
            except Exception as error:
                warn(f"{match} has always_call=True and raised during another error: {error!r}")

    def finish(self) -> Any:
        output = self._backward.tap_output(self._output)
        for recorder in self._recorders:
            recorder.record("output", output)
        return output

    def _forward_hooks(self) -> Iterator[Match]:
        """Those that have yet to run. A pre-hook or the body may have added or removed some."""
        if self._waiting is None:
            is_same = registry.view() is self._view
            matches = self._hooks[Kind.FORWARD] if is_same else dispatch(self._site, Kind.FORWARD)
            self._waiting = iter(matches)
        return self._waiting

    def _run_on_output(self, match: Match) -> None:
        if (result := self._run(match, self._output)) is not None:
            self._output = result

    def _run(self, match: Match, *output: Any) -> Any:
        site, kwargs = self._site, [self.kwargs] if match.hook.with_kwargs else []
        module = site.stand_in() if match.hook.host else site.module
        return run(match, self.args, *kwargs, *output, module=(module,), state=site.arrays)


def _new_arguments(
    match: Match, result: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not match.hook.with_kwargs:
        return result if isinstance(result, tuple) else (result,), kwargs
    match result:
        case tuple([tuple() | list() as args, dict() as kwargs]):
            return tuple(args), kwargs
    raise HookError(
        f"{match} must return None or a tuple of (new_args, new_kwargs), because it has "
        f"with_kwargs=True, but returned {type(result).__name__}."
    )
