"""Makes a site of each call of a Linen module."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import linen as nn

from jhooks._adapters import compat, linen_modules
from jhooks._adapters.linen_modules import as_parent, equal, path_of, snapshot
from jhooks._core import Call, Hook, Kind, Site, Target, call, diagnostics, registry, stack
from jhooks._core.paths import is_under, join
from jhooks._jax import Patches, emit, layers, trees

_ORIGIN = "jhooks_origin"


@dataclasses.dataclass
class _Model:
    """What has been found out during one outermost call. The dicts are by the id of a module."""

    sites: dict[int, tuple[nn.Module, "_Place"]] = dataclasses.field(default_factory=dict)
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)
    called: list[Site] = dataclasses.field(default_factory=list)

    @staticmethod
    def current() -> "_Model":
        enclosing = stack.innermost(_Call)
        return enclosing.model if enclosing else _Model()

    def site(self, module: nn.Module) -> "_Place":
        if id(module) not in self.sites:
            self.sites[id(module)] = module, self._find(module)
        return self.sites[id(module)][1]

    def _find(self, module: nn.Module) -> "_Place":
        if isinstance(module.parent, nn.Module):
            parent = self.site(module.parent)
            return _Place.of(module, parent, parent.base)
        if module.scope and (origin := module.scope.flags.get(_ORIGIN)):
            return origin.site_of(module)
        caller = stack.innermost(_Call)
        child = caller and compat.children(caller.module).get(module.name)
        if isinstance(child, nn.Module) and equal(snapshot(child), module):
            own = self.site(child)  # Its parent has called it through its own `apply`.
            return _Place.of(module, own.parent, own.path)
        return _Place.of(module, None, "")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Place(Site):
    base: str  # The path of the module on which `apply` was called, from which Linen counts.

    @classmethod
    def of(cls, module: nn.Module, parent: Site | None, base: str) -> "_Place":
        return cls(join(base, path_of(module)), module, parent, base=base)


class _Origin:
    """Where a module lay that a lifted transform has cloned. The clone has no parent to tell.

    It travels as a flag of the scope, because the transform may run after the model has returned,
    as the rule of `nn.custom_vjp` does. It thereby joins `nn.jit`'s cache key, which would
    otherwise mistake equal modules at different paths for each other.
    """

    def __init__(self, site: _Place, view: registry.View) -> None:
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

    def site_of(self, clone: nn.Module) -> _Place:
        path, original = join(self._base, path_of(clone)), self._module()
        is_subclass = path == self._key[0] and _extends_lifted(type(original), type(clone))
        subject = original if is_subclass else clone
        return _Place(path, subject, _Surroundings(path, self), base=self._base)


class _Surroundings(Site):
    """Stands for the ancestors of a clone. Its subject is an `_Origin`."""

    def roots(self, target: Target) -> tuple[str, ...]:
        roots = self.subject.roots(target)
        return tuple(root for root in roots if root != self.path and is_under(self.path, root))


def _lift(theirs: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    lifted = scopes, _, _ = theirs(module, *args, **kwargs)
    origin = _Origin(_Model.current().site(module), registry.consult())
    for scope in scopes:
        scope.flags = scope.flags.copy({_ORIGIN: origin})
    return lifted


def _extends_lifted(cls: type, base: type) -> bool:
    """Whether `cls` is a user's subclass of a lifted `base`, whose clones forget the subclass."""
    is_users = cls is not base and not compat.is_lifted(cls)
    return is_users and issubclass(cls, base) and any(map(compat.is_lifted, cls.__mro__))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Call(Call):
    method: str
    fn: Callable[..., Any]
    model: _Model

    @classmethod
    def of(cls, context: Any, model: _Model) -> "_Call":
        module, method, fn = context.module, context.method_name, context.orig_method.func
        at = model.site(module)
        return cls(at.path, at.subject, at.parent, module=module, method=method, fn=fn, model=model)

    def admits(self, hook: Hook) -> bool:
        """True for the class's own version of the method, and so not for one of `super()`."""
        cls, name = type(self.subject), hook.method or ""
        if self.fn in layers(getattr(cls, name, None)):
            return True
        # Autoreload, or a wrapper assigned to the class, hides the function that Linen runs.
        versions = (vars(base).get(name) for base in cls.__mro__)
        return self.method == name and not any(self.fn in layers(fn) for fn in versions)

    @staticmethod
    def why_hidden(cls: type, hook: Hook) -> str | None:
        if compat.is_intercepted(getattr(cls, hook.method or "", None)):
            return None
        return (
            f"{cls.__name__}.{hook.method} was replaced by a function that Linen does not "
            "intercept. Override it in a subclass."
        )

    def _variables(self) -> Any:
        return self.module.variables if self.module.scope else {}

    def arrays(self) -> list[Any]:
        rngs = self.module.scope.rngs if self.module.scope else ()
        held = jax.tree.leaves((self._variables(), rngs, linen_modules.fields(self.module)))
        return [x for x in held if trees.is_array(x)]

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        (arrays, skeleton), unbound = trees.split(self._variables()), self.stand_in()
        return arrays, lambda arrays: unbound.bind(skeleton.fill(arrays))

    def stand_in(self) -> Any:
        return linen_modules.stand_in(self.module, self.model.stand_ins)


