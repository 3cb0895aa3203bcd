"""Runs the registration hooks on each member that a Linen module initialises or adopts."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

from flax import linen as nn

from jhooks._core import Hook, Match
from jhooks._core.selectors.paths import join
from jhooks._hooks.construction import new_members
from jhooks._hooks.construction.new_members import BUFFER, PARAMETER, SUBMODULE, hooks_for
from jhooks._jax import Patches
from jhooks._jax.types import PyTree, Run
from jhooks._linen import compat
from jhooks._linen.modules import as_parent, fields, in_init, path_of, unlifted

# The modules that one hook has returned, by the class of the parent and the path of the submodule.
_Replacements: TypeAlias = dict[tuple[type, str], nn.Module]

# The hooks run only in `init`, but Linen builds its submodules again in every `apply`. So each
# replacement is remembered, and repeated there.
_replacements = weakref.WeakKeyDictionary[Hook, _Replacements]()


def _hooked_initialiser(
    module: nn.Module, collection: str, name: str, init_fn: Run | None
) -> Run | None:
    """`init_fn`, followed by the hooks if it is about to create the variable."""
    # Linen also calls the initialiser of an existing parameter, only to check its shape.
    if not init_fn or not in_init(module) or module.has_variable(collection, name):
        return init_fn

    def initialise(*args: Any, **kwargs: Any) -> PyTree:
        value = init_fn(*args, **kwargs)
        kind = PARAMETER if collection == "params" else BUFFER
        for match in hooks_for(kind, join(path_of(module), name)):
            result = new_members.replacement(match, module, name, nn.meta.unbox(value))
            if result is None:
                continue
            # Hooks see the bare array. A box such as `nn.Partitioned` keeps its metadata.
            is_boxed = isinstance(value, nn.meta.AxisMetadata)
            value = value.replace_boxed(result) if is_boxed else result
        return value

    return initialise


def _hooked_post_init(module: nn.Module, post_init: Callable[[nn.Module], None]) -> None:
    """Lets Linen bind `module` to its parent, and then applies the module registration hooks."""
    post_init(module)
    parent = module.parent
    if module.scope is None or not isinstance(parent, nn.Module):
        return
    for match in hooks_for(SUBMODULE, path_of(module)):
        key = unlifted(type(parent)), match.path
        remembered = _replacements.setdefault(match.hook, {})
        if in_init(module):
            result = _run_hook(match, parent, module)
            remembered.pop(key, None)
            if result is not None and result is not module:
                remembered[key] = result
        if key in remembered:
            _replace_in_place(module, remembered[key])


def _run_hook(match: Match, parent: nn.Module, module: nn.Module) -> nn.Module | None:
    """Runs the hook outside any parent, which would otherwise adopt the modules that it builds."""
    return as_parent(None, new_members.replacement, match, parent, module.name, module, nn.Module)


def _replace_in_place(module: nn.Module, replacement: nn.Module) -> None:
    """Gives `module` the class and the fields of `replacement`.

    The code that built `module` already holds it, and cannot be handed another object.
    """
    for name in fields(module):
        vars(module).pop(name, None)
    object.__setattr__(module, "__class__", type(replacement))
    vars(module).update(fields(replacement))


def _install(patches: Patches) -> None:
    compat.LINEN.require()
    param: Any = nn.Module.param
    variable: Any = nn.Module.variable
    post_init = nn.Module.__post_init__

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
    patches.set(nn.Module, "__post_init__", lambda self: _hooked_post_init(self, post_init))


patches = Patches(_install)
