"""This thread's module calls and hooks in progress."""

import collections
import threading
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jhooks._core.hook import Hook
from jhooks._core.site import Match, Site
from jhooks._jax import HookError, bracket, cache_key, traces
from jhooks._jax.emit import Loops

T = TypeVar("T")


class Running(NamedTuple):
    """A hook in progress."""

    match: Match
    loops: Loops | None = None  # Where the enclosing loops stand. Only a host hook has this.


Entries: TypeAlias = tuple[Site | Running, ...]  # Innermost first.
# How often each hook has matched at each path, by the hook's id and the path.
_MatchCounts: TypeAlias = collections.Counter[tuple[int, str]]


class _Outermost(NamedTuple):
    """The outermost call in progress."""

    depth: int  # How many programs were being built when it began.
    counts: _MatchCounts


class _Thread(threading.local):
    entries: Entries = ()
    outermost: _Outermost | None = None


thread = _Thread()
# The hooks whose result depends on `Match.number`, because they have called `site_key()`.
_counting_hooks = weakref.WeakValueDictionary[int, Hook]()
_counts_by_trace = weakref.WeakKeyDictionary[Any, _MatchCounts]()


def as_outermost(hooks: Container[int], fn: Callable[[], T]) -> T:
    """Calls `fn` as the outermost call, in which matches are numbered from zero.

    `hooks` holds the ids of the enabled hooks.
    """

    def enter() -> None:
        thread.outermost = _Outermost(len(traces.staging()), collections.Counter())
        if _counting_hooks and any(hook_id in hooks for hook_id in list(_counting_hooks)):
            cache_key.set_inner(is_counting=True)

    def leave() -> None:
        thread.outermost = None
        cache_key.set_inner(is_counting=False)

    return bracket(enter, fn, leave)


def numbered(match: Match) -> Match:
    """Counts `match`, and returns it with the number of earlier matches of its hook and path.

    Matches are counted within the outermost call. A site outside any module's call, such as a
    point, is counted within the outermost transform instead.
    """
    if thread.outermost:
        counts = thread.outermost.counts
    else:
        in_progress = list(traces.in_progress())
        if not in_progress:
            return match
        counts = _counts_by_trace.setdefault(in_progress[-1], collections.Counter())
    key = match.hook.id, match.path
    number = counts[key]
    counts[key] += 1
    return match._replace(number=number)


def keep_counting(hook: Hook) -> None:
    """Notes that `hook` depends on the number of its match.

    A transform inside the model, such as `nn.jit`, caches its trace, and would give the next call
    this call's number again. So the cache key of such traces is changed.
    """
    _counting_hooks[hook.id] = hook
    if thread.outermost and len(traces.staging()) > thread.outermost.depth:
        cache_key.set_inner(is_counting=True)
        cache_key.renew_inner()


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
    return any(other.hook is match.hook and other.path == match.path for other in matches)


def running(function_name: str) -> Running:
    """The innermost hook in progress, for a public function that may be called only in a hook."""
    entry = innermost(Running)
    if entry is None:
        raise HookError(f"{function_name}() was called outside a hook. Call it in the hook's body.")
    return entry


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
