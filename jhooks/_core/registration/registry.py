"""The live hooks: one table for all threads, and one per thread for hooks local to a trace."""

import collections
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax

from jhooks._core.functions.functions import Intercepted
from jhooks._core.modules import libraries
from jhooks._core.registration.hook import Hook, Status
from jhooks._core.registration.index import Index
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.listeners import listeners
from jhooks._core.registration.needs import Need
from jhooks._core.reports import ahead_of_time
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.selectors.selector import Selector
from jhooks._core.sites import numbering
from jhooks._jax import HookError, Patches, bracket, compat, completely, frames, traces
from jhooks._jax.cache_key import Keys, SharedKeys
from jhooks._jax.effects import callbacks

K = TypeVar("K")
T = TypeVar("T")

lock = threading.RLock()
# By id, each hook that is registered on any thread, enabled or not, with the tables that hold it.
live: dict[int, dict["Table", Hook]] = {}
# A program that is running cannot be traced again. So when a host hook switches a hook off, that
# hook is listed here, and the program's callbacks skip it.
muted = weakref.WeakSet[Hook]()
# The selectors of the hooks that were registered inside a trace, and have ended with it.
_expired = weakref.WeakSet[Selector]()


class View:
    """The hooks enabled at one moment, grouped in advance in the ways that each call asks for."""

    def __init__(self, hooks: dict[int, Hook]) -> None:
        self.by_id = hooks
        # These hooks were not pinned to their modules at registration, as those on an NNX object
        # are, so they must be tried on every site. NNX tries them once, as a model is called, and
        # its sites then report them in `Site.pinned` too.
        self.unpinned = [hook for hook in hooks.values() if hook.target.accepts]
        self._unpinned_index = Index(self.unpinned)
        # Many hooks often have targets that accept the same modules. This has one of each.
        self.targets = list({hook.target.likeness: hook.target for hook in self.unpinned}.values())
        self._needing: dict[Patches, frozenset[int]] = {}
        self.methods = {method for hook in hooks.values() for method in hook.methods}

        self._by_kind = collections.defaultdict[Kind, list[Hook]](list)
        for hook in hooks.values():
            self._by_kind[hook.kind].append(hook)
        self.attaching_kinds = [kind for kind in self._by_kind if kind.attach]
        self.on_functions = [hook for hook in hooks.values() if hook.selector.functions]
        self.functions = {f for hook in self.on_functions for f in hook.selector.functions}
        self.intercepted = Intercepted(self.functions)

        self.needs = Need.NOTHING
        for needs in {hook.needs for hook in hooks.values()}:
            self.needs |= needs
        # A module that no hook selects is usually skipped.
        self.needs_every_call = Need.EVERY_CALL in self.needs
        self.sees_calls = bool(self.methods) or self.needs_every_call

    def of_kind(self, kind: Kind) -> list[Hook]:
        return self._by_kind.get(kind, [])

    def needing(self, patches: Patches) -> frozenset[int]:
        """The ids of the unpinned hooks that need `patches` to see their sites."""
        if patches not in self._needing:
            hooks = [hook for hook in self.unpinned if patches in hook.target.patches]
            self._needing[patches] = frozenset(hook.id for hook in hooks)
        return self._needing[patches]

    def candidates(self, pinned: Collection[int], names: Iterable[str]) -> list[Hook]:
        """The hooks worth trying on a site that has those `pinned` to it, and may have `names`."""
        hooks = [self.by_id[hook_id] for hook_id in pinned if hook_id in self.by_id]
        return hooks + [
            hook for hook in self._unpinned_index.candidates(names) if hook.id not in pinned
        ]

    def expected_in(self, method: str) -> list[Hook]:
        """The unpinned hooks that should match somewhere when a model's `method` is called.

        `__call__` should reach them all. Another method may be a helper that runs only part of the
        model, so it is expected to reach only the hooks that are on its name alone.
        """
        on_calls = (hook for hook in self.unpinned if hook.method)
        return [hook for hook in on_calls if method == "__call__" or hook.methods == {method}]


class _CachedView(NamedTuple):
    base: View | None
    view: View


