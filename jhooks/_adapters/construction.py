"""Makes a site of each member that NNX assigns to a module, or that Linen initialises."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from flax import linen as nn, nnx

from jhooks._adapters import compat
from jhooks._adapters.linen_modules import as_parent, fields, in_init, path_of, unlifted
from jhooks._core import Hook, Kind, Match, Site, Target, dispatch, registry, run_plainly
from jhooks._core.paths import join
from jhooks._jax import HookError, Patches

# Linen builds its submodules anew in every `apply`, so a replacement made in `init` is made again.
_replacements = weakref.WeakKeyDictionary[Hook, dict[tuple[type, str], nn.Module]]()


def _hooks(kind: Kind, path: str) -> list[Match]:
    registry.consult()
    return dispatch(Site(path), kind)


def _run(match: Match, module: Any, name: str, value: Any, base: type = object) -> Any:
    result = run_plainly(match, module, name, value)
    if result is not None and not isinstance(result, base):
        raise HookError(
            f"{match} returned {type(result).__name__}, but expected a module of the same "
            "library. Return one, or None to keep the submodule."
        )
    return result


def _set_nnx_attribute(module: nnx.Module, name: str, given: Any) -> None:
    value, annotate = compat.unwrap_annotation(given)
    if isinstance(value, nnx.Module):
        for match in _hooks(Kind.SUBMODULE, name):
            if (result := _run(match, module, name, value, nnx.Module)) is not None:
                value, given = result, annotate(result)
    elif isinstance(value, nnx.Variable):
        for match in _hooks(Kind.PARAMETER if isinstance(value, nnx.Param) else Kind.BUFFER, name):
            if (result := _run(match, module, name, value)) is not None:
                value = result if isinstance(result, nnx.Variable) else value.replace(result)
                given = annotate(value)
    super(nnx.Module, module).__setattr__(name, given)


def _hooked_initialiser(module: nn.Module, collection: str, name: str, init: Any) -> Any:
    def initialise(*args: Any, **kwargs: Any) -> Any:
        boxed = init(*args, **kwargs)
        kind = Kind.PARAMETER if collection == "params" else Kind.BUFFER
        for match in _hooks(kind, join(path_of(module), name)):
            if (result := _run(match, module, name, nn.meta.unbox(boxed))) is not None:
                is_box = isinstance(boxed, nn.meta.AxisMetadata)
                boxed = boxed.replace_boxed(result) if is_box else result
        return boxed

    is_new = init and in_init(module) and not module.has_variable(collection, name)
    return initialise if is_new else init


def _adopt(module: nn.Module, bind: Callable[[nn.Module], None]) -> None:
    """Binds a Linen module to its parent, and shows it to the hooks."""
    bind(module)
    parent = module.parent
    if module.scope is None or not isinstance(parent, nn.Module):
        return
    for match in _hooks(Kind.SUBMODULE, path_of(module)):
        key = unlifted(type(parent)), match.path
        made = _replacements.setdefault(match.hook, {})
        if in_init(module):
            result = as_parent(None, _run, match, parent, module.name, module, nn.Module)
            made.pop(key, None)
            if result is not None and result is not module:
                made[key] = result
        if key in made:
            _become(module, made[key])


def _become(module: nn.Module, replacement: nn.Module) -> None:
    """Changes `module` in place: whoever built it already holds it."""
    for name in fields(module):
        vars(module).pop(name, None)
    object.__setattr__(module, "__class__", type(replacement))
    vars(module).update(fields(replacement))


def _install(patches: Patches) -> None:
    compat.LINEN.require()
    param: Any = nn.Module.param
    variable: Any = nn.Module.variable
    bind = nn.Module.__post_init__

    @functools.wraps(param)
    def hooked_param(self: nn.Module, name: str, init_fn: Any, *args: Any, **kwargs: Any) -> Any:
        init_fn = _hooked_initialiser(self, "params", name, init_fn)
        return param(self, name, init_fn, *args, **kwargs)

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


TARGET = Target("global", None, needs=(Patches(_install),), is_global=True)
