"""Identities that run a rule on the gradient passing back through them.

A tap does what an identity `custom_vjp` would, but is a primitive of its own. A `custom_vjp`
must choose between running its rule in an outer backward pass and allowing `jvp(grad(f))`, it
counts every output as differentiated if any input is, and it cannot tell remat what to keep.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jhooks._jax import compat, trees
from jhooks._jax.errors import HookError, warn
from jhooks._jax.trees import Grads

_NO_TOKEN = np.zeros((), np.float32)


class _Vmap(NamedTuple):
    """A vmap around a tap, and the axis that it maps in the values and in each residual."""

    axis: Any
    values: int | None
    residuals: list[int | None]


class Arrival(NamedTuple):
    """What a backward pass brings to a tap."""

    grads: Grads
    perturbed: Sequence[bool]  # Which values are differentiated.
    has_next: bool  # Whether the tap that gave the token is differentiated, and so has yet to run.
    residuals: list[Any]
    vmaps: tuple[_Vmap, ...]  # Innermost first.

    @property
    def is_reached(self) -> bool:
        return any(g is not None for g in self.grads)

    def is_summed(self, since: "Arrival") -> bool:
        """Whether the gradient has been summed over a vmap that still mapped it at another tap."""
        pairs = zip(self.vmaps, since.vmaps, strict=True)
        return any(own.values is None and its.values is not None for own, its in pairs)

    def apply(self, rule: Callable[..., Grads], earlier: "Arrival | None" = None) -> Grads:
        """Calls `rule(residuals, grads)` on each example, or with what an `earlier` tap had,
        `rule(its residuals, grads, its grads)`. The results for a shared value are summed."""
        source, extra = earlier or self, [earlier.grads] if earlier else []
        for (axis, dim, _), its in zip(self.vmaps, source.vmaps, strict=True):
            in_axes = its.residuals, dim, *[its.values] * len(extra)
            names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
            rule = jax.vmap(rule, in_axes, dim, axis_size=axis.size, sum_match=True, **names)
        return rule(source.residuals, self.grads, *extra)


@dataclasses.dataclass(frozen=True, eq=False)
class _Tap:
    """The parameter of each primitive here. The operands are a token, the values, the residuals
    and any others; the results are the token and the values."""

    rule: Callable[[Arrival], Grads] = dataclasses.field(repr=False)
    values: int
    residuals: int = 0
    editor: str | None = None  # A hook that can change the gradient.
    is_strict: bool = True  # Whether forward mode, which would bypass that hook, is refused.
    is_again: bool = False  # Whether it has been differentiated once already.
    vmaps: tuple[_Vmap, ...] = ()
    perturbed: tuple[bool, ...] = ()  # On tangents: which of the tapped values they belong to.
    copies: int = 1  # How often the values are returned; see `_split_for_remat`.

    def split(self, args: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        end = 1 + self.values
        return args[0], list(args[1:end]), list(args[end : end + self.residuals])

    def __call__(self, *args: Any) -> list[Any]:
        """The results. Being callable also makes JAX's caches hold a parameter weakly."""
        return [args[0], *list(args[1 : 1 + self.values]) * self.copies]


def tap(
    xs: Sequence[Any],
    rule: Callable[[Arrival], Grads],
    others: Sequence[Any],
    residuals: Sequence[Any] = (),
    editor: str | None = None,
    token: Any = _NO_TOKEN,
    is_strict: bool = True,
) -> tuple[list[Any], Any]:
    """Returns `xs`, whose gradients `rule` replaces, and a token that links a later tap to this.

    JAX sums the gradient of a value that the examples of a vmap share, before a rule could see
    it. So `xs` are batched whenever any of them, or of `others`, is.
    """
    if not xs:
        return [], token
    compat.define_linearization(_tap_p, _tap_linearize)
    params = _Tap(rule, len(xs), len(residuals), editor, is_strict)
    token, *tapped = _tap_p.bind(token, *xs, *residuals, *_traced(others), tap=params)
    return tapped, token


def _traced(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if isinstance(x, jax.core.Tracer) and trees.is_array(x)]


