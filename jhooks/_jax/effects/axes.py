"""The loops and vmaps around an operation that runs once for each call."""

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
