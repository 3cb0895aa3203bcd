"""Finds the variables that a function reads. A compiled program keeps the values they once had."""

import dis
import functools
import math
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax

from jhooks._jax import trees
from jhooks._jax.errors import is_library

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_BULK = 1000  # So many items are probably a data set, which is not looked into.
_CODE = type, types.ModuleType, types.FunctionType, functools.partial
_BEHIND_DESCRIPTORS = "fget", "func", "__func__"
UNBOUND = object()


class Binding(NamedTuple):
    """A variable, an attribute or an item, with the value that it had when it was found."""

    kind: Literal["cell", "global", "attribute", "item"]
    holder: Any
    key: Any
    name: str
    value: Any = UNBOUND

    def get(self) -> Any:
        try:
            if self.kind in ("cell", "attribute"):
                return getattr(self.holder, self.key)
            is_missing = isinstance(self.holder, dict) and self.key not in self.holder
            return UNBOUND if is_missing else self.holder[self.key]
        except (ValueError, AttributeError, IndexError):
            return UNBOUND

    def set(self, value: Any) -> None:
        if self.kind in ("global", "item"):
            self.holder[self.key] = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        else:  # It may be frozen.
            object.__setattr__(self.holder, self.key, value)


def is_container(x: Any) -> bool:
    """Whether each item of `x` is a binding of its own."""
    return isinstance(x, dict | list | deque) and len(x) <= _BULK


def leaves(value: Any) -> tuple[list[Any], Any]:
    def is_leaf(x: Any) -> bool:
        return trees.is_opaque(x) or (isinstance(x, list | tuple | dict) and len(x) > _BULK)

    try:
        return jax.tree.flatten(value, is_leaf)
    except (TypeError, ValueError, RecursionError):  # Keys that cannot be sorted, or a cycle.
        return [value], jax.tree.structure(0)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | complex | str) and a == b)


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that `code` reads, and all its names and strings, as of attributes and keys."""
    loads = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    names = [*code.co_names, *(x for x in code.co_consts if isinstance(x, str))]
    for inner in (_names(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        loads += inner[0]
        names += inner[1]
    return tuple(dict.fromkeys(loads)), tuple(dict.fromkeys(names))


def find(roots: Sequence[Any], if_in_doubt: bool = False) -> list[Binding]:
    """What `roots` read, also through the functions, containers and objects that they lead to.

    An attribute or key counts if its name is in their code. With `if_in_doubt`, so does all that
    may be read by code which is not looked into, and all that a model's class reads.
    """
    search = _Search(roots, {"__call__": None, "setup": None}, if_in_doubt)
    while search.fewest_names < len(search.names):  # An object may have more of interest.
        search = _Search(roots, search.names, if_in_doubt)
    return search.found


class _Search:
    def __init__(self, roots: Sequence[Any], names: dict[str, None], if_in_doubt: bool) -> None:
        self.found, self.names, self.fewest_names = list[Binding](), names, math.inf
        self._if_in_doubt = if_in_doubt
        self._queue, self._seen = [(root, "") for root in roots], set(map(id, roots))
        for x, name in self._queue:
            if is_container(x):
                self._container(x, name)
            elif isinstance(x, types.FunctionType):
                self._function(x, name)
            elif isinstance(x, types.MethodType):
                self._look_into([x.__func__, x.__self__], name)
            elif isinstance(x, functools.partial):
                self._look_into([x.func, *x.args, *x.keywords.values()], name or "its argument")
            elif isinstance(x, type | types.ModuleType):
                self._namespace(x, name or "self")
            elif trees.is_opaque(x):
                self._model(x, name or "self")
            elif has_attributes(x):
                self._object(x, name or "self")
            if callable(x) and not (isinstance(x, type) or trees.is_opaque(x)):
                self._look_into([getattr(x, "__dict__", {}).get("__wrapped__")], name)

    def _look_into(self, objects: Iterable[Any], name: str) -> None:
        for x in objects:
            if id(x) not in self._seen and not trees.is_array(x):
                self._seen.add(id(x))
                self._queue.append((x, name))

    def _bind(self, binding: Binding) -> None:
        if (value := binding.get()) is not UNBOUND:
            self.found.append(binding._replace(value=value))
            self._look_into([value] if is_container(value) else leaves(value)[0], binding.name)

    def _named(self, keys: Iterable[Any]) -> list[Any]:
        self.fewest_names = min(self.fewest_names, len(self.names))
        return [key for key in keys if key in self.names]

    def _container(self, x: Any, name: str) -> None:
        keys = list(x) if isinstance(x, dict) else list(range(len(x)))
        for key in keys if self._if_in_doubt else self._named(keys) or keys:
            self._bind(Binding("item", x, key, f"{name}[{key!r}]"))

    def _function(self, fn: types.FunctionType, name: str) -> None:
        if is_library(fn.__globals__.get("__name__", "")):
            return
        loads, used = _names(fn.__code__)
        self.names |= dict.fromkeys(used)
        for variable, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self._bind(Binding("cell", cell, "cell_contents", variable))
        # The globals of another package are its own business.
        for variable in () if name and fn.__code__.co_filename.startswith(_INSTALLED) else loads:
            self._bind(Binding("global", fn.__globals__, variable, variable))
        defaults = *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()
        self._look_into(defaults, "its argument")

    def _namespace(self, x: Any, name: str) -> None:
        """A class or a Python module."""
        if _is_installed(x):
            return
        self._look_into(getattr(x, "__bases__", ()), name)
        for key in self._named(list(vars(x))):
            member = vars(x)[key]
            if hasattr(type(member), "__get__"):  # A method or property.
                self._look_into([getattr(member, f, member) for f in _BEHIND_DESCRIPTORS], name)
            else:
                self._bind(Binding("attribute", x, key, f"{name}.{key}"))

    def _model(self, x: Any, name: str) -> None:
        if self._if_in_doubt:
            members = leaves(list(getattr(x, "__dict__", {}).values()))[0]
            self._look_into([type(x), *filter(trees.is_opaque, members)], name)

    def _object(self, x: Any, name: str) -> None:
        is_installed = _is_installed(type(x))
        slots = (key for cls in type(x).__mro__ for key in vars(cls).get("__slots__", ()))
        keys = [*getattr(x, "__dict__", ()), *(key for key in slots if key[:2] != "__")]
        is_unsure = self._if_in_doubt and (is_installed or self._named(["getattr", "vars"]))
        for key in keys if is_unsure else self._named(keys):
            value = getattr(x, key, None)
            # An object of another package, such as a logger, may lead to any number of others.
            if not (is_installed and has_attributes(value) and _is_installed(type(value))):
                self._bind(Binding("attribute", x, key, f"{name}.{key}"))
        self._look_into([type(x)], name)


def _is_installed(x: Any) -> bool:
    """Whether a class or a Python module is not the user's own."""
    module = x if isinstance(x, types.ModuleType) else sys.modules.get(x.__module__)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None) or ""
    return is_library(name) or name in sys.builtin_module_names or file.startswith(_INSTALLED)


def has_attributes(x: Any) -> bool:
    """Whether `x` is an object whose attributes are bindings."""
    cls = type(x)
    if isinstance(x, _CODE) or is_library(cls.__module__) or trees.is_opaque(x):
        return False
    return cls.__dictoffset__ != 0 or bool(getattr(cls, "__slots__", ()))


def is_transparent(x: Any) -> bool:
    """Whether its type and its bindings are all that there is to `x`."""
    if not has_attributes(x):
        return False
    return type(x) is types.SimpleNamespace or not any(map(_is_installed, type(x).__mro__[:-1]))
