"""The library's one error and one warning, and what they need to know of a user's function."""

import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_LIBRARIES = ("jhooks", "jax", "jaxlib", "flax", "optax", "numpy", "contextlib")


class HookError(RuntimeError):
    """A hook, or a request to register or capture, cannot be honoured."""

    __module__ = "jhooks"


class HookWarning(UserWarning):
    """A hook is probably not doing what its author meant."""

    __module__ = "jhooks"


def is_library(module: str) -> bool:
    """Whether the Python module of that name is not the user's code."""
    return module.partition(".")[0] in _LIBRARIES


def warn(message: str, category: type[Warning] = HookWarning) -> None:
    """Warns at the nearest line of the user's own code."""
    stacklevel = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_globals.get("__name__", "")):
            break
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)


def describe(fn: object) -> str:
    """Names a function and says where it is defined."""
    fn = getattr(fn, "func", fn)  # A `functools.partial` is named after its function.
    name = getattr(fn, "__name__", type(fn).__name__)
    code = getattr(fn, "__code__", None)
    if code is None:
        return name
    return f"{name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


def accepts(fn: Callable[..., Any], count: int) -> bool:
    """Whether `fn` can be called with `count` positional arguments, as far as can be told."""
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # Some builtins have no signature.
        return True
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def layers(fn: Any) -> Iterator[Any]:
    """`fn`, and then each function beneath it that was wrapped by `functools.wraps`."""
    while fn is not None:
        yield fn
        fn = getattr(fn, "__wrapped__", None)
