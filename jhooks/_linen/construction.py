"""Runs the registration hooks on each member that a Linen module initialises or adopts."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from jhooks._core import Hook
from jhooks._core.paths import join
from jhooks._jax import Patches
from jhooks._linen import compat
from jhooks._linen.modules import as_parent, fields, in_init, path_of, unlifted
from jhooks._sites import new_members
from jhooks._sites.new_members import BUFFER, PARAMETER, SUBMODULE, hooks_for

# Linen builds its submodules anew in every `apply`, so a replacement made in `init` is made again.
_replacements = weakref.WeakKeyDictionary[Hook, dict[tuple[type, str], nn.Module]]()


def _hooked_initialiser(module: nn.Module, collection: str, name: str, init: Any) -> Any:
    def initialise(*args: Any, **kwargs: Any) -> Any:
        boxed = init(*args, **kwargs)
        kind = PARAMETER if collection == "params" else BUFFER
        for match in hooks_for(kind, join(path_of(module), name)):
            if (
                result := new_members.replacement(match, module, name, nn.meta.unbox(boxed))
            ) is not None:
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
    for match in hooks_for(SUBMODULE, path_of(module)):
        key = unlifted(type(parent)), match.path
        made = _replacements.setdefault(match.hook, {})
        if in_init(module):
            result = as_parent(
                None, new_members.replacement, match, parent, module.name, module, nn.Module
            )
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


patches = Patches(_install)
