"""Finds the variables that a function reads. A compiled program keeps the values they once had."""

import dis
import functools
import math
import sys
import sysconfig
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jhooks._jax import trees
from jhooks._jax.errors import is_library

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_BULK = 1000  # So many items are probably a data set, which is not looked into.
UNBOUND = object()


class Binding(NamedTuple):
    """A variable, an attribute or an item, with the value that it had when it was found."""

    holder: Any  # A cell, dict or list.
    key: Any
    name: str
    value: Any
    is_variable: bool

    def get(self) -> Any:
        try:
            return self.holder.cell_contents if self.key is UNBOUND else self.holder[self.key]
        except (ValueError, LookupError):
            return UNBOUND

    def set(self, value: Any) -> None:
        if self.key is UNBOUND:
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


def is_container(x: Any) -> bool:
    """Whether each item of `x` is a binding of its own."""
    return type(x) in (dict, list) and len(x) <= _BULK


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
    """The globals that `code` reads, and all the names that it uses, as of attributes."""
    loads = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    names = list(code.co_names)
    for inner in (_names(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        loads += inner[0]
        names += inner[1]
    return tuple(dict.fromkeys(loads)), tuple(dict.fromkeys(names))


def find(roots: Sequence[Any], all_attributes: bool = False) -> list[Binding]:
    """What `roots` read, also through the functions, containers and objects that they lead to.

    Of an object, that is each attribute whose name is in their code, or with `all_attributes` all.
    """
    search = _Search(roots, {"__call__": None}, all_attributes)
    while search.fewest_names < len(search.names):  # An object may have more of interest.
        search = _Search(roots, search.names, all_attributes)
    return search.found


class _Search:
    def __init__(self, roots: Sequence[Any], names: dict[str, None], all_attributes: bool) -> None:
        self.found, self.names, self.fewest_names = list[Binding](), names, math.inf
        self._all_attributes = all_attributes
        self._queue, self._seen = [(root, "") for root in roots], set(map(id, roots))
        for x, name in self._queue:
            if is_container(x):
                for key in range(len(x)) if type(x) is list else list(x):
                    self._bind(x, key, f"{name}[{key!r}]")
            elif _is_open(x):
                self._function(x, name)
            elif isinstance(x, types.MethodType):
                self._look_into([x.__func__, x.__self__], name)
            elif isinstance(x, functools.partial):
                self._look_into([x.func, *x.args, *x.keywords.values()], name or "its argument")
            elif has_attributes(x):
                self._object(x, name or "self")
            if callable(x) and not (isinstance(x, type) or trees.is_opaque(x)):
                self._look_into([getattr(x, "__dict__", {}).get("__wrapped__")], name)

    def _look_into(self, objects: Iterable[Any], name: str) -> None:
        for x in objects:
            if id(x) not in self._seen and not trees.is_array(x):
                self._seen.add(id(x))
                self._queue.append((x, name))

    def _bind(self, holder: Any, key: Any, name: str, is_variable: bool = False) -> None:
        binding = Binding(holder, key, name, None, is_variable)
        if (value := binding.get()) is not UNBOUND:
            self.found.append(binding._replace(value=value))
            self._look_into([value] if is_container(value) else leaves(value)[0], name)

    def _function(self, fn: types.FunctionType, name: str) -> None:
        loads, used = _names(fn.__code__)
        self.names |= dict.fromkeys(used)
        for variable, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self._bind(cell, UNBOUND, variable, is_variable=True)
        # The globals of another package are its own business.
        for variable in () if name and fn.__code__.co_filename.startswith(_INSTALLED) else loads:
            self._bind(fn.__globals__, variable, variable, is_variable=True)
        defaults = *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()
        self._look_into(defaults, "its argument")

    def _object(self, x: Any, name: str) -> None:
        self.fewest_names, is_installed = min(self.fewest_names, len(self.names)), _is_installed(x)
        for key, value in list(vars(x).items()):
            # An object of another package, such as a logger, may lead to any number of others.
            is_far = is_installed and has_attributes(value) and _is_installed(value)
            if (self._all_attributes or key in self.names) and not is_far:
                self._bind(vars(x), key, f"{name}.{key}")
        members = (getattr(type(x), key, None) for key in ([] if is_installed else self.names))
        self._look_into(filter(_is_open, [getattr(m, "fget", m) for m in members]), name)


def _is_open(x: Any) -> bool:
    return type(x) is types.FunctionType and not is_library(x.__globals__.get("__name__", ""))


def _is_installed(x: Any) -> bool:
    file = getattr(sys.modules.get(type(x).__module__), "__file__", None)
    return bool(file and file.startswith(_INSTALLED))


def has_attributes(x: Any) -> bool:
    """Whether `x` is an object whose attributes are bindings."""
    cls = type(x)
    is_code = issubclass(cls, type | types.ModuleType | types.FunctionType | functools.partial)
    is_closed = is_code or is_library(cls.__module__) or trees.is_opaque(x)
    return not is_closed and cls.__dictoffset__ != 0 and type(vars(x)) is dict
