"""Copies a function with what it holds, so that a trial run leaves the user's variables alone."""

import collections
import functools
import types
from collections.abc import Iterable
from typing import Any

from jhooks._jax import closures, trees
from jhooks._jax.errors import is_library


def _is_plain_object(x: object) -> bool:
    """Whether `x` is no more than its attributes, so that a copy of those can stand in for it."""
    cls = type(x)
    if cls is types.SimpleNamespace:
        return True
    if is_library(cls.__module__) or trees.is_opaque(x):
        return False
    # A copy that is finalised could close or delete what the original still uses.
    has_finaliser = hasattr(cls, "__del__")
    has_slots = bool(getattr(cls, "__slots__", ()))
    is_made_plainly = cls.__new__ is object.__new__
    return is_made_plainly and hasattr(x, "__dict__") and not (has_finaliser or has_slots)


class _Copier:
    """Unlike `copy.deepcopy` it copies closures, and shares all that it does not understand.

    Each mutable copy is recorded before it is filled, because it may lead back to itself.
    """

    def __init__(self, held: Iterable[object]) -> None:
        self._wanted = set(map(id, held))
        self._copies: dict[int, Any] = {}

    def __call__(self, x: Any) -> Any:
        if id(x) in self._copies:
            return self._copies[id(x)]
        if id(x) not in self._wanted:
            return x
        if isinstance(x, types.FunctionType):
            return self._function(x)
        if isinstance(x, types.MethodType):
            return types.MethodType(self(x.__func__), self(x.__self__))
        if type(x) is functools.partial:
            return functools.partial(self(x.func), *self(x.args), **self(x.keywords))
        if type(x) is tuple:
            return tuple(map(self, x))
        if type(x) in (list, collections.deque):
            copy = self._copies[id(x)] = x.copy()
            copy.clear()
            copy.extend(map(self, x))
            return copy
        if type(x) in (dict, collections.defaultdict, collections.OrderedDict, collections.Counter):
            copy = self._copies[id(x)] = x.copy()
            copy.clear()
            for key, value in x.items():
                copy[self(key)] = self(value)
            return copy
        if _is_plain_object(x):
            cls: Any = type(x)
            copy = self._copies[id(x)] = cls.__new__(cls)
            vars(copy).update(self(vars(x)))
            return copy
        return x

    def _function(self, fn: types.FunctionType) -> types.FunctionType:
        cells = fn.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._copies[id(cell)] = types.CellType()
        namespace = dict(fn.__globals__)
        closure = tuple(self._copies[id(cell)] for cell in cells)
        copy = types.FunctionType(fn.__code__, namespace, fn.__name__, None, closure)
        self._copies[id(fn)] = copy
        copy.__defaults__ = self(fn.__defaults__)
        copy.__kwdefaults__ = self(fn.__kwdefaults__)
        vars(copy).update(self(vars(fn)))
        for name, value in closures.named_globals(fn).items():
            namespace[name] = self(value)
        for cell in new_cells:
            for value in closures.cell_contents(cell):
                self._copies[id(cell)].cell_contents = self(value)
        return copy


def copy_of(fn: Any, held: Iterable[object]) -> Any:
    """A copy of `fn`, which leads to the objects `held`. Arrays and modules are shared with it."""
    return _Copier(held)(fn)
