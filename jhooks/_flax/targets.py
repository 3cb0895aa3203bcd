"""Turns what a user passes as a target into a `Target`, or explains why it is none."""

import difflib
from collections.abc import Mapping
from typing import Any

from flax import linen as nn
from flax import nnx

from jhooks._core.hook import Target
from jhooks._core.selector import At, Selector
from jhooks._flax import compat, linen, nnx_graph
from jhooks._flax import nnx as nnx_adapter
from jhooks._jax.errors import HookError

Module = nn.Module | nnx.Module
ModuleOrClass = Module | type[nn.Module] | type[nnx.Module]


class ClassTarget(Target):
    """Every instance of a class, or with `outermost` those that are inside no other."""

    is_global = False
    why_unmatched = (
        "No instance of the class was called through that method. A bound method taken before "
        "registration is not hooked: call the module itself."
    )

    def __init__(self, cls: type, outermost: bool = False) -> None:
        self.cls, self.outermost = cls, outermost
        self.label = "the model" if cls is object else f"class {cls.__name__}"


def is_nnx(x: Any) -> bool:
    return isinstance(x, nnx.Module)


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
    return linen.unlifted(cls)


def _has_method(cls: type, name: str) -> bool:
    if issubclass(cls, nnx.Module):
        return nnx_adapter.has_method(cls, name)
    return name != "setup" and compat.is_intercepted(getattr(cls, name, None))


def check_method_name(method: Any) -> None:
    if not (isinstance(method, str) and method.isidentifier()):
        raise HookError(f"`method` must be the name of a method, such as 'encode', not {method!r}.")


def _check_method(classes: list[type], method: str) -> None:
    family = [sub for cls in classes for sub in (cls, *nnx_adapter.subclasses(cls))]
    if any(_has_method(cls, method) for cls in family):
        return
    names = {name for cls in classes for name in dir(cls) if _has_method(cls, name)}
    near = difflib.get_close_matches(method, sorted(names), n=5, cutoff=0)
    fix = f"Set `method` to one of {near}" if near else "Select modules inside it with `at`"
    raise HookError(f"{classes[0].__name__} has no method {method!r} that can be hooked. {fix}.")


def selector(at: At) -> Selector:
    if isinstance(at, Module):
        raise HookError(
            f"`at` is a {type(at).__name__} instance. Give its path or its class, or make it the "
            "target."
        )
    return Selector(at, _module_class)


def resolve(target: Any, at: Selector, method: str | None) -> Target:
    """The target of a hook on `method`, or of a state hook if that is None."""
    if not isinstance(target, type | Module):
        raise not_a_module(target)
    cls = _module_class(target if isinstance(target, type) else type(target))
    if method and at.is_default:
        _check_method([cls], method)
    elif method and at.only_classes:
        _check_method(at.classes, method)
    if isinstance(target, type):
        return ClassTarget(cls)
    if isinstance(target, nn.Module):
        return linen.LinenTarget(target)
    return nnx_adapter.NnxTarget(target, at, method)


def named_modules(target: Module, /, *args: Any, **kwargs: Any) -> list[tuple[str, Any]]:
    """Lists `(path, module)` for a model and each module in it, starting with `("", model)`.

    These are the paths that `at` takes. A tied module is listed once.

    Args:
        target: A Linen or NNX model.
        *args: For Linen, example arguments. The model is run on them abstractly, through `init`.
        **kwargs: Likewise; `method=` chooses what is run.

    Example:
        >>> model = nn.Sequential([nn.Dense(4), nn.Dense(2)])
        >>> [path for path, _ in jhooks.named_modules(model, jnp.ones(3))]
        ['', 'layers_0', 'layers_1']
    """
    if isinstance(target, nnx.Module):
        return nnx_graph.named_modules(target)
    if not isinstance(target, nn.Module):
        raise not_a_module(target)
    try:
        return linen.named_modules(target, *args, **kwargs)
    except TypeError as error:
        if args or kwargs:
            raise
        raise HookError(
            "A Linen model builds its submodules as it runs. Pass example arguments, as in "
            "named_modules(model, x)."
        ) from error
