"""Tells the host that a backward pass through some values is over.

No gradient shows that, since a value may get none, or several. So a marker stands on the values,
which passes into the linear program that JAX transposes. As JAX comes to the end of transposing a
program that has such a marker, a call of the host is added.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax import compat
from jhooks._jax.effects import callbacks, emit
from jhooks._jax.effects.axes import unbatched_indices, values_and_indices
from jhooks._jax.effects.effect_types import pending_effect
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.effects.once import OncePerCall
from jhooks._jax.patches import LastingPatches
from jhooks._jax.programs import jaxprs
from jhooks._jax.types import Run


def _check_flag(eqn: core.JaxprEqn, flag: str) -> None:
    emit.check_flag(eqn.params["sink"], flag)


# Operands: the values, then one index per loop. Parameters: the `sink`, and the loops' `axes`.
_marker_p = OncePerCall(
    "jhooks_pass_marker",
    types=lambda *avals, **params: [],
    effect=lambda **params: pending_effect,
    check_flag=_check_flag,
)


def signal(values: Sequence[Any], sink: ToHost) -> None:
    """Has `sink` called once, without values, after each backward pass for which `values` move."""
    _patches.install()
    _marker_p.stage(*values, sink=sink)


def _marker_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[list[Any], list[Any]]:
    # The values may yet be differentiated again, or only by a transform further out.
    _marker_p.bind(*primals, **params)
    nonzero_tangents = [t for t in tangents if not isinstance(t, ad.Zero)]
    if nonzero_tangents:
        _, indices = values_and_indices(primals, params["axes"])
        _marker_p.bind(nonzero_tangents[0], *indices, **params)
    return [], []


def _marker_batch(args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    values, indices = values_and_indices(args, params["axes"])
    _, index_dims = values_and_indices(dims, params["axes"])
    return _marker_p.bind(*values, *unbatched_indices(indices, index_dims), **params), []


_marker_p.def_impl(lambda *args, **params: [])
mlir.register_lowering(_marker_p, lambda ctx, *args, **params: [], cacheable=False)
ad.primitive_jvps[_marker_p] = _marker_jvp
ad.primitive_transposes[_marker_p] = lambda _, *args, **params: [None] * len(args)
batching.primitive_batchers[_marker_p] = _marker_batch


class _PassOfThread(threading.local):
    sinks: dict[ToHost, None] | None = None  # Those of the outermost backward pass in progress.


_thread = _PassOfThread()


def _sinks_in(jaxpr: core.Jaxpr) -> dict[ToHost, None]:
    if pending_effect not in jaxpr.effects:
        return {}
    markers = (eqn for eqn, _ in jaxprs.walk(jaxpr.eqns) if eqn.primitive is _marker_p)
    return dict.fromkeys(eqn.params["sink"] for eqn in markers)


def _signalling(backward_pass: Run) -> Run:
    def run(jaxpr: core.Jaxpr, *args: Any, **kwargs: Any) -> Any:
        # That of an inner jit or scan, or of a `vjp` in a custom rule, is a part of the outer one.
        if _thread.sinks is not None:
            _thread.sinks |= _sinks_in(jaxpr)
            return backward_pass(jaxpr, *args, **kwargs)
        sinks = _sinks_in(jaxpr)
        try:
            _thread.sinks = sinks
            result = backward_pass(jaxpr, *args, **kwargs)
        finally:
            _thread.sinks = None
        for sink in sinks:
            callbacks.send([], sink)
        return result

    return functools.wraps(backward_pass)(run)


_patches = LastingPatches(lambda patches: compat.backward_pass.patch(patches, _signalling))
