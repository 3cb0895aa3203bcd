"""A hook at the place where it applies."""

from collections.abc import Callable, Set
from typing import NamedTuple

from jhooks._core.registration.hook import Hook
from jhooks._core.selectors.keys import Key
from jhooks._core.selectors.parts import Part
from jhooks._core.selectors.paths import join


class Match(NamedTuple):
    """A hook, and the place where it applies. It holds no module, so a program may keep it.

    Attributes:
        path: That of the module or point, from the outermost module.
        relative: The same, from the hook's target.
        parts: The indices of the selector's parts that selected it.
        method: The method that is called, if `at` names it.
        function: For the call of a function, its name.
        number: How often the site has come up before, during the outermost call.
        call: The number of the module's call, if only its number selects it.
        function_call: For a function, how often its module has called it before.
    """

    hook: Hook
    path: str
    relative: str
    parts: Set[int] = frozenset()
    method: str | None = None
    function: str | None = None
    number: int = 0
    call: int | None = None
    function_call: int | None = None

    @property
    def selecting(self) -> list[Part]:
        return [self.hook.selector.parts[i] for i in sorted(self.parts)]

    @property
    def key(self) -> Key:
        """From the outermost module, with the numbers by which `at` has selected the call."""
        return self._key_at(self.path)

    @property
    def own_key(self) -> Key:
        """The same, as the hook's results are filed: from its target, if that is one model."""
        return self._key_at(self.relative if self.hook.target.starts_keys else self.path)

    def _key_at(self, path: str) -> Key:
        is_numbered = all(part.number is not None for part in self.selecting)
        function_call = self.function_call if is_numbered else None
        return Key(path, self.method, self.call, self.function, function_call)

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
        name = str(self.key.unnumbered)
        place = repr(name) if name else "the root module"
        return f"{self.hook.name} on {place}"
