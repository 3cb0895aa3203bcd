"""Tells the host that some values are differentiated, and later that the backward pass is there.

No Python knows that while the values are traced, since JAX may differentiate the trace much later.
So a marker stands on them, which does nothing until it is differentiated.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax.effects import callbacks, emit
from jhooks._jax.effects.axes import Axis, unbatched_indices, values_and_indices
from jhooks._jax.effects.effect_types import pending_effect
from jhooks._jax.effects.emit import ToHost, emit_p
from jhooks._jax.effects.once import OncePerCall


def _check_flag(eqn: core.JaxprEqn, flag: str) -> None:
    emit.check_flag(eqn.params["forward"], flag)


# Operands: the values, then one index per loop. Parameters: the two sinks, and the loops' `axes`.
_marker_p = OncePerCall(
    "jhooks_pass_marker",
    types=lambda *avals, **params: [],
    effect=lambda **params: pending_effect,
    check_flag=_check_flag,
)


def add(values: Sequence[Any], forward: ToHost, backward: ToHost) -> None:
    """If `values` are differentiated, each pass signals its sink, even if it brings no gradient."""
    callbacks.prepare()
    _marker_p.stage(*values, forward=forward, backward=backward)


def _signal(sink: ToHost, args: Sequence[Any], axes: Sequence[Axis]) -> None:
    _, indices = values_and_indices(args, axes)
    emit_p.bind(*indices, sink=sink, axes=axes, differentiated=True)


def _marker_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    nonzero_tangents = [t for t in tangents if not isinstance(t, ad.Zero)]
    if not nonzero_tangents:
        return _marker_p.bind(*primals, **params), []
    _signal(params["forward"], primals, params["axes"])
    # Only an operation on a tangent is transposed into the backward pass.
    _, indices = values_and_indices(primals, params["axes"])
    return _marker_p.bind(nonzero_tangents[0], *indices, **params), []


def _marker_transpose(_: Any, *args: Any, **params: Any) -> list[None]:
    _signal(params["backward"], args, params["axes"])
    return [None] * len(args)


def _marker_batch(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    values, indices = values_and_indices(args, params["axes"])
    _, index_dims = values_and_indices(dims, params["axes"])
    return _marker_p.bind(*values, *unbatched_indices(indices, index_dims), **params), []


_marker_p.def_impl(lambda *args, **params: [])
mlir.register_lowering(_marker_p, lambda ctx, *args, **params: [], cacheable=False)
ad.primitive_jvps[_marker_p] = _marker_jvp
ad.primitive_transposes[_marker_p] = _marker_transpose
batching.primitive_batchers[_marker_p] = _marker_batch
