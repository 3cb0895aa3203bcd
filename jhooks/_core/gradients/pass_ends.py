"""Tells the host when a backward pass through some values begins, and when it is over.

No gradient shows that, since a value may get none, or several. So a marker stands on the values,
which passes into the linear program that JAX transposes. Around the transposition of a
program that has such a marker, two calls of the host are added.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class PassSinks(NamedTuple):
    begin: ToHost
    end: ToHost


def _check_flag(eqn: core.JaxprEqn, flag: str) -> None:
    emit.check_flag(eqn.params["sinks"].end, flag)


# Operands: the values, then one index per loop. Parameters: the `sinks`, and the loops' `axes`.
_marker_p = OncePerCall(
    "jhooks_pass_marker",
    types=lambda *avals, **params: [],
    effect=lambda **params: pending_effect,
    check_flag=_check_flag,
)


def signal(values: Sequence[Any], sinks: PassSinks) -> None:
    """Has `sinks` called, without values, around each backward pass for which `values` move."""
    _patches.install()
    _marker_p.stage(*values, sinks=sinks)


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


def _sinks_in(jaxpr: core.Jaxpr) -> list[PassSinks]:
    markers = (eqn for eqn, _ in jaxprs.walk(jaxpr.eqns) if eqn.primitive is _marker_p)
    return list(dict.fromkeys(eqn.params["sinks"] for eqn in markers))


def _signalling(backward_pass: Run) -> Run:
    @functools.wraps(backward_pass)
    def run(*args: Any, **kwargs: Any) -> Any:
        jaxpr = compat.program_of_whole_pass(args)
        if jaxpr is None or pending_effect not in jaxpr.effects:
            return backward_pass(*args, **kwargs)
        all_sinks = _sinks_in(jaxpr)
        for sinks in all_sinks:
            callbacks.send([], sinks.begin)
        result = backward_pass(*args, **kwargs)
        for sinks in all_sinks:
            callbacks.send([], sinks.end)
        return result

    return run


_patches = LastingPatches(lambda patches: compat.backward_pass.patch(patches, _signalling))
