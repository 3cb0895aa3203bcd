"""What a tool that observes, such as `capture`, gives a site to be told its values."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jhooks._jax.types import PyTree, Run as Run

RecordLater: TypeAlias = Callable[[list[Any], str, PyTree], None]


class Recorder:
    """What an observer's hook returns for a site, to be told its values. This one ignores them."""

    @property
    def wants_gradients(self) -> bool:
        return False

    def seed(self, kind: str, floats: list[Any]) -> list[Any]:
        """Is given the arrays of an input or output just before their tap, and returns them.

        A capture with `grad=True` makes them differentiable.
        """
        return floats

    def record(self, kind: str, value: PyTree) -> None:
        pass

    def for_backward_pass(self, residuals: list[Any]) -> RecordLater:
        """A `record` for gradients, which takes the residuals first. It may append to those.

        Programs keep the result, so that must hold no tracer once the call has returned.
        """
        return lambda saved, kind, grads: self.record(kind, grads)
