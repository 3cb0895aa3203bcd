"""The live hooks: one table for all threads, and one per thread for hooks local to a trace."""

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jhooks._core.hook import Hook
from jhooks._core.view import View
from jhooks._jax import compat
from jhooks._jax.cache_key import LocalKey, SharedKey
from jhooks._jax.errors import warn
from jhooks._jax.patches import Patches

_RECOMPILES_BEFORE_WARNING = 10

# Held by every live hook. It sees all modules, hooked or not: a program staged unseen under the
# spare key would be reused for the next set of hooks.
interception = Patches(lambda _: compat.require())
lock = threading.RLock()
live_ids: collections.Counter[int] = collections.Counter()
calls_seen = 0


class Table:
    """Registered hooks, and the cache key that follows the enabled ones."""

    def __init__(self) -> None:
        self.hooks: dict[int, Hook] = {}
        self.lasting: set[int] = set()  # The ids of the library's own hooks; see `using`.
        self._view: View | None = None

    def add(self, hook: Hook) -> None:
        with lock:
            interception.acquire()
            self.hooks[hook.id] = hook
            live_ids[hook.id] += 1
            try:
                self.switch(hook, True)
            except BaseException:
                self.remove(hook)
                raise

    def remove(self, hook: Hook) -> None:
        with lock:
            if self.hooks.get(hook.id) is not hook:
                return
            with self._changing(hook, hook.status.enabled):
                hook.status.enabled, hook.status.removed = False, True
                del self.hooks[hook.id]
                live_ids[hook.id] -= 1
                if not live_ids[hook.id]:
                    del live_ids[hook.id]
                hook.target.detach(hook)
                interception.release()

    def switch(self, hook: Hook, on: bool) -> None:
        with lock:
            if hook.status.enabled != on:
                with self._changing(hook, True):
                    (hook.target.attach if on else hook.target.detach)(hook)
                    hook.status.enabled = on

    def _changing(self, hook: Hook, toggles: bool) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def enabled(self) -> list[Hook]:
        return [hook for hook in self.hooks.values() if hook.status.enabled]


class _SharedTable(Table):
    def __init__(self) -> None:
        super().__init__()
        self._key = SharedKey()
        self.compiles: collections.Counter[Any] = collections.Counter()

    @contextlib.contextmanager
    def _changing(self, hook: Hook, toggles: bool) -> Iterator[None]:
        with self._key.toggling(hook.salt) if toggles else contextlib.nullcontext():
            self._view = None
            yield
        if hook.status.removed:
            self._key.forget(hook.salt)

    def view(self) -> View:
        view = self._view
        if view is None:
            with lock:
                view = self._view = View(self.enabled())
        return view

    def claim(self) -> None:
        with lock:
            if not self._key.claim():
                return
            new = [hook for hook in self.enabled() if not hook.compiled]
            for hook in new:
                hook.compiled = True
            by_code = {getattr(hook.fn, "__code__", type(hook.fn)): hook for hook in new}
            self.compiles.update(by_code.keys())
        for code, hook in by_code.items():
            if self.compiles[code] == _RECOMPILES_BEFORE_WARNING:
                warn(
                    f"{hook.name} has been registered {_RECOMPILES_BEFORE_WARNING} times, and each "
                    "time costs a compile. Register it once and use the handle's disable() and "
                    "enable(). If it closes over changing values, register it inside the jitted "
                    "function and pass them as arguments."
                )


class _LocalTable(Table):
    def __init__(self) -> None:
        super().__init__()
        self.key = LocalKey()
        self._base: View | None = None

    @contextlib.contextmanager
    def _changing(self, hook: Hook, toggles: bool) -> Iterator[None]:
        yield
        self._view = None
        if self is _thread.table:
            ids = [hook.id for hook in self.enabled()]
            lasting = tuple(i for i in ids if i in self.lasting)
            self.key.set(lasting, passing=len(lasting) < len(ids))

    def view(self, base: View) -> View:
        if self._view is None or self._base is not base:
            self._view, self._base = View([*base.by_id.values(), *self.enabled()]), base
        return self._view

    def remove(self, hook: Hook) -> None:
        super().remove(hook)
        self._base = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.table = _LocalTable()


shared = _SharedTable()
_thread = _Thread()


def local() -> Table:
    return _thread.table


def add(hook: Hook) -> Table:
    """Registers `hook`: for all threads, or inside a trace for the rest of that trace."""
    trace = compat.current_trace()
    table = shared if trace is None else _thread.table
    table.add(hook)

    def expire() -> None:
        is_unused = not (hook.matched or hook.status.removed or hook.warned_unmatched)
        hook.status.trace_ended = True
        table.remove(hook)
        if is_unused and not sys.exception():
            warn(
                f"{hook.name} was registered inside a transform such as jit, and has ended with "
                "it without ever matching. To keep a hook, register it outside."
            )

    if trace is not None:
        compat.on_trace_end(trace, expire)
    return table


@contextlib.contextmanager
def using(hooks: Sequence[Hook]) -> Iterator[None]:
    """Enables `hooks` on this thread. Hooks with the same ids find the same cached traces again."""
    table = _thread.table
    with contextlib.ExitStack() as stack:
        for hook in hooks:
            if hook.id not in table.hooks:
                table.lasting.add(hook.id)
                stack.callback(table.lasting.discard, hook.id)
                table.add(hook)
                stack.callback(table.remove, hook)
        yield


def view() -> View:
    """The hooks that are enabled for this thread."""
    table = _thread.table
    return table.view(shared.view()) if table.hooks else shared.view()


def consult(counts: bool = True) -> View:
    """Like `view`, for a place where hooks could apply: what is being traced depends on them."""
    global calls_seen
    if live_ids:
        calls_seen += counts
        if compat.staging_traces():
            _thread.table.key.claim()
            shared.claim()
    return view()
