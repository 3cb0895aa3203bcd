"""The live hooks: one table for all threads, and one per thread for hooks local to a trace."""

import collections
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

from jhooks._core.diagnostics import diagnostics
from jhooks._core.hook import Hook, State
from jhooks._core.kinds import Kind
from jhooks._core.selector import Selector
from jhooks._jax import Patches, bracket, callbacks, compat, completely, programs, traces
from jhooks._jax.cache_key import Keys, SharedKeys

K = TypeVar("K")
T = TypeVar("T")

lock = threading.RLock()
live: dict[int, dict["Table", Hook]] = {}  # By id, each hook that is registered on any thread.
# Host hooks that a host hook has switched off. Programs already under way pass them over.
muted = weakref.WeakSet[Hook]()
_expired = weakref.WeakSet[Selector]()


class View:
    """The hooks enabled at one moment."""

    def __init__(self, hooks: dict[int, Hook]) -> None:
        self.by_id = hooks
        # The others are found from the sites that carry their ids.
        self.unpinned = [hook for hook in self.by_id.values() if hook.target.accepts]
        self.methods = {hook.method for hook in self.by_id.values() if hook.method}
        kinds = collections.defaultdict[Kind, list[Hook]](list)
        for hook in self.by_id.values():
            kinds[hook.kind].append(hook)
        self.wrappers, self.parametrizations = kinds[Kind.WRAPPER], kinds[Kind.PARAMETRIZATION]
        self.remats = kinds[Kind.REMAT]
        self.sees_calls = bool(self.methods or self.parametrizations)
        self.on_functions = [hook for hook in self.by_id.values() if hook.selector.functions]
        self.functions = list({f for hook in self.on_functions for f in hook.selector.functions})
        # Even a module that no hook reaches owns the calls that it makes, and may read parameters.
        self.needs_every_call = bool(self.functions or self.parametrizations)

    def needing(self, patches: Patches) -> frozenset[int]:
        """The ids of the unpinned hooks whose sites those patches show."""
        return frozenset(hook.id for hook in self.unpinned if patches in hook.target.needs)

    def expected_in(self, method: str) -> list[Hook]:
        """The unpinned hooks that a model's `method` should reach. A mere helper need not."""
        return [h for h in self.unpinned if h.method and method in (h.method, "__call__")]


class Table:
    """Registered hooks, and the patches and the cache key that follow them."""

    def __init__(self, keys: type[Keys]) -> None:
        self.hooks: dict[int, Hook] = {}
        self.enabled: dict[int, Hook] = {}
        self.internal: dict[int, Hook] = {}  # The library's own; see `using`.
        self.keys = keys(self.enabled.keys())
        self._users: dict[Patches, dict[int, Hook]] = {}
        self._view: tuple[View | None, View] | None = None

    def put(self, hook: Hook, state: State, is_internal: bool = False) -> None:
        """Puts `hook` in `state`. An interrupt is raised only once all of that is done."""
        is_live, is_on = state is not State.REMOVED, state is State.ENABLED
        problems = []

        def change() -> None:
            self.keys.before_change()
            self._view = None
            _keep(self.internal if is_internal else self.hooks, hook.id, hook, is_live)
            _keep(self.enabled, hook.id, hook, is_on and not is_internal)
            tables = _keep(live.get(hook.id, {}), self, hook, is_live)
            _keep(live, hook.id, tables, bool(tables))
            reuse = [programs.reuse] if self is shared else []  # Other hooks end before a compile.
            for patches in (*reuse, *hook.needs):
                users = _keep(self._users.get(patches, {}), hook.id, hook, is_live)
                _keep(self._users, patches, users, bool(users))
                (patches.hold if users else patches.release)(self)
            if is_on or callbacks.is_in_callback():
                (muted.discard if is_on else muted.add)(hook)
            problems.append(hook.target.follow(hook, state))
            diagnostics.switched(hook, is_on)
            if not is_live:
                self.keys.forget(hook.id)
            if self is shared or self is _thread.table:
                self.keys.after_change(frozenset(self._users), tuple(self.internal))

        with lock:
            was_live = self in live.get(hook.id, ())
            if (was_live, hook.id in self.enabled) != (is_live, is_on):
                completely(change)
        if problem := next(filter(None, problems), None):
            diagnostics.warn_once(hook, "lost", f"{hook.name} {problem}")

    def view(self, base: View | None = None) -> View:
        cached = self._view
        if cached is None or cached[0] is not base:
            with lock:
                hooks = (base.by_id if base else {}) | self.enabled | self.internal
                cached = self._view = base, View(hooks)
        return cached[1]


def _keep(entries: dict[K, T], key: K, value: T, is_wanted: bool) -> dict[K, T]:
    """Adds or drops an entry."""
    if is_wanted:
        entries[key] = value
    else:
        entries.pop(key, None)
    return entries


class _Thread(threading.local):
    def __init__(self) -> None:
        self.table = Table(Keys)


shared = Table(SharedKeys)
_thread = _Thread()


def local() -> Table:
    return _thread.table


def add(hook: Hook) -> Table:
    """Registers `hook`: for all threads, or inside a trace for the rest of that trace."""
    compat.EVERY_HOOK.require()
    if hook.host:
        compat.HOST_HOOKS.require()
    trace = traces.current()
    table = shared if trace is None else local()

    def expire() -> None:
        is_unused = hook.id in table.hooks and not diagnostics[hook.selector].has_matched
        table.put(hook, State.REMOVED)
        _expired.add(hook.selector)
        if is_unused and not sys.exception():
            where = f"{hook.name} was registered inside a transform such as jit"
            rest = "has ended with it without ever matching. To keep a hook, register it outside."
            diagnostics.warn_once(hook, "unmatched", f"{where}, and {rest}")

    try:
        if trace is not None:
            traces.on_end(trace, expire)
        table.put(hook, State.ENABLED)
    except BaseException:
        table.put(hook, State.REMOVED)
        raise
    return table


def using(hooks: Sequence[Hook], fn: Callable[[], T]) -> T:
    """Calls `fn` with the library's own `hooks`. The same ids find the same cached traces again."""
    compat.EVERY_HOOK.require()
    new = [hook for hook in hooks if hook.id not in local().internal]

    def put(state: State) -> None:
        for hook in new:
            local().put(hook, state, is_internal=True)

    return bracket(lambda: put(State.ENABLED), fn, lambda: put(State.REMOVED))


def still_applies(hook: Hook) -> Callable[[], bool]:
    """A test of whether `hook` is enabled, or has ended with its trace and so is part of it."""
    key, selector = hook.id, hook.selector  # Not the hook, whose closure may hold tracers.
    return lambda: key in consult().by_id or selector in _expired


def view() -> View:
    """The hooks that are enabled for this thread."""
    table = _thread.table
    return table.view(shared.view()) if table.hooks or table.internal else shared.view()


def consult(is_call: bool = False) -> View:
    """Like `view`, for a place where hooks could apply: what is being traced depends on them."""
    if is_call:
        callbacks.raise_pending()
    if live:
        diagnostics.calls += is_call
        if traces.staging():
            local().keys.claim()
            with lock:
                claimed = list(shared.enabled.values()) if shared.keys.claim() else []
            diagnostics.report_compile(claimed)
    return view()
