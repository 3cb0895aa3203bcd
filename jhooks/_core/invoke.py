"""Runs one hook: traced into the program, or on the host at every execution."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jhooks._core.hook import Match
from jhooks._jax import callbacks, closures, compat, trees
from jhooks._jax.errors import HookError, warn

_CALLS_ALWAYS_AUDITED = 8


class Running(NamedTuple):
    path: str
    relative: str
    scan_indices: Sequence[Any] | None = None  # Concrete, in a host hook.


_running = contextvars.ContextVar[Running | None]("running", default=None)


def running(asker: str) -> Running:
    now = _running.get()
    if now is None:
        raise HookError(f"{asker}() was called outside a hook. Call it in the hook's body.")
    return now


def current_path() -> str:
    """Inside a hook, the dotted path of its module, point or parameter.

    A module's path starts at the outermost module called, whose own path is `""`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        >>> show = lambda module, args: print(jhooks.current_path())
        >>> with jhooks.register_forward_pre_hook(nnx.Linear, show):
        ...     _ = model(jnp.ones(2))
        layers.0
    """
    return running("current_path").path


@contextlib.contextmanager
def _inside(now: Running) -> Iterator[None]:
    token = _running.set(now)
    try:
        yield
    finally:
        _running.reset(token)


def plainly(match: Match, *args: Any) -> Any:
    with _inside(Running(match.path, match.relative)):
        return match.hook.fn(*args)


def check_observer(who: str, result: Any) -> None:
    if result is not None:
        raise HookError(
            f"{who} returned {type(result).__name__}, but it runs on the host, where a hook only "
            "observes. Return None. To change the value, use a hook without host=True."
        )


def on_host(match: Match, leading: tuple[Any, ...], *args: Any) -> None:
    """Arranges for `hook(*leading, *args)` to run with concrete arrays at every execution."""
    arrays, skeleton = trees.export(args)
    fn, paths, name = match.hook.fn, (match.path, match.relative), str(match)

    def receive(arrays: list[Any], scan_indices: list[Any]) -> None:
        with _inside(Running(*paths, scan_indices)):
            check_observer(name, fn(*leading, *skeleton.fill(arrays)))

    callbacks.send(arrays, receive)


def traced(match: Match, *args: Any, state: Callable[[], list[Any]] = list) -> Any:
    """Calls the hook, and warns if it seems to expect concrete values at every step.

    `state` lists arrays that the hook might replace instead of returning something.
    """
    hook = match.hook
    hook.traced_calls += 1
    trusted = hook.has_acted and hook.traced_calls > _CALLS_ALWAYS_AUDITED
    if hook.host is False or hook.warned_tracer or trusted or compat.current_trace() is None:
        return plainly(match, *args)

    def kept() -> dict[int, Any]:
        return closures.tracers_in(closures.reachable(hook.fn, stop=trees.is_opaque))

    def contents() -> list[Any]:
        return [] if hook.has_acted else [*jax.tree.leaves(args, trees.is_opaque), *state()]

    def complain(problem: str) -> None:
        hook.warned_tracer = True
        warn(
            f"{match} {problem} To get values out, pass host=True or use jhooks.capture. If this "
            "is what you meant, pass host=False."
        )

    def complain_if_idle() -> None:
        if not (hook.has_acted or hook.warned_tracer or sys.exception()):
            complain("changes nothing, and under jit it runs only while tracing, not at each step.")

    kept_before, before, added_effect = kept(), contents(), compat.watch_effects()
    result = plainly(match, *args)
    edited = not trees.same(contents(), before)
    if not kept().keys() <= kept_before.keys():
        complain("keeps a tracer, which has no value once its transform returns.")
    elif result is not None or edited or added_effect():
        hook.has_acted = True
    elif staging := compat.staging_traces():
        compat.on_trace_end(staging[-1], complain_if_idle)  # It may yet act on another module.
    return result


def invoke(match: Match, *args: Any) -> Any:
    """Runs a hook that takes no module."""
    return on_host(match, (), *args) if match.hook.host else traced(match, *args)
