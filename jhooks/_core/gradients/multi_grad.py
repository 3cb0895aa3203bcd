"""Gathers the gradients of several points, on the host, into one call per backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core.gradients import pass_ends
from jhooks._core.host import check_observer
from jhooks._core.sites.stack import current_path
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.types import PyTree


class MultiGrad:
    """A host hook on several points, which calls the user's function once per backward pass."""

    def __init__(self, names: Sequence[str], fn: Callable[[Any], Any], mode: str, who: str) -> None:
        self.func = fn  # Named as in `functools.partial`, so that `describe` finds it.
        self._names = names
        self._mode = mode
        self._who = who
        # The gradients of each pass in progress. A custom rule may run a pass inside another.
        self._passes: list[dict[str, PyTree]] = [{}]
        self._sinks = pass_ends.PassSinks(
            begin=ToHost(who, lambda *_: self._passes.append({}), skips_idle_vmaps=True),
            end=ToHost(who, lambda *_: self.finish(), skips_idle_vmaps=True),
        )

    def await_gradients(self, values: Sequence[jax.Array]) -> None:
        """Has each backward pass through a point with these `values` report its bounds."""
        pass_ends.signal(values, self._sinks)

    def __call__(self, grad: PyTree) -> None:
        name = current_path()
        grads = self._passes[-1]
        is_first = not grads
        if name in grads:  # A point that was reached several times gets the sum.
            grad = jax.tree.map(lambda a, b: a + b, grads[name], grad)
        grads[name] = grad
        if self._mode == "any" and is_first:
            check_observer(self._who, self.func(grad))

    def finish(self) -> None:
        """Ends a backward pass."""
        grads = self._passes.pop()
        if not self._passes:
            self._passes.append({})
        if grads and self._mode == "all":
            check_observer(self._who, self.func([grads.get(name) for name in self._names]))
