"""A primitive that sends values out of a program.

In the end an emit becomes an output, when its owner rewrites the program; or a hidden result, as
that is lowered (passing.py); or it calls the host (callbacks.py). Its sink says which.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jhooks._jax import compat
from jhooks._jax.effects import coming_flags
from jhooks._jax.effects.axes import Axis, Loops, unbatched_indices, values_and_indices
from jhooks._jax.effects.effect_types import host_effect, pending_effect, returned_effect
from jhooks._jax.effects.once import OncePerCall
from jhooks._jax.errors import HookError


@dataclasses.dataclass(frozen=True, eq=False)
class Collected:
    """The values are to become outputs of the program.

    Attributes:
        who: Names the hook and the path, for messages.
        note: What the owner should know about the values.
        may_be_lost: Whether it is no error if the emit runs before its owner has seen it.
    """

    who: str
    note: Any
    may_be_lost: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class ToHost:
    """The values go to the host.

    Attributes:
        who: Names the hook and the path, for messages.
        receive: Called with the values, and the loops and vmaps around them.
        skips_idle_vmaps: Whether a vmap that maps none of the values is left without an axis.
    """

    who: str
    receive: Callable[[list[Any], Loops], None]
    skips_idle_vmaps: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Returned:
    """The values are for a passenger, whose rewriter is that of `returned_effect`.

    Attributes:
        who: Names the hook and the path, for messages.
        note: What the rewriter should know about the values.
        run_now: Called if the emit runs outside any program. It takes the note, the values, the
            axes, and whether the values are differentiated.
        on_lost: Called if the emit is lowered, because the rewriter could not reach it.
        skips_idle_vmaps: As for `ToHost`, but such a vmap is still listed, as `is_skipped`.
        is_of_tangents: Whether it is made by a JVP rule, and is meant only for forward mode.
    """

    who: str
    note: Any
    run_now: Callable[[Any, list[Any], Sequence[Axis], bool], None]
    on_lost: Callable[[], None]
    skips_idle_vmaps: bool = False
    is_of_tangents: bool = False


Sink: TypeAlias = Collected | ToHost | Returned

collected = weakref.WeakSet[Collected]()  # Those whose emits have been turned into outputs.
in_coming_scan = weakref.WeakSet[ToHost]()  # Those with a scan of `jax_scan3` around them.


def _effect(sink: Sink, **params: Any) -> core.Effect:
    if isinstance(sink, Returned):
        return returned_effect
    return host_effect if isinstance(sink, ToHost) else pending_effect


def check_flag(sink: Sink, flag: str) -> None:
    """Refuses an emit inside an operation of that flag, unless it still reaches the host."""
    if isinstance(sink, ToHost) and flag == coming_flags.SCAN and compat.SCAN3_KEEPS_EFFECTS:
        in_coming_scan.add(sink)
    else:
        raise coming_flags.refusal(sink.who, flag)


# Operands: the values, each with the enclosing vmaps as leading axes, then one index per loop.
# Parameters: the `sink`; `axes`, the enclosing loops and vmaps, innermost first; and whether the
# values have been `differentiated`.
emit_p = OncePerCall(
    "jhooks_emit",
    types=lambda *avals, **params: [],
    effect=_effect,
    check_flag=lambda eqn, flag: check_flag(eqn.params["sink"], flag),
)


def emit(values: Sequence[Any], sink: Sink) -> None:
    emit_p.stage(*values, sink=sink, differentiated=False)


def note_of(eqn: core.JaxprEqn) -> Any:
    """The note of an emit that is to be collected. It is None for any other equation."""
    sink = eqn.params["sink"] if eqn.primitive is emit_p else None
    return sink.note if isinstance(sink, Collected) else None


def _emit_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, differentiated: bool, **params: Any
) -> tuple[list[Any], list[Any]]:
    has_tangent = any(not isinstance(tangent, ad.Zero) for tangent in tangents)
    emit_p.bind(*primals, differentiated=differentiated or has_tangent, **params)
    return [], []


def _is_of_tangents(sink: Sink) -> bool:
    return isinstance(sink, Returned) and sink.is_of_tangents


def _is_in_reverse_mode(unknown: Sequence[bool], sink: Sink, axes: Sequence[Axis]) -> bool:
    """Whether it is an emit of tangents that will never be computed, but only transposed.

    JAX also makes values unknown to hoist the others out of a scan. Then its index is unknown too.
    """
    values, indices = values_and_indices(unknown, axes)
    return _is_of_tangents(sink) and any(values) and not any(indices)


def _emit_partial_eval(trace: Any, *args: Any, **params: Any) -> list[Any]:
    unknown = [not x.is_known() for x in args]
    if _is_in_reverse_mode(unknown, params["sink"], params["axes"]):
        return []
    return trace.default_process_primitive(emit_p, args, params)


def _emit_split_for_remat(
    policy: Any, unknown: Sequence[bool], recomputed: Sequence[bool], eqn: core.JaxprEqn
) -> Any:
    """But for tangents, it is what JAX does with any effect: that runs once, as early as it can."""
    if not any(unknown):
        return eqn, None, [], [], []
    if _is_in_reverse_mode(unknown, eqn.params["sink"], eqn.params["axes"]):
        return None, None, [], [], []
    pairs = zip(eqn.invars, recomputed, strict=True)
    return None, eqn, [], [], [var for var, is_there in pairs if not is_there]


def _emit_transpose(_: Any, *args: Any, sink: Sink, **params: Any) -> list[None]:
    if _is_of_tangents(sink) or (isinstance(sink, Collected) and sink.may_be_lost):
        return [None] * len(args)
    raise HookError(
        f"{sink.who} gets no forward values inside jax.linear_transpose, which never computes "
        "them. To see them, use jax.vjp in its place."
    )


def _emit_batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, axes: Sequence[Axis], **params: Any
) -> tuple[list[Any], list[Any]]:
    sink = params["sink"]
    is_idle = all(dim is None for dim in dims)
    if is_idle and not isinstance(sink, Collected) and sink.skips_idle_vmaps:
        if isinstance(sink, Returned):
            axes = (*axes, Axis("vmap", axis.size, is_skipped=True))
        return emit_p.bind(*args, axes=axes, **params), []

    values, indices = values_and_indices(args, axes)
    value_dims, index_dims = values_and_indices(dims, axes)
    batched_values = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(values, value_dims, strict=True)
    ]
    axes = (*axes, Axis("vmap", axis.size))
    emit_p.bind(*batched_values, *unbatched_indices(indices, index_dims), axes=axes, **params)
    return [], []


ad.primitive_jvps[emit_p] = _emit_jvp
ad.primitive_transposes[emit_p] = _emit_transpose
batching.fancy_primitive_batchers[emit_p] = _emit_batch
partial_eval.custom_partial_eval_rules[emit_p] = _emit_partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[emit_p] = _emit_split_for_remat
