"""The record of one registration."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable
from typing import Any

from jhooks._core.kinds import Kind
from jhooks._core.selector import Selector
from jhooks._jax import HookError, Patches, accepts, describe

new_id = itertools.count(1).__next__
State = enum.Enum("State", ["ENABLED", "DISABLED", "REMOVED"])


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """What a hook is registered on.

    Attributes:
        why_unmatched: Explains a hook that never matched while models ran. None if that is normal.
        accepts: Whether a site's subject is the target. None if the sites carry the hook's id.
        needs: The patches without which its sites cannot be seen.
        recognised_by: Those of them without which the target itself cannot be recognised.
        outermost: Whether a target inside another is passed over.
        cls: The class by which it is recognised, if any.
        is_class: Whether any instance of that class will do.
        given: Gives what the user passed, if that is still alive.
        follow: Called, perhaps more than once, with the hook and each state that it is put in.
            It may return a warning.
    """

    label: str
    why_unmatched: str | None
    accepts: Callable[[Any], bool] | None = lambda subject: True
    needs: tuple[Patches, ...] = ()
    recognised_by: tuple[Patches, ...] = ()
    is_global: bool = False
    outermost: bool = False
    cls: type | None = None
    is_class: bool = False
    given: Callable[[], Any] = lambda: None
    follow: Callable[["Hook", State], str | None] = lambda hook, state: None


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    kind: Kind
    fn: Callable[..., Any]
    target: Target
    selector: Selector = dataclasses.field(default_factory=Selector.parse)
    method: str | None = None
    prepend: bool = False
    with_kwargs: bool = False
    always_call: bool = False
    host: bool | None = None
    reduce: Callable[[Any], Any] | None = None
    id: int = dataclasses.field(default_factory=new_id)

    @functools.cached_property
    def name(self) -> str:
        is_ours = self.kind in (Kind.CAPTURE, Kind.REMAT, Kind.ANOMALY)
        title = self.kind.title
        return f"The {title}" if is_ours else f"{title.capitalize()} {describe(self.fn)}"

    @property
    def needs(self) -> list[Patches]:
        return [*self.target.needs, *(p for f in self.selector.functions for p in f.patches)]

    @property
    def order(self) -> tuple[bool, int]:
        """Global hooks first; in each group the prepended newest first, then the rest."""
        return not self.target.is_global, -self.id if self.prepend else self.id

    def check(self) -> None:
        """Refuses a function that cannot take the arguments that it will be given."""
        check_reduce(self.reduce)
        if self.reduce and not self.host:
            raise HookError(
                f"{self.name} has `reduce`, which shrinks what goes to the host. Pass host=True."
            )
        parameters = list(self.kind.parameters)
        if self.with_kwargs:
            parameters.insert(parameters.index("args") + 1, "kwargs")
        count, signature = len(parameters), f"({', '.join(parameters)})"
        if not callable(self.fn):
            raise HookError(
                f"A {self.kind.title} must be a function of {signature}, but got {self.fn!r}."
            )
        if not accepts(self.fn, count):
            also = "args" in parameters and not self.with_kwargs and accepts(self.fn, count + 1)
            raise HookError(
                f"{self.name} cannot be called with the {count} arguments {signature}. Give "
                f"it that signature{', or pass with_kwargs=True' if also else ''}."
            )


def check_reduce(reduce: Any) -> None:
    if reduce is not None and not (callable(reduce) and accepts(reduce, 1)):
        raise HookError(f"`reduce` must be a function of one array, but got {reduce!r}.")
