"""The objects that a function may change in place while a tool traces it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jhooks._core.modules import libraries
from jhooks._core.modules.library_protocol import ArrayKey, MutableObjects
from jhooks._jax import closures, trees
from jhooks._jax.types import PyTree

T = TypeVar("T")


def candidates(fn: object, arguments: PyTree) -> list[object]:
    """The leaves of `arguments`, and what `fn` holds.

    An object that is not found here is not made mutable, so its library refuses a change to it
    just as it would under `jax.jit`.
    """
    held = closures.reachable(fn, stop=trees.is_opaque)
    return [*jax.tree.leaves(arguments, trees.is_opaque), *held]


class AllMutableObjects(MutableObjects):
    """Those of every library together. Each method applies each library's in turn."""

    def __init__(self, fn: object, arguments: PyTree) -> None:
        objects = candidates(fn, arguments)
        found = (library.mutable_objects(objects) for library in libraries.imported())
        self._parts = [part for part in found if part is not None]
        self.arrays = [part.arrays for part in self._parts]
        self.members = [member for part in self._parts for member in part.members]
        self.roots = [root for part in self._parts for root in part.roots]

    def structure(self) -> list[object]:
        return [item for part in self._parts for item in part.structure()]

    def current(self) -> PyTree:
        return [part.current() for part in self._parts]

    def write(self, arrays: PyTree) -> None:
        for part, own in zip(self._parts, arrays, strict=True):
            part.write(own)

    def holds(self, x: object) -> bool:
        return any(part.holds(x) for part in self._parts)

    def read(self) -> dict[ArrayKey, Any]:
        return {key: x for part in self._parts for key, x in part.read().items()}

    def mutable_during(self, fn: Callable[[], T]) -> T:
        for part in self._parts:
            fn = functools.partial(part.mutable_during, fn)
        return fn()

    def take_changes(self) -> tuple[Callable[[PyTree], None], PyTree]:
        changes = [part.take_changes() for part in self._parts]
        writers = [writer for writer, _ in changes]

        def write(values: PyTree) -> None:
            for writer, own in zip(writers, values, strict=True):
                writer(own)

        return write, [tracers for _, tracers in changes]

    def revert(self) -> None:
        for part in self._parts:
            part.revert()

    def unchanged_by(self, fn: Callable[[], T], arrays: PyTree, is_vmapped: bool = False) -> T:
        for part, own in zip(self._parts, arrays, strict=True):
            fn = functools.partial(part.unchanged_by, fn, own, is_vmapped)
        return fn()
