"""Temporary changes to other libraries, in place only while something needs them.

Ctrl-C can land between any two lines. So each step here can be run again, and one that is cut
short is run again before the interrupt goes on.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_ABSENT = object()


def completely(step: Callable[[], object]) -> None:
    """Runs `step` to its end, even if it is interrupted. It must be safe to repeat."""
    try:
        step()
    except KeyboardInterrupt:
        completely(step)
        raise


def bracket(enter: Callable[[], object], body: Callable[[], T], leave: Callable[[], object]) -> T:
    """Like try and finally, but an interrupt cannot skip `leave`. It must be safe to repeat."""
    try:
        enter()
        result = body()
        leave()
        return result
    except BaseException:
        completely(leave)
        raise


def _own(owner: Any, name: str) -> Any:
    return owner.__code__ if name == "__code__" else vars(owner).get(name, _ABSENT)


class Patches:
    """Attribute assignments, made by `install` for the first holder and undone after the last."""

    def __init__(self, install: Callable[["Patches"], None]) -> None:
        self._install = install
        self._holders: set[object] = set()
        self.is_installed = False
        self._undo: list[tuple[Any, str, Any, Any]] = []
        self._lock = threading.RLock()

    def set(self, owner: Any, name: str, value: Any) -> None:
        with self._lock:
            if self._holders:
                self._undo.append((owner, name, _own(owner, name), value))
                setattr(owner, name, value)

    def hold(self, holder: object) -> None:
        with self._lock:
            if not self.is_installed:
                self._restore()  # What an interrupted attempt left.
                self._holders.add(holder)
                self._install(self)
                self.is_installed = True
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._restore()

    def _restore(self) -> None:
        self.is_installed = False
        self._holders.clear()
        while self._undo:
            owner, name, old, ours = self._undo[-1]
            if _own(owner, name) is ours:  # Else someone has replaced it, and theirs stands.
                if old is _ABSENT:
                    delattr(owner, name)
                else:  # A notebook's autoreload may have put new code beneath a wrapper.
                    setattr(owner, name, getattr(ours, "__wrapped__", old))
            self._undo.pop()
