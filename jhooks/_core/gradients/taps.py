"""Taps: identities that run a rule on the gradient passing back through them.

A rule that may edit the gradient runs as the backward rule of a `jax.custom_vjp`. A primitive
stands in for that call until JAX begins a reverse pass, because a `custom_vjp` alone cannot:

- run again in an outer backward pass, and yet allow `jvp(grad(f))`;
- leave undifferentiated values so, rather than count all of them as differentiated if one is;
- let forward mode pass a rule that only observes, and name the hook when it must refuse;
- keep a second gradient in one piece under remat.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jhooks._jax import HookError, compat, trees
from jhooks._jax.effects import coming_flags
from jhooks._jax.trees import Grads

_NO_TOKEN = np.zeros((), np.float32)


class _VmapAroundTap(NamedTuple):
    """A vmap around a tap, and the axis that it maps in the values and in each residual."""

    axis: Any
    values: int | None
    residuals: list[int | None]


class Arrival(NamedTuple):
    """What a backward pass brings to a tap."""

    grads: Grads
    perturbed: Sequence[bool]  # Which values are differentiated.
    linked_tap_runs: bool  # Whether the tap that gave the token is differentiated too.
    residuals: list[Any]
    vmaps: tuple[_VmapAroundTap, ...]  # Innermost first.

    @property
    def is_reached(self) -> bool:
        return any(grad is not None for grad in self.grads)

    def is_summed(self, since: "Arrival") -> bool:
        """Whether the gradient has been summed over a vmap that still mapped it at another tap."""
        pairs = zip(self.vmaps, since.vmaps, strict=True)
        return any(own.values is None and its.values is not None for own, its in pairs)

    def apply(self, rule: Callable[..., Grads], earlier: "Arrival | None" = None) -> Grads:
        """Calls `rule(residuals, grads)` on each example of the vmaps around the tap.

        Given what an `earlier` tap had, it calls `rule(its residuals, grads, its grads)`. The
        results for a value that the examples share are summed.
        """
        source = earlier or self
        earlier_grads = [earlier.grads] if earlier else []
        for own, its in zip(self.vmaps, source.vmaps, strict=True):
            rule = jax.vmap(
                rule,
                in_axes=(its.residuals, own.values, *[its.values] * len(earlier_grads)),
                out_axes=own.values,
                axis_size=own.axis.size,
                axis_name=own.axis.name,
                spmd_axis_name=own.axis.spmd_name,
                sum_match=True,
            )
        return rule(source.residuals, self.grads, *earlier_grads)


@dataclasses.dataclass(frozen=True, eq=False)
class _Tap:
    """The one parameter of each primitive here.

    The operands are a token, the values, the residuals and any others. The results are the token
    and the values.
    """

    rule: Callable[[Arrival], Grads] = dataclasses.field(repr=False)
    values: int
    residuals: int = 0
    editing_hook: str | None = None  # Names a hook that may change the gradient, if there is one.
    is_strict: bool = True  # Whether forward mode, which would bypass that hook, is refused.
    is_again: bool = False  # Whether the tap has been differentiated once already.
    vmaps: tuple[_VmapAroundTap, ...] = ()
    perturbed: tuple[bool, ...] = ()  # On tangents: which of the tapped values they belong to.
    copies: int = 1  # How often the values are returned; see `_split_for_remat`.
    # The flags of the experimental operations around it. All versions of one tap share this set.
    flags: set[str] = dataclasses.field(default_factory=set, repr=False)

    def split(self, args: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        """The token, values and residuals among the operands."""
        end = 1 + self.values
        return args[0], list(args[1:end]), list(args[end : end + self.residuals])

    def __call__(self, *args: Any) -> list[Any]:
        """The results. Being callable also makes JAX's caches hold a parameter weakly."""
        values = list(args[1 : 1 + self.values])
        return [args[0], *values * self.copies]

    def backward(
        self, cotangents: Sequence[Any], linked_tap_runs: bool, residuals: list[Any]
    ) -> Grads:
        """Runs the rule. The cotangents, like the results, are those of the perturbed values."""
        if self.editing_hook and self.is_again and coming_flags.REMAT in self.flags:
            # The new implementation of remat does not call `_split_for_remat`.
            raise HookError(
                f"{self.editing_hook} would miss part of a second gradient inside jax.checkpoint "
                "under the experimental jax_remat3. Turn that flag off."
            )
        given = map(_array_or_none, cotangents)
        grads = [next(given) if is_perturbed else None for is_perturbed in self.perturbed]
        grads = self.rule(Arrival(grads, self.perturbed, linked_tap_runs, residuals, self.vmaps))
        return list(itertools.compress(grads, self.perturbed))


