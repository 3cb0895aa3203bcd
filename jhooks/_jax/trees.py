"""Separates the arrays of a pytree from everything else in it."""

import collections
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jhooks._jax.types import PyTree

Grads = list[Any]  # One array, or None, for each floating-point leaf of some value.

# Each says whether the identity of a type's instances matters, as that of a module does.
opacity_tests: list[Callable[[type], bool]] = []
_is_opaque_type = weakref.WeakKeyDictionary[type, bool]()


def is_opaque(x: object) -> bool:
    """Whether `x` must never be taken apart and rebuilt."""
    cls = type(x)
    answer = _is_opaque_type.get(cls)
    if answer is None:
        answer = _is_opaque_type[cls] = any(test(cls) for test in opacity_tests)
    return answer


def is_array(x: object) -> bool:
    is_numpy = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    return is_numpy or isinstance(x, jax.Array)


def is_numpy_data(x: object) -> bool:
    """False for an integer or boolean scalar, which is more likely to be a size or a flag."""
    return isinstance(x, np.ndarray | np.inexact) and is_array(x)


def is_number(x: object) -> bool:
    return is_array(x) or isinstance(x, int | float | complex)


def is_shaped(x: object) -> bool:
    return is_array(x) or isinstance(x, jax.ShapeDtypeStruct)


def numbers(tree: PyTree) -> list[Any]:
    """The leaves that could be a parameter's value: arrays, refs and Python floats."""
    return [x for x in jax.tree.leaves(tree) if hasattr(x, "shape") or isinstance(x, float)]


def abstract(x: Any) -> Any:
    """The shape and dtype of a JAX array, or anything else as it is."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x


def is_float(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def on_key_data(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`fn(x)`, for a function that moves numbers and cannot take a random key."""
    if not is_key(x):
        return fn(x)
    return jax.random.wrap_key_data(fn(jax.random.key_data(x)), impl=jax.random.key_impl(x))


def zeros(aval: Any) -> jax.Array:
    """Zeros of the full type `aval`, sharding included."""
    if is_key(aval):
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), aval.dtype))
        key = jax.random.wrap_key_data(jnp.zeros_like(data), dtype=aval.dtype)
        return vary(jnp.broadcast_to(key, aval.shape), aval.manual_axis_type.varying)
    return ad.zeros_like_aval(aval)


def summed(x: Any) -> Any:
    """`x` with an ordinary sharding, which any operation and the host can take.

    Of the gradient of a `reduced` array, each device has one term of a sum. This adds them up.
    """
    if not isinstance(x, jax.Array):
        return x
    sharding = jax.typeof(x).sharding
    if not (sharding.spec.unreduced or sharding.spec.reduced):
        return x
    return jax.reshard(x, jax.NamedSharding(sharding.mesh, jax.P(*sharding.spec.partitions)))


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes over which `x` differs from device to device."""
    return jax.typeof(x).manual_axis_type.varying


def vary(tree: PyTree, axes: frozenset[Any]) -> Any:
    """Types each array as differing over the `shard_map` `axes` too."""

    def cast(x: Any) -> Any:
        missing = axes - varying_axes(x)
        return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def static(**options: Any) -> Any:
    """A dataclass field that is part of the pytree's structure, and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def dotted(keypath: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(keypath), simple=True, separator=".")


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree with some leaves taken out. Pickles of format 1 name this class and its fields."""

    treedef: Any
    taken: tuple[bool, ...]
    rest: tuple[Any, ...]

    def fill(self, values: Iterable[Any]) -> PyTree:
        """The pytree, with `values` in place of the leaves that were taken out."""
        given = iter(values)
        rest = iter(self.rest)
        return self.treedef.unflatten([next(given) if t else next(rest) for t in self.taken])

    def blank(self, keep: Callable[[Any], bool] = lambda _: False) -> "Skeleton":
        """Replaces the remaining leaves by None, apart from those to `keep`."""
        return Skeleton(self.treedef, self.taken, tuple(x if keep(x) else None for x in self.rest))


def split(
    tree: PyTree,
    take: Callable[[Any], bool] = is_array,
    is_leaf: Callable[[Any], bool] | None = is_opaque,
) -> tuple[list[Any], Skeleton]:
    """The leaves to `take`, and a skeleton of all the rest."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf)
    taken = tuple(map(take, leaves))
    rest = tuple(x for x, t in zip(leaves, taken, strict=True) if not t)
    return [x for x, t in zip(leaves, taken, strict=True) if t], Skeleton(treedef, taken, rest)


