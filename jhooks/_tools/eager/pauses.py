"""A primitive at which a program stops, so that Python can look at some values and replace them.

schedules.py cuts a program at its pauses. A pause that is compiled instead is the identity.

What Python will do is not known while tracing, and so neither is its derivative. So each stop gives
a *ticket*, and the derivative is a second kind of stop, which presents that ticket.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax import trees
from jhooks._jax.effects import coming_flags
from jhooks._jax.effects.effect_types import PendingEffect
from jhooks._jax.effects.once import OncePerCall

_pause_effect = PendingEffect()

NO_TICKET = np.zeros((), np.int32)  # That of a stop at which nothing has happened.


@dataclasses.dataclass(frozen=True, eq=False)
class Pause:
    """One pause, as the transforms so far have left it.

    Attributes:
        site: The pauses of one site are cut, or compiled, together.
        note: What Python should know about the values.
        values: How many operands may be replaced. The results are a ticket, and these.
        others: How many operands follow those, to be read.
        batch: The size of each vmap around it, outermost first. Every operand has these axes.
        shared: The values that a vmap does not map. The program goes on with those as they were.
        moving: The values and other operands that are differentiated.
        order: How often it has been differentiated.
    """

    site: Any = dataclasses.field(repr=False)
    note: Any = dataclasses.field(repr=False)
    values: int
    others: int
    batch: tuple[int, ...] = ()
    shared: frozenset[int] = frozenset()
    moving: frozenset[int] = frozenset()
    order: int = 0

    @property
    def operands(self) -> int:
        return self.values + self.others


class Linear(NamedTuple):
    """The derivative of a pause. Its operands are the ticket, and a tangent for each of `indices`.

    Attributes:
        batch: As for a pause. It has more axes if a vmap maps the tangents alone.
    """

    pause: Pause
    indices: tuple[int, ...]
    batch: tuple[int, ...]
    is_transposed: bool = False


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    return primitive


def _pause_types(*avals: Any, pause: Pause, axes: Any) -> list[Any]:
    return [jax.typeof(no_ticket(pause)), *avals[: pause.values]]


def _refuse_flag(eqn: core.JaxprEqn, flag: str) -> None:
    raise coming_flags.refusal("jhooks.eager", flag)


pause_p = OncePerCall("jhooks_pause", _pause_types, lambda **params: _pause_effect, _refuse_flag)
linear_p = _primitive("jhooks_pause_linear")
parameters_p = _primitive("jhooks_parameters")  # Says which arrays a site's module holds.


def pause(site: Any, note: Any, values: Sequence[Any], others: Sequence[Any] = ()) -> list[Any]:
    """Returns a ticket, and then `values` as Python will have left them."""
    params = Pause(site, note, len(values), len(others))
    return pause_p.stage(*values, *others, pause=params)


def note_parameters(module: Any, arrays: Sequence[Any]) -> None:
    if arrays:
        parameters_p.bind(*arrays, module=module, is_moving=False)


def site_of(eqn: core.JaxprEqn) -> Any:
    """The site of a pause or of its derivative. None for any other equation."""
    if eqn.primitive is pause_p:
        return eqn.params["pause"].site
    if eqn.primitive is linear_p:
        return eqn.params["linear"].pause.site
    return None


def has_no_other_effect(eqn: core.JaxprEqn) -> bool:
    return eqn.effects <= {_pause_effect}


def passing(eqn: core.JaxprEqn, operands: Sequence[Any], ticket: Any) -> list[Any]:
    """The results of a stop at which nothing happens."""
    if eqn.primitive is pause_p:
        return [ticket, *operands[: eqn.params["pause"].values]]
    return list(operands[1:])


def no_ticket(pause: Pause) -> np.ndarray:
    return np.broadcast_to(NO_TICKET, pause.batch)


# A pause


def _skip(*args: Any, pause: Pause, axes: Any) -> list[Any]:
    return [no_ticket(pause), *args[: pause.values]]


def _nonzero(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))


def _through_linear(ticket: Any, tangents: Sequence[Any], linear: Linear) -> list[Any]:
    """`tangents`, of which those at `linear.indices` go through it."""
    results = list(tangents)
    if linear.indices:
        outs = linear_p.bind(ticket, *(tangents[i] for i in linear.indices), linear=linear)
        for i, out in zip(linear.indices, outs, strict=True):
            results[i] = out
    return results


def _pause_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, pause: Pause, axes: Any) -> Any:
    moving = pause.moving.union(_nonzero(tangents))
    pause = dataclasses.replace(pause, moving=moving, order=pause.order + 1)
    ticket, *values = pause_p.bind(*primals, pause=pause, axes=axes)
    tangents = tangents[: pause.values]
    tangents = _through_linear(ticket, tangents, Linear(pause, _nonzero(tangents), pause.batch))
    return [ticket, *values], [ad.Zero(jax.typeof(ticket).to_tangent_aval()), *tangents]


def _pause_transpose(cotangents: Sequence[Any], *args: Any, pause: Pause, axes: Any) -> Any:
    """`linear_transpose` has no forward values, so there is nothing to stop for."""
    pause.site.is_out_of_reach = "in jax.linear_transpose, which computes no forward values"
    grads = itertools.chain(cotangents[1:], itertools.repeat(None))
    return [g if ad.is_undefined_primal(x) else None for x, g in zip(args, grads, strict=False)]


def _at_front(axis: Any, args: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
    pairs = zip(args, dims, strict=True)
    return [batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs]


def _pause_batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, pause: Pause, axes: Any
) -> Any:
    count = pause.operands
    if all(dim is None for dim in dims[:count]):
        outs = pause_p.bind(*args, pause=pause, axes=axes)
        return outs, [None] * len(outs)
    # An integer that the examples share may be a loop's bound or an index, and must stay shared.
    shared = [i for i in range(pause.values) if dims[i] is None and not trees.is_float(args[i])]
    pause = dataclasses.replace(
        pause, batch=(axis.size, *pause.batch), shared=pause.shared.union(shared)
    )
    operands = _at_front(axis, args[:count], dims[:count])
    ticket, *values = pause_p.bind(*operands, *args[count:], pause=pause, axes=axes)
    value_dims: list[int | None] = [0] * len(values)
    for i in shared:
        values[i] = args[i]
        value_dims[i] = None
    return [ticket, *values], [0, *value_dims]


@pause_p.def_impl
def _pause_while_tracing(*args: Any, pause: Pause, axes: Any) -> list[Any]:
    pause.site.is_out_of_reach = "while tracing, as under jax.ensure_compile_time_eval"
    return _skip(*args, pause=pause, axes=axes)


# Its derivative


@linear_p.def_effectful_abstract_eval
def _linear_type(ticket: Any, *avals: Any, linear: Linear) -> Any:
    # A backward stop may pass a gradient to another, so it runs even if its results are unused.
    return list(avals), {_pause_effect} if linear.is_transposed else set()


def _linear_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, linear: Linear) -> Any:
    """This is right if nothing was edited. An edit is refused at a pause of the second order."""
    return linear_p.bind(*primals, linear=linear), list(tangents[1:])


def _linear_transpose(cotangents: Sequence[Any], ticket: Any, *args: Any, linear: Linear) -> Any:
    reached = _nonzero(cotangents)
    transposed = linear._replace(
        indices=tuple(linear.indices[i] for i in reached), is_transposed=not linear.is_transposed
    )
    grads: list[Any] = [None] * len(args)
    if reached:
        outs = linear_p.bind(ticket, *(cotangents[i] for i in reached), linear=transposed)
        for i, out in zip(reached, outs, strict=True):
            grads[i] = out if ad.is_undefined_primal(args[i]) else None
    return [None, *grads]


def _linear_batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, linear: Linear) -> Any:
    if all(dim is None for dim in dims):
        outs = linear_p.bind(*args, linear=linear)
        return outs, [None] * len(outs)
    linear = linear._replace(batch=(axis.size, *linear.batch))
    outs = linear_p.bind(*_at_front(axis, args, dims), linear=linear)
    return outs, [0] * len(outs)


def _parameters_jvp(primals: Sequence[Any], tangents: Any, *, module: Any, is_moving: bool) -> Any:
    return parameters_p.bind(*primals, module=module, is_moving=True), []


def _parameters_batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    # One member's array is not the array that was passed in, so it is made into another variable.
    own = [x if dim is None else x.copy() for x, dim in zip(args, dims, strict=True)]
    return parameters_p.bind(*own, **params), []


linear_p.def_impl(lambda ticket, *tangents, linear: list(tangents))
parameters_p.def_impl(lambda *args, **params: [])
parameters_p.def_effectful_abstract_eval(lambda *args, **params: ([], {_pause_effect}))
mlir.register_lowering(pause_p, mlir.lower_fun(_skip), cacheable=False)
mlir.register_lowering(linear_p, lambda ctx, ticket, *xs, linear: list(xs), cacheable=False)
mlir.register_lowering(parameters_p, lambda ctx, *args, **params: [], cacheable=False)
ad.primitive_jvps[pause_p] = _pause_jvp
ad.primitive_jvps[linear_p] = _linear_jvp
ad.primitive_jvps[parameters_p] = _parameters_jvp
ad.primitive_transposes[pause_p] = _pause_transpose
ad.primitive_transposes[linear_p] = _linear_transpose
ad.primitive_transposes[parameters_p] = lambda _, *args, **params: [None] * len(args)
batching.fancy_primitive_batchers[pause_p] = _pause_batch
batching.fancy_primitive_batchers[linear_p] = _linear_batch
batching.fancy_primitive_batchers[parameters_p] = _parameters_batch