def _array_or_none(cotangent: Any) -> jax.Array | None:
    if isinstance(cotangent, ad.Zero | SymbolicZero):
        return None
    return jnp.asarray(cotangent)


def tap(
    xs: Sequence[Any],
    rule: Callable[[Arrival], Grads],
    others: Sequence[Any],
    residuals: Sequence[Any] = (),
    editing_hook: str | None = None,
    token: Any = _NO_TOKEN,
    is_strict: bool = True,
) -> tuple[list[Any], Any]:
    """Returns `xs`, whose gradients `rule` replaces, and a token that links a later tap to this.

    JAX sums the gradient of a value that the examples of a vmap share, before a rule could see
    it. So `xs` are batched whenever any of them, or of `others`, is.
    """
    if not xs:
        return [], token
    _define_linearization()
    coming_flags.guard()
    params = _Tap(rule, len(xs), len(residuals), editing_hook, is_strict)
    token, *tapped = _tap_p.bind(token, *xs, *residuals, *_traced(others), tap=params)
    return tapped, token


def spread(xs: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Does for the devices of a `shard_map` what `tap` does for the examples of a vmap."""
    axes = map(trees.varying_axes, _traced([*xs, *others]))
    return trees.vary(xs, frozenset().union(*axes))


def _traced(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if isinstance(x, jax.core.Tracer) and trees.is_array(x)]


# The custom_vjp


def _identity(tap: _Tap, linked_tap_runs: bool, residuals: Any, token: Any, values: Any) -> Any:
    return token, values


def _save_residuals(
    tap: _Tap, linked_tap_runs: bool, residuals: Any, token: Any, values: Any
) -> Any:
    # With `symbolic_zeros`, which tells a missing gradient from zeros, each argument comes wrapped.
    return (token.value, [x.value for x in values]), [x.value for x in residuals]


def _run_rule(tap: _Tap, linked_tap_runs: bool, residuals: Any, cotangents: Any) -> Any:
    _, of_values = cotangents
    return None, None, tap.backward(of_values, linked_tap_runs, residuals)


# A custom_vjp looks up these signatures at every call, which is slow unless they are stored.
for _function in (_identity, _save_residuals, _run_rule):
    vars(_function)["__signature__"] = inspect.signature(_function)

_edit_gradient = jax.custom_vjp(_identity, nondiff_argnums=(0, 1))
_edit_gradient.defvjp(_save_residuals, _run_rule, symbolic_zeros=True)


def _through_custom_vjp(*args: Any, tap: _Tap, linked_tap_runs: bool) -> list[Any]:
    """Takes tangents through the `custom_vjp`, so that transposing them runs its backward rule."""
    token, tangents, residuals = tap.split(args)
    edit = functools.partial(_edit_gradient, tap, linked_tap_runs, residuals)
    # The derivative of an identity is the same everywhere, so the tangents can be the primals too.
    _, (token, tangents) = jax.jvp(edit, (token, tangents), (token, tangents))
    return [token, *tangents]


# The primitives


def forward_mode_refusal(who: str) -> str:
    return (
        f"{who} may change a gradient, which forward-mode differentiation (jvp, jacfwd) cannot "
        "apply. Use reverse mode, or pass host=True if the hook only observes."
    )


def is_identity(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is a tap that does nothing once no transform is left."""
    if eqn.primitive is _tangent_p:
        return not eqn.params["tap"].is_strict
    return eqn.primitive in (_tap_p, _rejoin_p)


def _evaluate(*args: Any, tap: _Tap) -> list[Any]:
    is_forward_mode = bool(tap.perturbed)  # These are tangents, and they were not transposed.
    if is_forward_mode and tap.editing_hook and tap.is_strict:
        raise TypeError(forward_mode_refusal(tap.editing_hook))
    return tap(*args)


def _batch(primitive: core.Primitive, axis: Any, args: Any, dims: Any, *, tap: _Tap) -> Any:
    token, values, _ = tap.split(args)
    token_dim, value_dims, residual_dims = tap.split(dims)
    dim = None
    if any(d is not None for d in dims):
        dim = 0
        values = [
            batching.bdim_at_front(x, d, axis.size, axis.explicit_mesh_axis)
            for x, d in zip(values, value_dims, strict=True)
        ]
    tap = dataclasses.replace(tap, vmaps=(*tap.vmaps, _VmapAroundTap(axis, dim, residual_dims)))
    outs = primitive.bind(token, *values, *args[1 + tap.values :], tap=tap)
    return outs, [token_dim] + [dim] * (len(outs) - 1)


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(lambda *avals, tap: tap(*avals))
    mlir.register_lowering(primitive, lambda _, *xs, tap: _evaluate(*xs, tap=tap), cacheable=False)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


_tap_p = _primitive("jhooks_tap")
_tangent_p = _primitive("jhooks_tap_tangent")  # A tap on tangents, in either mode.
_rejoin_p = _primitive("jhooks_tap_rejoin")  # A tap in remat's recomputation.


def _tap_again(primals: Sequence[Any], tap: _Tap) -> list[Any]:
    """Taps the primals for an outer backward pass. Outer forward mode goes straight through."""
    return _tap_p.bind(*primals, tap=dataclasses.replace(tap, is_strict=False, is_again=True))


def _tap_tangents(
    tap: _Tap, is_reverse_mode: bool, residuals: Sequence[Any], *tangents: Any
) -> list[Any]:
    token, values, _ = tap.split(tangents)
    perturbed = tuple(not isinstance(t, ad.Zero) for t in values)
    if not any(perturbed):
        return tap(token, *values)
    linked_tap_runs = not isinstance(token, ad.Zero)
    operands = (
        token if linked_tap_runs else _NO_TOKEN,
        *itertools.compress(values, perturbed),
        *residuals,
    )
    linear = dataclasses.replace(tap, values=sum(perturbed), perturbed=perturbed, copies=1)
    if is_reverse_mode and tap.editing_hook:
        token, *tapped = _through_custom_vjp(*operands, tap=linear, linked_tap_runs=linked_tap_runs)
    else:
        token, *tapped = _tangent_p.bind(*operands, tap=linear)
    values = [tapped.pop(0) if p else t for t, p in zip(values, perturbed, strict=True)]
    return tap(token, *values)


def _tap_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    _, _, residuals = tap.split(primals)
    return _tap_again(primals, tap), _tap_tangents(tap, False, residuals, *tangents)


def _tangent_partial_eval(trace: Any, *args: Any, tap: _Tap) -> list[Any]:
    """A JVP rule cannot tell the two modes apart. Tangents that are unknown mean reverse mode."""
    token, values, residuals = tap.split(args)
    is_reverse_mode = not any(x.is_known() for x in values) and all(x.is_known() for x in residuals)
    # In `linearize(grad(f))` they are unknown too, and then run forward through the outer tap.
    if not (is_reverse_mode and tap.editing_hook) or tap.is_again:
        return trace.default_process_primitive(_tangent_p, args, {"tap": tap})
    with core.set_current_trace(trace):
        return _through_custom_vjp(*args, tap=tap, linked_tap_runs=not token.is_known())


def _tap_linearize(is_vjp: bool, is_moving: Sequence[bool], *primals: Any, tap: _Tap) -> Any:
    """What JAX would derive from the two rules above. `jax.linearize` may yet run forward."""
    token_moves, values_move, _ = tap.split(is_moving)
    outputs_move = tap(token_moves or any(values_move), *values_move)
    _, _, residuals = tap.split(primals)
    on_tangents = functools.partial(_tap_tangents, tap, is_vjp)
    return _tap_again(primals, tap), outputs_move, residuals, on_tangents


@functools.cache
def _define_linearization() -> None:
    compat.define_linearization(_tap_p, _tap_linearize)


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    return _tangent_p.bind(*primals, tap=tap), tap(*tangents)


def _tangent_transpose(cotangents: Sequence[Any], *args: Any, tap: _Tap) -> Grads:
    token, values, residuals = tap.split(args)
    grads = tap.backward(cotangents[1:], ad.is_undefined_primal(token), residuals)
    grads = [g if ad.is_undefined_primal(x) else None for x, g in zip(values, grads, strict=True)]
    return [None, *grads, *[None] * len(residuals)]


def _tap_transpose(cotangents: Sequence[Any], *args: Any, tap: _Tap) -> Grads:
    """A tap on a linear function that is transposed as it is. That is a backward pass too."""
    token, values, residuals = tap.split(args)
    if any(map(ad.is_undefined_primal, residuals)):
        raise HookError(
            f"{tap.editing_hook} reads variables that are being transposed. Use jax.vjp."
        )
    linear = dataclasses.replace(tap, perturbed=(True,) * len(values))
    grads = _tangent_transpose(cotangents, token, *values, *residuals, tap=linear)
    return grads + [None] * (len(args) - len(grads))


def _split_for_remat(policy: Any, unknown: Any, recomputed: Any, eqn: core.JaxprEqn) -> Any:
    """Divides a tap between the forward pass and its recomputation.

    With a tap in each, a second backward pass would send part of the gradient through one and
    part through the other. So the forward tap returns its values twice, and the recomputed values
    take their tangents from the second copy, the links. Nothing reads the links, so XLA drops them
    if both passes are in one program. Otherwise they are kept: JAX caches this split, and may use
    it again under a second `grad`.
    """
    tap = eqn.params["tap"]
    count = len(eqn.outvars)
    saved = [v for v, is_there in zip(eqn.invars, recomputed, strict=True) if not is_there]
    if any(unknown):
        return None, eqn, [True] * count, [True] * count, saved
    inputs = eqn.invars[: 1 + tap.values]
    outputs = eqn.outvars[: 1 + tap.values]
    # Under nested remat, an earlier split has made the links already. JAX may have dropped them.
    links = eqn.outvars[len(outputs) :] or [core.DropVar(v.aval) for v in outputs[1:]]
    links = [core.Var(v.aval) if isinstance(v, core.DropVar) else v for v in links]
    forward = eqn.replace(
        outvars=outputs + links, params={"tap": dataclasses.replace(tap, copies=2)}
    )
    rejoin = eqn.replace(
        invars=inputs + links,
        outvars=outputs + [core.DropVar(v.aval) for v in links],
        primitive=_rejoin_p,
        params={"tap": _Tap(tap.rule, 2 * tap.values)},
    )
    is_recomputed = [i < len(outputs) for i in range(count)]
    residuals = [v for v in saved if v in inputs] + links
    return forward, rejoin, [False] * count, is_recomputed, residuals


def _rejoin_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    links = list(tangents[1 + tap.values // 2 :])
    return _rejoin_p.bind(*primals, tap=tap), [tangents[0], *links, *links]


ad.primitive_jvps[_tap_p] = _tap_jvp
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_jvps[_rejoin_p] = _rejoin_jvp
ad.primitive_transposes[_tap_p] = _tap_transpose
ad.primitive_transposes[_tangent_p] = _tangent_transpose
partial_eval.custom_partial_eval_rules[_tangent_p] = _tangent_partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[_tap_p] = _split_for_remat
coming_flags.checks[_tap_p] = lambda eqn, flag: eqn.params["tap"].flags.add(flag)
