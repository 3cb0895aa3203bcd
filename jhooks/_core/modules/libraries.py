"""Finds the library that a module belongs to.

A library is loaded only when it is needed. So a Linen user does not wait for NNX to be imported,
and is not stopped if NNX cannot be imported with the installed JAX.
"""

import contextlib
import functools
import importlib
import pkgutil
import sys
from typing import Any

from jhooks._core.modules.library_protocol import Library
from jhooks._jax import Patches, trees
from jhooks._jax.types import Args, Kwargs, Run

# For the Python module that defines a kind of module, where its `Library` is.
SOURCES = {
    "flax.linen": "jhooks._linen.library:LIBRARY",
    "flax.nnx": "jhooks._nnx.library:LIBRARY",
}


@functools.cache
def _load(source: str) -> Library:
    return pkgutil.resolve_name(source)


def imported() -> list[Library]:
    """The libraries that the user has imported. No module of any other can exist yet."""
    return [_load(source) for name, source in SOURCES.items() if sys.modules.get(name)]


@functools.cache
def _try_to_import(name: str) -> None:
    # A library that does not fit the installed JAX may raise anything. It then has no modules to
    # hook, and a user who imports it gets that error first hand.
    with contextlib.suppress(Exception):
        importlib.import_module(name)


def importable() -> list[Library]:
    """Every library that works, for a hook that must also reach one which is imported later."""
    for name in SOURCES:
        _try_to_import(name)
    return imported()


def trial_patches() -> list[Patches]:
    return [patches for library in imported() for patches in library.trial_patches]


def owner(cls: type) -> Library | None:
    """The library that has `cls` as a module class."""
    return next((library for library in imported() if library.owns(cls)), None)


def is_module(x: object) -> bool:
    return owner(type(x)) is not None


def run(fn: Run, args: Args, kwargs: Kwargs) -> Any:
    """Calls a tool's function, which may be a method such as `model.encode`, with its own hooks."""
    for library in imported():
        fn = library.with_hooks(fn, args)
    return fn(*args, **kwargs)


def is_caused_by_pins(error: Exception) -> bool:
    return any(library.is_caused_by_pins(error) for library in imported())


def is_variable(x: object) -> bool:
    return any(library.is_variable(x) for library in imported())


def unwrap(x: Any) -> Any:
    """The value in a variable of any library, or anything else as it is."""
    for library in imported():
        if library.is_variable(x):
            return library.unwrap(x)
    return x


def _is_opaque(cls: type) -> bool:
    return any(issubclass(cls, library.opaque_types) for library in imported())


trees.opacity_tests.append(_is_opaque)
