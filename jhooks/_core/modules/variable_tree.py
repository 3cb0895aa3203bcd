"""A model's variables as one tree of modules and named slots, the same for every library."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax

from jhooks._core.modules import libraries
from jhooks._core.selectors.paths import join
from jhooks._core.sites.site import Site
from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Slot:
    """One array of a model. A tied array has one slot, listed under each of its names.

    Attributes:
        read: Gives the value that holds the array, which may be a box or any other pytree.
        write: Replaces that value.
        index: Which leaf of that value the array is.
        variable: The library's variable that holds this array and nothing else, if there is one.
        is_optional: Whether state dicts that an earlier release saved lack the array.
    """

    read: Callable[[], PyTree]
    write: Callable[[PyTree], None]
    index: int
    variable: object = None
    is_optional: bool = False

    def get(self) -> Any:
        return plain_value(jax.tree.leaves(self.read())[self.index])

    def set(self, array: Any) -> None:
        leaves, treedef = jax.tree.flatten(self.read())
        if isinstance(leaves[self.index], jax.Ref):
            # Compiled functions hold this very ref, so it is written rather than replaced.
            leaves[self.index][...] = array
        else:
            leaves[self.index] = array
            self.write(jax.tree.unflatten(treedef, leaves))


@dataclasses.dataclass
class Node:
    """One module. The subject of its site is None if the module exists only during a call."""

    site: Site
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    children: dict[str, "Node"] = dataclasses.field(default_factory=dict)

    def add_slot(self, name: str, slot: Slot) -> None:
        self._add(self.slots, name, slot)

    def add_child(self, name: str, child: "Node") -> None:
        self._add(self.children, name, child)

    def _add(self, members: dict[str, T], name: str, member: T) -> None:
        if members.setdefault(name, member) is not member:
            raise same_key(join(self.site.path, name))

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def all_keys(self) -> Iterator[str]:
        yield from self.slots
        for name, child in self.children.items():
            yield from (f"{name}.{key}" for key in child.all_keys())


class VariableTree(NamedTuple):
    """The slots write to the model, or else to a copy of its variables that `updated` gives."""

    root: Node
    updated: Callable[[], PyTree] = lambda: None


def same_key(key: str) -> HookError:
    return HookError(
        f"Two of the model's variables would have the key {key!r}, because a name has a dot in it. "
        "Rename that module or variable."
    )


class NamedLeaf(NamedTuple):
    path: str
    value: Any
    is_beside_value: bool  # Whether it lies in a box, but not in that box's value, as a scale may.


def is_box(x: object) -> bool:
    """Whether `x` adds metadata to a value, as Linen's `Partitioned` does."""
    return libraries.is_variable(x) and not trees.is_opaque(x)


def named_leaves(name: str, value: PyTree) -> list[NamedLeaf]:
    """Each leaf of the variable `name`, in order. A box adds nothing to the path of its value."""
    found = []
    for keypath, x in jax.tree.leaves_with_path(value, is_box):
        path = join(name, trees.dotted(keypath))
        found += _leaves_of_box(path, x) if is_box(x) else [NamedLeaf(path, x, False)]
    return found


def _leaves_of_box(path: str, box: object) -> list[NamedLeaf]:
    in_value = jax.tree.leaves_with_path(libraries.unwrap(box))
    in_box = jax.tree.leaves_with_path(box)
    if len(in_value) == len(in_box):
        return [NamedLeaf(join(path, trees.dotted(keys)), leaf, False) for keys, leaf in in_value]
    found = []
    for keys, leaf in in_box:
        is_value = getattr(keys[0], "name", None) == "value"
        own_keys = keys[1:] if is_value else keys
        found.append(NamedLeaf(join(path, trees.dotted(own_keys)), leaf, not is_value))
    return found


def slots_of(
    name: str, read: Callable[[], PyTree], write: Callable[[PyTree], None]
) -> dict[str, Slot]:
    """A slot for each array or number in the variable `name`, by its path."""
    return {
        leaf.path: Slot(read, write, index, is_optional=leaf.is_beside_value)
        for index, leaf in enumerate(named_leaves(name, read()))
        if trees.is_shaped(leaf.value) or isinstance(leaf.value, jax.Ref | int | float | complex)
    }


def plain_value(x: Any) -> Any:
    """The array in a variable, a box or a ref."""
    value = libraries.unwrap(x)
    return value[...] if isinstance(value, jax.Ref) else value
