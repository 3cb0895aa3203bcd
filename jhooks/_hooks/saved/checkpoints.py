"""Has a `jax.checkpoint` inside a selected call save its arrays packed.

It keeps its inputs, and the values that its policy saves. Each of those is followed by a choice
between itself and its round trip through the pair. The forward pass takes the first and the
recomputation the second, for which the policy saves only what `pack` has returned.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jhooks._hooks.saved.pairs import Pair, is_packable
from jhooks._jax import compat
from jhooks._jax.programs import interpreter, jaxprs, operations, rewrite, slices
from jhooks._jax.programs.operations import CustomDerivativeOp, RematOp, WhileOp
from jhooks._jax.programs.staging import Staged

_PACKED = "jhooks_packed"
_is_packed = jax.checkpoint_policies.save_only_these_names(_PACKED)


def has_pair(remat: RematOp) -> bool:
    return isinstance(remat.policy, _PackingPolicy)


def run(remat: RematOp, pair: Pair, are_parameters: Sequence[bool], args: list[Any]) -> list[Any]:
    def body(*inputs: Any) -> list[Any]:
        restorable = _restorable(pair, inputs, are_parameters)
        return rewrite.evaluate(remat.body, _AfterSaved(pair, remat.policy), *restorable)

    packing = remat.with_policy(_PackingPolicy(remat.policy))
    return packing.run_with(Staged.in_place_of(remat.body, body), args)


@dataclasses.dataclass(frozen=True)
class _PackingPolicy:
    """Saves what `pack` has returned, and whatever the `original` policy does."""

    original: Callable[..., Any]

    def __call__(self, primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
        return _is_packed(primitive, *avals, **params) or self.original(primitive, *avals, **params)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _AfterSaved(rewrite.Visitor):
    """Makes the results of the operations that `policy` saves restorable."""

    pair: Pair
    policy: Callable[..., Any]

    def wants(self, eqn: core.JaxprEqn) -> bool:
        operation = operations.of(eqn)
        if isinstance(operation, CustomDerivativeOp | RematOp | WhileOp):
            return False
        if operation:
            return any(map(self.wants, jaxprs.inside(eqn.params)))
        if eqn.primitive.name.startswith("jhooks_") or slices.has_effect(eqn):
            return False
        avals = [atom.aval for atom in eqn.invars]
        return compat.is_saved(self.policy(eqn.primitive, *avals, **eqn.params))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        outputs = interpreter.bind(eqn, *args)
        return _restorable(self.pair, outputs, [False] * len(outputs))


def _restorable(pair: Pair, values: Sequence[Any], are_parameters: Sequence[bool]) -> list[Any]:
    """`values`, of which the recomputation gets the round trip, if any one is differentiated."""
    numbers = [i for i, x in enumerate(values) if isinstance(x, jax.Array)]

    def round_trip(pair: Pair, x: Any) -> Any:
        packed = pair.pack(x)
        arrays = [checkpoint_name(array, _PACKED) for array in packed.arrays]
        return _choice_p.bind(x, pair.unpack(dataclasses.replace(packed, arrays=arrays)))

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        arrays, closed_over = primals
        of_arrays, _ = tangents
        given = pair.given(closed_over)
        outputs = [
            round_trip(given, x) if is_packable(jax.typeof(x)) and not are_parameters[i] else x
            for i, x in zip(numbers, arrays, strict=True)
        ]
        return outputs, of_arrays

    # The pair is in a derivative's rule so that it does not run without a gradient.
    identity = jax.custom_jvp(lambda arrays, closed_over: arrays)
    identity.defjvp(rule, symbolic_zeros=True)
    results = identity([values[i] for i in numbers], jax.lax.stop_gradient(pair.closed_over))
    changed = dict(zip(numbers, results, strict=True))
    return [changed.get(i, x) for i, x in enumerate(values)]


# It gives its first operand, except in the recomputation of a remat.
_choice_p = core.Primitive("jhooks_choice")
_choice_p.def_impl(lambda original, restored: original)
_choice_p.def_abstract_eval(lambda original, restored: original)
mlir.register_lowering(_choice_p, lambda ctx, original, restored: [original])
ad.primitive_jvps[_choice_p] = lambda primals, tangents: (_choice_p.bind(*primals), tangents[0])


def _batch(axis: Any, args: Any, dims: Any) -> Any:
    if all(dim is None for dim in dims):
        return _choice_p.bind(*args), None
    pairs = zip(args, dims, strict=True)
    batched = [batching.bdim_at_front(x, d, axis.size, axis.explicit_mesh_axis) for x, d in pairs]
    return _choice_p.bind(*batched), 0


def _split_for_remat(policy: Any, unknown: Any, recomputed: Any, eqn: core.JaxprEqn) -> Any:
    if any(unknown):
        saved = [var for var, is_there in zip(eqn.invars, recomputed, strict=True) if not is_there]
        return None, eqn, [True], [True], saved
    original, restored = eqn.invars
    in_forward_pass = eqn.replace(invars=[original, original])
    in_recomputation = eqn.replace(invars=[restored, restored])
    residuals = [] if recomputed[1] else [restored]
    return in_forward_pass, in_recomputation, [False], [True], residuals


batching.fancy_primitive_batchers[_choice_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[_choice_p] = _split_for_remat
