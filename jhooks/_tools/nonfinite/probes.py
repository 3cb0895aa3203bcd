"""An identity that shows each derivative passing through it, of any order and in either mode.

A tap would not do. It shows a gradient, but neither a tangent nor the gradient of a gradient. An
identity is linear, so its derivative and its transpose are probes again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """The one parameter of the primitive.

    Attributes:
        show: Called with each derivative, its probe, and whether it is a tangent.
        is_exit: Whether the values that pass it leave the module. Transposing turns them round.
        is_backward: Whether it lies in a backward pass, or in a derivative of one.
        tool_of_parameter: If it is on the read of a parameter, the tool that has put it there.
    """

    show: Callable[[jax.Array, "Probe", bool], None] = dataclasses.field(repr=False)
    is_exit: bool
    is_backward: bool = False
    tool_of_parameter: object = dataclasses.field(default=None, repr=False)

    def __call__(self, x: Any) -> Any:
        """Returns `x`. Being callable also makes JAX's caches hold a parameter weakly."""
        # Newer JAX lowers an unreduced array only through operations that know of such arrays.
        if not isinstance(x, jax.core.Tracer) or jax.typeof(x).sharding.spec.unreduced:
            return x
        return probe_p.bind(x, probe=self)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, probe: Probe) -> tuple[Any, Any]:
    (x,) = primals
    (tangent,) = tangents
    if isinstance(tangent, ad.Zero):
        return probe(x), tangent
    probe.show(tangent, probe, True)
    return probe(x), probe(tangent)


def _transpose(gradient: Any, x: Any, *, probe: Probe) -> list[Any]:
    if isinstance(gradient, ad.Zero):
        return [gradient]
    turned = dataclasses.replace(probe, is_exit=not probe.is_exit, is_backward=True)
    probe.show(gradient, turned, False)
    return [turned(gradient)]


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, probe: Probe) -> tuple[Any, Any]:
    return probe(args[0]), dims[0]


probe_p = core.Primitive("jhooks_probe")
probe_p.def_impl(lambda x, probe: x)
probe_p.def_abstract_eval(lambda aval, probe: aval)
mlir.register_lowering(probe_p, lambda _, x, probe: [x], cacheable=False)
ad.primitive_jvps[probe_p] = _jvp
ad.primitive_transposes[probe_p] = _transpose
batching.fancy_primitive_batchers[probe_p] = _batch
