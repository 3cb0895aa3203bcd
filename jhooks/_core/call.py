"""The one call loop."""

from collections.abc import Callable
from typing import Any

from jhooks._core import invoke, registry
from jhooks._core.backward import Backward
from jhooks._core.hook import Kind, Match
from jhooks._core.site import Recorder, Site
from jhooks._core.view import View
from jhooks._jax.errors import HookError, warn


def in_order(matches: list[Match], kind: Kind) -> list[Match]:
    """The matches of one kind, as they will run. All the hooks now count as having matched."""
    for match in matches:
        match.hook.matched = True
    return sorted((m for m in matches if m.hook.kind is kind), key=lambda match: match.hook.order)


def call(
    site: Site, view: View, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs `body(*args, **kwargs)` with the hooks that apply to `site`."""
    matches = site.matches(view)
    if not matches:
        return body(*args, **kwargs)

    def run(match: Match, *rest: Any) -> Any:
        given = (args, kwargs, *rest) if match.hook.with_kwargs else (args, *rest)
        if match.hook.host:
            return invoke.on_host(match, (site.stand_in(),), *given)
        return invoke.traced(match, site.module, *given, state=site.arrays)

    def forward_hooks() -> list[Match]:
        now = registry.view()  # A pre-hook or the body may have added or removed some.
        return in_order(matches if now is view else site.matches(now), Kind.FORWARD)

    recorders: list[Recorder] = [m.hook.fn(m) for m in in_order(matches, Kind.CAPTURE)]
    backward = Backward.of(
        site, in_order(matches, Kind.BACKWARD_PRE), in_order(matches, Kind.BACKWARD), recorders
    )
    output, waiting = None, None
    try:
        for match in in_order(matches, Kind.FORWARD_PRE):
            if (result := run(match)) is not None:
                args, kwargs = _new_arguments(match, result, kwargs)
        for recorder in recorders:
            recorder.record("input", args)
            recorder.record("kwargs", kwargs)
        if backward:
            args = backward.tap_inputs(args, kwargs)
        output = body(*args, **kwargs)
        waiting = forward_hooks()
        while waiting:
            if (result := run(waiting.pop(0), output)) is not None:
                output = result
    except Exception:
        for match in forward_hooks() if waiting is None else waiting:
            try:
                if match.hook.always_call and (result := run(match, output)) is not None:
                    output = result
            except Exception as error:
                warn(f"{match} has always_call=True and raised during another error: {error!r}")
        raise
    for recorder in recorders:
        recorder.record("output", output)
    return backward.tap_output(output) if backward else output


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
