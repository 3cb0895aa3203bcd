"""Makes arguments of the variables that a tool's functions read, so that none goes stale."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jhooks._adapters.nnx_graph import is_node
from jhooks._jax import bindings, bracket, closures, traces, trees

T = TypeVar("T")
_BYTES_COMPARED = 2**20  # A larger NumPy array is known by its identity alone.


def _contents(x: Any) -> list[Any]:
    """What may change in `x` without any binding that does."""
    if bindings.is_container(x):
        return [len(x)]
    if isinstance(x, list | set | dict):
        return [len(x), *x, *(x.values() if isinstance(x, dict) else ())]
    is_compared = isinstance(x, np.ndarray) and x.nbytes <= _BYTES_COMPARED
    return [zlib.crc32(x.tobytes())] if is_compared else []


def _are_same(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
    return len(xs) == len(ys) and all(map(bindings.is_same, xs, ys))


class Variables:
    """Those that `roots` read: their JAX arrays if it `lifts` them, and all else about them.

    NumPy arrays stay as they are, since NumPy computes with them in its own way.
    """

    def __init__(self, roots: Sequence[Any], lifts: bool) -> None:
        self.roots, self.lifts, self.was_traced = roots, lifts, False
        self._bindings = bindings.find(roots, if_in_doubt=True)
        self._trees = [
            ([b.value], None) if bindings.is_container(b.value) else bindings.leaves(b.value)
            for b in self._bindings
        ]
        leaves = [x for own, _ in self._trees for x in own]
        self.arrays = list(filter(self._is_argument, leaves))
        # The NNX objects that they close over, by whatever route.
        self.objects = list(filter(is_node, [*leaves, *closures.reachable(roots, trees.is_opaque)]))
        self._shape = [b.name for b in self._bindings], [treedef for _, treedef in self._trees]
        self._mutable = [x for x in leaves if _contents(x)]
        self._contents = [part for x in self._mutable for part in _contents(x)]
        self._statics = list(map(self._static, leaves))

    def _is_argument(self, x: Any) -> bool:
        if not (self.lifts and isinstance(x, jax.Array)):
            return False
        return traces.is_live(x) if isinstance(x, jax.core.Tracer) else not x.is_deleted()

    def _static(self, x: Any) -> Any:
        if self._is_argument(x):
            return jax.Array
        is_seen_into = is_node(x) or bindings.is_container(x) or bindings.is_transparent(x)
        return type(x) if is_seen_into else x

    def is_current(self, roots: Sequence[Any]) -> bool:
        """A quick test that nothing has changed since they were found."""
        for binding, (leaves, treedef) in zip(self._bindings, self._trees, strict=True):
            if binding.get() is not binding.value:
                return False
            if not (leaves and leaves[0] is binding.value):  # A pytree may have changed in place.
                now, structure = bindings.leaves(binding.value)
                if structure != treedef or not trees.same(now, leaves):
                    return False
        contents = [part for x in self._mutable for part in _contents(x)]
        is_intact = trees.same(roots, self.roots) and _are_same(contents, self._contents)
        return is_intact and all(map(self._is_argument, self.arrays))

    def is_like(self, other: "Variables") -> bool:
        """Whether a program traced for `other` will do."""
        return other is self or (
            self._shape == other._shape
            and _are_same(self._statics, other._statics)
            and _are_same(self._contents, other._contents)
        )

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