def _intercept(body: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, method = context.module, context.method_name
    is_call = method != "setup" and not linen_modules.in_init(module)
    view = registry.consult(is_call)
    if not (is_call and view.methods):
        return body(*args, **kwargs)
    model = _Model.current()
    site, is_outermost = _Call.of(context, model), not model.called
    model.called.append(model.site(module))
    # The module adopts the submodules that its body builds, but not those that a hook does.
    output = as_parent(None, call, site, functools.partial(as_parent, module, body), args, kwargs)
    if is_outermost and registry.view() is view:  # Else some hooks saw only part of it.
        diagnostics.report_misses(view.due_in(method), model.called)
        for hook in view.unpinned:
            diagnostics.report_hidden(hook)
    return output


class _Interceptors:
    """Flax's thread-local stack of interceptors, with ours innermost on every thread."""

    def __init__(self, theirs: Any) -> None:
        self._theirs, self.push, self.pop = theirs, theirs.push, theirs.pop

    def __iter__(self) -> Iterator[Any]:
        return iter([_intercept, *self._theirs])

    def __len__(self) -> int:
        return len(self._theirs) + 1


class _ScanTrial:
    """JAX's partial evaluator, as `nn.scan` sees it: what it traces there is thrown away."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._theirs, name)

        def discarded(*args: Any, **kwargs: Any) -> Any:
            with emit.discarding(True):
                return found(*args, **kwargs)

        return discarded if callable(found) and not isinstance(found, type) else found


def _install(patches: Patches) -> None:
    compat.require()
    compat.replace(patches, "interceptors", _Interceptors)
    compat.replace(patches, "scan_partial_eval", _ScanTrial)
    compat.replace(patches, "lift", lambda theirs: functools.partial(_lift, theirs))


calls = Patches(_install)


def named_modules(model: nn.Module, *args: Any, **kwargs: Any) -> list[tuple[str, nn.Module]]:
    """Runs `init` abstractly, and lists the modules that took part."""
    found, seen = {"": model}, _Model()

    def note(site: Site | None) -> None:
        if site and site.path not in found and not isinstance(site, _Surroundings):
            note(site.parent)
            found[site.path] = linen_modules.stand_in(site.subject, seen.stand_ins)

    def intercept(body: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "setup":  # Until it has run, `nn.share_scope` may move it.
            result = body(*args, **kwargs)
            note(seen.site(context.module))
            return result
        note(seen.site(context.module))
        return stack.within(_Call.of(context, seen), lambda: body(*args, **kwargs))

    def init(arrays: list[Any]) -> None:
        args, kwargs = skeleton.fill(arrays)
        with nn.intercept_methods(intercept):
            model.init(jax.random.key(0), *args, **kwargs)

    arrays, skeleton = trees.split((args, kwargs), trees.is_shaped)
    # This hook reaches nothing. It brings a fresh key, so that no cached trace hides a module.
    idle = Hook(Kind.CAPTURE, note, Target("", None, None, (calls,)))
    registry.using([idle], lambda: jax.eval_shape(init, arrays))
    return list(found.items())
