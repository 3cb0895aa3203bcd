"""Says which state a site has, and under which name `handle.state` shows that."""

import collections
import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from jhooks._core import Key, Match
from jhooks._core.selectors.paths import is_under, join
from jhooks._core.sites.owners import UNKNOWN, Identity, Owner
from jhooks._jax import HookError


class Address(NamedTuple):
    """A site, as a program keeps it.

    Attributes:
        key: The calls of a module share one, unless `at` numbers them. Those of a function do not.
        is_numbered: Whether `at` has a number for the call of the function.
    """

    key: Key
    owner: Owner
    is_numbered: bool

    @classmethod
    def of(cls, found: Match, model: Identity) -> "Address":
        key = dataclasses.replace(found.own_key, function_call=found.function_call)
        # A point has one name in every model.
        is_point = found.hook.target.is_global and not found.hook.method
        owner = Owner.of(found, UNKNOWN if is_point else model)
        return cls(key, owner, any(part.number is not None for part in found.selecting))


@dataclasses.dataclass(eq=False)
class StateSlot:
    """One state.

    Attributes:
        owners: Those of its sites, by the place of the target.
        assigned_as: The name under which it was last assigned, if it was.
    """

    key: Key
    owners: dict[str, Owner]
    assigned_as: str | None = None


class StateSlots:
    """Those of one hook. A key has several if a Linen target equals several parts of a model."""

    def __init__(self) -> None:
        self._by_key = collections.defaultdict[Key, list[StateSlot]](list)
        self._numbered: set[Key] = set()  # The functions whose keys show their numbers.

    def find(self, who: str, address: Address) -> StateSlot:
        """The slot of a site, which is made if it is new."""
        key, owner, is_numbered = address
        if key.function_call or is_numbered:
            self._numbered.add(dataclasses.replace(key, function_call=None))
        slots = self._by_key[key]
        fitting = [slot for slot in slots if not any(map(owner.differs_from, slot.owners.values()))]
        if len(fitting) > 1:
            raise HookError(
                f"{who} has a state for each of {[self.name(slot) for slot in fitting]}, and "
                "cannot tell which of those is being called alone. Register a hook for each, on "
                "the whole model."
            )
        if fitting:
            fitting[0].owners[owner.place] = owner
            return fitting[0]
        for slot in slots:
            if other := slot.owners.get(owner.place) or slot.owners.get(""):
                raise HookError(
                    f"{who} has state, and has met two models, {other} and {owner}, which would "
                    "share it. Register a hook on each model, with the same `at`. If one has "
                    "replaced the other, assign `handle.state` or call `handle.reset()` first."
                )
            if slot.assigned_as in _spellings(key):
                raise _unclear_state(who, key, [*slot.owners, owner.place])
        slots.append(StateSlot(key, {owner.place: owner}))
        return slots[-1]

    def forget_models(self) -> None:
        """Lets another model take the states over."""
        for slots in self._by_key.values():
            for slot in slots:
                slot.owners = {at: x._replace(model=UNKNOWN) for at, x in slot.owners.items()}

    def name(self, slot: StateSlot) -> str:
        """A function's first call is shown without its `#0` until another has come."""
        key = slot.key
        if dataclasses.replace(key, function_call=None) not in self._numbered:
            key = dataclasses.replace(key, function_call=None)
        if len(self._by_key[slot.key]) > 1:
            key = dataclasses.replace(key, path=join(next(iter(slot.owners)), key.path))
        return str(key)

    def name_among(self, who: str, slot: StateSlot, names: Collection[str]) -> str | None:
        """Which of the `names` of some assigned states is that of `slot`, if any.

        A name may count from the outermost module. All do in format 1, and so do those of a key
        that has several slots.
        """
        own = _first_among(slot.key, names)
        for place in filter(None, slot.owners):
            path = join(place, slot.key.path)
            full = _first_among(dataclasses.replace(slot.key, path=path), names)
            if full is not None and (own is None or _all_under(place, names)):
                return full
        siblings = self._by_key[slot.key]
        if own is not None and len(siblings) > 1:
            raise _unclear_state(who, slot.key, [place for x in siblings for place in x.owners])
        return own


def _unclear_state(who: str, key: Key, places: list[str]) -> HookError:
    names = [str(dataclasses.replace(key, path=join(place, key.path))) for place in places]
    return HookError(
        f"{who} was assigned a state for {str(key)!r}, but its target equals several modules of "
        f"the model. Assign it again under the key that is meant, one of {names}."
    )


def _spellings(key: Key) -> list[str]:
    if key.function_call == 0:
        return [str(key), str(dataclasses.replace(key, function_call=None))]
    return [str(key)]


def _first_among(key: Key, names: Collection[str]) -> str | None:
    return next((name for name in _spellings(key) if name in names), None)


def _all_under(place: str, names: Collection[str]) -> bool:
    return all(is_under(Key.parse(name).path, place) for name in names)
