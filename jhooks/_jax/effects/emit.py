"""A primitive that sends values out of a program.

JAX may drop or repeat a pure operation, so an emit has an effect. In the end it either becomes an
output (collect.py) or calls the host (callbacks.py).
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from jhooks._jax import compat
from jhooks._jax.effects import coming_flags
from jhooks._jax.errors import warn

# True during a trace whose program is thrown away, in which nothing is emitted. A user context is
# part of JAX's cache key, so such a trace is never reused for a real call.
discarding = jax.make_user_context(False)


class _Pending(jax.debug.DebugEffect):
    """The effect of an operation that a later rewrite will replace.

    JAX allows only some effects in control flow, remat and custom derivatives. A subclass of the
    debug effect is allowed in all of them.
    """


class HostEffect(jax.debug.OrderedDebugEffect):
    """Calls the host in program order."""

    def __repr__(self) -> str:
        # JAX sometimes rejects the effect before we can, and its message then quotes this text.
        return "<a jhooks hook with host=True, which cannot run in operations like lax.composite>"


pending_effect = _Pending()
host_effect = HostEffect()


class Axis(NamedTuple):
    """A scan, `while_loop` or vmap around an emit, or a sweep's own loop over its batches."""

    kind: Literal["scan", "while", "vmap", "batches"]
    size: int  # For a `while_loop` this is 0, until a capture says how many iterations to keep.
    reverse: bool = False


Loops = list[tuple[str, int]]  # The kind and the iteration of each enclosing loop, innermost first.


@dataclasses.dataclass(frozen=True, eq=False)
class Sink:
    """Where an emit goes.

    Attributes:
        who: Names the hook and the path, for messages.
        note: What the collector should know about the values.
        host: Called with the values and the enclosing loops.
        returned: If given, the emit sends no values and only reports differentiation. It calls
            `host` in the forward pass if the values are differentiated, and then emits to
            `returned` in the backward pass.
        only_if_any: Whether the host is called only if one of the boolean values is set.
        if_due: If given, the first value is a flag on which all devices agree. Only if it is set
            is this called, on one example of the other values, and its results go to the host.
        lists_vmaps: Whether `host` is told of each vmap among the loops, as ("vmap", 0).
        skips_idle_vmaps: Whether a vmap that maps none of the values is left without an axis.
        is_gathered: Whether the values of a `shard_map`'s devices have been stacked.
        flags: JAX's experimental flags whose operations lie around the emit.
    """

    who: str
    note: Any = None
    host: Callable[[list[Any], Loops], None] | None = None
    returned: "Sink | None" = None
    only_if_any: bool = False
    if_due: Callable[..., list[Any]] | None = None
    lists_vmaps: bool = False
    skips_idle_vmaps: bool = False
    is_gathered: bool = False
    flags: set[str] = dataclasses.field(default_factory=set)


collected = weakref.WeakSet[Sink]()  # The sinks whose emits a capture has turned into outputs.

# Operands: the values, each with the enclosing vmaps as leading axes, then one index per loop.
# Parameters: the `sink`; `axes`, the enclosing loops and vmaps, innermost first; and whether the
# values have been `differentiated`.
emit_p = core.Primitive("jhooks_emit")
emit_p.multiple_results = True
# The primitives that are told of each loop around them, by one more operand and entry in `axes`.
indexed = {emit_p}


def emit(values: Sequence[Any], sink: Sink) -> None:
    coming_flags.guard()
    if not discarding.value:
        emit_p.bind(*values, sink=sink, axes=(), differentiated=False)


def count_loops(axes: Sequence[Axis]) -> int:
    return len([axis for axis in axes if axis.kind != "vmap"])


def values_and_indices(args: Sequence[Any], axes: Sequence[Axis]) -> tuple[list[Any], list[Any]]:
    """Splits the operands of an emit into its values and the indices of its loops."""
    num_values = len(args) - count_loops(axes)
    return list(args[:num_values]), list(args[num_values:])


@emit_p.def_effectful_abstract_eval
def _emit_type(*args: Any, sink: Sink, **params: Any) -> tuple[list[Any], set[core.Effect]]:
    effect = host_effect if sink.host else pending_effect
    return [], {effect}


def _emit_jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    sink: Sink,
    axes: Sequence[Axis],
    differentiated: bool,
) -> tuple[list[Any], list[Any]]:
    nonzero_tangents = [t for t in tangents if not isinstance(t, ad.Zero)]
    if sink.returned and nonzero_tangents:
        _, indices = values_and_indices(primals, axes)
        forward_sink = Sink(sink.who, host=sink.host)
        emit_p.bind(*indices, sink=forward_sink, axes=axes, differentiated=True)
        # Only an operation on tangents is transposed into the backward pass. This second emit does
        # nothing until then, when `_emit_transpose` sends it to `sink.returned`.
        emit_p.bind(nonzero_tangents[0], *indices, sink=sink, axes=axes, differentiated=True)
    else:
        differentiated = differentiated or bool(nonzero_tangents)
        emit_p.bind(*primals, sink=sink, axes=axes, differentiated=differentiated)
    return [], []


def _emit_transpose(
    _: Any, *args: Any, sink: Sink, axes: Sequence[Axis], differentiated: bool
) -> list[None]:
    _, indices = values_and_indices(args, axes)
    if sink.returned:
        emit_p.bind(*indices, sink=sink.returned, axes=axes, differentiated=differentiated)
    else:
        warn(
            f"{sink.who} gets no forward values inside jax.linear_transpose, which never computes "
            "them. To see them, use jax.vjp in its place."
        )
    return [None] * len(args)


def _emit_batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, axes: Sequence[Axis], **params: Any
) -> tuple[list[Any], list[Any]]:
    if params["sink"].skips_idle_vmaps and all(dim is None for dim in dims):
        return emit_p.bind(*args, axes=axes, **params), []
    values, indices = values_and_indices(list(zip(args, dims, strict=True)), axes)
    batched_values = [
        batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in values
    ]
    # A loop's index is the same across the batch, so `max` only removes the batch axis.
    scalar_indices = [index if dim is None else index.max(dim) for index, dim in indices]
    axes = (*axes, Axis("vmap", axis.size))
    emit_p.bind(*batched_values, *scalar_indices, axes=axes, **params)
    return [], []


def _check_under_flag(eqn: core.JaxprEqn, flag: str) -> None:
    sink = eqn.params["sink"]
    reaches_host = sink.host and flag == coming_flags.SCAN and compat.SCAN3_KEEPS_EFFECTS
    if not reaches_host:
        raise coming_flags.refusal(sink.who, flag)
    sink.flags.add(flag)


coming_flags.checks[emit_p] = _check_under_flag
ad.primitive_jvps[emit_p] = _emit_jvp
ad.primitive_transposes[emit_p] = _emit_transpose
batching.fancy_primitive_batchers[emit_p] = _emit_batch
