"""Makes the set of enabled hooks part of every JAX tracing cache key.

A key that JAX has not seen recompiles everything, eager operations included. So sets of hooks
share one *spare* key until a program that hooks could reach is staged under it.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterator

import jax

from jhooks._jax import compat

# Made on import: a context added later would change the key of programs already compiled.
_shared = jax.make_user_context(None)
_local = jax.make_user_context(None)
_fresh = itertools.count(1).__next__


class SharedKey:
    """The key for all threads. Members are random integers, so that their XOR names the set."""

    def __init__(self) -> None:
        self._members: set[int] = set()
        self._digest = 0
        self._spare = _fresh()
        self._claimed: dict[int, tuple[int | None, frozenset[int]]] = {0: (None, frozenset())}

    @contextlib.contextmanager
    def toggling(self, member: int) -> Iterator[None]:
        """Adds or drops `member` around a block that makes the matching change to the hooks."""
        # A trace that overlaps the block sees a mixture of old and new hooks. One that starts
        # now is filed under a key never used again; one under way costs the old set its key.
        if compat.staging_traces():  # One that makes the change itself would do so again.
            self.claim()
        _shared.set_global(_fresh())
        try:
            if compat.another_thread_is_tracing():
                self._retire()
            yield
            self._members ^= {member}
            self._digest ^= member
        finally:
            _shared.set_global(self._claimed.get(self._digest, (self._spare,))[0])

    def claim(self) -> bool:
        """Notes that a program now depends on this set. True if that took the spare key."""
        if self._digest in self._claimed:
            return False
        self._claimed[self._digest] = self._spare, frozenset(self._members)
        self._spare = _fresh()
        return True

    def forget(self, member: int) -> None:
        """Drops the keys of sets that can never return."""
        self._claimed = {d: entry for d, entry in self._claimed.items() if member not in entry[1]}

    def _retire(self) -> None:
        if self._digest in self._claimed:
            self._claimed[self._digest] = _fresh(), frozenset(self._members)
        else:
            self._spare = _fresh()


class LocalKey:
    """The key for one thread's own hooks."""

    def __init__(self) -> None:
        self._spare = _fresh()
        self._claimed = False

    def set(self, lasting: tuple[Hashable, ...], passing: bool) -> None:
        """Keys by the `lasting` hooks, which recur, and afresh if there are `passing` ones."""
        if self._claimed:
            self._spare, self._claimed = _fresh(), False
        key = (lasting, self._spare if passing else None) if lasting or passing else None
        _local(key).__enter__()  # Hooks come and go in any order, so there is no block to exit.

    def claim(self) -> None:
        self._claimed = True
