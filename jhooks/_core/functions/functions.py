"""Intercepts the calls of a function, however its callers hold it.

Replacing an attribute such as `jax.nn.relu` would miss every reference that was taken earlier. But
each call ends up in some plain Python function, its *entry*, whose code can be replaced in place.
Several callables may share an entry, so each has a *handler* that picks out its own calls.
"""

import collections
import functools
import inspect
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jhooks._jax import cache_key, compat
from jhooks._jax.errors import HookError, describe, layers
from jhooks._jax.patches import Patches
from jhooks._jax.types import Args, Kwargs, Run

Interceptor = Callable[["Function", Run, Args, Kwargs], Any]
# A handler is called as `handler(function, run, *args, **kwargs)`, where `run` runs the entry and
# the arguments are the entry's.
_Handler = Callable[..., Any]
# A function with one of these flags returns before its body runs, so its calls cannot be hooked.
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# The attributes in which `custom_jvp`, `custom_vjp` and `custom_vmap` keep their rules.
_RULES = ("jvp", "jvp_fun", "fwd", "bwd", "vmap_rule", "nondiff_argnums", "static_argnums")

_serial = itertools.count().__next__
_lock = threading.RLock()
_functions = weakref.WeakValueDictionary[Hashable, "Function"]()
_entries = weakref.WeakValueDictionary[int, "_EntryPoint"]()


class Intercepted:
    """Some functions, looked up by entry, since a tool may ask for hundreds."""

    def __init__(self, functions: Iterable["Function"]) -> None:
        self.by_entry = collections.defaultdict["_EntryPoint", list["Function"]](list)
        serials = set()
        for function in functions:
            serials.add(function.serial)
            for entry in function.handlers:
                self.by_entry[entry].append(function)
        self.serials = frozenset(serials)


class _InterceptingThread(threading.local):
    intercepted: "Intercepted | None" = None
    intercept: Interceptor


_thread = _InterceptingThread()


def intercepted() -> Intercepted | None:
    return _thread.intercepted


def intercept_only(functions: Intercepted | None, intercept: Interceptor) -> None:
    """Hands this thread's later calls of `functions`, and of no others, to `intercept`."""
    if functions is not _thread.intercepted:
        _thread.intercept = intercept
        cache_key.set_inner(intercepted=functions.serials if functions else frozenset())
        _thread.intercepted = functions


class Function:
    """A callable whose calls can be intercepted while its `patches` are held."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.serial = _serial()
        self.handlers = {_EntryPoint.of(entry): handler for entry, handler in _handlers(fn)}
        self.patches = tuple(entry.patches for entry in self.handlers)
        if not self.handlers:
            raise HookError(
                f"Cannot reach the calls of {describe(fn)}: it is not a plain function written in "
                "Python. Hook a Python function or a module that calls it."
            )

    @classmethod
    def of(cls, fn: Any) -> "Function":
        """The one `Function` that stands for `fn`."""
        compat.FUNCTION_SITES.require()
        # Python makes a new bound method on each access, so a method is identified by its parts.
        key = (id(fn.__self__), id(fn.__func__)) if inspect.ismethod(fn) else id(fn)
        with _lock:
            function = _functions.get(key)
            if function is None:
                function = _functions.setdefault(key, cls(fn))
            return function

    @staticmethod
    def can_reach(fn: Any) -> bool:
        return any(_handlers(fn))

    @property
    def is_redefined(self) -> bool:
        """Whether someone has replaced the code that intercepts it, as autoreload does."""
        return any(entry.fn.__code__ not in entry.known_codes for entry in self.handlers)


def _handlers(fn: Any) -> Iterator[tuple[types.FunctionType, _Handler]]:
    """Yields each entry of `fn` with its handler."""
    if isinstance(fn, types.FunctionType):
        is_lazy = fn.__code__.co_flags & _LAZY
        if not is_lazy:
            yield fn, _handle_call
        return

    python_half = compat.python_half_of_jit(fn)
    if python_half:
        yield python_half, _handle_jit_call
        # Under `jax.disable_jit`, JAX skips that entry and calls the wrapped function directly.
        for entry, handler in _handlers(getattr(fn, "__wrapped__", None)):
            yield entry, functools.partial(_handle_if_jit_is_disabled, handler)
        return

    if inspect.ismethod(fn):
        owner = fn.__self__
        method = fn.__func__
    elif isinstance(fn, type):
        return
    else:  # A callable object, such as a `custom_jvp` or a `ufunc`.
        owner = fn
        method = inspect.getattr_static(type(fn), "__call__", None)
        if not isinstance(method, types.FunctionType):
            return
    for entry, _ in _handlers(method):
        yield entry, functools.partial(_handle_method_call, owner)


def _handle_call(function: Function, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return _thread.intercept(function, run, args, kwargs)


def _handle_jit_call(function: Function, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """The entry of a jit returns its output and a fast path, by which later calls skip the entry.

    Hooks see only the output, and the fast path is withheld so that the next call is seen too.
    """

    def output_only(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)[0]

    output = _handle_call(function, output_only, *args, **kwargs)
    return compat.without_fast_path(output)


def _handle_if_jit_is_disabled(
    handler: _Handler, function: Function, run: Run, /, *args: Any, **kwargs: Any
) -> Any:
    if compat.is_on("jax_disable_jit"):
        return handler(function, run, *args, **kwargs)
    return run(*args, **kwargs)


def _handle_method_call(
    owner: Any, function: Function, run: Run, /, *args: Any, **kwargs: Any
) -> Any:
    """All instances of a class share a method, so this intercepts only the calls on `owner`."""
    if args and _is_same_callable(args[0], owner):
        bound = functools.partial(run, args[0])
        return _handle_call(function, bound, *args[1:], **kwargs)
    return run(*args, **kwargs)


def _is_same_callable(a: Any, b: Any) -> bool:
    """A deep copy of a model copies a wrapper such as `custom_jvp`, but not the function inside."""
    if a is b:
        return True
    if type(a) is not type(b) or _wrapped_function(a) is not _wrapped_function(b):
        return False
    # Two wrappers of one function are different functions if their rules or options differ.
    return all(_is_copy(getattr(a, name, None), getattr(b, name, None)) for name in _RULES)


def _is_copy(a: Any, b: Any) -> bool:
    """Whether `copy.deepcopy` could have made one from the other. That keeps plain functions."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_is_copy(a[name], b[name]) for name in a)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_is_copy, a, b))
    if isinstance(a, functools.partial):
        return _is_copy((a.func, a.args, a.keywords), (b.func, b.args, b.keywords))
    if isinstance(a, types.FunctionType):
        return False
    if callable(a):
        return _is_same_callable(a, b)
    return bool(np.array_equal(a, b))


