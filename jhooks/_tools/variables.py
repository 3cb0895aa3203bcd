"""Makes arguments of the variables that a tool's functions read, so that none goes stale."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jhooks._adapters.nnx_graph import is_node
from jhooks._jax import bindings, bracket, closures, traces, trees

T = TypeVar("T")
_COLLECTIONS = list, tuple, set, dict  # As leaves: too large, or else not to be flattened.


def _size(x: Any) -> int | None:
    return len(x) if bindings.is_container(x) else None


class Variables:
    """Their arrays, and everything else about them. `level` says which arrays count as such."""

    NO_ARRAYS, JAX_ARRAYS, ALL_ARRAYS = range(3)

    def __init__(self, fns: Sequence[Any], level: int) -> None:
        self._level, self._bindings = level, bindings.find(fns, all_attributes=True)
        self.was_traced = False
        self._trees = [
            ([], None) if bindings.is_container(b.value) else bindings.leaves(b.value)
            for b in self._bindings
        ]
        leaves = [x for own, _ in self._trees for x in own]
        self.arrays = list(filter(self._is_argument, leaves))
        # The NNX objects that they close over, by whatever route.
        self.objects = list(filter(is_node, [*leaves, *closures.reachable(fns, trees.is_opaque)]))
        self._shape = [b.name for b in self._bindings], [treedef for _, treedef in self._trees]
        self._rest = [part for x in leaves for part in self._static(x)]
        self._sizes = [_size(binding.value) for binding in self._bindings]
        self._rest += self._sizes
        self._is_volatile = any(isinstance(x, _COLLECTIONS) for x in leaves)

    def _is_argument(self, x: Any) -> bool:
        if isinstance(x, jax.core.Tracer):
            return self._level >= self.JAX_ARRAYS and isinstance(x, jax.Array) and traces.is_live(x)
        if isinstance(x, jax.Array):
            return self._level >= self.JAX_ARRAYS and not x.is_deleted()
        return self._level >= self.ALL_ARRAYS and type(x) is np.ndarray and x.dtype.kind in "biufc"

    def _static(self, x: Any) -> list[Any]:
        if self._is_argument(x):
            return [jax.Array]
        if is_node(x) or bindings.has_attributes(x):  # What it holds is looked at apart.
            return [type(x)]
        if isinstance(x, _COLLECTIONS):
            return [len(x), *x, *(x.values() if isinstance(x, dict) else ())]
        return [x]

    def is_current(self) -> bool:
        """A quick test that nothing has changed since they were found."""
        for binding, size, (leaves, treedef) in zip(
            self._bindings, self._sizes, self._trees, strict=True
        ):
            if binding.get() is not binding.value or size != _size(binding.value):
                return False
            if treedef is not None and not (len(leaves) == 1 and leaves[0] is binding.value):
                now, structure = bindings.leaves(binding.value)
                if structure != treedef or not trees.same(now, leaves):
                    return False
        return not self._is_volatile and all(map(self._is_argument, self.arrays))

    def is_like(self, other: "Variables | None") -> bool:
        """Whether a program traced for `other` will do."""
        if other is self:
            return True
        if not (other and self._shape == other._shape and len(self._rest) == len(other._rest)):
            return False
        return all(map(bindings.is_same, self._rest, other._rest))

    def holding(self, arrays: Sequence[Any], fn: Callable[[], T]) -> T:
        """Calls `fn`, with `arrays` bound in place of the real ones."""
        given, swaps, self.was_traced = iter(arrays), [], True
        for binding, (leaves, treedef) in zip(self._bindings, self._trees, strict=True):
            if any(map(self._is_argument, leaves)):
                new = [next(given) if self._is_argument(x) else x for x in leaves]
                swaps.append((binding, jax.tree.unflatten(treedef, new)))

        def enter() -> None:
            for binding, value in swaps:
                binding.set(value)

        def leave() -> None:
            for binding, value in swaps:
                if binding.get() is value:  # Else `fn` has bound it anew.
                    binding.set(binding.value)

        return bracket(enter, fn, leave)
