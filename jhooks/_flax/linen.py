"""Linen: finds the hooks of each intercepted call."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jhooks._core import registry
from jhooks._core.call import call
from jhooks._core.hook import Hook, Kind, Match, Target
from jhooks._core.selector import Selector, is_under
from jhooks._core.view import View
from jhooks._flax import compat
from jhooks._jax import emit, trees
from jhooks._jax.patches import Patches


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


def _value(x: Any) -> Any:
    """`x` in a form that is the same before and after Linen binds and freezes it."""
    if isinstance(x, nn.Module):
        return unlifted(type(x)), _value(fields(x))
    if isinstance(x, Mapping):
        return {key: _value(item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        return [_value(item) for item in x]
    return x


def _equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    if trees.is_array(a) or trees.is_array(b):
        traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
        return not traced and np.array_equal(a, b)
    with contextlib.suppress(TypeError, ValueError):  # A config that holds arrays.
        return bool(a == b)
    return False


class LinenTarget(Target):
    """Any Linen module of one class and fields."""

    is_global = False
    why_unmatched = (
        "A Linen target stands for modules of the same class and equal fields, in apply and not "
        "in init. Check that they are equal (two lambdas never are), or register on the class."
    )

    def __init__(self, module: nn.Module) -> None:
        self._value = _value(module)
        self.cls = self._value[0]
        self.label = self._value[0].__name__

    def accepts(self, module: Any) -> bool:
        return _equal(self._value, _value(module))


class _Thread(threading.local):
    lifted: Sequence[weakref.ref[nn.Module]] = ()  # The lineage of the module being transformed.
    visited: list[tuple[str, nn.Module]] | None = None  # During the outermost call.


_thread = _Thread()


def path_of(module: nn.Module) -> str:
    return ".".join(module.path) if module.scope else ""


def in_init(module: nn.Module) -> bool:
    return module.scope is not None and module.is_initializing()


def lineage(module: nn.Module) -> list[tuple[str, nn.Module]]:
    chain = [module]
    while isinstance(parent := chain[-1].parent, nn.Module):
        chain.append(parent)
    found = [(path_of(m), m) for m in reversed(chain)]
    top, clone = found[0]  # It has no parent if a lifted transform made it.
    outside = [(path_of(m), m) for ref in _thread.lifted if (m := ref()) is not None]
    if (
        outside
        and outside[-1][0] == top
        and compat.extends_lifted(type(outside[-1][1]), type(clone))
    ):
        found[0] = outside[-1]
    return [(path, m) for path, m in outside if path != top and is_under(top, path)] + found


def _note_lifting(module: nn.Module) -> None:
    _thread.lifted = [weakref.ref(m) for _, m in lineage(module)]


def _fingerprint(module: nn.Module) -> Any:
    view = registry.consult(counts=False)
    if not view.by_id:
        return None
    targets = [
        (path, hook.id)
        for path, m in lineage(module)
        for hook in view.candidates(type(m))
        if hook.target.accepts(m)
    ]
    return path_of(module), tuple(targets)


def stand_in(module: nn.Module) -> nn.Module:
    def strip(x: Any) -> Any:
        if isinstance(x, nn.Module):
            return stand_in(x)
        return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x

    stripped = {
        name: jax.tree.map(strip, value)
        for name, value in fields(module).items()
        if any(isinstance(x, nn.Module | jax.Array) for x in jax.tree.leaves(value))
    }
    return module.clone(parent=None, **stripped)


@dataclasses.dataclass
class _Site:
    module: Any
    fn: Callable[..., Any]

    def matches(self, view: View) -> list[Match]:
        if not view.methods:
            return []
        modules = lineage(self.module)

        def is_called(hook: Hook) -> bool:
            """True for the class's own version of the method, and so not for one of `super()`."""
            method = getattr(type(modules[-1][1]), hook.method or "", None)
            while method is not None and method is not self.fn:
                method = getattr(method, "__wrapped__", None)
            return method is not None

        return view.select(modules, is_called)

    def _variables(self) -> Any:
        return self.module.variables if self.module.scope else {}

    def arrays(self) -> list[Any]:
        rngs = self.module.scope.rngs if self.module.scope else ()
        held = jax.tree.leaves((self._variables(), rngs, fields(self.module)))
        return [x for x in held if trees.is_array(x)]

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        arrays, skeleton = trees.split(self._variables())
        unbound = stand_in(self.module)
        return arrays, lambda arrays: unbound.bind(skeleton.fill(arrays))

    def stand_in(self) -> Any:
        return stand_in(self.module)


def _intercept(body: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, thread = context.module, _thread
    is_model_call = context.method_name != "setup" and not in_init(module)
    view = registry.consult(counts=is_model_call)
    lifted, visited = thread.lifted, thread.visited
    try:
        if not is_model_call:
            return body(*args, **kwargs)
        thread.visited = seen = [] if visited is None else visited
        seen.append((path_of(module), module))
        # The module adopts the submodules that its body builds, but not those that a hook does.
        site = _Site(module, context.orig_method.func)
        adopting = functools.partial(compat.as_linen_parent, module, body)
        output = compat.as_linen_parent(None, call, site, view, adopting, args, kwargs)
        if visited is None and registry.view() is view:  # Else some hooks saw only part of it.
            view.report_misses(seen, lambda hook: hook.is_due_in(context.method_name))
        return output
    finally:
        thread.lifted, thread.visited = lifted, visited


def install(patches: Patches) -> None:
    compat.intercept_linen(patches, _intercept)
    compat.extend_jit_fingerprint(patches, _fingerprint)
    compat.before_lifting(patches, _note_lifting)
    compat.around_scan_trial(patches, functools.partial(emit.trial, True))


def named_modules(model: nn.Module, *args: Any, **kwargs: Any) -> list[tuple[str, nn.Module]]:
    """Runs `init` abstractly, and lists the modules that took part."""
    found = {"": model}

    def note(body: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        for path, module in lineage(context.module):
            if path not in found:
                found[path] = stand_in(module)
        return body(*args, **kwargs)

    def is_example(x: Any) -> bool:
        return trees.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)

    def init(arrays: list[Any]) -> None:
        args, kwargs = skeleton.fill(arrays)
        model.init(jax.random.key(0), *args, **kwargs)

    arrays, skeleton = trees.split((args, kwargs), is_example)
    # This hook reaches nothing. It brings a fresh key, so that no cached trace hides a module.
    idle = Hook(Kind.CAPTURE, note, Target(), Selector(lambda path, module: False), host=False)
    with registry.using([idle]), nn.intercept_methods(note):
        jax.eval_shape(init, arrays)
    return list(found.items())
