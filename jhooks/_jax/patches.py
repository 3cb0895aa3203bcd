"""Temporary changes to other libraries, in place only while something needs them."""

import threading
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Attribute assignments made for the first user and undone after the last."""

    def __init__(self, *installers: Callable[["Patches"], None]) -> None:
        self.installers = list(installers)
        self._users = 0
        self._undo: list[tuple[Any, str, Any, Any]] = []
        self._lock = threading.RLock()

    def set(self, owner: Any, name: str, value: Any) -> None:
        with self._lock:
            if self._users:
                self._undo.append((owner, name, vars(owner).get(name, _ABSENT), value))
                setattr(owner, name, value)

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            try:
                for install in self.installers:
                    install(self)
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            while self._undo and not self._users:
                owner, name, old, ours = self._undo.pop()
                if vars(owner).get(name) is not ours:
                    continue  # Someone has replaced it since, and theirs stands.
                if old is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, old)
