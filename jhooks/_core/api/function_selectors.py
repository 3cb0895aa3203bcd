"""Selects the calls of a function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jhooks._core.functions import function_names
from jhooks._core.functions.functions import Function
from jhooks._core.modules import libraries
from jhooks._core.registration import targets
from jhooks._core.selectors.parts import At, Calls
from jhooks._jax import HookError


def calls(fn: Callable[..., Any], at: At = "**") -> Calls:
    """A value for `at` that selects calls of `fn`, however the model holds it.

    A call belongs to the innermost module running, which is the hook's `module`. The hook's `args`
    and `output` are the function's. JAX's own functions can also be named, as in `"attn:softmax"`.

    Args:
        fn: Any function written in Python. It may be jitted, or have a custom derivative.
        at: The modules whose calls count, as for `register_forward_hook`.

    Example:
        >>> def double(x):
        ...     return 2 * x
        >>> model, add_one = nnx.Sequential(double, double), lambda module, args, out: out + 1
        >>> with jhooks.register_forward_hook(model, add_one, at=jhooks.calls(double)):
        ...     float(model(1.0))
        7.0
    """
    problem = _why_not_a_function(fn)
    if problem:
        raise HookError(f"calls() takes a function, but got {problem}")
    name = function_names.name_of(fn, is_bare=True) or getattr(fn, "__name__", type(fn).__name__)
    try:
        function = Function.of(fn)
    except HookError as error:
        if not function_names.is_known(name):
            raise
        raise HookError(f"{error} For JAX's function, write at='**:{name}'.") from None
    if targets.selector(at).functions:
        raise HookError(f"The `at` of calls({name}) selects modules, but {at!r} names a function.")
    return Calls(function, name, at)


def _why_not_a_function(fn: Any) -> str | None:
    if isinstance(fn, str):
        return f"the name {fn!r}. For a function of JAX's, write at='**:{fn}'."
    if isinstance(fn, functools.partial):
        return "a functools.partial. Pass its `.func`."
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    if isinstance(owner, type) or libraries.is_module(owner):
        return "a class, a module or its method. Select modules with `at`, and pass `method=`."
    if not callable(fn):
        return f"{type(fn).__name__}."
    if str(getattr(fn, "__module__", "")).startswith("jhooks."):
        return "one of jhooks' own. For a point, use register_value_hook."
    return None
