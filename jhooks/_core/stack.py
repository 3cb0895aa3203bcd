"""This thread's module calls and hooks in progress."""

import collections
import threading
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

from jhooks._core.hook import Hook
from jhooks._core.site import Match, Site
from jhooks._jax import HookError, bracket, cache_key, traces
from jhooks._jax.emit import Loops

T = TypeVar("T")


class Running(NamedTuple):
    """A hook in progress."""

    match: Match
    loops: Loops | None = None  # In a host hook, where it is known.


class _Outermost(NamedTuple):
    """The outermost call in progress."""

    depth: int  # How many programs were being built when it began.
    counts: collections.Counter[tuple[int, str]]  # Of the matches of each hook at each path.


class _Thread(threading.local):
    entries: tuple[Site | Running, ...] = ()  # Innermost first.
    outermost: _Outermost | None = None


thread = _Thread()
_counting = weakref.WeakValueDictionary[int, Hook]()  # The hooks that depend on their `number`.
_counts = weakref.WeakKeyDictionary[Any, collections.Counter[tuple[int, str]]]()  # By trace.


def as_outermost(hooks: Container[int], fn: Callable[[], T]) -> T:
    def enter() -> None:
        thread.outermost = _Outermost(len(traces.staging()), collections.Counter())
        if _counting and any(hook in hooks for hook in list(_counting)):
            cache_key.set_inner(is_counting=True)

    def leave() -> None:
        thread.outermost = None
        cache_key.set_inner(is_counting=False)

    return bracket(enter, fn, leave)


def numbered(match: Match) -> Match:
    """Outside any module's call, as for a point, it is counted within the outermost transform."""
    if thread.outermost:
        counts = thread.outermost.counts
    elif in_progress := list(traces.in_progress()):
        counts = _counts.setdefault(in_progress[-1], collections.Counter())
    else:
        return match
    key = match.hook.id, match.path
    counts[key] += 1
    return match._replace(number=counts[key] - 1)


def keep_counting(hook: Hook) -> None:
    """Sees to it that no cached trace, as of `nn.jit`, repeats this call's number for the next."""
    _counting[hook.id] = hook
    if thread.outermost and len(traces.staging()) > thread.outermost.depth:
        cache_key.set_inner(is_counting=True)
        cache_key.renew_inner()


def innermost(cls: type[T]) -> T | None:
    return next((entry for entry in thread.entries if isinstance(entry, cls)), None)


def within(entry: Site | Running, fn: Callable[..., T], /, *args: Any) -> T:
    return resuming((entry, *thread.entries), fn, *args)


def resuming(entries: tuple[Site | Running, ...], fn: Callable[..., T], /, *args: Any) -> T:
    outer = thread.entries
    try:
        thread.entries = entries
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
    """Inside a hook, the dotted path of its module, function call, point or parameter.

    A module's path starts at the outermost module called, whose own path is `""`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        >>> show = lambda module, args: print(jhooks.current_path())
        >>> with jhooks.register_forward_pre_hook(nnx.Linear, show):
        ...     _ = model(jnp.ones(2))
        layers.0
    """
    return running("current_path").match.path
