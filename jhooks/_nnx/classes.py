"""Intercepts the methods of NNX modules.

NNX has nothing like Linen's `intercept_methods`, and Python looks up `__call__` on the class rather
than the instance. So each method is replaced by a wrapper in its class.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from flax import nnx

from jhooks._core.registration.targets import subclasses
from jhooks._core.selectors.parts import ANY_METHOD
from jhooks._jax import Patches, layers
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._nnx import compat


class CalledMethod(NamedTuple):
    module: nnx.Module
    name: str


# It is given the bound method, the arguments, and what is called.
Interceptor: TypeAlias = Callable[[Run, Args, Kwargs, CalledMethod], Any]
# `nnx.Module`, its bases and NNX's containers. Their methods are no part of a model's computation.
NNX_OWN_CLASSES = frozenset(nnx.List.__mro__ + nnx.Dict.__mro__)
# Our wrappers, by id. An attribute could not identify them, since `functools.wraps` would copy it.
_wrappers = weakref.WeakValueDictionary[int, Run]()


def _is_method(name: str, value: object) -> bool:
    """Whether a class attribute is a model's method, rather than part of NNX or Python."""
    is_special = name.startswith("__") and name != "__call__"
    if is_special or compat.is_internal(name):
        return False
    if isinstance(value, staticmethod | functools.partial):  # These are not given the module.
        return False
    return callable(value) and hasattr(type(value), "__get__")


def has_method(cls: type, name: str) -> bool:
    """Whether `cls` has a method by that name that can be hooked."""
    if name == ANY_METHOD:
        return True
    for base in cls.__mro__:
        if name in vars(base):
            return base not in NNX_OWN_CLASSES and _is_method(name, vars(base)[name])
    return False


def is_bridge(cls: type) -> bool:
    return nnx.bridge.ToNNX in cls.__mro__


def _outermost_wrapper(fn: object) -> Run | None:
    """Our wrapper in `fn`. It may lie under another's `functools.wraps`, as of `nnx.capture`."""
    return next((layer for layer in layers(fn) if id(layer) in _wrappers), None)


def _make_wrapper(cls: Any, name: str, is_inherited: bool, intercept: Interceptor) -> Run:
    def method(*given: Any, **kwargs: Any) -> Any:
        # A notebook's autoreload may put new code beneath the wrapper, so read it on each call.
        original = method.__wrapped__  # type: ignore[attr-defined]
        is_called_on_module = given and isinstance(given[0], cls)
        if not is_called_on_module:  # The class serves only as a namespace, as in `Model.fn(x)`.
            return original(*given, **kwargs)
        self = given[0]
        args = given[1:]
        # In a subclass, another base may come between `cls` and the mixin that has the method.
        inherited = getattr(super(cls, self), name) if is_inherited else None
        body = inherited or original.__get__(self, type(self))
        # A call through `super()` must not fire the hooks a second time, so only the wrapper that
        # the module's own class resolves to fires them.
        if _outermost_wrapper(getattr(type(self), name, None)) is not method:
            return body(*args, **kwargs)
        return intercept(body, args, kwargs, CalledMethod(self, name))

    _wrappers[id(method)] = method
    return method


def stale_methods(module: nnx.Module) -> Iterator[types.MethodType]:
    """The bound methods that `module` stored before their classes were wrapped.

    Such a method still holds the original function, so calling it fires no hook.
    """
    for attribute in vars(module).values():
        items: Iterable[Any]
        if type(attribute) is dict:
            items = attribute.values()
        elif type(attribute) in (list, tuple):
            items = attribute
        else:
            items = [attribute]
        for item in items:
            fn = item.func if type(item) is functools.partial else item
            if type(fn) is types.MethodType and _bypasses_wrapper(fn):
                yield fn


def _bypasses_wrapper(bound: types.MethodType) -> bool:
    name = getattr(bound, "__name__", "")
    wrapper = _outermost_wrapper(getattr(type(bound.__self__), name, None))
    return wrapper is not None and wrapper not in layers(bound.__func__)


def with_wrapper(fn: Run, args: Args) -> Run:
    """`fn`, or the wrapper that has replaced it, if with `args` it calls a module's method."""
    if type(fn) is functools.partial:
        return functools.partial(with_wrapper(fn.func, fn.args + args), *fn.args, **fn.keywords)
    if type(fn) is types.MethodType:
        return types.MethodType(with_wrapper(fn.__func__, (fn.__self__,)), fn.__self__)
    if not args or type(fn) is not types.FunctionType:
        return fn
    # A method that was looked up under earlier hooks is a wrapper which is no longer in its class.
    original = fn.__wrapped__ if id(fn) in _wrappers else fn  # type: ignore[attr-defined]
    current: Any = getattr(type(args[0]), fn.__name__, None)
    return current if id(current) in _wrappers and current.__wrapped__ is original else fn


def install(patches: Patches, intercept: Interceptor) -> None:
    """Wraps the methods of every NNX module class, including those that are defined later.

    Paths start at the outermost module called, and any method of any class may be that call. So
    the methods that no hook is registered on are wrapped too.
    """

    def wrap(cls: type, name: str, defined_in: type, value: Any) -> None:
        is_inherited = defined_in is not cls
        # A base that is a module gets its own wrapper. A plain mixin may serve other classes too,
        # so it is left alone, and its methods are wrapped in `cls`.
        if is_inherited and issubclass(defined_in, nnx.Module):
            return
        if not _is_method(name, value):
            return
        if name in inspect.get_annotations(defined_in):  # It is the default of a dataclass field.
            return
        wrapper = _make_wrapper(cls, name, is_inherited, intercept)
        patches.set(cls, name, functools.update_wrapper(wrapper, value))

    def wrap_class(cls: type) -> None:
        resolved: dict[str, tuple[type, Any]] = {}
        for base in reversed(cls.__mro__):
            if base not in NNX_OWN_CLASSES:
                resolved |= {name: (base, value) for name, value in vars(base).items()}
        for name, (base, value) in resolved.items():
            wrap(cls, name, base, value)

    def init_subclass(cls: Any, **kwargs: Any) -> None:
        super(nnx.Module, cls).__init_subclass__(**kwargs)
        wrap_class(cls)

    def set_class_attribute(cls: Any, name: str, value: Any) -> None:
        """`cls.name = value` would drop our wrapper, so this wraps the new value."""
        old: Any = vars(cls).get(name)
        # `nnx.capture` ends by removing the outermost wrapper of each method. If ours was added on
        # top of its own, it removes ours by mistake, so we remove its wrapper for it.
        is_unwrapping = id(old) in _wrappers and value is old.__wrapped__
        if patches.is_installed and is_unwrapping:
            value = compat.without_capturing(value)
        super(type(nnx.Module), cls).__setattr__(name, value)
        is_wrapped = id(value) in _wrappers or id(compat.without_capturing(value)) in _wrappers
        if patches.is_installed and cls not in NNX_OWN_CLASSES and not is_wrapped:
            wrap(cls, name, cls, value)

    for cls in dict.fromkeys(subclasses(nnx.Module)):  # A class with two bases is found twice.
        wrap_class(cls)
    patches.set(nnx.Module, "__init_subclass__", classmethod(init_subclass))
    patches.set(type(nnx.Module), "__setattr__", set_class_attribute)
