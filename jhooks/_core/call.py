"""Runs a call with its hooks."""

from collections.abc import Callable
from typing import Any

from jhooks._core import registry, stack
from jhooks._core.backward import Backward
from jhooks._core.dispatch import dispatch, run
from jhooks._core.kinds import Kind
from jhooks._core.site import Call, Match, Recorder
from jhooks._jax import HookError, warn

_KINDS = Kind.CAPTURE, Kind.FORWARD_PRE, Kind.FORWARD, Kind.BACKWARD_PRE, Kind.BACKWARD


def call(site: Call, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `body(*args, **kwargs)` with the hooks that apply to `site`."""
    return stack.within(site, _call, site, body, args, kwargs)


def _call(site: Call, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    view, matches = registry.view(), dispatch(site, *_KINDS)
    if not matches:
        return body(*args, **kwargs)
    hooks = {kind: [match for match in matches if match.hook.kind is kind] for kind in _KINDS}

    def run_hook(match: Match, *output: Any) -> Any:
        given = (args, kwargs, *output) if match.hook.with_kwargs else (args, *output)
        module = site.stand_in() if match.hook.host else site.module
        return run(match, *given, module=(module,), state=site.arrays)

    def forward_hooks() -> list[Match]:  # A pre-hook or the body may have added or removed some.
        return hooks[Kind.FORWARD] if registry.view() is view else dispatch(site, Kind.FORWARD)

    recorders: list[Recorder] = [match.hook.fn(match, site) for match in hooks[Kind.CAPTURE]]
    backward = Backward(site, hooks[Kind.BACKWARD_PRE], hooks[Kind.BACKWARD], recorders)
    output, waiting = None, None
    try:
        for match in hooks[Kind.FORWARD_PRE]:
            if (result := run_hook(match)) is not None:
                args, kwargs = _new_arguments(match, result, kwargs)
        for recorder in recorders:
            recorder.record("input", args)
            recorder.record("kwargs", kwargs)
        args = backward.tap_inputs(args, kwargs)
        output = body(*args, **kwargs)
        waiting = forward_hooks()
        while waiting:
            if (result := run_hook(waiting.pop(0), output)) is not None:
                output = result
    except Exception:
        for match in forward_hooks() if waiting is None else waiting:
            try:
                if match.hook.always_call and (result := run_hook(match, output)) is not None:
                    output = result
            except Exception as error:
                warn(f"{match} has always_call=True and raised during another error: {error!r}")
        raise
    output = backward.tap_output(output)
    for recorder in recorders:
        recorder.record("output", output)
    return output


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
