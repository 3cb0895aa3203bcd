"""The public functions for hooks on the construction of modules."""

from typing import Any, Protocol

from jhooks._core import Hook, RemovableHandle, Target
from jhooks._core.modules import libraries
from jhooks._hooks.construction import new_members


class RegistrationHook(Protocol):
    def __call__(self, module: Any, name: str, value: Any, /) -> object: ...


def _every_new_member() -> Target:
    patches = [p for library in libraries.importable() for p in library.construction_patches]
    return Target("global", None, patches=tuple(patches), is_global=True)


def register_module_parameter_registration_hook(hook: RegistrationHook) -> RemovableHandle:
    """Calls `hook(module, name, param)` for each parameter that NNX assigns or Linen initialises.

    `param` is an `nnx.Param`, or for Linen an array. The hook may return an array to take its
    place, or for NNX another variable. An array keeps the NNX variable's type and metadata.

    Example:
        >>> ones = lambda module, name, param: jnp.ones_like(param) if name == "bias" else None
        >>> with jhooks.register_module_parameter_registration_hook(ones):
        ...     layer = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> layer.bias[...].tolist()
        [1.0, 1.0]
    """
    return RemovableHandle(Hook(new_members.PARAMETER, hook, _every_new_member()))


def register_module_buffer_registration_hook(hook: RegistrationHook) -> RemovableHandle:
    """Like the parameter registration hook, for all other variables, such as batch statistics."""
    return RemovableHandle(Hook(new_members.BUFFER, hook, _every_new_member()))


def register_module_module_registration_hook(hook: RegistrationHook) -> RemovableHandle:
    """Calls `hook(module, name, submodule)` for each submodule that NNX assigns or Linen binds.

    The hook may return a module to take its place. Linen builds its submodules anew in each
    `apply`, so there a replacement made in `init` lasts as long as the hook stays registered.
    """
    return RemovableHandle(Hook(new_members.SUBMODULE, hook, _every_new_member()))
