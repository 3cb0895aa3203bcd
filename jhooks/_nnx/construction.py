"""Runs the registration hooks on each member that is assigned to an NNX module."""

from typing import Any

from flax import nnx

from jhooks._hooks.construction.new_members import (
    BUFFER,
    PARAMETER,
    SUBMODULE,
    hooks_for,
    replacement,
)
from jhooks._jax import Patches
from jhooks._nnx import compat


def _set_attribute(module: nnx.Module, name: str, given: Any) -> None:
    value, annotate = compat.unwrap_annotation(given)
    if isinstance(value, nnx.Module):
        for match in hooks_for(SUBMODULE, name):
            result = replacement(match, module, name, value, nnx.Module)
            if result is not None:
                value = result
                given = annotate(value)
    elif isinstance(value, nnx.Variable):
        kind = PARAMETER if isinstance(value, nnx.Param) else BUFFER
        for match in hooks_for(kind, name):
            result = replacement(match, module, name, value)
            if result is not None:
                value = result if isinstance(result, nnx.Variable) else value.replace(result)
                given = annotate(value)
    super(nnx.Module, module).__setattr__(name, given)


def _install(patches: Patches) -> None:
    patches.set(nnx.Module, "__setattr__", _set_attribute)


patches = Patches(_install)
