"""The objects that a function may change in place while it is traced."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

from jhooks._core.modules import libraries
from jhooks._jax import closures, trees
from jhooks._jax.types import PyTree

T = TypeVar("T")
# Names an array in a mutable object: its path, the id of the object, and which leaf it is there.
ArrayKey: TypeAlias = tuple[str, int, int]


class _Numbered(NamedTuple):
    """Stands for the object that has this number."""

    number: int


@dataclasses.dataclass(frozen=True)
class Hollow:
    """A pytree without its arrays, and with numbers for mutable objects. A cache may keep it."""

    skeleton: trees.Skeleton

    @classmethod
    def of(cls, tree: PyTree, numbers: Mapping[int, int]) -> tuple[list[Any], "Hollow"]:
        """The arrays of `tree`, and the rest. `numbers` has those of the objects, by id."""
        arrays, skeleton = trees.split(tree, is_leaf=lambda x: id(x) in numbers)
        rest = [_Numbered(numbers[id(x)]) if id(x) in numbers else x for x in skeleton.rest]
        return arrays, cls(dataclasses.replace(skeleton, rest=tuple(rest)))

    def fill(self, arrays: Iterator[Any], objects: Sequence[Any]) -> PyTree:
        """The pytree, with as many of `arrays` as it needs."""
        rest = [objects[x.number] if type(x) is _Numbered else x for x in self.skeleton.rest]
        return dataclasses.replace(self.skeleton, rest=tuple(rest)).fill(arrays)


class Changes:
    """What a function has done to some objects, without the arrays. This base class is nothing."""

    def apply(self, members: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """Does the same to `members`. Returns them, and then the objects that it has added."""
        return members


class Changed(NamedTuple):
    """`changes`, with the arrays that they need and, by id, the number of each object."""

    arrays: list[Any]
    numbers: Mapping[int, int]
    changes: Changes


class MutableObjects:
    """Objects that a function may change in place. This base class has none.

    The function never changes the objects themselves, which other threads may be using.

    Attributes:
        roots: The objects that were found.
        members: Those, and all that they hold.
        arrays: What the members held when they were found.
    """

    roots: Sequence[Any] = ()
    members: Sequence[Any] = ()
    arrays: Sequence[Any] = ()

    def structure(self) -> list[object]:
        """All that a trace could see of the objects, but for their arrays and their hooks."""
        return []

    def are_as_found(self) -> bool:
        """A quick test that nothing has been assigned to them since they were found."""
        return True

    def read(self) -> dict[ArrayKey, Any]:
        """The arrays that the objects hold now."""
        return {}

    def mutable_here(self) -> set[int]:
        """The ids of the members that may be changed in the current trace."""
        return set()

    def changing(
        self, fn: Callable[[], T], arrays: Sequence[Any], mutable: set[int]
    ) -> tuple[T, Changed]:
        """Calls `fn`, for which the objects hold `arrays`. It may change those in `mutable`."""
        return fn(), Changed([], {}, Changes())

    def discarding(self, fn: Callable[[], T], arrays: Sequence[Any], is_vmapped: bool) -> T:
        """Calls `fn`, for which the objects hold `arrays`. Whatever it does to them is lost.

        `is_vmapped` says that the program of `fn` will be run under a vmap.
        """
        return fn()

    def across(self, transform: Callable[[Callable[[], Any]], Any], fn: Callable[[], T]) -> T:
        """`transform(fn)`, which traces `fn`, with the changes that it makes to the objects."""
        mutable = self.mutable_here()
        made: list[Changes] = []

        def with_changes() -> tuple[T, list[Any]]:
            result, changed = self.changing(fn, self.arrays, mutable)
            made.append(changed.changes)
            return result, changed.arrays

        result, arrays = transform(with_changes)
        made[-1].apply(self.members, arrays)
        return result


def candidates(fn: object, arguments: PyTree) -> list[object]:
    """The leaves of `arguments`, and what those and `fn` hold.

    An object that is not found here is not made mutable, so its library refuses a change to it
    just as it would under `jax.jit`.
    """
    leaves = jax.tree.leaves(arguments, trees.is_opaque)
    holders = [fn, *filter(closures.is_plain_object, leaves)]
    return [*leaves, *closures.reachable(holders, stop=trees.is_opaque)]


def find(fn: object, arguments: PyTree) -> MutableObjects:
    """Those among the `candidates`."""
    objects = candidates(fn, arguments)
    found = (library.mutable_objects(objects) for library in libraries.imported())
    return next(filter(None, found), MutableObjects())
