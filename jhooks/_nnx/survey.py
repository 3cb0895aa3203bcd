"""Finds where an NNX module lies in its model, and which hooks on classes select it.

An NNX module knows neither its parent nor its name, and transforms copy it. So the outermost call
surveys the model: it walks every module, matches the hooks in advance, and marks the module with
the result. Here "hooks on classes" covers all that are not on one object, such as global hooks.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple, TypeAlias

from flax import nnx

from jhooks._core import Hook, Site, diagnostics, matching
from jhooks._core.registration import registry
from jhooks._core.registration.index import Index
from jhooks._core.sites.site import Bridge, Crossing, Pinned
from jhooks._nnx import classes, graph, marks
from jhooks._nnx.marks import Pin, PositionInModel

_NOT_SURVEYED = PositionInModel(path="", hooks=(), considered=frozenset())
# By the id of each module surveyed.
Positions: TypeAlias = collections.ChainMap[int, PositionInModel]
ToMark: TypeAlias = list[tuple[nnx.Module, PositionInModel]]
# By the id of the module and the hooks then enabled. The module is held to keep its id in use.
LabelledModules: TypeAlias = dict[tuple[int, registry.View], nnx.Module]


class Survey(NamedTuple):
    positions: Positions  # The new ones, in front of those that were already known.
    to_mark: ToMark  # It is empty if no hook has its target among the modules.


@dataclasses.dataclass(frozen=True)
class NnxModel:
    """The outermost module being called, and what the calls inside it share.

    If a hook on a class is added in the middle of a call, the next module called starts a new one.

    Attributes:
        considered: The ids of the hooks on classes that were enabled when the call began.
        bridge: The way in, if a module of another library wraps the model.
        stand_ins: The copies without arrays that have been made for host hooks.
        labelled: The modules whose parameters `labels.with_labels` has labelled.
    """

    module: nnx.Module
    considered: frozenset[int]
    bridge: Bridge | None = None
    stand_ins: graph.StandIns = dataclasses.field(default_factory=dict)
    labelled: LabelledModules = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def sites(self) -> list[Site]:
        return graph.modules(self.module, bridge=self.bridge)

    @functools.cached_property
    def kept_sites(self) -> dict[str, list[Site]]:
        """For each path, the sites of its module in a copy of the model that holds no arrays."""
        by_module = collections.defaultdict[int, list[Site]](list)
        sites = graph.modules(graph.stand_in(self.module, self.stand_ins), bridge=self.bridge)
        for site in sites:
            by_module[id(site.subject)].append(site)
        return {site.path: by_module[id(site.subject)] for site in sites}

    @functools.cached_property
    def pinned_paths(self) -> dict[tuple[int, Pin], str]:
        """The path in this model of each pinned module, by the hook's id and the pin."""
        paths: dict[tuple[int, Pin], str] = {}
        for site in self.sites:
            for hook_id, pin in marks.pins_of(site.subject).items():
                paths.setdefault((hook_id, pin), site.path)  # A tied module keeps its first path.
        return paths

    def sites_in(self, module: nnx.Module) -> list[Site]:
        """The sites to survey when `module` is called and has no position yet."""
        if module is self.module:
            return self.sites
        # The module is no part of the model: it is an argument, or was made during the call. It
        # has no path, so it goes by its class, as a child of the model's root.
        return graph.modules(module, f"<{type(module).__name__}>", parent=self.sites[0])

    def survey(self, sites: list[Site], hooks: list[Hook], known: Positions) -> Survey:
        """Decides which of `hooks` select each module. What is already `known` of a hook stands."""
        unselected = PositionInModel(path="", hooks=(), considered=self.considered)
        positions = known.new_child({id(site.subject): unselected for site in sites})
        if not hooks:
            return Survey(positions, to_mark=[])

        index = Index(hooks)
        modules: dict[int, nnx.Module] = {}
        for site in sites:
            module = site.subject
            earlier = position_of(module, known)
            if id(module) in modules:  # A tied module gathers the matches of all its paths.
                so_far = positions[id(module)]
            else:
                so_far = earlier._replace(path=site.path)
            candidates = hooks if site.bridge else index.candidates(site.possible_names())
            untried = [hook for hook in candidates if hook.id not in earlier.considered]
            matches = _add_matches(dict(so_far.hooks), site, untried)
            crossings = dict(so_far.crossings)
            if classes.is_bridge(type(module)):
                crossings = _crossings(site, hooks, earlier) | crossings
            positions[id(module)] = PositionInModel(
                so_far.path, tuple(matches.items()), self.considered, tuple(crossings.items())
            )
            modules[id(module)] = module
        return Survey(positions, [(module, positions[key]) for key, module in modules.items()])


def _add_matches(matches: dict[int, Pinned], site: Site, hooks: list[Hook]) -> dict[int, Pinned]:
    """Adds those of `hooks` that select `site`. A hook keeps the path of its first match."""
    for match in matching(site, [hook for hook in hooks if hook.method]):
        first = matches.get(match.hook.id, Pinned(match.path, match.relative, frozenset()))
        matches[match.hook.id] = first._replace(parts=first.parts.union(match.parts))
    return matches


def _crossings(bridge: Site, hooks: list[Hook], earlier: PositionInModel) -> dict[int, Crossing]:
    crossings = {}
    for hook in hooks:
        crossing = None if hook.id in earlier.considered else bridge.crossing(hook)
        if crossing and hook.method:
            crossings[hook.id] = crossing
            for path in crossing.from_targets:
                parts = hook.selector.behind_bridge(path, hook.method)
                diagnostics[hook.selector].leading_into_bridges |= parts
    return crossings


def position_of(module: nnx.Module, known: Positions) -> PositionInModel:
    """Looks among the modules that were surveyed, and then in the mark that a copy inherits."""
    return known.get(id(module)) or marks.inherited_position(module) or _NOT_SURVEYED
