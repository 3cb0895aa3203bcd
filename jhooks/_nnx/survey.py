"""Finds where an NNX module lies in its model, and which hooks on classes reach it.

An NNX module knows neither its parent nor its name, and transforms copy it. So the outermost call
surveys the model, matches the hooks of each module in advance, and marks it with the result.
"""

import collections
import dataclasses
import functools
from typing import Any

from flax import nnx

from jhooks._core import Hook, Site, matching
from jhooks._core.site import Pinned
from jhooks._nnx import classes, graph
from jhooks._nnx.marks import Pin, Position, mark_of

NOWHERE = Position("", (), frozenset())
Known = collections.ChainMap[int, Position]  # By the id of each module surveyed.
Placed = list[tuple[nnx.Module, Position]]


@dataclasses.dataclass(frozen=True)
class Model:
    """The outermost module called, since the last hook on a class was added."""

    module: nnx.Module
    considered: frozenset[int]  # The ids of the hooks on classes.
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)
    labelled: dict[Any, Any] = dataclasses.field(default_factory=dict)  # See `parameters`.

    @functools.cached_property
    def sites(self) -> list[Site]:
        return graph.modules(self.module)

    @functools.cached_property
    def paths(self) -> dict[tuple[int, Pin], str]:
        """The full path of each module that a hook on an object has pinned."""
        sites = reversed(self.sites)  # A tied module goes by its first path.
        return {pin: site.path for site in sites for pin in mark_of(site.subject)[0].items()}

    def sites_in(self, module: nnx.Module) -> list[Site]:
        if module is self.module:
            return self.sites
        # No part of the model: an argument, or made in the call.
        return graph.modules(module, f"<{type(module).__name__}>", self.sites[0])

    def survey(self, sites: list[Site], hooks: list[Hook], known: Known) -> tuple[Placed, Known]:
        """Decides which of `hooks` reach each module. Earlier decisions stand."""
        found: dict[int, tuple[nnx.Module, Position]] = {}
        for site in sites if hooks else ():
            module = site.subject
            old = position_of(module, known)
            so_far = found[id(module)][1] if id(module) in found else old._replace(path=site.path)
            reaching = dict(so_far.hooks)
            for match in matching(site, [h for h in hooks if _can_reach(h, module, old)]):
                first = reaching.get(match.hook.id, Pinned(match.path, match.relative, frozenset()))
                reaching[match.hook.id] = first._replace(parts=first.parts.union(match.parts))
            found[id(module)] = module, Position(so_far.path, (*reaching.items(),), self.considered)
        unreached = Position("", (), self.considered)
        known = known.new_child({id(site.subject): unreached for site in sites})
        known.update({key: position for key, (_, position) in found.items()})
        return list(found.values()), known


def _can_reach(hook: Hook, module: nnx.Module, old: Position) -> bool:
    has_method = hook.method and classes.has_method(type(module), hook.method)
    return hook.id not in old.considered and bool(has_method or hook.selector.functions)


def position_of(module: nnx.Module, known: Known) -> Position:
    return known.get(id(module)) or mark_of(module)[1] or NOWHERE
