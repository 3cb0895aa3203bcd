"""Makes `handle.state` fit for a checkpoint before any step has shown what it will hold."""

from typing import Any, NoReturn

import jax
import numpy as np

from jhooks._core.modules import libraries
from jhooks._jax import HookError, frames, meshes
from jhooks._jax.types import PyTree


class _NotLowered(dict[str, PyTree]):
    """An empty dict, into which no checkpoint can be restored. That would lose every state."""


def _refuse(*args: Any) -> NoReturn:
    raise HookError(
        "`handle.state` is empty, because no step that reaches the hook has been lowered yet. A "
        "checkpoint that goes by it would lose every state. First call `step.lower(*args)`, or "
        "restore without a template and assign the result."
    )


def _flatten(states: _NotLowered) -> tuple[list[Any], None]:
    if states:  # The user has put some in.
        return [dict(states)], None
    # Orbax goes by any pytree, and has no other way for one to object.
    if frames.has_code_of("orbax"):
        _refuse()
    return [], None


def _unflatten(_: None, children: Any) -> Any:
    return next(iter(children), _NotLowered())


jax.tree_util.register_pytree_node(_NotLowered, _flatten, _unflatten)


def not_lowered() -> dict[str, PyTree]:
    """What `handle.state` gives while none of the hook's sites is known."""
    for library in libraries.imported():
        library.refuse_as_template(_NotLowered, _refuse)
    return _NotLowered()


def over_all_devices(state: PyTree) -> PyTree:
    """A state that no step has placed yet, such that several processes can save it together."""
    arrays, structure = jax.tree.flatten(state)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "devices")
    return jax.tree.unflatten(structure, meshes.for_processes_of(arrays, mesh))
