"""`jax.jit` for the tools, which compile a function that the user did not write for it."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import jax

from jhooks._flax import targets
from jhooks._flax.nnx_loan import Loan
from jhooks._jax import trees


@dataclasses.dataclass(frozen=True)
class _Key:
    """Compared whole but hashed in part, as JAX treats the static fields of a pytree."""

    treedef: Any
    statics: Any = dataclasses.field(hash=False)


class Call:
    """The arguments of one call, split into what is traced and what is static.

    Arrays are traced, those of NNX objects too, even if the function only closes over them. So a
    later call sees their current values, and no call changes them.
    """

    def __init__(self, fn: Any, target: Any, args: Any, kwargs: Any) -> None:
        self._loan = Loan(fn, (args, kwargs, target))
        arrays, self._skeleton = trees.split((args, kwargs))
        self.arrays = arrays, self._loan.arrays
        positions = {id(root): i for i, root in enumerate(self._loan.roots)}
        rest = tuple((type(x), positions.get(id(x), x)) for x in self._skeleton.rest)
        where = positions[id(target)] if targets.is_nnx(target) else None
        statics = self._skeleton.taken, rest, where, self._loan.structure()
        self.key = _Key(self._skeleton.treedef, statics)

    def run(self, body: Callable[[Any, Any], Any], arrays: Any) -> Any:
        """Inside a trace, calls `body(args, kwargs)` with `arrays` in place of the real ones."""
        own, lent = arrays
        with self._loan.lent(lent):
            return body(*self._skeleton.fill(own))


class Compiled:
    """Compiles `body(call, arrays, *extra)` once for each kind of `Call`."""

    def __init__(self, body: Callable[..., Any]) -> None:
        # The call stays out of jit's arguments, where the cache would keep its models alive.
        current = self._current = threading.local()

        def traced(key: Any, arrays: Any, *extra: Any) -> Any:
            return body(current.call, arrays, *extra)

        traced.__name__ = body.__name__
        self._jitted = jax.jit(traced, static_argnums=0)

    def _with(self, fn: Callable[..., Any], call: Call, *extra: Any) -> Any:
        self._current.call = call
        try:
            return fn(call.key, call.arrays, *extra)
        finally:
            self._current.call = None

    def __call__(self, call: Call, *extra: Any) -> Any:
        return self._with(self._jitted, call, *extra)

    def trace(self, call: Call) -> Any:
        """The types of the result. Nothing is compiled."""
        return self._with(self._jitted.eval_shape, call)
