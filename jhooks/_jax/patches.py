"""Temporary changes to other libraries, in place only while something needs them.

Ctrl-C can land between any two lines, and would leave a library half patched. So each step here is
safe to repeat, and an interrupted step is run again before the `KeyboardInterrupt` is passed on.
"""

import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

T = TypeVar("T")
_ABSENT = object()


def completely(step: Callable[[], object]) -> None:
    """Runs `step` to its end, even if it is interrupted. `step` must be safe to repeat."""
    try:
        step()
    except KeyboardInterrupt:
        completely(step)
        raise


def bracket(enter: Callable[[], object], body: Callable[[], T], leave: Callable[[], object]) -> T:
    """Runs `body` between `enter` and `leave`, and returns its result.

    An interrupt can cut a `finally` block short. Here `leave` is then run again, so it must be safe
    to repeat, and safe to run after an `enter` that did not finish.
    """
    try:
        enter()
        result = body()
        leave()
        return result
    except BaseException:
        completely(leave)
        raise


def _own_attribute(owner: Any, name: Any) -> Any:
    """The attribute as `owner` itself stores it, ignoring inheritance and descriptors."""
    if isinstance(owner, dict):
        return owner.get(name, _ABSENT)
    if name == "__code__":  # A function does not keep its code in its `__dict__`.
        return owner.__code__
    return vars(owner).get(name, _ABSENT)


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, dict):  # JAX keeps the rules of its transforms in dicts.
        owner[name] = value
    else:
        setattr(owner, name, value)


class _Assignment(NamedTuple):
    owner: Any
    name: Any
    old: Any
    new: Any


class Patches:
    """Attribute assignments, made by `install` for the first holder and undone after the last."""

    def __init__(self, install: Callable[["Patches"], None]) -> None:
        self._install = install
        self._holders: set[object] = set()
        self.is_installed = False
        self._undo: list[_Assignment] = []
        self._lock = threading.RLock()

    def set(self, owner: Any, name: Any, value: Any) -> None:
        """Assigns an attribute, or an item of a dict, until the last holder is gone.

        With no holder it does nothing.
        """
        with self._lock:
            if self._holders:
                old = _own_attribute(owner, name)
                self._undo.append(_Assignment(owner, name, old, value))
                _assign(owner, name, value)

    def hold(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)  # At once, since a finalizer may release the last other one.
            if not self.is_installed:
                self._restore()  # An interrupted attempt may have left some assignments behind.
                self._holders.add(holder)
                self._install(self)
                self.is_installed = True

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._restore()

    def _restore(self) -> None:
        self.is_installed = False
        self._holders.clear()
        while self._undo:
            # The entry is popped only once it is undone, so that an interrupt cannot lose it.
            owner, name, old, new = self._undo[-1]
            # If someone else has replaced the attribute since, their value stays.
            if _own_attribute(owner, name) is new:
                if old is _ABSENT:
                    delattr(owner, name)
                else:
                    # A notebook's autoreload may have put a newer function beneath our wrapper.
                    _assign(owner, name, getattr(new, "__wrapped__", old))
            self._undo.pop()


class LastingPatches(Patches):
    """Patches that stay once they are installed.

    JAX may bind a cached body, or lower and run a program, after the hook in it has gone. Since
    every later program meets these patches, each must pass on `*args, **kwargs` at once unless the
    program has something of ours in it.

    Attributes:
        installed: Those that are in place, oldest first, so that a test can undo them.
    """

    installed: ClassVar[list["LastingPatches"]] = []

    def install(self) -> None:
        if not self.is_installed:
            self.installed.append(self)
            completely(lambda: self.hold(self))

    def uninstall(self) -> None:
        self.release(self)
        self.installed.remove(self)
