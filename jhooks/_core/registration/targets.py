"""Turns what a user passes as a target into a `Target`, or explains why it is none."""

import dataclasses
import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jhooks._core.modules import libraries
from jhooks._core.modules.library_protocol import Library
from jhooks._core.registration.hook import Target
from jhooks._core.selectors.parts import ANY_METHOD, At, Syntax
from jhooks._core.selectors.selector import Selector
from jhooks._jax import HookError, Patches

Method: TypeAlias = str | Sequence[str]

_NO_INSTANCE = (
    "No instance of the class was called through that method. A bound method taken before "
    "registration is not hooked: call the module itself."
)


def _every_call() -> tuple[Patches, ...]:
    return tuple(patches for library in libraries.importable() for patches in library.call_patches)


def every_module() -> Target:
    """The target of a global hook."""
    return Target("global", "No module ran that method.", patches=_every_call(), is_global=True)


def any_model() -> Target:
    """The outermost module that is called, whichever that is."""
    return Target(
        "the model", _NO_INSTANCE, patches=_every_call(), outermost=True, starts_keys=True
    )


@dataclasses.dataclass(frozen=True)
class _InstanceOf:
    """Unlike two lambdas, two of these are equal, so the hooks on one class share their work."""

    cls: type

    def __call__(self, module: object) -> bool:
        return self.cls in type(module).__mro__  # Far faster than Flax's `isinstance`.


def of_class(cls: type, outermost: bool = False) -> Target:
    """Every instance of a class.

    With `outermost` it stands in for one model, and passes over those that are inside another.
    """
    return Target(
        label=f"class {cls.__name__}",
        why_unmatched=_NO_INSTANCE,
        accepts=_InstanceOf(cls),
        patches=library_of(cls).call_patches,
        outermost=outermost,
        cls=cls,
        is_class=True,
        starts_keys=outermost,
    )


def _class_of(target: object) -> type:
    return target if isinstance(target, type) else type(target)


def library_of(target: object) -> Library:
    """The library of a module or of a module class. Anything else is refused."""
    library = libraries.owner(_class_of(target))
    if library is None:
        raise _not_a_module(target)
    return library


def library_of_model(model: object) -> Library:
    """Like `library_of`, where a class will not do."""
    if isinstance(model, type):
        raise _not_a_module(model)
    return library_of(model)


def _not_a_module(x: object) -> HookError:
    if libraries.is_module(getattr(x, "module", None)):
        fix = "It wraps one: pass its `.module`."
    elif libraries.is_module(getattr(getattr(x, "apply_fn", None), "__self__", None)):
        fix = "Pass the model itself: here, `state.apply_fn.__self__`."
    elif libraries.is_module(getattr(x, "__self__", None)):
        fix = "Pass the module, and name the method with `method=`."
    elif isinstance(x, Mapping):
        fix = "Pass the model that these parameters belong to, and choose layers with `at=`."
    else:
        fix = "Pass the model, and choose layers with `at=`."
    name = f"the class {x.__name__}" if isinstance(x, type) else type(x).__name__
    return HookError(f"Expected a Flax module (Linen or NNX), but got {name}. {fix}")


def declared_class(target: object) -> type:
    """The class of a module as its author wrote it, and not as a transform has lifted it."""
    return library_of(target).declared_class(_class_of(target))


def subclasses(cls: type) -> Iterator[type]:
    """Those of `cls` at any depth."""
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def checked_method(method: object) -> Method:
    names: Any = method if isinstance(method, list | tuple) else [method]
    if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise HookError(
            "`method` must be the name of a method, such as 'encode', or a list of names, not "
            f"{method!r}."
        )
    return method if isinstance(method, str) else tuple(dict.fromkeys(names))


def with_method(at: Selector, method: Method) -> tuple[Selector, str]:
    """The selector and the method of a hook. A list of methods becomes part of the selector."""
    if isinstance(method, str):
        return at, method
    return at.on_methods(method), "__call__"


def _has_method(cls: type, name: str) -> bool:
    return library_of(cls).has_method(cls, name)


def _require_method(classes: list[type], method: str) -> None:
    """A hook on a class reaches its subclasses, so it is enough if one of those has the method."""
    family = [member for cls in classes for member in (cls, *subclasses(cls))]
    if any(_has_method(cls, method) for cls in family):
        return
    names = {name for cls in classes for name in dir(cls) if _has_method(cls, name)}
    near = difflib.get_close_matches(method, sorted(names), n=5, cutoff=0)
    fix = f"Set `method` to one of {near}" if near else "Select modules inside it with `at`"
    raise HookError(f"{classes[0].__name__} has no method {method!r} that can be hooked. {fix}.")


def _require_methods(target: type, at: Selector, method: str) -> None:
    """Refuses a method if the classes that must have it are known already."""
    for part in at.parts:
        name = part.method or method
        is_on_target = at.is_default or (part.method and part.spellings == ("",))
        if name == ANY_METHOD or (part.method and library_of(target).is_bridge(target)):
            continue
        # For one of a list of methods, it is enough if `at` selects another module that has it.
        if is_on_target and (at.is_default or name not in at.listed_methods):
            _require_method([target], name)
        elif len(at.classes) == len(at.parts):
            _require_method(at.classes, name)


def selector(at: At, syntax: Syntax = Syntax.CALLS) -> Selector:
    """Parses an `at` that selects modules."""
    if libraries.is_module(at):
        fix = "Give its path or its class, or make it the target."
        raise HookError(f"`at` is a {type(at).__name__} instance. {fix}")
    return Selector.parse(at, declared_class, syntax)


def resolve(target: object, at: Selector, method: str | None) -> Target:
    """The target of a hook on `method`, or of a state-dict hook if that is None."""
    library = library_of(target)
    cls = declared_class(target)
    if method:
        _require_methods(cls, at, method)
    found = of_class(cls) if isinstance(target, type) else library.target(target, at, method)
    if method:
        return found
    # A state-dict hook sees no calls, and it is normal for models to run without firing it.
    return dataclasses.replace(found, patches=found.recognised_by, why_unmatched=None)


def resolve_or_any(target: object, at: Selector, method: str) -> Target:
    """Like `resolve`, where None stands for whichever model is called."""
    return any_model() if target is None else resolve(target, at, method)


def registered_on(given: object) -> Callable[[Target], bool]:
    """A test of whether a hook's target is the module or the class that a user has `given`."""
    library = library_of(given)
    if isinstance(given, type):
        cls = library.declared_class(given)
        return lambda target: target.is_class and target.cls is cls
    return lambda target: library.is_target(given, target)
