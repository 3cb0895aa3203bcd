"""Makes the set of enabled hooks part of every JAX tracing cache key.

Changing that key recompiles everything, even eager operations. Most sets of hooks never reach a
compiled program, so they share a *spare* key until the first of them does, and *claims* it.
"""

import collections
import itertools
import threading
from collections.abc import Hashable, Set
from typing import Any, NamedTuple

import jax

from jhooks._jax import traces

# Made on import: a context added later would change the key of programs already compiled.
_shared = jax.make_user_context(None)
_local = jax.make_user_context(None)
_inner = jax.make_user_context(None)
_alarm = jax.make_user_context(None)
_fresh = itertools.count(1).__next__


class _Inner(NamedTuple):
    """The key of the traces that a module makes itself, as with `jit` or `scan`.

    While calls are being watched or counted, a trace that has one must not be used again.
    """

    watched: frozenset[int] = frozenset()
    is_counting: bool = False
    serial: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inner = _Inner(serial=_fresh())


_thread = _Thread()


def set_inner(**changes: Any) -> None:
    inner = _thread.inner = _thread.inner._replace(**changes)
    if (key := inner if inner.watched or inner.is_counting else None) != _inner.value:
        _inner(key).__enter__()


def renew_inner() -> None:
    """Makes sure that the traces in progress under that key are never used again."""
    set_inner(serial=_fresh())


def shared() -> int | None:
    return _shared.value


def sound_alarm(is_on: bool) -> None:
    """While it is on, every compiled function is traced again, so that Python gets to run."""
    _alarm.set_global(_fresh() if is_on else None)


class Keys:
    """Chooses the key for a changing set of hooks. Every method is safe to repeat."""

    def __init__(self, members: Set[int]) -> None:
        self._members = members  # A live view.
        self._claims: dict[int | None, Set[int]] = {None: frozenset()}
        # Nobody claims a key for a place that is not watched, so each `watching` has its own spare.
        self._spares: dict[Hashable, int] = collections.defaultdict(_fresh)
        self._watching: Hashable = None
        self._key: int | None = None

    def claim(self) -> bool:
        """Notes that a program now depends on this set. True if that took the spare key."""
        if self._key in self._claims:
            return False
        self._spares.pop(self._watching, None)
        self._claims[self._key] = frozenset(self._members)
        return True

    def choose(self, watching: Hashable) -> int | None:
        """The key, after a change. `watching` names the kinds of place whose tracing is seen."""
        claimed = [key for key, members in self._claims.items() if self._members == members]
        self._watching, self._key = watching, claimed[-1] if claimed else self._spares[watching]
        return self._key

    def forget(self, member: int) -> None:
        """Drops the keys of sets that can never return."""
        self._claims = {key: held for key, held in self._claims.items() if member not in held}

    def is_retired(self, key: int | None) -> bool:
        """Whether no set of hooks will have `key` again."""
        return key not in self._claims and key not in self._spares.values()

    def before_change(self) -> None:
        """Prepares for a change to the set."""

    def after_change(self, watching: Hashable, recurring: tuple[int, ...]) -> None:
        """Keys this thread's traces by the set, and by the ids of hooks that come back."""
        key = self.choose(watching)
        # Hooks come and go in any order, so there is no block to exit.
        _local((key, recurring) if key or recurring else None).__enter__()


class SharedKeys(Keys):
    """The key for all threads. A trace that overlaps a change sees old hooks and new."""

    _is_changing = False

    def before_change(self) -> None:
        if self._is_changing:
            return
        if traces.staging():  # A trace that makes the change itself would do so again.
            self.claim()
        _shared.set_global(_fresh())  # One that starts now gets a key that is never used again.
        if traces.another_thread_is_tracing():  # One under way costs the old set its key.
            self._spares.pop(self._watching, None)
            if self._claims.pop(self._key, None) is not None:
                self._claims[_fresh()] = frozenset(self._members)
        self._is_changing = True

    def after_change(self, watching: Hashable, recurring: tuple[int, ...]) -> None:
        _shared.set_global(self.choose(watching))
        self._is_changing = False
