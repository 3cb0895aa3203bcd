"""The flag of one crossing, and the circumstances in which it was first set."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jhooks._core import Key
from jhooks._tools.steps.gauges import Gauge, Origin


def is_bad(x: Any, inf: bool) -> jax.Array:
    """Whether the floats `x` have a NaN or, with `inf`, an Inf."""
    if not inf:
        return jnp.isnan(x).any()
    if x.dtype.itemsize == 1:  # One such type has no zero.
        x = x.astype(jnp.float32)
    # `x - x` is NaN just where `x` is not finite. A CPU sums floats twice as fast as it reduces
    # flags, and unlike the sum of `x` itself, this one cannot overflow.
    return jnp.isnan(jnp.subtract(x, x).sum())


class Checked(NamedTuple):
    """A call, a point, or a read of a parameter.

    Attributes:
        key: For a parameter, that of its module.
        cls: That of the module. It is None for a point.
        parameter: The parameter's own path.
    """

    key: Key
    cls: type | None
    is_point: bool = False
    is_outermost: bool = False
    parameter: str = ""


class FirstBad(NamedTuple):
    """Whether a crossing has had a bad value, and if so the circumstances of the first.

    Attributes:
        had_bad_argument: For an output, whether its call was given one.
        times: See `Gauge.measure`.
    """

    is_bad: Any
    had_bad_argument: Any
    step: Any
    times: Any


@dataclasses.dataclass(eq=False)
class FlagGauge(Gauge):
    """Takes a derivative, or two flags: that of an output, and that of its call's arguments."""

    origin: Origin
    site: Checked
    inf: bool
    is_exit: bool = True
    is_backward: bool = False
    is_gradient: bool = False
    is_tangent: bool = False

    @property
    def is_output(self) -> bool:
        return not (self.is_gradient or self.is_tangent)

    @property
    def has_entry(self) -> bool:
        return True

    def entry_types(self, loop_count: int) -> FirstBad:
        number = jax.ShapeDtypeStruct((), jnp.int32)
        return FirstBad(number, number, number, jax.ShapeDtypeStruct((loop_count,), jnp.int32))

    def measure(self, arrays: Sequence[Any], step: Any, times: Sequence[Any]) -> FirstBad:
        if self.is_output:
            flag, had_bad_argument = (flags.any() for flags in arrays)
        else:
            flag = is_bad(arrays[0], self.inf)
            had_bad_argument = jnp.bool(False)
        return FirstBad(flag, had_bad_argument, jnp.int32(step), jnp.array(times, jnp.int32))

    def merge(self, old: FirstBad, new: FirstBad) -> FirstBad:
        """The earlier that is bad. Another device may have had its first at any time."""
        is_earlier = new.had_bad_argument > old.had_bad_argument
        for loop in reversed(range(old.times.shape[-1])):
            ours = new.times[..., loop]
            theirs = old.times[..., loop]
            is_earlier = jnp.where(ours == theirs, is_earlier, ours < theirs)
        takes_new = (new.is_bad > 0) & ((old.is_bad == 0) | is_earlier)
        return FirstBad(
            is_bad=jnp.maximum(old.is_bad, new.is_bad),
            had_bad_argument=jnp.where(takes_new, new.had_bad_argument, old.had_bad_argument),
            step=jnp.where(takes_new, new.step, old.step),
            times=jnp.where(takes_new[..., None], new.times, old.times),
        )