class Table:
    """Registered hooks, and the patches and the cache key that follow them.

    Attributes:
        hooks: The user's hooks by id, enabled or not.
        enabled: Those of them that are enabled.
        internal: The hooks of jhooks' own tools; see `using`.
        keys: Chooses JAX's cache key for the enabled hooks.
    """

    def __init__(self, keys: type[Keys]) -> None:
        self.hooks: dict[int, Hook] = {}
        self.enabled: dict[int, Hook] = {}
        self.internal: dict[int, Hook] = {}
        self.keys = keys(self.enabled.keys())
        self._patch_users: dict[Patches, dict[int, Hook]] = {}
        self._cached_view: _CachedView | None = None

    def put(self, hook: Hook, status: Status, is_internal: bool = False) -> None:
        """Puts `hook` in `status`. An interrupt is raised only once all of that is done."""
        is_live = status is not Status.REMOVED
        is_enabled = status is Status.ENABLED
        problems = []

        # Ctrl-C can land on any line, and `completely` then runs this again from its start. So each
        # step, here and in the methods that it calls, must be safe to repeat.
        def change() -> None:
            self.keys.before_change()
            self._cached_view = None
            self._update_entries(hook, status, is_internal)
            self._update_patches(hook, is_live)
            if is_enabled:
                muted.discard(hook)
            elif callbacks.is_in_callback():
                muted.add(hook)
            problems.append(hook.target.on_status_change(hook, status))
            diagnostics.switched(hook, is_enabled)
            if is_enabled and self is not shared:
                diagnostics[hook.selector].custom_calls_around = len(frames.custom_calls())
            if not is_live:
                self.keys.forget(hook.id)
                numbering.forget(hook)
                hook.runner.close()
            # A handle may be used on another thread, whose own cache key must stay as it is.
            if self is shared or self is _thread.table:
                self.keys.after_change(frozenset(self._patch_users), tuple(self.internal))

        with lock:
            was_live = self in live.get(hook.id, ())
            was_enabled = hook.id in self.enabled
            if was_live != is_live or was_enabled != is_enabled:
                if self is shared:
                    _refuse_in_one_process(hook)
                completely(change)
        # The error waits until the change is complete.
        problem = next(filter(None, problems), None)
        if problem:
            raise HookError(f"{hook.name} {problem}")

    def _update_entries(self, hook: Hook, status: Status, is_internal: bool) -> None:
        is_live = status is not Status.REMOVED
        registered = self.internal if is_internal else self.hooks
        _set_or_drop(registered, hook.id, hook, is_live)
        _set_or_drop(self.enabled, hook.id, hook, status is Status.ENABLED and not is_internal)
        tables = live.get(hook.id, {})
        _set_or_drop(tables, self, hook, is_live)
        _set_or_drop(live, hook.id, tables, bool(tables))

    def _update_patches(self, hook: Hook, is_live: bool) -> None:
        """Holds each patch that `hook` needs for as long as any hook of this table needs it."""
        needed = hook.patches
        if Need.NO_TRIALS in hook.needs:
            needed += libraries.trial_patches()
        # A hook that is local to a trace ends before that is compiled, and needs none of these.
        if self is shared:
            of_listeners = [patches for listener in listeners for patches in listener.patches]
            needed = [*of_listeners, _compiled_programs.patches, *needed]
        for patches in needed:
            users = self._patch_users.get(patches, {})
            _set_or_drop(users, hook.id, hook, is_live)
            _set_or_drop(self._patch_users, patches, users, bool(users))
            if users:
                patches.hold(self)
            else:
                patches.release(self)

    def hold_patches(self, hook: Hook) -> None:
        """Holds the patches that a registered hook has come to need."""
        completely(lambda: self._update_patches(hook, is_live=True))

    def view(self, base: View | None = None) -> View:
        """The hooks of `base`, and this table's. It is the same object until either changes."""
        cached = self._cached_view
        if cached is None or cached.base is not base:
            with lock:
                inherited = base.by_id if base else {}
                internal = list(self.internal.values())
                for hides in {hook.kind.hides for hook in internal if hook.kind.hides}:
                    hidden = set(hides(list(inherited.values()), internal))
                    inherited = {i: hook for i, hook in inherited.items() if hook not in hidden}
                cached = _CachedView(base, View(inherited | self.enabled | self.internal))
                self._cached_view = cached
        return cached.view


