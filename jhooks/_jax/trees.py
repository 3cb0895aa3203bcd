"""Separates the arrays of a pytree from everything else in it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

_opaque: set[type] = set()


def declare_opaque(*types: type) -> None:
    """Names types whose identity matters, so that they are never taken apart and rebuilt."""
    _opaque.update(types)


def is_opaque(x: object) -> bool:
    return not _opaque.isdisjoint(type(x).__mro__)  # Far faster than Flax's `isinstance`.


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array) or (
        isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"
    )


def is_float(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def zeros(aval: Any) -> jax.Array:
    """Zeros of the full type `aval`, sharding included."""
    return ad.zeros_like_aval(aval)


def dotted(keypath: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(keypath), simple=True, separator=".")


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree with some leaves taken out."""

    treedef: Any
    taken: tuple[bool, ...]
    rest: tuple[Any, ...]

    def fill(self, values: Iterable[Any]) -> Any:
        given, rest = iter(values), iter(self.rest)
        return self.treedef.unflatten([next(given if t else rest) for t in self.taken])

    def blank(self, keep: Callable[[Any], bool] = lambda _: False) -> "Skeleton":
        """Replaces the remaining leaves by None."""
        return Skeleton(self.treedef, self.taken, tuple(x if keep(x) else None for x in self.rest))


def split(
    tree: Any,
    take: Callable[[Any], bool] = is_array,
    is_leaf: Callable[[Any], bool] | None = is_opaque,
) -> tuple[list[Any], Skeleton]:
    leaves, treedef = jax.tree.flatten(tree, is_leaf)
    taken = tuple(map(take, leaves))
    rest = tuple(x for x, t in zip(leaves, taken, strict=True) if not t)
    return [x for x, t in zip(leaves, taken, strict=True) if t], Skeleton(treedef, taken, rest)


def export(tree: Any) -> tuple[list[Any], Skeleton]:
    """Splits `tree` so that the skeleton can outlive a trace: it keeps only constants."""
    arrays, skeleton = split(tree)
    return arrays, skeleton.blank(lambda x: not is_opaque(x) and type(x).__hash__ is not None)


def _reordered(old: Any, new: Any) -> Any:
    def restore(old: Any, new: Any) -> Any:
        return {k: _reordered(old[k], new[k]) for k in old} if type(old) is dict else new

    return jax.tree.map(restore, old, new, is_leaf=lambda x: type(x) is dict or is_opaque(x))


def refill(tree: Any, skeleton: Skeleton, values: Sequence[Any]) -> Any:
    """`tree` with new values. Its dicts keep their order, which JAX alone would sort."""
    return _reordered(tree, skeleton.fill(values)) if values else tree
