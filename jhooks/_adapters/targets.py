"""Turns what a user passes as a target into a `Target`, or explains why it is none."""

import dataclasses
import difflib
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from flax import linen as nn, nnx

from jhooks._adapters import (
    compat,
    linen,
    linen_modules,
    linen_parameters,
    nnx_classes,
    nnx_marks,
    nnx_parameters,
    nnx_target,
)
from jhooks._core import At, Selector, Target
from jhooks._jax import HookError

Module = nn.Module | nnx.Module
ModuleOrClass = Module | type[nn.Module] | type[nnx.Module]

_LINEN, _NNX = (linen.calls,), nnx_target.NEEDS
_NO_INSTANCE = (
    "No instance of the class was called through that method. A bound method taken before "
    "registration is not hooked: call the module itself."
)
_NO_EQUAL = (
    "A Linen target stands for modules of the same class and equal fields, in apply and not in "
    "init. Check that they are equal (two lambdas never are), or register on the class."
)
EVERY_MODULE = Target("global", "No module ran that method.", needs=_LINEN + _NNX, is_global=True)
ANY_MODEL = Target("the model", _NO_INSTANCE, needs=_LINEN + _NNX, outermost=True)


def of_class(cls: type, outermost: bool = False) -> Target:
    """Every instance of a class, or with `outermost` those that are inside no other."""
    label, needs = f"class {cls.__name__}", _LINEN if issubclass(cls, nn.Module) else _NNX
    options: Any = {"needs": needs, "outermost": outermost, "cls": cls, "is_class": True}
    return Target(label, _NO_INSTANCE, lambda x: cls in type(x).__mro__, **options)


class _LikeModule:
    """Accepts any Linen module of the same class and fields. The hooks of a model share one."""

    made: ClassVar = weakref.WeakValueDictionary[int, "_LikeModule"]()

    def __init__(self, module: nn.Module) -> None:
        self.ref, self._snapshot = weakref.ref(module), linen_modules.snapshot(module)
        self.made[id(module)] = self

    def __call__(self, x: Any) -> bool:
        return isinstance(x, self._snapshot[0]) and linen_modules.equal(self._snapshot, x)


def not_a_module(x: Any) -> HookError:
    if isinstance(getattr(x, "module", None), Module):
        fix = "It wraps one: pass its `.module`."
    elif isinstance(getattr(getattr(x, "apply_fn", None), "__self__", None), Module):
        fix = "Pass the model itself: here, `state.apply_fn.__self__`."
    elif isinstance(getattr(x, "__self__", None), Module):
        fix = "Pass the module, and name the method with `method=`."
    elif isinstance(x, Mapping):
        fix = "Pass the model that these parameters belong to, and choose layers with `at=`."
    else:
        fix = "Pass the model, and choose layers with `at=`."
    name = f"the class {x.__name__}" if isinstance(x, type) else type(x).__name__
    return HookError(f"Expected a Flax module (Linen or NNX), but got {name}. {fix}")


def _module_class(cls: type) -> type:
    if not issubclass(cls, Module):
        raise not_a_module(cls)
    return linen_modules.unlifted(cls)


def _has_method(cls: type, name: str) -> bool:
    if issubclass(cls, nnx.Module):
        return nnx_classes.has_method(cls, name)
    return name != "setup" and compat.is_intercepted(getattr(cls, name, None))


def checked(method: Any) -> str:
    if not (isinstance(method, str) and method.isidentifier()):
        raise HookError(f"`method` must be the name of a method, such as 'encode', not {method!r}.")
    return method


def _check_method(classes: list[type], method: str) -> None:
    family = [sub for cls in classes for sub in (cls, *nnx_classes.subclasses(cls))]
    if any(_has_method(cls, method) for cls in family):
        return
    names = {name for cls in classes for name in dir(cls) if _has_method(cls, name)}
    near = difflib.get_close_matches(method, sorted(names), n=5, cutoff=0)
    fix = f"Set `method` to one of {near}" if near else "Select modules inside it with `at`"
    raise HookError(f"{classes[0].__name__} has no method {method!r} that can be hooked. {fix}.")


def selector(at: At, with_functions: bool = True) -> Selector:
    if isinstance(at, Module):
        fix = "Give its path or its class, or make it the target."
        raise HookError(f"`at` is a {type(at).__name__} instance. {fix}")
    return Selector.parse(at, _module_class, with_functions)


def _class_of(target: Any) -> type:
    if not isinstance(target, type | Module):
        raise not_a_module(target)
    return _module_class(target if isinstance(target, type) else type(target))


def _of_linen(module: nn.Module) -> Target:
    like = _LikeModule.made.get(id(module))
    like = like if like and like.ref() is module else _LikeModule(module)
    cls = _class_of(module)
    return Target(cls.__name__, _NO_EQUAL, like, _LINEN, cls=cls)


def resolve(target: Any, at: Selector, method: str | None) -> Target:
    """The target of a hook on `method`, or of a state hook if that is None."""
    cls = _class_of(target)
    if method and at.is_default:
        _check_method([cls], method)
    elif method and len(at.classes) == len(at.parts):
        _check_method(at.classes, method)
    if isinstance(target, nnx.Module):
        found = nnx_target.of_object(target, at, nnx_target.select(target, at, method))
    else:
        found = of_class(cls) if isinstance(target, type) else _of_linen(target)
    if method:
        return found
    needs = () if found.accepts else (nnx_marks.patches,)  # A state hook sees no calls.
    return dataclasses.replace(found, needs=needs, why_unmatched=None)


def of_parameters(target: Any, at: Selector) -> Target:
    """The target of a parametrization."""
    cls = _class_of(target)
    if isinstance(target, nnx.Module):
        found = nnx_target.of_object(target, at, nnx_parameters.owners(target, at))
    else:
        found = of_class(cls) if isinstance(target, type) else _of_linen(target)
    if issubclass(cls, nnx.Module):
        return dataclasses.replace(found, needs=(*found.needs, nnx_parameters.reads))
    needs, follow = (*found.needs, linen_parameters.reads), linen_parameters.follow
    return dataclasses.replace(found, needs=needs, follow=follow)


def recogniser(target: Any) -> Callable[[Target], bool]:
    """A test of whether a hook was registered on `target`, or in Linen on a module equal to it."""
    cls = _class_of(target)
    if isinstance(target, type):
        return lambda other: other.is_class and other.cls is cls
    if isinstance(target, nn.Module):
        return lambda other: isinstance(other.accepts, _LikeModule) and other.accepts(target)
    return lambda other: other.given() is target