def _refuse_in_one_process(hook: Hook) -> None:
    """Another set of hooks is another program, whose collectives the other processes would lack."""
    if callbacks.is_in_callback() and jax.process_count() > 1:
        raise HookError(
            f"{hook.name} cannot be registered, switched or removed from a host hook or a `log` in "
            "a job of several processes, which would then run different programs. Do that between "
            "steps, in every process."
        )


def _set_or_drop(entries: dict[K, T], key: K, value: T, is_wanted: bool) -> None:
    if is_wanted:
        entries[key] = value
    else:
        entries.pop(key, None)


class _TableOfThread(threading.local):
    def __init__(self) -> None:
        self.table = Table(Keys)


shared = Table(SharedKeys)
_compiled_programs = ahead_of_time.CompiledPrograms(shared.enabled)
_thread = _TableOfThread()


def local() -> Table:
    """The table of the hooks that are local to this thread's traces."""
    return _thread.table


def add(hook: Hook) -> Table:
    """Registers `hook`: for all threads, or inside a trace for the rest of that trace."""
    compat.EVERY_HOOK.require()
    if Need.CALL_NUMBERS in hook.needs:
        numbering.start_counting(hook)
    trace = traces.current()
    table = shared if trace is None else local()

    def expire() -> None:
        is_unused = hook.id in table.hooks and not diagnostics[hook.selector].has_matched
        table.put(hook, Status.REMOVED)
        _expired.add(hook.selector)
        # If the trace is ending with an error, the hook may not have had its chance.
        if is_unused and not sys.exception():
            where = f"{hook.name} was registered inside a transform such as jit"
            rest = "has ended with it without ever matching. To keep a hook, register it outside."
            diagnostics.warn_once(hook, "unmatched", f"{where}, and {rest}")

    try:
        if trace is not None:
            traces.on_end(trace, expire)
        table.put(hook, Status.ENABLED)
    except BaseException:
        table.put(hook, Status.REMOVED)
        raise
    return table


def using(hooks: Sequence[Hook], fn: Callable[[], T]) -> T:
    """Calls `fn` with the internal `hooks` of a tool enabled on this thread.

    Their ids are part of JAX's cache key, so a later call with the same ids reuses the traces.
    """
    compat.EVERY_HOOK.require()
    new = [hook for hook in hooks if hook.id not in local().internal]
    for hook in new:
        if Need.CALL_NUMBERS in hook.needs:
            numbering.start_counting(hook)

    def put(status: Status) -> None:
        for hook in new:
            local().put(hook, status, is_internal=True)

    return bracket(lambda: put(Status.ENABLED), fn, lambda: put(Status.REMOVED))


def patch_every_library(hook: Hook) -> None:
    """Lets `hook` see the calls of each library from now on, until it is removed."""
    with lock:
        for table, registered in live.get(hook.id, {}).items():
            if not registered.patches_behind_bridges:
                for library in libraries.imported():
                    registered.patches_behind_bridges.extend(library.call_patches)
                table.hold_patches(registered)


def still_applies(hook: Hook) -> Callable[[], bool]:
    """Returns a test of whether a tensor hook should still run when its gradient arrives.

    It should if it is enabled. It also should if it has ended with the trace in which it was
    registered, because it is then part of that trace's program.
    """
    # Programs keep the test, so it must not hold the hook, whose closure may have tracers.
    hook_id = hook.id
    selector = hook.selector
    return lambda: hook_id in consult().by_id or selector in _expired


def view() -> View:
    """The hooks that are enabled for this thread."""
    table = _thread.table
    if table.hooks or table.internal:
        return table.view(shared.view())
    return shared.view()


def consult(is_call: bool = False) -> View:
    """Like `view`, for a place where hooks could apply.

    A program that is being built here depends on the enabled hooks, so they claim their cache key.
    With `is_call`, the place counts as a model running, and a host hook's pending error is raised.
    """
    if is_call:
        callbacks.raise_pending()
    if live:
        if is_call:
            diagnostics.calls += 1
        if traces.staging():
            local().keys.claim()
            with lock:
                shared.keys.claim()
    return view()
