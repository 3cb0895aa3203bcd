"""Identity functions that run a rule on the gradient passing back through them."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax import compat
from jhooks._jax.closures import Grads

# tie(x, *others) is x, batched whenever any of the others is. With gate=True it is also
# differentiated only when the first of the others is.
_tie_p = core.Primitive("jhooks_tie")
_tie_p.def_impl(lambda x, *others, gate: x)
_tie_p.def_abstract_eval(lambda x, *others, gate: x)
mlir.register_lowering(_tie_p, lambda ctx, x, *others, gate: [x])


def _tie_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, gate: bool) -> tuple[Any, Any]:
    out = _tie_p.bind(*primals, gate=gate)
    if isinstance(tangents[0], ad.Zero) or (gate and isinstance(tangents[1], ad.Zero)):
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, tangents[0]


def _tie_batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, gate: bool) -> Any:
    x, dim = args[0], dims[0]
    if dim is None and any(d is not None for d in dims):
        x, dim = batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis), 0
    return _tie_p.bind(x, *args[1:], gate=gate), dim


ad.primitive_jvps[_tie_p] = _tie_jvp
batching.fancy_primitive_batchers[_tie_p] = _tie_batch


def spread(xs: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Makes each of `xs` vary over every vmap and shard_map axis that any value here does.

    Otherwise JAX sums the gradient of a shared input before a rule can see it.
    """
    tracers = [y for y in (*xs, *others) if isinstance(y, jax.core.Tracer)]
    if len({id(x) for x in (*xs, *tracers)}) < 2:
        return list(xs)
    axes = frozenset().union(*map(compat.varying_axes, tracers))
    return [_tie_p.bind(compat.vary(x, axes), *tracers, gate=False) for x in xs]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    flags: tuple[bool, ...]


# (residuals, which values are differentiated, their gradients) -> new gradients
Rule = Callable[[Any, Sequence[bool], Grads], Grads]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(rule: Rule, xs: list[Any], residuals: Any) -> list[Any]:
    return xs


def _tap_forward(rule: Rule, xs: list[Any], residuals: Any) -> tuple[list[Any], Any]:
    perturbed = _Perturbed(tuple(x.perturbed for x in xs))
    xs, residuals = custom_vjp_primal_tree_values((xs, residuals))
    return _tap(rule, xs, residuals), (perturbed, residuals)  # Again, for an outer gradient.


def _tap_backward(rule: Rule, saved: Any, cotangents: list[Any]) -> tuple[Grads, None]:
    perturbed, residuals = saved
    grads = [
        None if isinstance(g, SymbolicZero) or not p else jnp.asarray(g)
        for g, p in zip(cotangents, perturbed.flags, strict=True)
    ]
    return rule(residuals, perturbed.flags, grads), None


_tap.defvjp(_tap_forward, _tap_backward, symbolic_zeros=True)


def _gated(tapped: Sequence[Any], originals: Sequence[Any]) -> list[Any]:
    """Undoes `custom_vjp`'s habit of differentiating all outputs when any input is."""
    return [_tie_p.bind(y, x, gate=True) for y, x in zip(tapped, originals, strict=True)]


def keep_constants(originals: Sequence[Any], tapped: Sequence[Any]) -> list[Any]:
    """Drops the taps on concrete values. They have no gradient, and code may branch on them."""
    pairs = zip(originals, tapped, strict=True)
    return [y if isinstance(x, jax.core.Tracer) else x for x, y in pairs]


def tap(xs: Sequence[Any], rule: Callable[[Any, Grads], Grads], residuals: list[Any]) -> list[Any]:
    """Returns `xs`. When a gradient reaches them, `rule(residuals, grads)` replaces it."""

    def when_reached(residuals: Any, perturbed: Sequence[bool], grads: Grads) -> Grads:
        return grads if all(g is None for g in grads) else rule(residuals, grads)

    tapped = _tap(when_reached, list(xs), residuals)
    return _gated(tapped, xs) if len(jax.tree.leaves((xs, residuals))) > 1 else tapped


class CallRules(Protocol):
    def on_outputs(self, residuals: Any, perturbed: Sequence[bool], grads: Grads) -> Grads: ...

    def on_inputs(
        self, residuals: Any, perturbed: Sequence[bool], grads: Grads, grad_output: Grads
    ) -> Grads: ...


class CallTaps:
    """A pair of taps around a call, so that one rule sees the gradients at both of its ends.

    A scalar token runs from the input tap to the output tap. It orders the two, and tells the
    output tap whether the inputs are differentiated. The gradient itself is handed over in
    Python: a token of its shape would be summed over the batch under `grad(vmap(...))`.
    """

    def __init__(self) -> None:
        self._handover = threading.local()
        self._token: Any = None
        self._inputs = 0

    def inputs(self, xs: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """Taps the inputs. `others` is whatever else the call computes with."""
        handover = self._handover
        self._token, self._inputs = np.zeros((), np.float32), len(xs)
        if not xs:
            return []

        def rule(_: Any, perturbed: Sequence[bool], grads: Grads) -> Grads:
            grads = grads[:-1]
            finish = vars(handover).pop("finish", None)
            if finish and any(g is not None for g in grads):
                grads = finish(perturbed[:-1], grads)
            return [*grads, None]

        xs = spread(xs, others)
        *tapped, self._token = _tap(rule, [*xs, self._token], [])
        return tapped if len(xs) == 1 else _gated(tapped, xs)

    def outputs(self, ys: Sequence[Any], rules: CallRules, residuals: Any) -> list[Any]:
        handover, inputs = self._handover, self._inputs
        if not ys:
            return []

        def rule(residuals: Any, perturbed: Sequence[bool], grads: Grads) -> Grads:
            grads = grads[:-1]
            handover.finish = None
            if all(g is None for g in grads):
                return [*grads, None]
            grads = rules.on_outputs(residuals, perturbed[:-1], grads)
            finish = functools.partial(rules.on_inputs, residuals, grad_output=grads)
            if not perturbed[-1]:  # A first layer: the input tap will never run.
                finish([False] * inputs, [None] * inputs)
                return [*grads, None]
            handover.finish = finish
            return [*grads, np.zeros((), np.float32)]

        *tapped, _ = _tap(rule, [*ys, self._token], residuals)
        return _gated(tapped, ys)
