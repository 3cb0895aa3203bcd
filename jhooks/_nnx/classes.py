"""Intercepts the methods of NNX modules, by wrapping them in their classes."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from jhooks._core.targets import subclasses
from jhooks._jax import Patches, layers
from jhooks._nnx import compat

Interceptor = Callable[[nnx.Module, str, Callable[..., Any], Any, Any], Any]
NNX_ITSELF = frozenset(nnx.List.__mro__ + nnx.Dict.__mro__)
_wrappers = weakref.WeakValueDictionary[int, Any]()  # By id.


def _is_method(name: str, value: Any) -> bool:
    """Whether a class attribute is a model's method, rather than part of NNX or Python."""
    if compat.is_internal(name) or (name.startswith("__") and name != "__call__"):
        return False
    is_unbound = isinstance(value, staticmethod | functools.partial)
    return callable(value) and hasattr(type(value), "__get__") and not is_unbound


def has_method(cls: type, name: str) -> bool:
    base = next((base for base in cls.__mro__ if name in vars(base)), object)
    return base not in NNX_ITSELF and _is_method(name, vars(base)[name])


def _outermost_wrapper(fn: Any) -> Any:
    """Finds it also beneath someone else's `functools.wraps`, such as `nnx.capture`'s."""
    return next((layer for layer in layers(fn) if id(layer) in _wrappers), None)


def _wrapper(cls: Any, name: str, is_inherited: bool, intercept: Interceptor) -> Any:
    def method(*given: Any, **kwargs: Any) -> Any:
        original = method.__wrapped__  # type: ignore[attr-defined]
        if not (given and isinstance(given[0], cls)):  # A plain function, reached by the class.
            return original(*given, **kwargs)
        self, args = given[0], given[1:]
        bound = getattr(super(cls, self), name) if is_inherited else None
        body = bound or original.__get__(self, type(self))
        # Only the version that the class resolves to fires hooks, so `super()` does not.
        if _outermost_wrapper(getattr(type(self), name, None)) is not method:
            return body(*args, **kwargs)
        return intercept(self, name, body, args, kwargs)

    _wrappers[id(method)] = method
    return method


def stale_methods(module: nnx.Module) -> Iterator[types.MethodType]:
    """The bound methods that `module` holds from before their classes were wrapped."""
    for held in vars(module).values():
        items = held.values() if type(held) is dict else held
        for x in items if type(held) in (dict, list, tuple) else [held]:
            x = x.func if type(x) is functools.partial else x
            if type(x) is types.MethodType:
                current = getattr(type(x.__self__), getattr(x, "__name__", ""), None)
                if (wrapper := _outermost_wrapper(current)) and wrapper not in layers(x.__func__):
                    yield x


def install(patches: Patches, intercept: Interceptor) -> None:
    """Wraps every method of every class: any of them may be the call that paths count from."""

    def wrap(cls: type, name: str, base: type, value: Any) -> None:
        is_ours = base is cls or not issubclass(base, nnx.Module)  # Or from a plain mixin.
        # An annotated function is the default of a dataclass field.
        if is_ours and _is_method(name, value) and name not in inspect.get_annotations(base):
            wrapper = _wrapper(cls, name, base is not cls, intercept)
            patches.set(cls, name, functools.update_wrapper(wrapper, value))

    def wrap_class(cls: type) -> None:
        found: dict[str, tuple[type, Any]] = {}
        for base in reversed(cls.__mro__):
            if base not in NNX_ITSELF:
                found |= {name: (base, value) for name, value in vars(base).items()}
        for name, (base, value) in found.items():
            wrap(cls, name, base, value)

    def init_subclass(cls: Any, **kwargs: Any) -> None:
        super(nnx.Module, cls).__init_subclass__(**kwargs)
        wrap_class(cls)

    def assign(cls: Any, name: str, value: Any) -> None:
        """`cls.name = value`, which on its own would drop the wrapper."""
        old: Any = vars(cls).get(name)
        if patches.is_installed and id(old) in _wrappers and value is old.__wrapped__:
            value = compat.without_capturing(value)  # It took our wrapper for its own.
        super(type(nnx.Module), cls).__setattr__(name, value)
        is_covered = id(value) in _wrappers or id(compat.without_capturing(value)) in _wrappers
        if patches.is_installed and cls not in NNX_ITSELF and not is_covered:
            wrap(cls, name, cls, value)

    for cls in dict.fromkeys(subclasses(nnx.Module)):
        wrap_class(cls)
    patches.set(nnx.Module, "__init_subclass__", classmethod(init_subclass))
    patches.set(type(nnx.Module), "__setattr__", assign)
