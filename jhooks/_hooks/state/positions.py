"""Tells a site which layer of a stack, and which member of an ensemble, it is in.

A state has an axis for each scan and vmap that gives the site other parameters each time. None of
those is known while the site is traced. So `locate` binds a placeholder on the parameters, which
state_passing.py replaces once the program is whole. Its result is an ordinary integer, which a
backward pass gets as a residual.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._core.sites.owners import UNKNOWN, Identity
from jhooks._jax.effects import coming_flags
from jhooks._jax.effects.axes import Axis, values_and_indices
from jhooks._jax.effects.effect_types import PendingEffect
from jhooks._jax.effects.once import OncePerCall
from jhooks._jax.errors import HookError

state_effect = PendingEffect()


@dataclasses.dataclass(eq=False)
class StatePlace:
    """One `locate`, in all the programs that JAX derives from it.

    Attributes:
        who: Names the hook and the path in messages.
        is_in_rule: Whether it was traced inside a function with a custom derivative, or its rule.
        is_cut_off: Whether the site has parameters, but was traced where those are out of reach.
        model: The one that the site lies in.
        leading: The size of each axis that the state has here, once the placeholder is replaced.
    """

    who: str
    is_in_rule: bool = False
    is_cut_off: bool = False
    model: Identity = UNKNOWN
    leading: tuple[int, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Position:
    """Where a call finds its state: an index into the flattened leading axes of `place`."""

    place: StatePlace = dataclasses.field(metadata={"static": True})
    index_in_state: Any


def state_primitive(name: str, types: Callable[..., list[Any]]) -> OncePerCall:
    """A primitive that has the state effect, no derivative, and a `place` among its parameters."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        outs = primitive.bind(*primals, **params)
        return outs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outs]

    def refuse_transposition(*args: Any, place: StatePlace, **params: Any) -> Any:
        raise HookError(
            f"{place.who} has state, which it cannot update inside jax.linear_transpose: that "
            "never computes the forward values. Use jax.vjp in its place."
        )

    def refuse_lowering(*args: Any, place: StatePlace, **params: Any) -> Any:
        raise refusal(place.who, "an operation that hides its effects, such as lax.composite")

    def refuse_flag(eqn: core.JaxprEqn, flag: str) -> None:
        raise coming_flags.refusal(eqn.params["place"].who, flag)

    primitive = OncePerCall(name, types, lambda **params: state_effect, refuse_flag)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = refuse_transposition
    mlir.register_lowering(primitive, refuse_lowering, cacheable=False)
    return primitive


def _vmap_sizes(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in reversed(axes) if axis.kind == "vmap")


def _locate_types(*args: Any, place: StatePlace, axes: Sequence[Axis]) -> list[Any]:
    return [jax.typeof(np.zeros(_vmap_sizes(axes), np.int32))]


# Operands: the parameters, then one index per loop. Parameters: the `place`; and `axes`, the loops
# around it and the vmaps that map a parameter, innermost first.
locate_p = state_primitive("jhooks_locate", _locate_types)


def locate(place: StatePlace, parameters: Sequence[Any]) -> Position:
    traced = [x for x in parameters if isinstance(x, jax.core.Tracer)]
    (index,) = locate_p.stage(*traced, place=place)
    return Position(place, index)


def flat_index(axes: Sequence[tuple[int, Any]]) -> jax.Array:
    """The result of `locate`, given the size and the index of each leading axis, outermost first.

    The index of a vmap is None, and the result has an axis for it.
    """
    flat = jnp.int32(0)
    for size, index in axes:
        if index is None:
            flat = flat[..., None] * size + jnp.arange(size, dtype=jnp.int32)
        else:
            flat = flat * size + index
    return flat


@locate_p.def_impl
def _locate_eagerly(*args: Any, place: StatePlace, axes: Sequence[Axis]) -> list[Any]:
    place.leading = _vmap_sizes(axes)
    return [np.arange(math.prod(place.leading), dtype=np.int32).reshape(place.leading)]


def _locate_batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, place: StatePlace, axes: Sequence[Axis]
) -> Any:
    parameter_dims, _ = values_and_indices(dims, axes)
    if all(dim is None for dim in parameter_dims):
        return locate_p.bind(*args, place=place, axes=axes), [None]
    return locate_p.bind(*args, place=place, axes=(*axes, Axis("vmap", axis.size))), [0]


def refusal(who: str, where: str, fix: str = "Leave its modules out of `at`.") -> HookError:
    return HookError(f"{who} has state, which cannot be kept inside {where}. {fix}")


def differs_between_devices(who: str, axes: Collection[Any]) -> HookError:
    return HookError(
        f"{who} has state, which must be the same on every device of a shard_map or pmap, but its "
        f"new state may differ along {sorted(axes, key=str)}. Reduce over that, as by "
        "jax.lax.pmax or jax.lax.psum, in code that all the devices run."
    )


def two_layouts(who: str, how: str) -> HookError:
    return HookError(
        f"{who} has state, and is called {how}. A path has one state, with one set of axes for "
        "layers and members of an ensemble. Register a hook for each way of calling the model, and "
        "disable the one that is not in use."
    )


batching.fancy_primitive_batchers[locate_p] = _locate_batch
