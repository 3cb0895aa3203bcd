"""This thread's module calls and hooks in progress."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jhooks._core.site import Match, Site
from jhooks._jax import HookError

T = TypeVar("T")


class Running(NamedTuple):
    """A hook in progress."""

    match: Match
    scan_indices: Sequence[Any] | None = None  # Concrete, in a host hook.


class _Thread(threading.local):
    entries: tuple[Site | Running, ...] = ()  # Innermost first.


thread = _Thread()


def innermost(cls: type[T]) -> T | None:
    return next((entry for entry in thread.entries if isinstance(entry, cls)), None)


def within(entry: Site | Running, fn: Callable[..., T], /, *args: Any) -> T:
    outer = thread.entries
    try:
        thread.entries = (entry, *outer)
        return fn(*args)
    finally:
        thread.entries = outer


def is_running(match: Match) -> bool:
    running = (entry.match for entry in thread.entries if isinstance(entry, Running))
    return any((other.hook, other.path) == (match.hook, match.path) for other in running)


def running(asker: str) -> Running:
    now = innermost(Running)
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
    return running("current_path").match.path
