"""Gathers the gradients of several points, on the host, into one call per backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core import check_observer
from jhooks._core.stack import current_path
from jhooks._jax import callbacks
from jhooks._jax.emit import Sink


class MultiGrad:
    """A host hook for points.

    Each differentiated point reports once going forward and once going back, whether or not a
    gradient reached it. A pass is over when the two counts meet.
    """

    def __init__(self, names: Sequence[str], fn: Callable[[Any], Any], mode: str, who: str) -> None:
        self.func = fn
        self._names, self._mode, self._who = names, mode, who
        self._grads: dict[str, Any] = {}
        self._expected = self._returned = 0
        self._going_back = False

    def watch(self, values: Sequence[Any]) -> None:
        callbacks.send(self._who, values, self._depart, returned=Sink(self._who, host=self._return))

    def __call__(self, grad: Any) -> None:
        name, is_first = current_path(), not self._grads
        if name in self._grads:
            grad = jax.tree.map(lambda a, b: a + b, self._grads[name], grad)
        self._grads[name] = grad
        if self._mode == "any" and is_first:
            check_observer(self._who, self.func(grad))

    def _depart(self, *_: Any) -> None:
        if self._going_back:
            self.finish()
            self._expected, self._going_back = 0, False
        self._expected += 1

    def _return(self, *_: Any) -> None:
        self._going_back = True
        self._returned += 1
        if self._returned == self._expected:
            self.finish()

    def finish(self) -> None:
        grads, self._grads, self._returned = self._grads, {}, 0
        if grads and self._mode == "all":
            check_observer(self._who, self.func([grads.get(name) for name in self._names]))
