"""Holds a state between the steps that update it."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._jax.errors import HookError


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
    cell keeps each version until the next is known to be good, and no step donates one.

    Attributes:
        who: Names the hook and the path in messages.
        leading: The axes that each array has for layers, and for the members of an ensemble.
        types: The shape and dtype of each array, with those axes.
        lock: Held from reading the state until its successor is stored, so that no update is lost.
    """

    def __init__(
        self,
        who: str,
        leading: tuple[int, ...],
        types: Sequence[jax.ShapeDtypeStruct],
        make_initial: Callable[[], list[Any]],
        lock: contextlib.AbstractContextManager[Any],
    ) -> None:
        self.who = who
        self.leading = leading
        self.types = types
        self.lock = lock
        self._make_initial = make_initial
        self._versions = collections.deque[list[Any]]()  # Oldest first. Empty stands for initial.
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
        while len(versions) > 1 and (wait or all(x.is_ready() for x in versions[1][:1])):
            if _has_failed(versions[1]):
                self.set(versions[0])  # The later versions were computed from the failed one.
                break
            versions.popleft()
        return self._versions[-1]

    def push(self, arrays: list[Any]) -> None:
        """Stores what a step has made from `latest()`. It is safe to repeat."""
        if self._versions[-1] is not arrays:
            self._versions.append(arrays)

    def set(self, arrays: list[Any] | None) -> None:
        """Replaces the state. None stands for the initial one."""
        self._versions = collections.deque([] if arrays is None else [arrays])

    def close(self) -> None:
        """Frees the arrays. JAX's caches would keep them for as long as they keep any program."""
        self._is_closed = True
        self.set(None)
