"""Gathers the gradients of several points, on the host, into one call per backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core.gradients import pass_signals
from jhooks._core.host import check_observer
from jhooks._core.sites.stack import current_path
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.types import PyTree


class MultiGrad:
    """A host hook on several points, which calls the user's function once per backward pass.

    Nothing tells the host that a backward pass is over, and some points may get no gradient. So
    each differentiated point sends one signal in the forward pass and one in the backward pass,
    whether or not a gradient reaches it. The backward pass is over when the two counts are equal.
    """

    def __init__(self, names: Sequence[str], fn: Callable[[Any], Any], mode: str, who: str) -> None:
        self.func = fn  # Named as in `functools.partial`, so that `describe` finds it.
        self._names = names
        self._mode = mode
        self._who = who
        self._grads: dict[str, PyTree] = {}
        self._forward_count = 0
        self._backward_count = 0
        self._is_in_backward = False

    def add_signals(self, values: Sequence[jax.Array]) -> None:
        """Adds the two signals for a point that has these `values` to the program."""
        forward = ToHost(self._who, self._on_forward)
        backward = ToHost(self._who, self._on_backward)
        pass_signals.add(values, forward, backward)

    def __call__(self, grad: PyTree) -> None:
        name = current_path()
        is_first = not self._grads
        if name in self._grads:  # A point that was reached several times gets the sum.
            grad = jax.tree.map(lambda a, b: a + b, self._grads[name], grad)
        self._grads[name] = grad
        if self._mode == "any" and is_first:
            check_observer(self._who, self.func(grad))

    def _on_forward(self, *_: Any) -> None:
        if self._is_in_backward:
            # A new forward pass has begun, which ends the last backward pass whatever its count.
            self.finish()
            self._forward_count = 0
            self._is_in_backward = False
        self._forward_count += 1

    def _on_backward(self, *_: Any) -> None:
        self._is_in_backward = True
        self._backward_count += 1
        if self._backward_count == self._forward_count:
            self.finish()

    def finish(self) -> None:
        """Ends a backward pass. The forward count stays, since a `jax.vjp` may run several."""
        grads = self._grads
        self._grads = {}
        self._backward_count = 0
        if grads and self._mode == "all":
            check_observer(self._who, self.func([grads.get(name) for name in self._names]))
