"""Every private name of NNX that jhooks uses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from flax import nnx

from jhooks._jax.features import Feature

NNX = Feature("hooks on NNX modules")
# A module's table of data attributes travels with every copy of it, and is no part of its state.
# No other attribute does both, so this is where a mark goes.
NNX.needs("flax.nnx:Module._pytree__nodes._mapping")
NNX.needs("flax.nnx:Module._pytree__is_pytree")
# A transform that writes its copy back to a module can overwrite the mark. We patch flattening to
# restore the mark before the next graphdef is made.
graph_flatten = NNX.needs("flax.nnx.graphlib:_graph_flatten")
tree_flatten = NNX.needs("flax.nnx.graphlib:_tree_flatten")  # The same, with `graph=False`.
# Every `merge` goes through this, whatever name its caller has imported.
unflatten = NNX.needs("flax.nnx.graphlib:unflatten")

# These features trace the user's own objects, whose reads and writes go to shadows meanwhile.
MUTATION = Feature("capture, remat and the tools on NNX models")
raw_value = MUTATION.needs("flax.nnx:Variable._raw_value")
variables_trace = MUTATION.needs("flax.nnx:Variable._trace_state")
set_attribute = MUTATION.needs("flax.nnx:Pytree._setattr")
graph_unflatten = MUTATION.needs("flax.nnx.graphlib:_graph_unflatten")
MUTATION.needs("flax.nnx.pytreelib:PytreeState._trace_state")  # Held as `_pytree__state`.

# Parameters are labelled in their metadata during a call. NNX's public setter would refuse one that
# belongs to an outer trace.
PARAMETRIZATIONS = Feature("parametrizations on NNX models")
PARAMETRIZATIONS.needs("flax.nnx:Variable._var_metadata")


NodeTable: Any = type(getattr(nnx.Module, "_pytree__nodes", {}))
Node: TypeAlias = Any  # An `nnx.Pytree`, such as a module, or an `nnx.Variable`.
Variable: TypeAlias = "nnx.Variable[Any]"
TraceState: TypeAlias = Any  # Names the JAX trace in which an NNX object may be changed.
NODE_TABLE = "_pytree__nodes"
NODE_STATE = "_pytree__state"
RAW_VALUE = "_raw_value"
TRANSFORMS, _, _ = nnx.jit.__module__.rpartition(".")  # The package that has all of them.


def metadata(variable: Variable) -> dict[str, Any]:
    return variable._var_metadata


def set_metadata(variable: Variable, metadata: dict[str, Any]) -> None:
    object.__setattr__(variable, "_var_metadata", metadata)


def without_capturing(method: Any) -> Any:
    """`method` without the wrapper of `nnx.capture`, which sets `_does_capturing`."""
    return method.__wrapped__ if hasattr(method, "_does_capturing") else method


def is_internal(name: str) -> bool:
    """Whether NNX keeps an attribute by that name for its own bookkeeping."""
    return name.startswith(("_pytree", "_graph_node"))


def data_attributes(node: nnx.Pytree, names: Iterable[str]) -> list[tuple[str, Any]]:
    """Those of the attributes `names` that may hold modules or arrays, with their values."""
    values = vars(node)
    if NODE_TABLE in values and node._pytree__is_pytree:
        is_data = values[NODE_TABLE]._mapping.get
        return [
            (name, values[name])
            for name in names
            if is_data(name) and name != NODE_STATE and name in values
        ]
    # A class with `pytree=False` does not tell data from static attributes, so any may be data.
    return [(name, values[name]) for name in names if name in values and not is_internal(name)]


def current_trace() -> TraceState:
    return nnx.tracers.TraceState()


def trace_state(node: Node) -> TraceState:
    owner = node._pytree__state if nnx.Pytree in type(node).__mro__ else node
    return owner._trace_state


def set_trace_state(node: Node, state: TraceState) -> None:
    if nnx.Pytree in type(node).__mro__:
        # A shallow copy of the node shares this object, so it is replaced.
        owner = copy.copy(node._pytree__state)
        object.__setattr__(node, NODE_STATE, owner)
    else:
        owner = node
    object.__setattr__(owner, "_trace_state", state)


def unwrap_annotation(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The value inside `nnx.data(value)`, and how to annotate another in the same way."""
    if isinstance(value, dataclasses.Field):
        metadata = getattr(value, "metadata", None)
        if metadata and "nnx_value" in metadata:
            annotate = nnx.static if metadata["static"] else nnx.data
            return metadata["nnx_value"], annotate
    return value, lambda value: value
