"""Says whose a site is, so that two models never share a state or a key.

Transforms copy modules, and steps build them anew. So models are told apart by what lasts, and two
count as one unless something shows that they are not.
"""

import dataclasses
from typing import Any, NamedTuple

from jhooks._core.registration.matches import Match


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """What is known of the model that a call lies in. It holds no array, so a program may keep it.

    A library's subclass may know more than the class of the outermost module.
    """

    cls: type | None = None

    def differs_from(self, other: "Identity") -> bool:
        """Whether the two are certainly different models."""
        return bool(self.cls and other.cls) and self.cls is not other.cls

    def has_copy_of(self, module: Any, path: str) -> bool:
        """Whether what lies at `path`, around the call, is known to be a copy of that object."""
        return False

    def __str__(self) -> str:
        return self.cls.__name__ if self.cls else "a model"


UNKNOWN = Identity()


class Owner(NamedTuple):
    """Whose site has come up under a hook's `own_key`.

    Attributes:
        model: The model that the site lies in.
        place: Where the hook's target lies in that, if keys count from the target.
        is_given: Whether the target there is the very object that the user gave, or a copy of it.
    """

    model: Identity
    place: str
    is_given: bool

    @classmethod
    def of(cls, match: Match, model: Identity) -> "Owner":
        target = match.hook.target
        place = match.path.removesuffix(match.own_key.path).removesuffix(".")
        given = target.given()
        is_copy = given is not None and model.has_copy_of(given, place)
        is_pinned = target.accepts is None
        return cls(UNKNOWN if target.is_named else model, place, is_copy or is_pinned)

    def differs_from(self, other: "Owner") -> bool:
        if self.is_given and other.is_given:
            return False
        if self.place == other.place:
            return self.model.differs_from(other.model)
        # A module that is called alone may be a part of any model.
        return bool(self.place and other.place)

    def __str__(self) -> str:
        return f"{self.place!r} in {self.model}" if self.place else str(self.model)
