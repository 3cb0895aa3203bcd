"""This thread's module calls and hooks in progress."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jhooks._core.registration.matches import Match
from jhooks._core.sites.site import Site
from jhooks._jax import HookError
from jhooks._jax.effects.axes import Loops

T = TypeVar("T")


class Running(NamedTuple):
    """A hook in progress."""

    match: Match
    loops: Loops | None = None  # Where the enclosing loops stand. Only a host hook has this.


Entries: TypeAlias = tuple[Site | Running, ...]  # Innermost first.


class _StackOfThread(threading.local):
    entries: Entries = ()


thread = _StackOfThread()


def innermost(cls: type[T]) -> T | None:
    """The innermost entry that is an instance of `cls`, if there is one."""
    return next((entry for entry in thread.entries if isinstance(entry, cls)), None)


def within(entry: Site | Running, fn: Callable[..., T], /, *args: Any) -> T:
    """Calls `fn(*args)` with `entry` on top of the stack."""
    return resuming((entry, *thread.entries), fn, *args)


def resuming(entries: Entries, fn: Callable[..., T], /, *args: Any) -> T:
    """Calls `fn(*args)` with `entries` as the whole stack."""
    outer = thread.entries
    try:
        thread.entries = entries
        return fn(*args)
    finally:
        thread.entries = outer


def is_running(match: Match) -> bool:
    """Whether the same hook is already in progress at the same path."""
    matches = (entry.match for entry in thread.entries if isinstance(entry, Running))
    site = match.key.unnumbered
    return any(other.hook is match.hook and other.key.unnumbered == site for other in matches)


def running(function_name: str) -> Running:
    """The innermost hook in progress, for a public function that may be called only in a hook."""
    entry = innermost(Running)
    if entry is None:
        raise HookError(f"{function_name}() was called outside a hook. Call it in the hook's body.")
    return entry


def current_path() -> str:
    """Inside a hook, the dotted path of its module, function call, point or parameter.

    A module's path starts at the outermost module called, whose own path is `""`. If `at` has
    selected the call by its number, the path has that number too, as in `"fc#1"`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        >>> show = lambda module, args: print(jhooks.current_path())
        >>> with jhooks.register_forward_pre_hook(nnx.Linear, show):
        ...     _ = model(jnp.ones(2))
        layers.0
    """
    return str(running("current_path").match.key)