def spread(xs: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Does for the devices of a `shard_map` what `tap` does for the examples of a vmap."""
    return trees.vary(xs, frozenset().union(*map(trees.varying_axes, _traced([*xs, *others]))))


def _evaluate(*args: Any, tap: _Tap) -> list[Any]:
    if tap.editor and tap.is_strict and tap.perturbed:  # Tangents, and not transposed.
        raise TypeError(
            f"{tap.editor} may change a gradient, which forward-mode differentiation (jvp, jacfwd) "
            "cannot apply. Use reverse mode, or pass host=True if the hook only observes."
        )
    return tap(*args)


def _batch(primitive: core.Primitive, axis: Any, args: Any, dims: Any, *, tap: _Tap) -> Any:
    token, values, _ = tap.split(args)
    _, value_dims, residual_dims = tap.split(dims)
    dim = None if all(d is None for d in dims) else 0
    if dim is not None:
        pairs = zip(values, value_dims, strict=True)
        values = [batching.bdim_at_front(*x, axis.size, axis.explicit_mesh_axis) for x in pairs]
    tap = dataclasses.replace(tap, vmaps=(*tap.vmaps, _Vmap(axis, dim, residual_dims)))
    outs = primitive.bind(token, *values, *args[1 + tap.values :], tap=tap)
    return outs, [dims[0]] + [dim] * (len(outs) - 1)


def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(lambda *avals, tap: tap(*avals))
    mlir.register_lowering(primitive, lambda _, *xs, tap: _evaluate(*xs, tap=tap), cacheable=False)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


_tap_p = _primitive("jhooks_tap")
_tangent_p = _primitive("jhooks_tap_tangent")  # Its transpose is the rule.
_rejoin_p = _primitive("jhooks_tap_rejoin")


def _again(primals: Sequence[Any], tap: _Tap) -> list[Any]:
    """Tapped for an outer backward pass. An outer forward one sees the hook's arithmetic."""
    return _tap_p.bind(*primals, tap=dataclasses.replace(tap, is_strict=False, is_again=True))


def _on_tangents(tap: _Tap, residuals: Sequence[Any], *tangents: Any) -> list[Any]:
    token, values, _ = tap.split(tangents)
    perturbed = tuple(not isinstance(t, ad.Zero) for t in values)
    if any(perturbed):
        token, *moving = _tangent_p.bind(
            _NO_TOKEN if isinstance(token, ad.Zero) else token,
            *(t for t in values if not isinstance(t, ad.Zero)),
            *residuals,
            tap=dataclasses.replace(tap, values=sum(perturbed), perturbed=perturbed, copies=1),
        )
        values = [moving.pop(0) if p else t for t, p in zip(values, perturbed, strict=True)]
    return tap(token, *values)


def _tap_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    return _again(primals, tap), _on_tangents(tap, tap.split(primals)[2], *tangents)


def _tap_linearize(is_moving: Sequence[bool], *primals: Any, tap: _Tap) -> Any:
    """What JAX would derive from the rule above, which takes it several times as long."""
    token, values, _ = tap.split(is_moving)
    moving = tap(token or any(values), *values)
    return _again(primals, tap), moving, tap.split(primals)[2], functools.partial(_on_tangents, tap)


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    return _tangent_p.bind(*primals, tap=tap), tap(*tangents)


def _transpose(cotangents: Sequence[Any], *args: Any, tap: _Tap) -> Grads:
    token, values, residuals = tap.split(args)
    if tap.editor and tap.is_again and compat.flag_that_hides_effects() == "jax_remat3":
        warn(  # That remat does not call `_split_for_remat`.
            f"{tap.editor} misses part of a second gradient inside jax.checkpoint under the "
            "experimental jax_remat3. Turn that flag off."
        )
    given = (None if isinstance(g, ad.Zero) else jnp.asarray(g) for g in cotangents[1:])
    grads = [next(given) if p else None for p in tap.perturbed]
    has_next = ad.is_undefined_primal(token)
    grads = tap.rule(Arrival(grads, tap.perturbed, has_next, residuals, tap.vmaps))
    pairs = zip(values, itertools.compress(grads, tap.perturbed), strict=True)
    grads = [g if ad.is_undefined_primal(x) else None for x, g in pairs]
    return [None, *grads, *[None] * len(residuals)]


def _tap_transpose(cotangents: Sequence[Any], *args: Any, tap: _Tap) -> Grads:
    """A tap on a linear function that is transposed as it is. That is a backward pass too."""
    token, values, residuals = tap.split(args)
    if any(map(ad.is_undefined_primal, residuals)):
        raise HookError(f"{tap.editor} reads variables that are being transposed. Use jax.vjp.")
    linear = dataclasses.replace(tap, perturbed=(True,) * len(values))
    grads = _transpose(cotangents, token, *values, *residuals, tap=linear)
    return grads + [None] * (len(args) - len(grads))


def _split_for_remat(policy: Any, unknown: Any, recomputed: Any, eqn: core.JaxprEqn) -> Any:
    """Divides a tap between the forward pass and its recomputation.

    With a tap in each, a second backward pass would send part of the gradient through one and
    part through the other. So the forward tap returns its values twice, and the recomputed values
    take their tangents from the second copy. Nothing reads that copy, so XLA drops it if both
    passes are in one program. Otherwise it is kept: a later `grad` may yet need it.
    """
    tap, count = eqn.params["tap"], len(eqn.outvars)
    saved = [v for v, is_there in zip(eqn.invars, recomputed, strict=True) if not is_there]
    if any(unknown):
        return None, eqn, [True] * count, [True] * count, saved
    ins, outs = eqn.invars[: 1 + tap.values], eqn.outvars[: 1 + tap.values]
    links = eqn.outvars[len(outs) :] or [core.Var(v.aval) for v in outs[1:]]
    forward = eqn.replace(outvars=outs + links, params={"tap": dataclasses.replace(tap, copies=2)})
    dropped, params = [core.DropVar(v.aval) for v in links], {"tap": _Tap(tap.rule, 2 * tap.values)}
    again = eqn.replace(ins + links, outs + dropped, _rejoin_p, params)
    is_recomputed = [i < len(outs) for i in range(count)]
    return forward, again, [False] * count, is_recomputed, [v for v in saved if v in ins] + links


def _rejoin_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tap: _Tap) -> Any:
    links = list(tangents[1 + tap.values // 2 :])
    return _rejoin_p.bind(*primals, tap=tap), [tangents[0], *links, *links]


ad.primitive_jvps.update({_tap_p: _tap_jvp, _tangent_p: _tangent_jvp, _rejoin_p: _rejoin_jvp})
ad.primitive_transposes.update({_tap_p: _tap_transpose, _tangent_p: _transpose})
partial_eval.partial_eval_jaxpr_custom_rules[_tap_p] = _split_for_remat
