"""Linen modules as values: comparing them, and copying them without their arrays."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import linen as nn

from jhooks._jax import trees
from jhooks._linen import compat

T = TypeVar("T")


def unlifted(cls: type) -> type:
    """The user's class, if a transform such as `nn.scan` has made `cls` from it. Else `cls`."""
    while compat.is_lifted(cls):
        cls = cls.__bases__[0]
    return cls


def is_bridge(cls: type) -> bool:
    """Whether it is a `ToLinen`. That is looked up by name, so that NNX is not imported for it."""
    wrappers = sys.modules.get("flax.nnx.bridge")
    return getattr(wrappers, "ToLinen", None) in cls.__mro__


def fields(module: nn.Module) -> dict[str, Any]:
    """The arguments of the module's constructor, without the two that Linen adds."""
    return {
        field.name: getattr(module, field.name)
        for field in dataclasses.fields(module)
        if field.init and field.name not in ("parent", "name")
    }


def in_init(module: nn.Module) -> bool:
    return module.scope is not None and module.is_initializing()


def path_of(module: nn.Module) -> str:
    return ".".join(module.path) if module.scope else ""


def as_parent(parent: nn.Module | None, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `fn` such that `parent` adopts the modules that it builds. None leaves them unbound."""
    parents = compat.module_stack()
    depth = len(parents)
    try:
        parents.append(parent)
        return fn(*args, **kwargs)
    finally:
        del parents[depth:]


def _class_and_fields(module: nn.Module) -> list[Any]:
    return [unlifted(type(module)), fields(module)]


def snapshot(x: Any) -> Any:
    """A copy of `x` for `equal`, made of lists and dicts so that it keeps no module alive."""
    if isinstance(x, nn.Module):
        x = _class_and_fields(x)
    if isinstance(x, Mapping):
        return {key: snapshot(item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        return [snapshot(item) for item in x]
    return x


def equal(expected: Any, x: Any) -> bool:
    """Whether `x` is like the snapshot `expected`.

    Binding a module turns its lists into tuples and its dicts into `FrozenDict`s, so the types of
    containers are not compared.
    """
    if isinstance(x, nn.Module):
        x = _class_and_fields(x)
    if expected is x:
        return True
    if isinstance(expected, dict) and isinstance(x, Mapping):
        return expected.keys() == set(x) and all(equal(expected[key], x[key]) for key in expected)
    if isinstance(expected, list) and isinstance(x, list | tuple):
        return len(expected) == len(x) and all(map(equal, expected, x))
    if trees.is_array(expected) or trees.is_array(x):
        is_traced = isinstance(expected, jax.core.Tracer) or isinstance(x, jax.core.Tracer)
        return not is_traced and np.array_equal(expected, x)
    # `==` raises on a config object that holds arrays, which then counts as different.
    with contextlib.suppress(TypeError, ValueError):
        return bool(expected == x)
    return False


class CachedStandIn(NamedTuple):
    original: nn.Module  # Held so that no other module can take its id.
    stand_in: nn.Module


def stand_in(module: nn.Module, cache: dict[int, CachedStandIn]) -> nn.Module:
    """An unbound copy of `module`, in which each JAX array is replaced by its shape and dtype.

    The copies of `module` and of its submodules are kept in `cache`, by the original's id.
    """

    def strip(x: Any) -> Any:
        return stand_in(x, cache) if isinstance(x, nn.Module) else trees.abstract(x)

    if id(module) not in cache:
        stripped = {
            name: jax.tree.map(strip, value)
            for name, value in fields(module).items()
            if any(isinstance(x, nn.Module | jax.Array) for x in jax.tree.leaves(value))
        }
        cache[id(module)] = CachedStandIn(module, module.clone(parent=None, **stripped))
    return cache[id(module)].stand_in
