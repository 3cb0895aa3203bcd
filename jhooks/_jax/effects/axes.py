"""The loops and vmaps around an operation that runs once for each call."""

import collections
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from jax.extend import core

# The primitives that are told of each loop around them, by one more operand and one more entry in
# their parameter `axes`. Each is a `OncePerCall`.
indexed: set[core.Primitive] = set()


class Axis(NamedTuple):
    """A scan, `while_loop` or vmap around an operation. Hooks do not see a "hidden" loop."""

    kind: Literal["scan", "while", "vmap", "hidden"]
    size: int  # For a `while_loop` this is 0, unless only some of its iterations are kept.
    reverse: bool = False
    is_skipped: bool = False  # For a vmap, whether the values have no axis for it.


Loops = list[tuple[str, int]]  # The kind and the iteration of each enclosing loop, innermost first.


def without_vmaps(loops: Loops) -> Loops:
    """The host is told of each vmap among the loops too, as ("vmap", 0). This leaves those out."""
    return [(kind, index) for kind, index in loops if kind != "vmap"]


def count_loops(axes: Sequence[Axis]) -> int:
    return len([axis for axis in axes if axis.kind != "vmap"])


def values_and_indices(args: Sequence[Any], axes: Sequence[Axis]) -> tuple[list[Any], list[Any]]:
    """Splits the operands of such a primitive into its values and the indices of its loops."""
    num_values = len(args) - count_loops(axes)
    return list(args[:num_values]), list(args[num_values:])


def unbatched_indices(indices: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """A loop's index is the same across a vmap's examples, so `max` only removes their axis."""
    pairs = zip(indices, dims, strict=True)
    return [index if dim is None else index.max(dim) for index, dim in pairs]


def in_nesting_order(axes: Sequence[Axis], like: Sequence[Axis]) -> list[int]:
    """The positions in `axes` of its entries, outermost first, as they nest in `like`.

    A vmap that encloses a scan in the forward pass is applied inside that scan in the backward
    pass. So a gradient's nesting is read from the axes of the forward call. Both are given
    outermost first.
    """
    unplaced = collections.defaultdict[str, list[int]](list)
    for position, axis in enumerate(axes):
        unplaced[axis.kind].append(position)

    # The axes that the forward call has too are matched by kind, from the innermost outwards.
    inner = [unplaced[axis.kind].pop() for axis in reversed(like) if unplaced[axis.kind]]
    # Any others belong to transforms around the backward pass alone, and go in front.
    outer = [unplaced[axis.kind].pop(0) for axis in axes if unplaced[axis.kind]]
    return outer + inner[::-1]
