"""A primitive that sends values out of a program.

It is an effect, so transforms neither drop nor repeat it. An emit either becomes an output
(collect.py) or calls the host (callbacks.py).
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from jhooks._jax import coming_flags
from jhooks._jax.errors import warn

# True during a trace whose program is thrown away. As a context, it keeps caches apart.
discarding = jax.make_user_context(False)


class _Pending(jax.debug.DebugEffect):
    """Awaits a rewrite. It inherits the debug effect's permission to appear anywhere."""


class HostEffect(jax.debug.OrderedDebugEffect):
    """Calls the host in program order."""

    def __repr__(self) -> str:  # JAX's own errors quote it, where they come before ours.
        return "<a jhooks hook with host=True, which cannot run in operations like lax.composite>"


pending_effect = _Pending()
host_effect = HostEffect()


class Axis(NamedTuple):
    """A scan, `while_loop` or vmap around an emit."""

    kind: Literal["scan", "while", "vmap"]
    size: int  # Of a `while_loop`, 0 until a capture says how many iterations to keep.
    reverse: bool = False


Loops = list[tuple[str, int]]  # The kind and the iteration of each enclosing loop, innermost first.


@dataclasses.dataclass(frozen=True, eq=False)
class Sink:
    """Where an emit goes.

    Attributes:
        who: Names the hook and the path, for messages.
        note: What the collector should know about the values.
        host: Called with the values and the enclosing loops.
        returned: Makes the emit a marker of differentiation. It sends no values, and calls `host`
            only if they are differentiated; `returned` then follows in the backward pass.
        only_if_any: Whether the values are flags, and the host is called only if one is set.
    """

    who: str
    note: Any = None
    host: Callable[[list[Any], Loops], None] | None = None
    returned: "Sink | None" = None
    only_if_any: bool = False
    is_gathered: bool = False  # Whether the values of a `shard_map`'s devices have been stacked.


collected = weakref.WeakSet[Sink]()  # Those that a capture has turned into outputs.

# Operands: the values, each with the enclosing vmaps as leading axes, then one index per loop.
# Parameters: `axes` lists the loops and vmaps innermost first.
emit_p = core.Primitive("jhooks_emit")
emit_p.multiple_results = True


def emit(values: Sequence[Any], sink: Sink) -> None:
    coming_flags.guard()
    if not discarding.value:
        emit_p.bind(*values, sink=sink, axes=(), differentiated=False)


def count_loops(axes: Sequence[Axis]) -> int:
    return sum(axis.kind != "vmap" for axis in axes)


def values_and_indices(args: Sequence[Any], axes: Sequence[Axis]) -> tuple[list[Any], list[Any]]:
    count = len(args) - count_loops(axes)
    return list(args[:count]), list(args[count:])


@emit_p.def_effectful_abstract_eval
def _emit_type(*args: Any, sink: Sink, **params: Any) -> tuple[list[Any], set[core.Effect]]:
    return [], {host_effect if sink.host else pending_effect}


def _emit_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, sink: Sink, axes: Any, differentiated: bool
) -> tuple[list[Any], list[Any]]:
    moving = [t for t in tangents if not isinstance(t, ad.Zero)]
    if sink.returned and moving:
        _, indices = values_and_indices(primals, axes)
        emit_p.bind(*indices, sink=Sink(sink.who, host=sink.host), axes=axes, differentiated=True)
        # On the tangents it is silent, until it is transposed.
        emit_p.bind(moving[0], *indices, sink=sink, axes=axes, differentiated=True)
    else:
        emit_p.bind(*primals, sink=sink, axes=axes, differentiated=differentiated or bool(moving))
    return [], []


def _emit_transpose(_: Any, *args: Any, sink: Sink, axes: Any, differentiated: bool) -> list[None]:
    _, indices = values_and_indices(args, axes)
    if sink.returned:
        emit_p.bind(*indices, sink=sink.returned, axes=axes, differentiated=differentiated)
    else:
        warn(
            f"{sink.who} gets no forward values inside jax.linear_transpose, which never computes "
            "them. To see them, use jax.vjp in its place."
        )
    return [None] * len(args)


def _emit_batch(axis: Any, args: Any, dims: Any, *, axes: Any, **params: Any) -> Any:
    values, indices = values_and_indices(list(zip(args, dims, strict=True)), axes)
    emit_p.bind(
        *(batching.bdim_at_front(x, d, axis.size, axis.explicit_mesh_axis) for x, d in values),
        *(i if d is None else i.max(d) for i, d in indices),  # Equal across the batch.
        axes=(*axes, Axis("vmap", axis.size)),
        **params,
    )
    return [], []


def _refuse_emit(eqn: core.JaxprEqn, flag: str) -> None:
    raise coming_flags.refusal(eqn.params["sink"].who, flag)


coming_flags.checks[emit_p] = _refuse_emit
ad.primitive_jvps[emit_p] = _emit_jvp
ad.primitive_transposes[emit_p] = _emit_transpose
batching.fancy_primitive_batchers[emit_p] = _emit_batch
