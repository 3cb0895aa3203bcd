"""Numbers the matches of a hook at one path, so that `site_key` differs from call to call.

Matches are counted within the outermost module's call. A site outside any, such as a point, is
counted within the outermost transform.

When JAX reuses an inner trace, as of `nn.jit`, its Python does not run, and the next call would get
this call's number again. So while a hook that depends on its number is enabled, the inner traces
have a cache key of their own, which is retired whenever the hook has run in one.
"""

import threading
import weakref
from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

from jhooks._core.hook import Hook
from jhooks._core.site import Match
from jhooks._jax import bracket, cache_key, compat, emit, frames, traces
from jhooks._jax.counts import Counts

T = TypeVar("T")


class _Call(NamedTuple):
    """The outermost module's call."""

    depth: int  # How many programs were being built when it began.
    counts: Counts


class _Thread(threading.local):
    call: _Call | None = None
    is_counting_in_transform = False


thread = _Thread()
_counting_hooks = weakref.WeakValueDictionary[int, Hook]()  # With state, or using `site_key()`.
_counts_by_transform = weakref.WeakKeyDictionary[Any, Counts]()


def as_outermost(hooks: Container[int], fn: Callable[[], T]) -> T:
    """Calls `fn` as the outermost module's call. `hooks` holds the ids of the enabled hooks."""
    call = _Call(len(traces.staging()), Counts())

    def enter() -> None:
        thread.call = call
        if _counting_hooks and any(hook_id in hooks for hook_id in list(_counting_hooks)):
            cache_key.set_inner(is_counting=True)

    def leave() -> None:
        thread.call = None
        call.counts.forget_frames()
        cache_key.set_inner(is_counting=thread.is_counting_in_transform)

    return bracket(enter, fn, leave)


def apart(fn: Callable[[], T]) -> T:
    """Calls `fn`, a run that a tool makes, as if the outermost transform held nothing else."""
    transform = traces.outermost()
    outer = _counts_by_transform.pop(transform, Counts())
    try:
        return fn()
    finally:
        _counts_by_transform[transform] = outer


def _current_counts() -> Counts | None:
    if thread.call:
        return thread.call.counts
    transform = traces.outermost()
    if transform is None:
        return None
    counts = _counts_by_transform.get(transform)
    if counts is None:
        counts = _counts_by_transform[transform] = Counts()
    return counts


def _may_be_in_loop() -> bool:
    """False if no loop can have begun since the outermost call did, which saves a walk."""
    if thread.call is None or emit.discarding.value or compat.is_on("jax_disable_jit"):
        return True
    return len(traces.staging()) > thread.call.depth


def numbered(matches: list[Match]) -> list[Match]:
    """Counts each match, and gives it the number of earlier matches of its hook and path."""
    counts = _current_counts() if matches else None
    if counts is None:
        return matches
    runs = frames.body_runs() if _may_be_in_loop() else []
    holds_frames = bool(runs) and compat.is_on("jax_disable_jit")
    if holds_frames and not thread.call and compat.LOCAL_HOOKS.is_available:
        traces.on_end(traces.outermost(), counts.forget_frames)
    counter = counts.inside(runs)
    result = []
    for match in matches:
        key = match.hook.id, match.path
        result.append(match._replace(number=counter[key]))
        counter[key] += 1
    return result


def start_counting(hook: Hook) -> None:
    """While `hook` is enabled, gives the inner traces of each model a cache key of their own."""
    _counting_hooks[hook.id] = hook


def keep_counting(hook: Hook) -> None:
    """Notes that `hook`, which is due to run, depends on the number of its match or its callers."""
    start_counting(hook)
    staging = traces.staging()
    if thread.call:
        is_in_inner_trace = len(staging) > thread.call.depth
    else:
        # No code of ours runs as the next transform begins, as it does when a module is called.
        traces.on_each_outermost(hook.id, _count_in_transform)
        _count_in_transform()
        is_in_inner_trace = bool(staging) and staging[0] is not traces.outermost()
    if is_in_inner_trace:
        cache_key.set_inner(is_counting=True)
        cache_key.renew_inner()


def _count_in_transform() -> None:
    """Gives inner traces their own cache key until the outermost transform ends."""
    transform = traces.outermost()
    if transform is None or thread.is_counting_in_transform:
        return

    def end() -> None:
        thread.is_counting_in_transform = False
        if not thread.call:
            cache_key.set_inner(is_counting=False)

    traces.on_end(transform, end)
    thread.is_counting_in_transform = True
    cache_key.set_inner(is_counting=True)


def forget(hook: Hook) -> None:
    """Called when `hook` is removed."""
    traces.stop_watching_outermost(hook.id)
