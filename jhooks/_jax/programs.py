"""Reuses compiled programs across sets of hooks.

A new set changes the key of JAX's caches, so every function is traced again. Most come out as they
were, and need not be compiled again. They are told by the key of JAX's persistent cache.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax.interpreters import pxla

from jhooks._jax import cache_key, compat
from jhooks._jax.errors import accepts
from jhooks._jax.patches import Patches


@dataclasses.dataclass(frozen=True, eq=False)
class _Compiled:
    executable: Any
    size: int  # Of its module in bytes, which has a copy of each constant.


@dataclasses.dataclass(frozen=True)
class _Lowered:
    """A lowered program that JAX's caches hold. So long as they do, its executable is kept."""

    module: weakref.ref[Any]
    compiled: _Compiled
    key: Hashable  # That of the set of hooks.


_compiled = weakref.WeakValueDictionary[Hashable, _Compiled]()
_lowered: dict[int, _Lowered] = {}  # By the id of the module.


def bytes_held(is_retired: Callable[[Any], bool]) -> int:
    """The size of the programs that were made under the keys of which `is_retired` holds."""
    return sum(x.compiled.size for x in list(_lowered.values()) if is_retired(x.key))


def _size(module: Any) -> int:
    chunks: list[int] = []
    module.operation.write_bytecode(SimpleNamespace(write=lambda data: chunks.append(len(data))))
    return sum(chunks)


def _identity(
    module: Any, name: str, tuple_args: Any, to_inputs: Any, to_outputs: Any,
    callbacks: Any, backend: Any, devices: Any, settings: Any, profiler: Any,
) -> Hashable | None:  # fmt: skip
    """None for a program that has more to it than its text, or that other processes compile too."""
    if callbacks or profiler or not devices.is_fully_addressable:
        return None
    array, layout = np.array(list(devices), object), (tuple_args, to_inputs, to_outputs)
    options = pxla.create_compile_options(module, *layout, backend, array, dict(settings))
    # That key leaves out which of several like devices it is for.
    return compat.persistent_key.get()(module, array, options, backend), backend, devices


def _reusing(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def compile_once(module: Any, *args: Any, **kwargs: Any) -> Any:
        # A JAX that passes anything else may compile by it, so then nothing is reused.
        is_known = not kwargs and accepts(_identity, 1 + len(args))
        identity = _identity(module, *args) if is_known else None
        known = _compiled.get(identity) if identity else None
        compiled = known or _Compiled(theirs(module, *args, **kwargs), _size(module))
        if identity:
            _compiled[identity] = compiled
        key, forget = id(module), _lowered.pop  # At exit, the callback may outlive the globals.
        ref = weakref.ref(module, lambda _: forget(key, None))
        _lowered[key] = _Lowered(ref, compiled, cache_key.shared())
        return compiled.executable

    return compile_once


def _install(patches: Patches) -> None:
    if compat.REUSE.is_available:
        compat.compile_module.patch(patches, _reusing)


reuse = Patches(_install)
