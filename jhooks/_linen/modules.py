"""Linen modules as values: comparing them, and copying them without their arrays."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jhooks._jax import trees
from jhooks._linen import compat


def unlifted(cls: type) -> type:
    while compat.is_lifted(cls):
        cls = cls.__bases__[0]
    return cls


def fields(module: nn.Module) -> dict[str, Any]:
    return {
        field.name: getattr(module, field.name)
        for field in dataclasses.fields(module)
        if field.init and field.name not in ("parent", "name")
    }


def in_init(module: nn.Module) -> bool:
    return module.scope is not None and module.is_initializing()


def path_of(module: nn.Module) -> str:
    return ".".join(module.path) if module.scope else ""


def as_parent(parent: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` such that the modules it builds are adopted by `parent`, or by none."""
    parents = compat.module_stack()
    depth = len(parents)
    try:
        parents.append(parent)
        return fn(*args, **kwargs)
    finally:
        del parents[depth:]


def _opened(x: Any) -> Any:
    return [unlifted(type(x)), fields(x)] if isinstance(x, nn.Module) else x


def snapshot(x: Any) -> Any:
    """A copy of `x` for `equal`, which does not keep its modules alive."""
    x = _opened(x)
    if isinstance(x, Mapping):
        return {key: snapshot(item) for key, item in x.items()}
    return [snapshot(item) for item in x] if isinstance(x, list | tuple) else x


def equal(a: Any, b: Any) -> bool:
    """Whether `b` is like the snapshot `a`, before or after Linen binds and freezes it."""
    b = _opened(b)
    if a is b:
        return True
    if isinstance(a, dict) and isinstance(b, Mapping):
        return a.keys() == set(b) and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if trees.is_array(a) or trees.is_array(b):
        traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
        return not traced and np.array_equal(a, b)
    with contextlib.suppress(TypeError, ValueError):  # A config that holds arrays.
        return bool(a == b)
    return False


def stand_in(module: nn.Module, made: dict[int, Any]) -> nn.Module:
    """An unbound `module` without arrays. `made` keeps those of its submodules for next time."""

    def strip(x: Any) -> Any:
        return stand_in(x, made) if isinstance(x, nn.Module) else trees.abstract(x)

    if id(module) not in made:
        stripped = {
            name: jax.tree.map(strip, value)
            for name, value in fields(module).items()
            if any(isinstance(x, nn.Module | jax.Array) for x in jax.tree.leaves(value))
        }
        made[id(module)] = module, module.clone(parent=None, **stripped)
    return made[id(module)][1]