def with_leaves(tree: PyTree, fn: Callable[[Any], Any] = lambda x: x) -> PyTree:
    """New containers around `fn` of each leaf. Unlike `jax.tree.map`, it keeps dicts in order."""
    return _in_order_of(tree, jax.tree.map(fn, tree, is_leaf=is_opaque))


def _in_order_of(old: PyTree, new: PyTree) -> PyTree:
    if type(old) is dict:
        return {key: _in_order_of(old[key], new[key]) for key in old}
    if type(old) in (list, tuple):
        return type(old)(map(_in_order_of, old, new))
    return new


def children(tree: PyTree) -> tuple[list[Any], Any]:
    """Flattens one level. Of a leaf, the one child is the leaf itself."""
    return jax.tree.flatten(tree, lambda x: x is not tree or is_opaque(x))


class _Replacement(NamedTuple):
    old: PyTree
    new: PyTree
    contents_at_first: list[Any]  # Those of `new`, if it is a mutable container.


class Refill:
    """`tree` with new values for the leaves that `skeleton` lacks, and otherwise the same.

    Unlike `skeleton.fill`, it keeps the order of dicts, and each container in which nothing
    changes. Changes made later to the containers that it had to copy can be written back.
    With `only_traced` it keeps concrete leaves too, since code may branch on them.
    """

    def __init__(
        self, tree: PyTree, skeleton: Skeleton, values: Sequence[Any], only_traced: bool = True
    ) -> None:
        self._taken = iter(skeleton.taken)
        self._values = iter(values)
        self._only_traced = only_traced
        self._replaced: list[_Replacement] = []
        self.tree = self._rebuild(tree)

    def _rebuild(self, old: PyTree) -> PyTree:
        old_children, treedef = children(old)
        is_leaf = len(old_children) == 1 and old_children[0] is old
        if is_leaf:
            new = self._next_leaf(old)
        else:
            new_children = [None if x is None else self._rebuild(x) for x in old_children]
            if same(new_children, old_children):
                return old
            new = treedef.unflatten(new_children)
            if type(old) is dict:  # JAX sorts the keys.
                new = {key: new[key] for key in old}
        if new is not old:
            self._replaced.append(_Replacement(old, new, contents(new)))
        return new

    def _next_leaf(self, old: Any) -> Any:
        if not next(self._taken):
            return old
        new = next(self._values)
        if self._only_traced and not isinstance(old, jax.core.Tracer):
            return old
        return new

    def write_back(self) -> None:
        """Repeats in the original containers the changes that have been made to their copies."""
        originals = {id(new): old for old, new, _ in self._replaced}
        for old, new, contents_at_first in self._replaced:
            contents_now = contents(new)
            if not same(contents_now, contents_at_first):
                set_contents(old, [originals.get(id(x), x) for x in contents_now])


def same(xs: Sequence[object], ys: Sequence[object]) -> bool:
    """Whether they hold the very same objects."""
    return len(xs) == len(ys) and all(map(operator.is_, xs, ys))


def contents(x: Any) -> list[Any]:
    """What a mutable container holds: its items, or its keys and then its values."""
    if isinstance(x, list | collections.deque):
        return list(x)
    if is_array(x):
        return []
    mapping = x if isinstance(x, dict) else getattr(x, "__dict__", {})
    return [*mapping, *mapping.values()]


def set_contents(x: Any, items: list[Any]) -> None:
    """Makes a mutable container hold `items`, which are laid out as `contents` gives them."""
    if isinstance(x, list | collections.deque):
        x.clear()
        x.extend(items)
        return
    mapping = x if isinstance(x, dict) else vars(x)
    half = len(items) // 2
    mapping.clear()
    mapping.update(zip(items[:half], items[half:], strict=True))
