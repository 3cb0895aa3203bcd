"""A hook at the place where it applies."""

from collections.abc import Callable, Set
from typing import NamedTuple

from jhooks._core.registration.hook import Hook
from jhooks._core.selectors.parts import Part
from jhooks._core.selectors.paths import join
from jhooks._jax.types import Run as Run


class Match(NamedTuple):
    """A hook, and the place where it applies. It holds no module, so a program may keep it."""

    hook: Hook
    path: str  # From the outermost module.
    relative: str  # From the hook's target.
    parts: Set[int] = frozenset()  # The indices of the selector's parts that selected it.
    number: int = 0  # How often it has applied there before, during the outermost call.
    call: int | None = None  # The number of the module's call, if only its number selects it.
    function_call: int | None = None  # For a function, how often its module has called it before.

    @property
    def selecting(self) -> list[Part]:
        return [self.hook.selector.parts[i] for i in sorted(self.parts)]

    def inside(self, name: str) -> "Match":
        return self._replace(path=join(self.path, name), relative=join(self.relative, name))

    def of_call(self, number_for: Callable[[Part], int]) -> "Match | None":
        """This match without the parts that select another call of the module, or None."""
        kept = self.only(lambda part: part.call is None or part.call == number_for(part))
        if kept is None:
            return None
        numbers = [part.call for part in kept.selecting]
        return kept if None in numbers else kept._replace(call=numbers[0])

    def only(self, keep: Callable[[Part], bool]) -> "Match | None":
        """This match with only the parts that pass `keep`, or None if none does."""
        parts = {i for i in self.parts if keep(self.hook.selector.parts[i])}
        return self._replace(parts=parts) if parts else None

    def __str__(self) -> str:
        place = repr(self.path) if self.path else "the root module"
        return f"{self.hook.name} on {place}"
