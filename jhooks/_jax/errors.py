"""The library's one error and one warning, and what their messages need."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

LIBRARIES = ("jhooks", "jax", "flax", "optax", "numpy", "contextlib")  # Not the user's code.


class HookError(RuntimeError):
    """A hook, or a request to register or capture, cannot be honoured."""

    __module__ = "jhooks"


class HookWarning(UserWarning):
    """A hook is probably not doing what its author meant."""

    __module__ = "jhooks"


def warn(message: str, category: type[Warning] = HookWarning) -> None:
    """Warns at the nearest line of the user's own code."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def describe(fn: object) -> str:
    """Names a function and says where it is defined."""
    fn = getattr(fn, "func", fn)  # functools.partial
    name = getattr(fn, "__name__", type(fn).__name__)
    code = getattr(fn, "__code__", None)
    if code is None:
        return name
    return f"{name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


def accepts(fn: Callable[..., Any], count: int) -> bool:
    """Whether `fn` can be called with `count` positional arguments, as far as can be told."""
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
