"""Makes the set of enabled hooks part of every JAX tracing cache key.

Changing that key recompiles everything, even eager operations. Most sets of hooks never reach a
compiled program, so they share one *unclaimed* key. The first set that does reach a program
*claims* that key, and the other sets get a new one.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Hashable, Set
from typing import Any, NamedTuple, TypeVar

import jax

from jhooks._jax import traces

T = TypeVar("T")

# JAX puts each user context into its cache keys. These are made on import, because adding one later
# would change the key of the programs that are already compiled.
_shared = jax.make_user_context(None)  # For the hooks of all threads.
_local = jax.make_user_context(None)  # For the hooks of one thread.
_inner = jax.make_user_context(None)  # See `_InnerKey`.
_retrace = jax.make_user_context(None)  # See `force_retracing`.
_new_key = itertools.count(1).__next__


class _InnerKey(NamedTuple):
    """The key of the traces that a module makes itself, as with `jit` or `scan`.

    When JAX reuses a trace, its Python does not run, so the calls in it are neither hooked nor
    counted again. A trace that contains such a call is therefore retired, by a new `serial`.

    Attributes:
        intercepted: The serial numbers of the functions whose calls are being intercepted.
        is_counting: Whether a hook depends on how many calls came before.
    """

    intercepted: frozenset[int] = frozenset()
    is_counting: bool = False
    serial: int = 0


class _KeyOfThread(threading.local):
    def __init__(self) -> None:
        self.inner = _InnerKey(serial=_new_key())


_thread = _KeyOfThread()


def set_inner(**changes: Any) -> None:
    """Changes fields of this thread's `_InnerKey`. JAX sees that key only while it is needed."""
    inner = _thread.inner._replace(**changes)
    _thread.inner = inner
    is_needed = bool(inner.intercepted) or inner.is_counting
    key = inner if is_needed else None
    if key != _inner.value:
        _inner(key).__enter__()


def renew_inner() -> None:
    """Makes sure that the traces in progress under the inner key are never used again."""
    set_inner(serial=_new_key())


def shared() -> int | None:
    """The current key of the hooks that apply to all threads."""
    return _shared.value


def without_hooks(fn: Callable[..., T], /, *args: Any) -> T:
    """Calls `fn`, into which no hook is traced, under the key that it would have without any."""
    with _shared(None), _local(None), _inner(None), _retrace(None):
        return fn(*args)


def force_retracing(is_on: bool) -> None:
    """Turning this on makes each compiled function miss the cache, so that its Python runs."""
    _retrace.set_global(_new_key() if is_on else None)


class Keys:
    """Chooses the key for a changing set of hooks. Every method is safe to repeat."""

    def __init__(self, members: Set[int]) -> None:
        self._members = members  # A live view of the ids of the enabled hooks.
        # The set of hooks that each claimed key belongs to. Without hooks, the key is None.
        self._claims: dict[int | None, Set[int]] = {None: frozenset()}
        # A site claims the key only if the patches that reveal it are installed. A program that was
        # traced without them has claimed nothing, and must not be reused once they are. So each
        # value of `patched` has an unclaimed key of its own.
        self._unclaimed: dict[Hashable, int] = collections.defaultdict(_new_key)
        self._patched: Hashable = None
        self._key: int | None = None
        self.retired_count = 0  # It grows whenever the key of some program has become useless.

    def claim(self) -> None:
        """Notes that a program depends on the current set."""
        if self._key not in self._claims:
            self._unclaimed.pop(self._patched, None)
            self._claims[self._key] = frozenset(self._members)

    def choose(self, patched: Hashable) -> int | None:
        """Picks the key after a change. `patched` identifies the patches that are installed."""
        claimed = [key for key, members in self._claims.items() if self._members == members]
        key = claimed[-1] if claimed else self._unclaimed[patched]
        self._patched = patched
        self._key = key
        return key

    def forget(self, member: int) -> None:
        """Drops the keys of the sets that contain a removed hook, since those cannot return."""
        kept = {key: held for key, held in self._claims.items() if member not in held}
        self.retired_count += len(self._claims) - len(kept)
        self._claims = kept

    def is_retired(self, key: int | None) -> bool:
        """Whether no set of hooks will have `key` again."""
        return key not in self._claims and key not in self._unclaimed.values()

    def before_change(self) -> None:
        """Prepares for a change to the set."""

    def after_change(self, patched: Hashable, recurring: tuple[int, ...]) -> None:
        """Keys this thread's traces by the set, and by `recurring`.

        `recurring` holds the ids of jhooks' internal hooks, which are registered again under the
        same ids and should then find their cached traces.
        """
        key = self.choose(patched)
        has_hooks = key is not None or bool(recurring)
        value = (key, recurring) if has_hooks else None
        # Hooks come and go in any order, unlike `with` blocks, so the context is never exited.
        _local(value).__enter__()


class SharedKeys(Keys):
    """Chooses the key of the hooks that apply to all threads.

    A trace on another thread that overlaps a change sees some old hooks and some new ones. Its
    program fits neither set, so it has to end up under a key that is never used again.
    """

    _is_changing = False

    def before_change(self) -> None:
        if self._is_changing:
            return
        # A trace on this thread is making the change itself, and would make it again if it were
        # repeated. So its program is valid for the old set, which claims the key.
        if traces.staging():
            self.claim()
        # A trace that starts during the change gets a throwaway key.
        _shared.set_global(_new_key())
        # A trace that has started already has the old key, so the old set has to give that up.
        if traces.another_thread_is_tracing():
            self._unclaimed.pop(self._patched, None)
            old_claim = self._claims.pop(self._key, None)
            if old_claim is not None:
                self._claims[_new_key()] = frozenset(self._members)
        self._is_changing = True

    def after_change(self, patched: Hashable, recurring: tuple[int, ...]) -> None:
        _shared.set_global(self.choose(patched))
        self._is_changing = False
