"""The handle of a tool that is made of several hooks."""

from collections.abc import Sequence

from jhooks._core import Handle, Hook


class ToolHandle(Handle):
    """Switches and removes all of `hooks` together. The first speaks for the tool."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        super().__init__(hooks[0])
        self._others: list[Handle] = []
        try:
            self._others.extend(map(Handle, hooks[1:]))
        except BaseException:
            self._remove(quietly=True)
            raise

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
