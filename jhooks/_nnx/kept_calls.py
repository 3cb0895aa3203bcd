"""A call of an NNX module, kept after its trace so that `eager` can match later hooks to it.

In a trace, hooks are matched ahead of time and left on the modules as marks. A later hook has left
none there. One on a class is matched to a copy of the model, and one on an object is looked up on
the user's own module.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jhooks._core import Call, Hook, Match, Site
from jhooks._core.sites.site import Pinned, match
from jhooks._nnx import graph, marks
from jhooks._nnx.survey import NnxModel


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class KeptCall(Call):
    """It holds no array.

    Attributes:
        places: Where the module lies in the copy. A tied module has several.
        pins: Those that the module had during the trace.
        original: The user's own module, if that is known.
    """

    places: list[Site]
    pins: marks.Pins
    original: Any = None

    @classmethod
    def of(cls, call: Call, model: NnxModel) -> "KeptCall":
        known = model.kept_sites
        if call.path not in known:  # It is an argument, or was made during the call.
            parent_path, _, _ = call.path.rpartition(".")
            parent = known.get(parent_path, known[""])[0]
            stand_in = graph.stand_in(call.module, model.stand_ins)
            known[call.path] = graph.modules(stand_in, call.path, parent)[:1]
        places = known[call.path]
        module = places[0].subject
        pins = marks.pins_of(call.module)
        return cls(
            call.path,
            module,
            bridge=call.bridge,
            is_bridge=call.is_bridge,
            module=module,
            method=call.method,
            places=places,
            pins=pins,
        )

    def with_original(self, module: Any) -> Site:
        if self.bridge is None:
            return dataclasses.replace(self, original=module)
        bridge = super().with_original(module).bridge
        places = [dataclasses.replace(place, bridge=bridge) for place in self.places]
        return dataclasses.replace(self, bridge=bridge, places=places)

    def pinned(self) -> dict[int, Pinned]:
        pins = self.pins if self.original is None else marks.pins_of(self.original)
        return {
            hook_id: Pinned(max(self.path, pin.path, key=len), pin.path, pin.parts)
            for hook_id, pin in pins.items()
        }

    def is_in_run_of_part(self, hook: Hook) -> bool:
        pinned = self.pinned().get(hook.id)
        return pinned is not None and len(self.path) < len(pinned.relative)

    def possible_names(self) -> Iterable[str]:
        for place in self.places:
            yield from place.possible_names()

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        for place in self.places:
            yield from place.names(hook)

    def narrow(self, found: Match) -> Match | None:
        if len(self.places) > 1 and found.hook.target.accepts:
            # As in a survey, a tied module goes by the first path that the hook selects.
            selected = next(place for place in self.places if match(found.hook, place))
            found = found._replace(path=selected.full_path(found.hook))
        return super().narrow(found)
