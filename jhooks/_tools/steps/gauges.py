"""What a tool takes from the arrays at a site, and how that travels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._jax.effects.axes import Axis
from jhooks._jax.programs.loop_roles import LoopOver
from jhooks._jax.types import PyTree

Roles = list[tuple[Axis, LoopOver]]  # Some loops and vmaps, outermost first, and what each is over.


@dataclasses.dataclass(eq=False)
class Origin:
    """One traced call, point or read of a parameter, which its gauges share.

    Attributes:
        mark: That of the parameters which tell its layers apart, if there are any.
        forward: Its roles in each forward pass that has been laid out, the latest last. A backward
            pass, which may be another program, has no parameters to go by.
    """

    mark: "ParameterMark | None"
    forward: list[Roles] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class ParameterMark:
    """The note of an emit of parameters. Its `roles` are those where it was last seen."""

    roles: Roles = dataclasses.field(default_factory=list)


class Gauge:
    """The note of an emit whose values are measured. This base class takes nothing from them.

    Attributes:
        is_gradient: Whether it is read in a backward pass.
        is_tangent: Whether it is read in forward mode.
        is_constant: Whether its values stay the same in a loop over data.
        can_merge: Whether `merge` works. If not, the gauge must keep the index of every axis along
            which its values differ, and it keeps that of the devices.
    """

    origin: Origin
    is_gradient = False
    is_tangent = False
    is_constant = False
    can_merge = True

    @property
    def has_entry(self) -> bool:
        """False if it only shows that its call was made."""
        return False

    def entry_types(self, loop_count: int) -> PyTree:
        """Those of one entry. Each dtype has 32 or 64 bits."""
        raise NotImplementedError

    def keeps(self, role: LoopOver) -> bool:
        """Whether there is an entry for each index of a loop or vmap that is over that."""
        return False

    def measure(self, arrays: Sequence[Any], step: Any, times: Sequence[Any]) -> PyTree:
        """One entry. The arrays have a leading axis for each vmap whose index is not kept.

        `times` has a number for each loop, outermost first, which grows as that runs.
        """
        raise NotImplementedError

    def merge(self, old: PyTree, new: PyTree) -> PyTree:
        """One entry for two. Their arrays may have leading axes."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class Presence(Gauge):
    """Shows only that the target has run. The tool gets no reading of it."""

    origin: Origin


# The first word of an entry says what has become of it.
EMPTY = 0
FILLED = 1
OVERFLOWED = 2  # It is the last of a `while_loop`, which has had more iterations than entries.


class Packing:
    """Turns entries into rows of 32-bit words. So a slot has one buffer, and a call one result."""

    def __init__(self, types: PyTree) -> None:
        self._types, self._structure = jax.tree.flatten(types)
        sizes = [math.prod(x.shape) * x.dtype.itemsize // 4 for x in self._types]
        self._ends = np.cumsum([1, *sizes]).tolist()
        self.width: int = self._ends[-1]

    def pack(self, entry: PyTree, leading: tuple[int, ...], status: Any = FILLED) -> jax.Array:
        columns = [jnp.broadcast_to(jnp.int32(status), leading)[..., None]]
        for x, like in zip(jax.tree.leaves(entry), self._types, strict=True):
            rows = jnp.asarray(x, like.dtype).reshape(*leading, math.prod(like.shape))
            columns.append(rows.view(jnp.int32))
        return jnp.concatenate(columns, axis=-1)

    def unpack(self, words: Any) -> PyTree:
        """The entries in `words`, a JAX or NumPy array."""
        leaves = []
        for like, start, end in zip(self._types, self._ends, self._ends[1:], strict=False):
            rows = words[..., start:end].view(like.dtype)
            leaves.append(rows.reshape((*words.shape[:-1], *like.shape)))
        return jax.tree.unflatten(self._structure, leaves)
