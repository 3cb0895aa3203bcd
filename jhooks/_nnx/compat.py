"""Every private name of NNX that jhooks uses."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from flax import nnx

from jhooks._jax.features import Feature

NNX = Feature("hooks on NNX modules")
# The one attribute that travels with every copy of an NNX module and is not in its state.
NNX.needs("flax.nnx:Module._pytree__nodes._mapping")
NNX.needs("flax.nnx:Module._pytree__is_pytree")
# A transform's write-back can overwrite that attribute; it is mended before the next flatten.
graph_flatten = NNX.needs("flax.nnx.graphlib:_graph_flatten")

# These trace in place, so NNX must let objects from outside be mutated in their trace.
MUTATION = Feature("capture, remat and the tools on NNX models")
is_valid = MUTATION.needs("flax.nnx.tracers:TraceState.is_valid")
MUTATION.needs("flax.nnx:Variable._trace_state")
MUTATION.needs("flax.nnx:Variable._raw_value")
MUTATION.needs("flax.nnx.pytreelib:PytreeState._trace_state")  # Held as `_pytree__state`.

# A parameter is labelled during a call, also if it belongs to an outer trace.
PARAMETRIZATIONS = Feature("parametrizations on NNX models")
PARAMETRIZATIONS.needs("flax.nnx:Variable._var_metadata")

FEATURES = NNX, MUTATION, PARAMETRIZATIONS

NodeTable: Any = type(getattr(nnx.Module, "_pytree__nodes", {}))
TraceState: TypeAlias = Any  # Names the JAX trace in which an NNX object may be changed.
NODE_TABLE = "_pytree__nodes"
RAW_VALUE = "_raw_value"


def metadata(variable: Any) -> dict[str, Any]:
    return variable._var_metadata


def set_metadata(variable: Any, metadata: dict[str, Any]) -> None:
    object.__setattr__(variable, "_var_metadata", metadata)


def without_capturing(method: Any) -> Any:
    """`method` without the wrapper of `nnx.capture`, which sets `_does_capturing`."""
    return method.__wrapped__ if hasattr(method, "_does_capturing") else method


def is_internal(name: str) -> bool:
    return name.startswith(("_pytree", "_graph_node"))


def data_attributes(node: nnx.Pytree, names: Iterable[str]) -> list[tuple[str, Any]]:
    """Those of an NNX object's attributes that may hold modules or arrays."""
    held = vars(node)
    if NODE_TABLE in held and node._pytree__is_pytree:
        is_data = held[NODE_TABLE]._mapping.get
        return [(k, held[k]) for k in names if is_data(k) and k != "_pytree__state" and k in held]
    return [(k, held[k]) for k in names if k in held and not is_internal(k)]


def current_trace() -> TraceState:
    return nnx.tracers.TraceState()


def trace_state(node: Any) -> Any:
    return (node._pytree__state if nnx.Pytree in type(node).__mro__ else node)._trace_state


def set_trace_state(node: Any, state: Any) -> None:
    owner = node if isinstance(node, nnx.Variable) else node._pytree__state
    object.__setattr__(owner, "_trace_state", state)


def unwrap_annotation(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The value inside `nnx.data(value)`, and how to annotate another in the same way."""
    metadata = getattr(value, "metadata", None) if isinstance(value, dataclasses.Field) else None
    if metadata and "nnx_value" in metadata:
        return metadata["nnx_value"], nnx.static if metadata["static"] else nnx.data
    return value, lambda value: value