def _wrapped_function(fn: Any) -> Any:
    """The entry of the first jit among the wrappers of `fn`, or else the innermost function."""
    for layer in layers(fn):
        python_half = compat.python_half_of_jit(layer)
        if python_half:
            return python_half
    return inspect.unwrap(fn)


class _EntryPoint:
    """A Python function. Several callables may share one, as all `custom_jvp`s do."""

    def __init__(self, fn: types.FunctionType) -> None:
        self.fn = fn
        self.patches = Patches(self._install)
        self.known_codes = [fn.__code__]  # Its own code, and our latest replacement for that.

    @classmethod
    def of(cls, fn: types.FunctionType) -> "_EntryPoint":
        entry = _entries.get(id(fn))
        if entry is None:
            entry = _entries.setdefault(id(fn), cls(fn))
        return entry

    def _install(self, patches: Patches) -> None:
        fn = self.fn
        original = types.FunctionType(
            fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        )
        original.__kwdefaults__ = fn.__kwdefaults__
        original.__qualname__ = fn.__qualname__
        # The new code takes any arguments, and `inspect.signature` would report that.
        has_own_signature = "__signature__" in vars(fn) or "__wrapped__" in vars(fn)
        if not has_own_signature:
            patches.set(fn, "__signature__", inspect.signature(fn))
        replacement = _code_that_calls(_Redirect(self, original), like=fn.__code__)
        self.known_codes = [fn.__code__, replacement]
        patches.set(fn, "__code__", replacement)


class _Redirect:
    """Runs an entry's original code, inside the handlers of the functions this thread asks for."""

    def __init__(self, entry: _EntryPoint, original: types.FunctionType) -> None:
        # A code object holds this one, and the garbage collector cannot see cycles through code.
        self._entry = weakref.ref(entry)
        self._original = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = self._entry()
        if entry:  # The new code ignores the function's defaults, which may have been changed.
            self._original.__defaults__ = entry.fn.__defaults__
            self._original.__kwdefaults__ = entry.fn.__kwdefaults__
        run: Run = self._original
        if entry and _thread.intercepted:
            for function in _thread.intercepted.by_entry.get(entry, ()):
                run = functools.partial(function.handlers[entry], function, run)
        return run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle copies a function's code with its constants. The copy is to have no hooks.
        return functools.partial, (self._original,)


def _code_that_calls(redirect: _Redirect, like: types.CodeType) -> types.CodeType:
    """Code that passes its arguments to `redirect`, and that can replace the code `like`.

    A function keeps its closure and globals when its code is replaced. So the new code must have
    the same free variables, which it mentions in a branch that never runs. And it cannot look
    `redirect` up by name, so it is compiled with a string constant that is then swapped for it.
    """
    free = ", ".join(like.co_freevars)
    args = _unused_name("_args", like.co_freevars)
    kwargs = _unused_name("_kwargs", like.co_freevars)
    parameters = f"*{args}, **{kwargs}"
    stand_in = f"lambda {parameters}: [{free}] if 0 else 'redirect'.__call__({parameters})"
    namespace: dict[str, Any] = {}
    exec(f"def make({free}): return {stand_in}", namespace)
    code: types.CodeType = namespace["make"](*like.co_freevars).__code__

    consts = [redirect if const == "redirect" else const for const in code.co_consts]
    return code.replace(
        # A search for the globals that a function reads also looks at the code among its constants.
        # With `like` there, it still finds those of the original.
        co_consts=(*consts, like),
        co_name=like.co_name,
        co_qualname=like.co_qualname,
        co_filename=like.co_filename,
        co_firstlineno=like.co_firstlineno,
    )


def _unused_name(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name
