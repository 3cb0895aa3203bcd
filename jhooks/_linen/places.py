"""Finds where a Linen module lies in its model, also when Linen has cut it off from its parent."""

import dataclasses
import itertools
import weakref
from typing import Any, NamedTuple, cast

from flax import linen as nn

from jhooks._core import Call, Hook, Site, Target
from jhooks._core.registration import registry
from jhooks._core.selectors.paths import is_under, join
from jhooks._core.sites import bridges, stack
from jhooks._jax import frames
from jhooks._jax.types import Run
from jhooks._linen import compat
from jhooks._linen.modules import CachedStandIn, equal, path_of, snapshot

_ORIGIN_FLAG = "jhooks_origin"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ModulePlace(Site):
    """Where a module lies in its model.

    Attributes:
        base: The path of the module on which `apply` was called. Linen's own paths start there.
            It is empty unless the model runs a submodule through that submodule's own `apply`.
    """

    base: str

    @classmethod
    def of(cls, module: nn.Module, parent: Site | None, base: str) -> "ModulePlace":
        bridge = parent.bridge if parent else None
        return cls(join(base, path_of(module)), module, parent, base=base, bridge=bridge)


class _CachedPlace(NamedTuple):
    module: nn.Module  # Held so that no other module can take its id.
    place: ModulePlace


@dataclasses.dataclass
class LinenModel:
    """What has been found out about a model during one call of its outermost module.

    Attributes:
        places: The place of each module, by the module's id.
        stand_ins: The cache of `modules.stand_in`.
        identities: That of each outermost module, by its id.
        called: The site of each call so far, in order.
        read_early: For each parameter that was read before its module was built, the ids of the
            parametrizations that were not applied then.
    """

    places: dict[int, _CachedPlace] = dataclasses.field(default_factory=dict)
    stand_ins: dict[int, CachedStandIn] = dataclasses.field(default_factory=dict)
    identities: dict[int, Any] = dataclasses.field(default_factory=dict)
    called: list[Site] = dataclasses.field(default_factory=list)
    read_early: dict[str, set[int]] = dataclasses.field(default_factory=dict)

    @staticmethod
    def current() -> "LinenModel":
        """The model of the call in progress, or a new one outside any call."""
        enclosing = stack.innermost(CallInModel)
        return enclosing.model if enclosing else LinenModel()

    def place_of(self, module: nn.Module) -> ModulePlace:
        if id(module) not in self.places:
            self.places[id(module)] = _CachedPlace(module, self._find(module))
        return self.places[id(module)].place

    def site_of_call(self, module: nn.Module) -> Site:
        """The path and parent of a call of `module`. As a rule they are those of its place.

        After `nn.share_scope`, several modules have one place. Its path names the outermost of
        them, and each other one is called as a child of that, under its own name.
        """
        place = self.place_of(module)
        if _has_parents_scope(module):
            outer = self.site_of_call(cast(nn.Module, module.parent))
            return Site(join(outer.path, module.name or ""), module, outer)
        # A wrapper may have moved into this module's scope, or a transform may have cut this module
        # off from its parent. Then only the calls in progress show who else has its place.
        calls = (entry for entry in stack.thread.entries if isinstance(entry, CallInModel))
        sharers = list(itertools.takewhile(lambda call: self._shares(call, place), calls))
        for call in sharers:
            if call.module.name == module.name:  # It is the same module, or a transform's clone.
                is_renamed = call.path != place.path
                return Site(call.path, place.subject, call.parent) if is_renamed else place
        if sharers and module.name:
            return Site(join(sharers[0].path, module.name), place.subject, sharers[0])
        return place

    def _shares(self, call: "CallInModel", place: ModulePlace) -> bool:
        # Every model has the empty path, and so has a module that is not bound yet.
        is_placed = place.parent is not None and place.subject.scope is not None
        return is_placed and self.place_of(call.module).path == place.path

    def _find(self, module: nn.Module) -> ModulePlace:
        if isinstance(module.parent, nn.Module):
            parent = self.place_of(module.parent)
            return ModulePlace.of(module, parent, parent.base)

        # A lifted transform runs a clone that has no parent module, but its scope has our flag.
        origin = module.scope.flags.get(_ORIGIN_FLAG) if module.scope else None
        if origin is not None:
            return origin.place_of(module)

        if bridge := bridges.entered(CallInModel):
            return ModulePlace(path_of(module), module, base="", bridge=bridge)

        # `self.child.apply(...)` also runs a clone without a parent. That clone is recognised by
        # being equal to the child.
        child = _applied_child(module.name)
        if child is not None and equal(snapshot(child), module):
            child_place = self.place_of(child)
            return ModulePlace.of(module, child_place.parent, base=child_place.path)

        return ModulePlace.of(module, parent=None, base="")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CallInModel(Call):
    """A call of a Linen module, through which the calls inside it find their `LinenModel`."""

    model: LinenModel

    def aliases(self) -> list[Site]:
        place = self.model.place_of(self.module)
        return [] if place.path == self.path else [place]

    def covers_target(self, hook: Hook) -> bool:
        """It is False for each call that a function given to `apply` as `method` makes."""
        return not (self.parent and self.parent.roots(hook.target))

    def is_in_run_of_part(self, hook: Hook) -> bool:
        outermost = cast(CallInModel, self.model.called[0])
        return not outermost.covers_target(hook)


