"""Holds a state between the steps that update it."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._jax import HookError, traces, trees, warn

_QUEUED_VERSIONS = 3


def _is_ready(arrays: Sequence[Any]) -> bool:
    """Whether the step that computes `arrays` has ended."""
    for array in arrays[:1]:
        with traces.evaluating():
            numbers: Any = jax.random.key_data(array) if trees.is_key(array) else array
        return numbers.is_ready()
    return True


def _has_failed(arrays: Sequence[Any]) -> bool:
    """Waits for the step that computes `arrays`. Its error is left to whoever reads its results."""
    try:
        for array in arrays[:1]:
            array.block_until_ready()
    except jax.errors.JaxRuntimeError:
        return True
    return False


class Cell:
    """The arrays of one state.

    A step returns before it has run, and if it then fails, so does every use of its results. So a
    cell keeps the last version that is known to be good, and no step donates one. Of the steps that
    are queued it keeps only the newest few, since each version is a copy of the state.

    Attributes:
        who: Names the hook and the path in messages.
        leading: The axes that each array has for layers, and for the members of an ensemble.
        types: The shape and dtype of each array, with those axes.
        lock: Held from reading the state until its successor is stored, so that no update is lost.
        mesh: If several processes share the state, the mesh of a step that they all run.
    """

    def __init__(
        self,
        who: str,
        leading: tuple[int, ...],
        types: Sequence[jax.ShapeDtypeStruct],
        make_initial: Callable[[], list[Any]],
        lock: contextlib.AbstractContextManager[Any],
        is_paused: Callable[[], bool],
    ) -> None:
        self.who = who
        self.leading = leading
        self.types = types
        self.lock = lock
        self.mesh: jax.sharding.Mesh | None = None
        self._make_initial = make_initial
        self._is_paused = is_paused
        self._versions = collections.deque[list[Any]]()  # Oldest first. Empty stands for initial.
        self._skipped = 0  # How many versions have been dropped between the first two.
        self._has_local_updates = False
        self._is_closed = False

    def latest(self, wait: bool = False) -> list[Any]:
        """The newest version that is not known to have failed. With `wait`, that has not."""
        if self._is_closed:
            raise HookError(
                f"{self.who} is still part of this program, but its state went with its handle "
                "when it was removed. Keep the handle for as long as the program runs."
            )
        versions = self._versions
        if not versions:
            versions.append(self._make_initial())
        while len(versions) > 1 and (wait or _is_ready(versions[1])):
            if _has_failed(versions[1]):
                self._go_back()
                break
            versions.popleft()
            self._skipped = 0
        return self._versions[-1]

    def _go_back(self) -> None:
        """Drops a version that has failed, and the later ones, which were computed from that."""
        skipped = self._skipped
        self.set(self._versions[0])
        if skipped:
            raise HookError(
                f"{self.who} has state, and one of many steps that were queued has failed. The "
                f"state has gone back to before them, and may lack up to {skipped} that did "
                "succeed. Assign `handle.state` from a checkpoint, or go on from here."
            )

    def push(self, arrays: list[Any]) -> None:
        """Stores what a step has made from `latest()`. It is safe to repeat."""
        # A step that was compiled ahead of time still has a hook that is disabled.
        if self._versions[-1] is arrays or self._is_paused():
            return
        if jax.process_count() > 1 and all(x.is_fully_addressable for x in arrays):
            if self.mesh is not None:
                warn(
                    f"{self.who} has a state that all processes share, so a run in this process "
                    "alone does not update it. To leave the hook out, disable it meanwhile."
                )
                return
            self._has_local_updates = True
        self._versions.append(arrays)
        if len(self._versions) > 1 + _QUEUED_VERSIONS:
            self._skipped += 1
            del self._versions[1]

    def share_over(self, mesh: jax.sharding.Mesh) -> None:
        """Is called as a step of several processes, which must all have the same, is lowered."""
        if self._has_local_updates and self.types:
            raise HookError(
                f"{self.who} has a state that this process has updated alone, and is now in a step "
                "of several processes. Call `handle.reset()` first, or assign the same "
                "`handle.state` in each."
            )
        self.mesh = mesh

    def set(self, arrays: list[Any] | None) -> None:
        """Replaces the state. None stands for the initial one."""
        self._versions = collections.deque([] if arrays is None else [arrays])
        self._skipped = 0
        self._has_local_updates = False

    def close(self) -> None:
        """Frees the arrays. JAX's caches would keep them for as long as they keep any program."""
        self._is_closed = True
        self.set(None)
