"""Finds the executable of a program that has been compiled before.

A new set of hooks changes the key of JAX's caches, so every function is traced again, and a tool
traces at each call. Most programs come out as they were, and need not be compiled again. They are
recognised by the key that JAX's persistent cache would give them.
"""

import collections
import dataclasses
import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.interpreters import pxla
from jax.interpreters.mlir import ir

from jhooks._hooks.reuse import compat
from jhooks._jax import cache_key
from jhooks._jax.errors import accepts
from jhooks._jax.patches import Patches, bracket

T = TypeVar("T")
_PROGRAMS_PER_STORE = 64


@dataclasses.dataclass(frozen=True, eq=False)
class _Executable:
    executable: object
    size: int  # Of its module in bytes, which has a copy of each constant.


@dataclasses.dataclass(frozen=True)
class _Lowered:
    """A lowered program that JAX's caches hold. So long as they do, its executable is kept."""

    module: weakref.ref[ir.Module]
    compiled: _Executable
    key: Hashable  # That of the set of hooks.


class _StoreOfThread(threading.local):
    store: "Store | None" = None


_thread = _StoreOfThread()
_compiled = weakref.WeakValueDictionary[Hashable, _Executable]()  # By `_identity`.
_lowered: dict[int, _Lowered] = {}  # By the id of the module.


class Store:
    """Keeps the latest executables of functions that are thrown away after one call.

    JAX's caches forget such a function's program at once, so they cannot keep those alive.
    """

    def __init__(self) -> None:
        self._executables = collections.OrderedDict[Hashable, object]()

    def during(self, fn: Callable[[], T]) -> T:
        """Calls `fn`. What that compiles on this thread is looked up here, and kept here."""
        outer = _thread.store
        holder = object()

        def enter() -> None:
            reuse.hold(holder)
            _thread.store = self

        def leave() -> None:
            _thread.store = outer
            reuse.release(holder)

        return bracket(enter, fn, leave)

    def find(self, identity: Hashable, compile_now: Callable[[], object]) -> object:
        executable = self._executables.pop(identity, None) or compile_now()
        self._executables[identity] = executable
        if len(self._executables) > _PROGRAMS_PER_STORE:
            self._executables.popitem(last=False)
        return executable


def bytes_held(is_retired: Callable[[Any], bool]) -> int:
    """The size of the programs that were made under the keys of which `is_retired` holds."""
    return sum(x.compiled.size for x in list(_lowered.values()) if is_retired(x.key))


def _size(module: ir.Module) -> int:
    chunks: list[int] = []
    module.operation.write_bytecode(SimpleNamespace(write=lambda data: chunks.append(len(data))))
    return sum(chunks)


def _identity(
    module: ir.Module,
    name: str,
    tuple_args: bool,
    propagates_to_inputs: Any,
    propagates_to_outputs: Any,
    callbacks: Any,
    backend: Any,
    devices: Any,
    settings: Any,
    profiler: Any,
) -> Hashable | None:
    """All that decides an executable, given the arguments with which JAX compiles one.

    It is None for a program that has more to it than its text, or that other processes compile too.
    """
    if callbacks or profiler or not devices.is_fully_addressable:
        return None
    is_dumped = any(name.startswith("xla_dump") for name in dict(settings))
    if is_dumped or jax.config.read("jax_dump_ir_to"):  # Only a real compile writes those files.
        return None
    device_array = np.array(list(devices), object)
    options = pxla.create_compile_options(
        module,
        tuple_args,
        propagates_to_inputs,
        propagates_to_outputs,
        backend,
        device_array,
        dict(settings),
    )
    key = compat.persistent_key.get()(module, device_array, options, backend)
    # That key leaves out names, debugging options, and which of several like devices it is for.
    # A tool's arguments are only numbered, and those numbers shift with the arrays that it drops.
    names = _digest_of_names(module, with_arguments=_thread.store is None)
    return key, names, repr(settings), backend, devices


def _digest_of_names(module: ir.Module, with_arguments: bool) -> bytes:
    """Covers the scopes of operations and the names of arguments, which profiles and errors show.

    Files and lines are left out. As in JAX's own caches, they are those of the first caller.
    """
    digest = hashlib.sha256()

    def add(location: ir.Location) -> None:
        if isinstance(location, ir.NameLoc):
            digest.update(location.name_str.encode() + b"\0")
            if location.name_str.endswith(":"):  # That is the primitive, and the scopes follow.
                add(location.child_loc)

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name != "func.func":
            add(operation.location)
        elif with_arguments:
            for block in operation.regions[0].blocks:
                for argument in block.arguments:
                    add(argument.location)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return digest.digest()


def _keep_while_alive(module: ir.Module, compiled: _Executable) -> None:
    key = id(module)
    forget = _lowered.pop  # At exit, the callback below may outlive the globals.
    ref = weakref.ref(module, lambda _: forget(key, None))
    _lowered[key] = _Lowered(ref, compiled, cache_key.shared())


def _reusing(compile_module: Any) -> Callable[..., object]:
    def compile_once(module: ir.Module, *args: Any, **kwargs: Any) -> object:
        def compile_now() -> object:
            return compile_module(module, *args, **kwargs)

        # A JAX that passes other arguments may compile differently by them, so nothing is reused.
        is_understood = not kwargs and accepts(_identity, 1 + len(args))
        identity = _identity(module, *args) if is_understood else None
        if _thread.store and identity:
            return _thread.store.find(identity, compile_now)
        compiled = _compiled.get(identity) or _Executable(compile_now(), _size(module))
        if identity:
            _compiled[identity] = compiled
        _keep_while_alive(module, compiled)
        return compiled.executable

    def cache_clear() -> None:
        compile_module.cache_clear()
        _compiled.clear()

    # `jax.extend.backend.clear_in_memory_compilation_cache` calls this.
    vars(compile_once)["cache_clear"] = cache_clear
    return compile_once


def _install(patches: Patches) -> None:
    if compat.REUSE.is_available:
        compat.compile_module.patch(patches, _reusing)


reuse = Patches(_install)
