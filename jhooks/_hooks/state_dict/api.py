"""Saving and loading a model's arrays as a flat dict, and the hooks on that."""

from collections.abc import Mapping
from typing import Any, Protocol

from jhooks._core import At, RemovableHandle
from jhooks._core.api.registering import register
from jhooks._core.modules.module_types import Module, ModuleOrClass
from jhooks._hooks.state_dict.load import LoadResult, load
from jhooks._hooks.state_dict.save import save
from jhooks._hooks.state_dict.traversal import LOAD_POST, LOAD_PRE, SAVE_POST, SAVE_PRE
from jhooks._jax import HookError


class SavePreHook(Protocol):
    def __call__(self, module: Any, prefix: str, keep_vars: bool, /) -> None: ...


class SavePostHook(Protocol):
    def __call__(self, module: Any, state_dict: Any, prefix: str, metadata: Any, /) -> None: ...


class LoadPreHook(Protocol):
    def __call__(
        self, module: Any, state_dict: Any, prefix: str, metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str], /,
    ) -> None: ...  # fmt: skip


class LoadPostHook(Protocol):
    def __call__(self, module: Any, incompatible_keys: Any, /) -> None: ...


def state_dict(
    model: Module, *, variables: Any = None, prefix: str = "", keep_vars: bool = False
) -> dict[str, Any]:
    """Returns a model's arrays in a flat dict, which safetensors and Orbax save as it is.

    A key is the module's path and the variable's name, joined by dots, in Linen and NNX alike.

    Args:
        model: A Linen or NNX model.
        variables: For Linen, all its collections, as `init` returns them.
        prefix: Put before every key.
        keep_vars: For NNX, give the model's variables themselves in place of their arrays.

    Example:
        >>> model = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        >>> list(jhooks.state_dict(model))
        ['layers.0.bias', 'layers.0.mean', 'layers.0.scale', 'layers.0.var']
    """
    return save(model, variables, prefix, keep_vars)


def load_state_dict(
    model: Module, state: Mapping[Any, Any], *, variables: Any = None, strict: bool = True
) -> LoadResult:
    """Loads arrays into a model: all of them, or on any error none.

    Each array takes the dtype and sharding of the one it replaces. An NNX model is changed in
    place. For Linen, the result's `variables` are the new ones. `state` is never changed.

    Args:
        model: A Linen or NNX model.
        state: NumPy, JAX or PyTorch arrays, in a flat dict like `state_dict`'s or a nested one.
        variables: For Linen, its current variables.
        strict: Whether missing and unexpected keys are errors. A wrong shape always is.

    Example:
        >>> model = nn.Dense(1)
        >>> variables = model.init(jax.random.key(0), jnp.ones(2))
        >>> state = {"bias": jnp.ones(1)}
        >>> jhooks.load_state_dict(model, state, variables=variables, strict=False)
        LoadResult(missing_keys=['kernel'], unexpected_keys=[])
    """
    if not isinstance(state, Mapping):
        raise HookError(f"Expected a dict of arrays to load, but got {type(state).__name__}.")
    return load(model, state, variables, strict)


def register_state_dict_pre_hook(
    target: ModuleOrClass, hook: SavePreHook, *, at: At = None
) -> RemovableHandle:
    """Calls `hook(module, prefix, keep_vars)` before `state_dict` saves a selected module.

    `target` and `at` are as for `register_forward_hook`.
    """
    return register(SAVE_PRE, target, hook, at, None)


def register_state_dict_post_hook(
    target: ModuleOrClass, hook: SavePostHook, *, at: At = None
) -> RemovableHandle:
    """Calls `hook(module, state_dict, prefix, local_metadata)` once a module has been saved.

    The dict has every key so far, and the hook may edit it in place.
    """
    return register(SAVE_POST, target, hook, at, None)


def register_load_state_dict_pre_hook(
    target: ModuleOrClass, hook: LoadPreHook, *, at: At = None
) -> RemovableHandle:
    """Calls a hook before `load_state_dict` loads a selected module.

    It is `hook(module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys,
    error_msgs)`. The dict is a copy with the module's keys, for the hook to edit in place.

    Example:
        >>> def from_torch(module, state, prefix, *_):
        ...     state[prefix + "kernel"] = state.pop(prefix + "weight").T
        >>> layer = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> with jhooks.register_load_state_dict_pre_hook(nnx.Linear, from_torch):
        ...     _ = jhooks.load_state_dict(layer, {"weight": jnp.ones((1, 3))})
        >>> layer.kernel[...].tolist()
        [[1.0], [1.0], [1.0]]
    """
    return register(LOAD_PRE, target, hook, at, None)


def register_load_state_dict_post_hook(
    target: ModuleOrClass, hook: LoadPostHook, *, at: At = None
) -> RemovableHandle:
    """Calls `hook(module, incompatible_keys)` once a module and its children have been loaded.

    The hook may edit the lists `missing_keys` and `unexpected_keys` of its second argument in
    place, which a strict load honours.
    """
    return register(LOAD_POST, target, hook, at, None)
