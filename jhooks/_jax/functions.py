"""Intercepts the calls of a function, however its callers hold it.

Replacing a module's attribute would miss every reference taken earlier. But each call ends up in
some Python function, its *entry*, and the code of that can be replaced in place.
"""

import functools
import inspect
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jhooks._jax import cache_key, compat
from jhooks._jax.errors import HookError, describe, layers
from jhooks._jax.patches import Patches

Run = Callable[..., Any]
Interceptor = Callable[["Function", Run, tuple[Any, ...], dict[str, Any]], Any]
_Door = Callable[..., Any]  # Of the function, how to run its entry, and the entry's arguments.
_LAZY = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_serial = itertools.count().__next__
_lock = threading.RLock()
_functions = weakref.WeakValueDictionary[Hashable, "Function"]()
_entries = weakref.WeakValueDictionary[int, "_Entry"]()


class _Thread(threading.local):
    watched: Sequence["Function"] = ()
    intercept: Interceptor


_thread = _Thread()


def watched() -> Sequence["Function"]:
    return _thread.watched


def watch(functions: Sequence["Function"], intercept: Interceptor) -> None:
    """From now on, hands this thread's calls of `functions`, and of no others, to `intercept`."""
    if functions is not _thread.watched:
        _thread.intercept = intercept
        cache_key.set_inner(watched=frozenset(function.serial for function in functions))
        _thread.watched = functions


class Function:
    """A callable whose calls can be watched while its `patches` are held."""

    def __init__(self, fn: Any) -> None:
        self.fn, self.serial = fn, _serial()
        self.doors = {_Entry.of(entry): door for entry, door in _doors(fn)}
        self.patches = tuple(entry.patches for entry in self.doors)
        if not self.doors:
            raise HookError(
                f"Cannot reach the calls of {describe(fn)}: it is not a plain function written in "
                "Python. Hook a Python function or a module that calls it."
            )

    @classmethod
    def of(cls, fn: Any) -> "Function":
        compat.FUNCTION_SITES.require()
        key = (id(fn.__self__), id(fn.__func__)) if inspect.ismethod(fn) else id(fn)
        with _lock:
            return _functions.get(key) or _functions.setdefault(key, cls(fn))

    @property
    def is_redefined(self) -> bool:
        """Whether someone has replaced the code that intercepts it, as autoreload does."""
        return any(entry.fn.__code__ not in entry.codes for entry in self.doors)


def _doors(fn: Any) -> Iterator[tuple[types.FunctionType, _Door]]:
    """The entries of `fn`, and for each what picks out and intercepts the calls of `fn`."""
    if isinstance(fn, types.FunctionType):
        if not fn.__code__.co_flags & _LAZY:
            yield fn, _called
    elif entry := compat.python_half_of_jit(fn):
        yield entry, _called_jit
        for entry, door in _doors(getattr(fn, "__wrapped__", None)):
            yield entry, functools.partial(_called_without_jit, door)
    elif not isinstance(fn, type):  # Such as a `custom_jvp`, a `ufunc` or a bound method.
        owner, method = (fn.__self__, fn.__func__) if inspect.ismethod(fn) else (fn, None)
        for entry, _ in _doors(method) if method else _call_method(fn):
            yield entry, functools.partial(_called_on, owner)


def _call_method(fn: Any) -> Iterator[tuple[types.FunctionType, _Door]]:
    method = inspect.getattr_static(type(fn), "__call__", None)
    return _doors(method) if isinstance(method, types.FunctionType) else iter(())


def _called(function: Function, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    return _thread.intercept(function, run, args, kwargs)


def _called_jit(function: Function, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    def output(*args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs)[0]

    return compat.without_fast_path(_called(function, output, *args, **kwargs))


def _called_without_jit(door: _Door, function: Function, run: Run, /, *args: Any, **kw: Any) -> Any:
    return door(function, run, *args, **kw) if compat.is_on("jax_disable_jit") else run(*args, **kw)


def _called_on(owner: Any, function: Function, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is type(owner) and _kernel(args[0]) is _kernel(owner):
        return _called(function, functools.partial(run, args[0]), *args[1:], **kwargs)
    return run(*args, **kwargs)


def _kernel(fn: Any) -> Any:
    """What a wrapper, such as a `custom_jvp`, shares with its copy in a deep copy of a model."""
    return next(filter(None, map(compat.python_half_of_jit, layers(fn))), None) or inspect.unwrap(
        fn
    )


class _Entry:
    """A Python function. Several callables may share one, as all `custom_jvp`s do."""

    def __init__(self, fn: types.FunctionType) -> None:
        self.fn, self.patches = fn, Patches(self._install)
        self.codes = [fn.__code__]  # Its own, and the last that stood in for that.

    @classmethod
    def of(cls, fn: types.FunctionType) -> "_Entry":
        return _entries.get(id(fn)) or _entries.setdefault(id(fn), cls(fn))

    def _install(self, patches: Patches) -> None:
        fn = self.fn
        plain = types.FunctionType(
            fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        )
        plain.__kwdefaults__, plain.__qualname__ = fn.__kwdefaults__, fn.__qualname__
        if vars(fn).keys().isdisjoint(["__signature__", "__wrapped__"]):
            patches.set(fn, "__signature__", inspect.signature(fn))
        self.codes = [fn.__code__, _code_that_calls(_Redirect(self, plain), like=fn.__code__)]
        patches.set(fn, "__code__", self.codes[1])


class _Redirect:
    def __init__(self, entry: _Entry, plain: Run) -> None:
        self._entry, self._plain = weakref.ref(entry), plain

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run, entry = self._plain, self._entry()
        for function in _thread.watched:
            if entry in function.doors:
                run = functools.partial(function.doors[entry], function, run)
        return run(*args, **kwargs)

    def __reduce__(self) -> Any:  # For cloudpickle, which copies a function's code.
        return functools.partial, (self._plain,)


def _code_that_calls(redirect: _Redirect, like: types.CodeType) -> types.CodeType:
    """Code that fits the closure of a function with the code `like`, and is shown as that is."""
    free, namespace = ", ".join(like.co_freevars), dict[str, Any]()
    forward = f"lambda *_a, **_k: [{free}] if 0 else 'redirect'.__call__(*_a, **_k)"
    exec(f"def make({free}): return {forward}", namespace)
    code: types.CodeType = namespace["make"](*like.co_freevars).__code__
    return code.replace(
        # With `like` among them, a search for the globals that it reads still finds them.
        co_consts=(*(redirect if const == "redirect" else const for const in code.co_consts), like),
        co_name=like.co_name,
        co_qualname=like.co_qualname,
        co_filename=like.co_filename,
        co_firstlineno=like.co_firstlineno,
    )