def _applied_child(name: str | None) -> nn.Module | None:
    """The submodule of which a clone with that name and no parent may have been made."""
    if caller := stack.innermost(CallInModel):
        child = compat.children(caller.module).get(name)
        return child if isinstance(child, nn.Module) else None
    # A function that is given to `apply` as `method` is no call of a module, as in T5's `decode`.
    applied = frames.receivers(nn.Module.apply) if name else []
    is_nested = len(applied) > 1 and isinstance(applied[0].parent, nn.Module)
    return applied[0] if is_nested and applied[0].name == name else None


def _has_parents_scope(module: nn.Module) -> bool:
    parent = module.parent
    if not isinstance(parent, nn.Module) or module.scope is None or parent.scope is None:
        return False
    return module.path == parent.path


class _CloneOrigin:
    """The place of a module that a lifted transform has cloned.

    The clone has no parent module from which to find its place. The stack of calls is no help
    either, since a transform may run the clone after the model has returned, as the backward rule
    of `nn.custom_vjp` does. So the origin travels with the clone, as a flag of its scope.

    Flags are part of `nn.jit`'s cache key. That keeps `nn.jit` from sharing one trace between equal
    modules at different paths, which may have different hooks.
    """

    def __init__(self, place: ModulePlace, view: registry.View) -> None:
        self._roots = {target.likeness: place.roots(target) for target in view.targets}
        self._path = place.path
        self._base = place.base
        self._bridge = place.bridge
        crossings = place.bridge.crossings if place.bridge else {}
        self._key = place.path, tuple(self._roots.values()), tuple(crossings.items())
        # `nn.jit`'s cache outlives the trace, and must not keep a module and its tracers alive.
        self._place = weakref.ref(place)
        self._module = weakref.ref(place.subject)
        self._first_module = weakref.ref(before_transforms(place.subject))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CloneOrigin) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def roots(self, target: Target) -> tuple[str, ...]:
        # The saved roots lack the hooks that were added inside the transform, so the place itself
        # is asked for as long as it is alive.
        place = self._place()
        return place.roots(target) if place else self._roots.get(target.likeness, ())

    def place_of(self, clone: nn.Module) -> ModulePlace:
        path = join(self._base, path_of(clone))
        original = self._module()
        # Given `class Sub(nn.scan(Base))`, the clone of a `Sub` is a plain `Base`. Targets and
        # selectors are then shown the original, so that a hook on `Sub` matches.
        has_lost_class = path == self._path and _extends_lifted(type(original), type(clone))
        subject = original if has_lost_class else clone
        ancestors = CloneAncestors(path, self, bridge=self._bridge)
        return ModulePlace(path, subject, ancestors, base=self._base, bridge=self._bridge)

    def original_of(self, clone: nn.Module) -> nn.Module | None:
        """What the outermost transform was applied to, if `clone` is of that and not of a child."""
        is_own = join(self._base, path_of(clone)) == self._path
        return self._first_module() if is_own else None


class CloneAncestors(Site):
    """The parent site of a clone, which stands for all its ancestors. Its subject is the origin."""

    def roots(self, target: Target, only_first: bool = False) -> tuple[str, ...]:
        roots = self.subject.roots(target)
        above = [root for root in roots if root != self.path and is_under(self.path, root)]
        return tuple(above[:1] if only_first else above)


def before_transforms(module: nn.Module) -> nn.Module:
    """The module from which lifted transforms have cloned `module`. It has all scanned layers."""
    origin = module.scope.flags.get(_ORIGIN_FLAG) if module.scope else None
    original = origin.original_of(module) if origin else None
    return module if original is None else original


def get_scopes_with_origin(original: Run, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Wraps Linen's `get_module_scopes`, which a lifted transform calls before it clones."""
    result = original(module, *args, **kwargs)
    scopes, _, _ = result
    origin = _CloneOrigin(LinenModel.current().place_of(module), registry.consult())
    for scope in filter(None, scopes):  # An unbound module has None.
        scope.flags = scope.flags.copy({_ORIGIN_FLAG: origin})
    return result


def _extends_lifted(cls: type, base: type) -> bool:
    """Whether `cls` is a user's subclass of a class that a lifted transform made from `base`."""
    is_users_class = cls is not base and not compat.is_lifted(cls)
    return is_users_class and issubclass(cls, base) and any(map(compat.is_lifted, cls.__mro__))
