"""Numbers the matches of a hook at one path, for `site_key` and for an `at` such as "fc#1".

Matches are counted within the outermost module's call. A site outside any, such as a point, is
counted within the outermost transform.

When JAX reuses an inner trace, as of `nn.jit`, its Python does not run, and the next call would get
this call's number again. So while a hook that depends on its number is enabled, the inner traces
have a cache key of their own, which is retired whenever the hook has run in one.
"""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable
from typing import Any, NamedTuple, TypeVar

from jhooks._core.registration.hook import Hook
from jhooks._core.registration.matches import Match
from jhooks._core.registration.needs import Need
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import stack
from jhooks._core.sites.counts import Counts
from jhooks._core.sites.site import Call, Site
from jhooks._jax import HookError, bracket, cache_key, compat, frames, traces

T = TypeVar("T")


class _CountedCall(NamedTuple):
    """The outermost module's call."""

    depth: int  # How many programs were being built when it began.
    counts: Counts
    frame: int  # The id of the Python frame that makes it.


class _CountingThread(threading.local):
    call: _CountedCall | None = None
    is_counting_in_transform = False


thread = _CountingThread()
_counting_hooks = weakref.WeakValueDictionary[int, Hook]()  # Those that depend on a number.
_counts_by_transform = weakref.WeakKeyDictionary[Any, Counts]()


def as_outermost(hooks: Container[int], fn: Callable[[], T]) -> T:
    """Calls `fn` as the outermost module's call. `hooks` holds the ids of the enabled hooks."""
    call = _CountedCall(len(traces.staging()), Counts(), id(sys._getframe()))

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
    if thread.call is None or traces.in_trial.value or compat.is_on("jax_disable_jit"):
        return True
    return len(traces.staging()) > thread.call.depth


def numbered(site: Site, matches: list[Match]) -> list[Match]:
    """Counts each match, and gives it the number of earlier matches of its hook and path."""
    result = []
    counter = _counter() if matches else None
    for match in matches:
        hook = match.hook
        if hook.id not in site.numbers:  # A site is asked again if its hooks have changed.
            # A point may have the path of a module, and is counted apart from that.
            site.numbers[hook.id] = _next(match, isinstance(site, Call), counter)
            if hook.goes_by_number:
                check_countable(match, site)
        result.append(match._replace(number=site.numbers[hook.id]))
    return result


def next_number(match: Match, key: Hashable) -> int:
    """How often `key` has come up for that hook and path before."""
    return _next(match, key, _counter())


def _next(match: Match, key: Hashable, counter: Counter[Hashable] | None) -> int:
    if match.hook.counter:
        return match.hook.counter(match, key)
    if counter is None:
        return 0
    return _take(counter, (match.hook.id, match.path, match.method, key))


def _take(counter: Counter[Hashable], key: Hashable) -> int:
    counter[key] += 1
    return counter[key] - 1


def _counter() -> Counter[Hashable] | None:
    """The counts as they stand at this place in the program."""
    counts = _current_counts()
    if counts is None:
        return None
    runs = frames.body_runs(thread.call and thread.call.frame) if _may_be_in_loop() else []
    holds_frames = bool(runs) and compat.is_on("jax_disable_jit")
    if holds_frames and not thread.call and compat.LOCAL_HOOKS.is_available:
        traces.on_end(traces.outermost(), counts.forget_frames)
    return counts.inside(runs)


def check_countable(match: Match, site: Site) -> None:
    """For a hook that goes by number, raises if `site` may have another number in a capture."""
    keep_counting(match.hook)
    if all(part.call is None for part in match.selecting):
        return
    around = [entry for entry in stack.thread.entries if isinstance(entry, Site)]
    if thread.call and frames.is_in_custom_derivative(thread.call.frame):
        problem = "inside a function with a custom derivative, whose rules JAX traces apart"
    elif frames.is_in_python_branch():
        problem = "in a cond under jax.disable_jit(), which runs only the branch that it takes"
    elif any(site.repeats(outer) for outer in around if outer is not site):
        problem = "inside a call of itself, and a capture numbers the inner call first"
    else:
        return
    raise HookError(
        f"{match} selects a call by number, and could get another than you mean: that call is "
        f"made {problem}. Select every call, and tell them apart by their arguments."
    )


def check_run(match: Match, site: Site) -> None:
    """Raises if a hook selects by number while only a part of its target is seen to run."""
    hook = match.hook
    if hook.counter or all(part.call is None for part in match.selecting):
        return
    # Behind a bridge, only the sites around this one know the target.
    around = [entry for entry in stack.thread.entries if isinstance(entry, Site)]
    if any(other.is_in_run_of_part(hook) for other in (site.outside_bridges(), *around)):
        raise HookError(
            f"{match} selects a call by number, but a part of its target is called from outside "
            "the target's methods, and the count starts again at each such call. That is so in a "
            "function given to `apply`, and in an NNX method that was looked up before "
            "registration. Call the method on the model, or make that part the target."
        )


class FunctionCounter:
    """A hook's `counter`, for a tool that counts within its function and not within one model."""

    def __init__(self) -> None:
        self._frame: int | None = None
        self._counts = Counts()

    def during(self, fn: Callable[[], T]) -> T:
        """Calls the tool's function."""
        self._frame = id(sys._getframe())
        _count_in_transform()
        return fn()

    def __call__(self, match: Match, key: Hashable) -> int:
        cache_key.renew_inner()  # The function may call a jitted model twice.
        counter = self._counts.inside(frames.body_runs(self._frame))
        return _take(counter, (match.own_key.unnumbered, key))


def start_counting(hook: Hook) -> None:
    """While `hook` is enabled, gives the inner traces of each model a cache key of their own."""
    _counting_hooks[hook.id] = hook


def keep_counting(hook: Hook) -> None:
    """Notes that `hook`, which is due to run, depends on the number of its match or its callers."""
    start_counting(hook)
    if not thread.call:
        # No code of ours runs as the next transform begins, as it does when a module is called.
        traces.on_each_outermost(hook.id, _count_in_transform)
        _count_in_transform()
    if _is_in_inner_trace():
        cache_key.set_inner(is_counting=True)
        cache_key.renew_inner()


def _is_in_inner_trace() -> bool:
    staging = traces.staging()
    if thread.call:
        return len(staging) > thread.call.depth
    return bool(staging) and staging[0] is not traces.outermost()


def number_of(match: Match) -> int:
    """The number of the call, for a hook that is running and asks for it."""
    notes = diagnostics[match.hook.selector]
    if notes.has_gone_uncounted:
        raise HookError(
            f"{match} asks which call it is in, as site_key() does, but did not in an earlier "
            "backward pass. So the calls in an inner jit, scan or remat have not been counted. "
            "Ask each time that the hook runs."
        )
    notes.asks_for_number = True
    keep_counting(match.hook)
    return match.number


def count_for_backward_pass(hook: Hook) -> None:
    """A gradient hook asks too late. So it is taken to ask until it has run without doing so."""
    if not _is_in_inner_trace():
        return
    notes = diagnostics[hook.selector]
    if notes.asks_for_number is False and Need.CALL_NUMBERS not in hook.needs:
        notes.has_gone_uncounted = True
    else:
        keep_counting(hook)


def note_backward_run(hook: Hook) -> None:
    """Called after a gradient hook has run."""
    notes = diagnostics[hook.selector]
    if notes.asks_for_number is None:
        notes.asks_for_number = False
        if Need.CALL_NUMBERS not in hook.needs:
            _counting_hooks.pop(hook.id, None)
            forget(hook)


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
    traces.forget_outermost(hook.id)
