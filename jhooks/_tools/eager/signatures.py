"""Tells whether the trace of an earlier call will do for this one."""

import contextlib
import gc
import types
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jhooks._core.modules import libraries
from jhooks._core.modules.mutable_objects import candidates
from jhooks._core.tracing import Inputs
from jhooks._jax import cache_key, closures, trees
from jhooks._jax.types import Args, Kwargs, Run


@jax.tree_util.register_static
class _Token:
    pass


@jax.jit
def _settings() -> _Token:
    """This gives another object whenever JAX would trace again, as for another mesh or dtype."""
    return _Token()


class EagerInputs(Inputs):
    """What one call is given.

    Attributes:
        types: Those of the arrays.
        signature: All else that a trace could see. It is None if that cannot be compared.
    """

    def __init__(self, fn: Run, target: object, args: Args, kwargs: Kwargs) -> None:
        # The search finds objects in no fixed order, so those are known by their identity.
        closed_over = sorted(filter(trees.is_opaque, candidates(fn, ())), key=id)
        super().__init__(None, (target, closed_over), args, kwargs)
        numbers = {id(member): i for i, member in enumerate(self.objects.members)}
        constants = [x for x in self.skeleton.rest if id(x) not in numbers]
        held = _held_by(constants)
        self.types = list(map(jax.typeof, self.arrays))
        self.signature: list[object] | None = None
        # A NumPy array may have been changed in place.
        if all(map(_has_hash, constants)) and not any(isinstance(x, np.ndarray) for x in held):
            self.signature = [
                cache_key.without_hooks(_settings),
                self.skeleton.treedef,
                self.skeleton.taken,
                [numbers.get(id(x), _comparable(x)) for x in self.skeleton.rest],
                _SameObjects(held),
                [_SameObject(x) for x in closed_over if id(x) in numbers],
                self.types,
                self.objects.structure(),
            ]

    def has_signature(self, signature: list[object] | None) -> bool:
        # `==` raises on a config object that holds arrays, which then counts as different.
        with contextlib.suppress(TypeError, ValueError):
            return signature is not None and signature == self.signature
        return False


def _held_by(constants: Sequence[object]) -> list[Any]:
    """All that lies in the plain objects among `constants`. Their `==` need not look at that."""

    def is_end(x: object) -> bool:
        # As under `jit`, a function keeps the values of its variables.
        return trees.is_opaque(x) or isinstance(x, types.FunctionType | types.ModuleType | type)

    owners = [x.__self__ if isinstance(x, types.MethodType) else x for x in constants]
    holders = list(filter(closures.is_plain_object, owners))
    inside = closures.reachable(holders, stop=is_end) if holders else []
    return [item for x in inside if not is_end(x) for item in _contents(x)]


def _contents(x: object) -> list[Any]:
    is_without_dict = isinstance(x, set) or hasattr(type(x), "__slots__")
    return trees.contents(x) + (gc.get_referents(x) if is_without_dict else [])


def _comparable(x: object) -> object:
    """Python holds 1, 1.0 and True to be equal, and 0.0 and -0.0."""
    return type(x), repr(x) if isinstance(x, float) else x


class _SameObjects:
    """It equals another that has the very same objects."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObjects) and trees.same(self._objects, other._objects)


class _SameObject:
    """It equals another for the same object, which it does not keep alive if that is a module."""

    def __init__(self, x: object) -> None:
        self._ref = weakref.ref(x) if libraries.is_module(x) else lambda: x

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and self._ref() is other._ref()


def _has_hash(x: object) -> bool:
    """What has none may have changed since a trace, or hold arrays as a bound Linen module does."""
    try:
        hash(x)
    except TypeError:
        return False
    return True
