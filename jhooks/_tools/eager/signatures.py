"""Tells whether the trace of an earlier call will do for this one."""

import contextlib
import gc
import types
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core.modules import libraries, mutable_objects
from jhooks._core.modules.mutable_objects import candidates
from jhooks._core.tracing import Inputs
from jhooks._jax import cache_key, closures, compat, trees
from jhooks._jax.programs import slices
from jhooks._jax.types import Args, Kwargs, Program, Run


@jax.tree_util.register_static
class _Token:
    pass


@jax.jit
def _settings() -> _Token:
    """This gives another object whenever JAX would trace again, as for another mesh or dtype."""
    return _Token()


class Checksum:
    """Tells whether a NumPy array has been changed in place."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._sum = zlib.crc32(array.tobytes())

    def holds(self) -> bool:
        return zlib.crc32(self._array.tobytes()) == self._sum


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
        self.types = list(map(jax.typeof, self.arrays))
        self._structure = self.objects.structure()
        self._in_plain_objects = _held_by(constants)
        self.signature: list[object] | None = None
        if all(map(_has_hash, constants)):
            self.signature = [
                cache_key.without_hooks(_settings),
                self.skeleton.treedef,
                self.skeleton.taken,
                [numbers.get(id(x), _comparable(x)) for x in self.skeleton.rest],
                list(map(_snapshot, self._in_plain_objects)),
                [_SameObject(x) for x in closed_over if id(x) in numbers],
                self.types,
                self._structure,
            ]

    def checksums(self) -> list[Checksum]:
        """Those of the NumPy arrays in plain objects, which the signature knows by identity."""
        return [Checksum(x) for x in self._in_plain_objects if isinstance(x, np.ndarray)]

    def has_signature(self, signature: list[object] | None) -> bool:
        return signature is not None and _is_equal(signature, self.signature)

    def are_outdated(self, program: Program) -> bool:
        """Whether an object has been changed since, in what `program` computes with."""
        if self.objects.are_as_found():
            return False
        now = mutable_objects.find(None, self.objects.roots)
        if not _is_equal(now.structure(), self._structure):
            return True
        jaxpr, _ = compat.open_jaxpr(program)
        used = set(slices.variables([x for eqn in jaxpr.eqns for x in eqn.invars] + jaxpr.outvars))
        held, _ = trees.split(list(now.arrays))
        # The arrays of the objects are the last inputs.
        triples = zip(jaxpr.invars[::-1], self.arrays[::-1], held[::-1], strict=False)
        return any(var in used and not _has_same_numbers(old, new) for var, old, new in triples)


def _is_equal(a: object, b: object) -> bool:
    # `==` raises on a config object that holds arrays, which then counts as different.
    with contextlib.suppress(TypeError, ValueError):
        return a == b
    return False


def _has_same_numbers(old: Any, new: Any) -> bool:
    """NNX's transforms put new arrays into an object, also if they only read it."""
    if old is new:
        return True
    is_alike = jax.typeof(old) == jax.typeof(new)
    return is_alike and bool(jnp.array_equal(old, new, equal_nan=trees.is_float(old)))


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


def _snapshot(x: object) -> object:
    """It equals another if `x` is the same, but for what `_held_by` lists apart."""
    if isinstance(x, list | dict | set):
        return type(x), len(x)
    return _comparable(x) if _has_hash(x) else _SameObject(x)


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
