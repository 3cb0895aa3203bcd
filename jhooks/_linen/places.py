"""Finds where a Linen module lies in its model, also when Linen has cut it off from its parent."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from jhooks._core import Call, Site, Target, registry, stack
from jhooks._core.paths import is_under, join
from jhooks._linen import compat
from jhooks._linen.modules import equal, path_of, snapshot

_ORIGIN = "jhooks_origin"


@dataclasses.dataclass
class Model:
    """What has been found out during one outermost call. The dicts are by the id of a module."""

    sites: dict[int, tuple[nn.Module, "Place"]] = dataclasses.field(default_factory=dict)
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)
    called: list[Site] = dataclasses.field(default_factory=list)

    @staticmethod
    def current() -> "Model":
        enclosing = stack.innermost(CallInModel)
        return enclosing.model if enclosing else Model()

    def site(self, module: nn.Module) -> "Place":
        if id(module) not in self.sites:
            self.sites[id(module)] = module, self._find(module)
        return self.sites[id(module)][1]

    def _find(self, module: nn.Module) -> "Place":
        if isinstance(module.parent, nn.Module):
            parent = self.site(module.parent)
            return Place.of(module, parent, parent.base)
        if module.scope and (origin := module.scope.flags.get(_ORIGIN)):
            return origin.site_of(module)
        caller = stack.innermost(CallInModel)
        child = caller and compat.children(caller.module).get(module.name)
        if isinstance(child, nn.Module) and equal(snapshot(child), module):
            own = self.site(child)  # Its parent has called it through its own `apply`.
            return Place.of(module, own.parent, own.path)
        return Place.of(module, None, "")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CallInModel(Call):
    model: Model


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Place(Site):
    base: str  # The path of the module on which `apply` was called, from which Linen counts.

    @classmethod
    def of(cls, module: nn.Module, parent: Site | None, base: str) -> "Place":
        return cls(join(base, path_of(module)), module, parent, base=base)


class _Origin:
    """Where a module lay that a lifted transform has cloned. The clone has no parent to tell.

    It travels as a flag of the scope, because the transform may run after the model has returned,
    as the rule of `nn.custom_vjp` does. It thereby joins `nn.jit`'s cache key, which would
    otherwise mistake equal modules at different paths for each other.
    """

    def __init__(self, site: Place, view: registry.View) -> None:
        self._roots = {hook.target: site.roots(hook.target) for hook in view.unpinned}
        self._key = site.path, tuple(self._roots.values())
        self._base = site.base
        self._site, self._module = weakref.ref(site), weakref.ref(site.subject)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Origin) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def roots(self, target: Target) -> tuple[str, ...]:
        site = self._site()  # For a hook added inside the transform.
        return site.roots(target) if site else self._roots.get(target, ())

    def site_of(self, clone: nn.Module) -> Place:
        path, original = join(self._base, path_of(clone)), self._module()
        is_subclass = path == self._key[0] and _extends_lifted(type(original), type(clone))
        subject = original if is_subclass else clone
        return Place(path, subject, Surroundings(path, self), base=self._base)


class Surroundings(Site):
    """Stands for the ancestors of a clone. Its subject is an `_Origin`."""

    def roots(self, target: Target, only_first: bool = False) -> tuple[str, ...]:
        above = [r for r in self.subject.roots(target) if r != self.path and is_under(self.path, r)]
        return tuple(above[:1] if only_first else above)


def lift(theirs: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    lifted = scopes, _, _ = theirs(module, *args, **kwargs)
    origin = _Origin(Model.current().site(module), registry.consult())
    for scope in scopes:
        scope.flags = scope.flags.copy({_ORIGIN: origin})
    return lifted


def _extends_lifted(cls: type, base: type) -> bool:
    """Whether `cls` is a user's subclass of a lifted `base`, whose clones forget the subclass."""
    is_users = cls is not base and not compat.is_lifted(cls)
    return is_users and issubclass(cls, base) and any(map(compat.is_lifted, cls.__mro__))
