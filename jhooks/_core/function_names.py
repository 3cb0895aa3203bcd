"""The functions that a selector can name after its colon."""

import difflib
from typing import Any

import jax

from jhooks._jax import HookError
from jhooks._jax.functions import Function

_NAMESPACES = jax.nn, jax.numpy, jax.lax


def _functions(*namespaces: Any) -> dict[str, Any]:
    """By name. Of two with one name, that of the earlier namespace."""
    members = (member for namespace in namespaces[::-1] for member in vars(namespace).items())
    return {k: x for k, x in members if callable(x) and not (k[0] == "_" or isinstance(x, type))}


_ALL = _functions(*_NAMESPACES)
_USUAL = [*_functions(jax.nn), "einsum", "dot_general"]


def usual() -> list[str]:
    """The functions that a summary lists, each by one name."""
    return [name for name in _USUAL if name_of(_ALL[name]) == name]


def find(name: str) -> Function:
    if name not in _ALL:
        raise HookError(f"There is no function {name!r} in jax.nn, jax.numpy or jax.lax.")
    return Function.of(_ALL[name])


def closest(name: str) -> str | None:
    near = [*difflib.get_close_matches(name, _USUAL), *difflib.get_close_matches(name, _ALL)]
    return next((other for other in near if other != name), None)


def is_misspelt(name: str) -> bool:
    return bool(difflib.get_close_matches(name, _USUAL, cutoff=0.8))


def name_of(fn: Any) -> str | None:
    """The name by which a selector finds `fn`, if it has one."""
    names = [name for name, x in _ALL.items() if x is fn]
    return min(names, key=lambda name: name != getattr(fn, "__name__", None), default=None)


def is_known(name: str) -> bool:
    return name in _ALL
