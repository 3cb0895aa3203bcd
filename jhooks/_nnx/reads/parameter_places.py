"""Where the parameters of an NNX model lie, and by which paths a parametrization knows them."""

import collections
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from flax import nnx

from jhooks._core import Hook, Selector, Site, diagnostics
from jhooks._core.selectors.paths import join, relative
from jhooks._core.selectors.selector import names_of_parameter
from jhooks._hooks.parameters.parameter_reads import Parameter
from jhooks._nnx import graph, marks
from jhooks._nnx.compat import Variable
from jhooks._nnx.marks import Pin, Selected


class ParameterPlace(NamedTuple):
    """One place in a model where a parameter lies. A tied parameter has several."""

    owner: Site  # The nearest module around the parameter.
    name: str  # The path from that module to the parameter.
    variable: Variable

    @property
    def path(self) -> str:
        return join(self.owner.path, self.name)


# A hook that selects a tied parameter by one path must apply wherever that parameter is read. So
# for each hook on an object, this maps each path that it may select to all of that parameter's.
_TiedPaths: TypeAlias = dict[str, tuple[str, ...]]
_tied_paths = weakref.WeakKeyDictionary[Selector, _TiedPaths]()


def places_in(module: nnx.Module, path: str = "") -> Iterator[ParameterPlace]:
    """Each place of a parameter in `module`, whose own path is `path`."""
    for member_path, member, owner in graph.walk_with_owners(module, path):
        if owner and _is_parameter(member):
            yield ParameterPlace(owner, relative(member_path, owner.path), member)


def _is_parameter(x: object) -> bool:
    if graph.is_node(x):
        return nnx.Param in type(x).__mro__
    return isinstance(x, nnx.Param)  # A variable with `hijax=True` only poses as one.


def parts_that_may_select(selector: Selector, path: str) -> set[int]:
    """The parts of `at` that may select the parameter at `path`.

    A predicate must see one layer's value, which in a scan exists only at a read. So it is not
    asked here, and always counts.
    """
    names = [name for name, _ in names_of_parameter(path, None)]
    return {
        i
        for i, part in enumerate(selector.parts)
        if not part.is_path or any(part.test(name, None) for name in names)
    }


def _untied_places(model: nnx.Module, selector: Selector) -> list[ParameterPlace]:
    """The places of the parameters that plain paths name, if they can be had without a walk.

    To register a hook on each layer in turn would walk the model once for every layer. The walk is
    needed only to find a parameter's other places, and one with a single reference has none.
    """
    found: list[tuple[Site, str]] = []
    for part in selector.parts:
        named = [_named_by(model, path) for path in part.plain_paths or ()]
        if not any(named):
            return []
        found += itertools.chain(*named)
    # Counting adds references of its own, so the count is compared with that of a new object.
    single = _count_references({"": object()}, "")
    if any(_count_references(vars(owner.subject), name) != single for owner, name in found):
        return []
    return [ParameterPlace(owner, name, vars(owner.subject)[name]) for owner, name in found]


def _named_by(model: nnx.Module, path: str) -> list[tuple[Site, str]]:
    """The owner and name of the parameter at `path`, or of those in the module at `path`."""
    member = graph.find(model, path)
    if graph.is_nnx_module(member):
        return [(place.owner, place.name) for place in places_in(member, path)]
    owner_path, _, name = path.rpartition(".")
    owner = graph.find(model, owner_path)
    if _is_parameter(member) and graph.is_nnx_module(owner):
        return [(Site(owner_path, owner), name)]
    return []


def _count_references(attributes: dict[str, Any], name: str) -> int | None:
    return sys.getrefcount(attributes[name]) if name in attributes else None


def owners(model: nnx.Module, selector: Selector) -> list[Selected]:
    """The modules to pin for a hook on the object `model`: those whose parameters it may select."""
    by_variable = collections.defaultdict[int, list[ParameterPlace]](list)
    for place in _untied_places(model, selector) or places_in(model):
        by_variable[id(place.variable)].append(place)

    notes = diagnostics[selector]
    selected: dict[int, Selected] = {}
    tied_paths: _TiedPaths = {}
    for places in by_variable.values():
        paths = tuple(place.path for place in places)
        hits = {i for path in paths for i in parts_that_may_select(selector, path)}
        if not hits:
            continue
        notes.hits |= hits
        tied_paths |= dict.fromkeys(paths, paths)
        for place in places:
            module = place.owner.subject
            selected.setdefault(id(module), Selected(module, Pin(place.owner.path, frozenset())))
    _tied_paths[selector] = tied_paths
    if diagnostics.misses(selector):
        notes.choices = [place.path for places in by_variable.values() for place in places]
    return list(selected.values())


def paths_from_targets(hook: Hook, place: ParameterPlace) -> tuple[str, ...]:
    """The paths to a parameter from each of the hook's targets around it."""
    owner = place.owner
    pin = marks.pins_of(owner.subject).get(hook.id)
    if pin:
        return _tied_paths[hook.selector].get(join(pin.path, place.name), ())
    return tuple(join(relative(owner.path, root), place.name) for root in owner.roots(hook.target))


def as_site(place: ParameterPlace, hooks: list[Hook]) -> Parameter:
    paths = {hook.id: paths_from_targets(hook, place) for hook in hooks}
    return Parameter(place.path, place.variable.get_raw_value(), paths=paths)
