"""Fires the registration hooks while NNX builds a module, or Linen initialises one."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from flax import linen as nn
from flax import nnx

from jhooks._core import invoke, registry
from jhooks._core.hook import Hook, Kind, Match
from jhooks._core.selector import join
from jhooks._flax import compat, linen
from jhooks._jax.errors import HookError
from jhooks._jax.patches import Patches

# Linen builds its submodules anew in every `apply`, so a replacement made in `init` is made again.
_replacements: weakref.WeakKeyDictionary[Hook, dict[tuple[type, str], nn.Module]]
_replacements = weakref.WeakKeyDictionary()


def _run(hook: Hook, path: str, module: Any, name: str, value: Any, base: type = object) -> Any:
    hook.matched = True
    match = Match(hook, path, path)
    result = invoke.plainly(match, module, name, value)
    if result is not None and not isinstance(result, base):
        raise HookError(
            f"{match} returned {type(result).__name__}, but expected a module of the same "
            "library. Return one, or None to keep the submodule."
        )
    return result


def _hooks(kind: Kind) -> list[Hook]:
    return list(registry.consult(counts=False).of_kind(kind))


def _set_nnx_attribute(module: nnx.Module, name: str, given: Any) -> None:
    value, annotate = compat.unwrap_annotation(given)
    if isinstance(value, nnx.Module):
        for hook in _hooks(Kind.SUBMODULE):
            if (result := _run(hook, name, module, name, value, nnx.Module)) is not None:
                value, given = result, annotate(result)
    elif isinstance(value, nnx.Variable):
        for hook in _hooks(Kind.PARAMETER if isinstance(value, nnx.Param) else Kind.BUFFER):
            if (result := _run(hook, name, module, name, value)) is not None:
                value = result if isinstance(result, nnx.Variable) else value.replace(result)
                given = annotate(value)
    super(nnx.Module, module).__setattr__(name, given)


def _hooked_initialiser(module: nn.Module, collection: str, name: str, init: Any) -> Any:
    hooks = _hooks(Kind.PARAMETER if collection == "params" else Kind.BUFFER)
    if not (hooks and init and linen.in_init(module)) or module.has_variable(collection, name):
        return init

    def initialise(*args: Any, **kwargs: Any) -> Any:
        boxed = init(*args, **kwargs)
        for hook in hooks:
            path = join(linen.path_of(module), name)
            if (result := _run(hook, path, module, name, nn.meta.unbox(boxed))) is not None:
                is_box = isinstance(boxed, nn.meta.AxisMetadata)
                boxed = boxed.replace_boxed(result) if is_box else result
        return boxed

    return initialise


def _adopt(module: nn.Module, bind: Callable[[nn.Module], None]) -> None:
    """Binds a Linen module to its parent, and shows it to the hooks."""
    bind(module)
    parent = module.parent
    if module.scope is None or not isinstance(parent, nn.Module):
        return
    for hook in _hooks(Kind.SUBMODULE):
        key = linen.unlifted(type(parent)), linen.path_of(module)
        made = _replacements.setdefault(hook, {})
        if linen.in_init(module):
            given = hook, key[1], parent, module.name or "", module, nn.Module
            result = compat.as_linen_parent(None, _run, *given)
            made.pop(key, None)
            if result is not None and result is not module:
                made[key] = result
        if key in made:
            _become(module, made[key])


def _become(module: nn.Module, replacement: nn.Module) -> None:
    """Changes `module` in place: whoever built it already holds it."""
    for name in linen.fields(module):
        vars(module).pop(name, None)
    object.__setattr__(module, "__class__", type(replacement))
    vars(module).update(linen.fields(replacement))


def install(patches: Patches) -> None:
    param: Any = nn.Module.param
    variable: Any = nn.Module.variable
    bind = nn.Module.__post_init__

    @functools.wraps(param)
    def hooked_param(self: nn.Module, name: str, init_fn: Any, *args: Any, **kwargs: Any) -> Any:
        return param(
            self, name, _hooked_initialiser(self, "params", name, init_fn), *args, **kwargs
        )

    @functools.wraps(variable)
    def hooked_variable(
        self: nn.Module, col: str, name: str, init_fn: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        init_fn = _hooked_initialiser(self, col, name, init_fn)
        return variable(self, col, name, init_fn, *args, **kwargs)

    patches.set(nn.Module, "param", hooked_param)
    patches.set(nn.Module, "variable", hooked_variable)
    patches.set(nn.Module, "__post_init__", lambda self: _adopt(self, bind))
    patches.set(nnx.Module, "__setattr__", _set_nnx_attribute)
