"""The handle of a tool that counts steps."""

from collections.abc import Sequence

from jhooks._core import Handle, Hook
from jhooks._tools.steps.counter import StepCounter


class ToolHandle(Handle):
    """Switches and removes all of `hooks` together. The first speaks for the tool."""

    def __init__(self, hooks: Sequence[Hook], counter: StepCounter) -> None:
        super().__init__(hooks[0])
        self._counter = counter
        self._others: list[Handle] = []
        try:
            self._others.extend(map(Handle, hooks[1:]))
        except BaseException:
            self._remove(quietly=True)
            raise

    @property
    def step(self) -> int:
        """The number of the next step. Assign to it to follow a count of your own."""
        return self._counter.step

    @step.setter
    def step(self, step: int) -> None:
        self._counter.assign(step)

    def disable(self) -> None:
        """Switches it off. Until it is enabled again, steps are not counted."""
        super().disable()
        for other in self._others:
            other.disable()

    def enable(self) -> None:
        """Switches it back on."""
        super().enable()
        for other in self._others:
            other.enable()

    def _remove(self, quietly: bool) -> None:
        for other in self._others:
            other._remove(quietly=True)
        super()._remove(quietly)
