"""Differentiates a program with respect to some of its intermediate values, and nothing else.

`jax.grad` differentiates with respect to inputs, and its backward pass reaches only the values that
depend on them. So a placeholder for zero, a *seed*, is added to each chosen value. Once the program
is traced, the seeds are replaced by the input that is differentiated.
"""

import dataclasses
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import traces
from jhooks._jax.effects.effect_types import pending_effect
from jhooks._jax.errors import HookError
from jhooks._jax.programs import jaxprs, operations, rewrite
from jhooks._jax.trees import static
from jhooks._jax.types import Args, Program

_ZERO = -0.0  # Adding +0.0 would turn -0.0 into +0.0. Adding -0.0 changes no number.
_seed_p = core.Primitive("jhooks_seed")
_seed_p.multiple_results = True
_seed_p.def_effectful_abstract_eval(lambda *, owner: ([jax.typeof(_ZERO)], {pending_effect}))
_seed_p.def_impl(lambda *, owner: [_ZERO])


def plant(floats: list[Any], owner: int) -> list[Any]:
    """Adds a seed to each of `floats`. `owner` is the id of the capture's hook."""
    if traces.in_trial.value or not floats:
        return floats
    (zero,) = _seed_p.bind(owner=owner)
    return [x + zero for x in floats]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Seeder(rewrite.Visitor):
    """Replaces the seeds of `owners` with `zero`."""

    zero: jax.Array
    owners: frozenset[int] = static()

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if eqn.primitive is _seed_p:
            return eqn.params["owner"] in self.owners
        if not eqn.effects:  # A seed has an effect, and so has each equation around it.
            return False
        if not any(map(self.wants, jaxprs.inside(eqn.params))):
            return False
        # JAX has no backward pass for a `while_loop`.
        if isinstance(operations.of(eqn), operations.WhileOp) or not rewrite.can_enter(eqn):
            name = operations.name_of(eqn.primitive, eqn.params)
            raise HookError(
                f"Cannot differentiate for a value inside {name!r}. Leave "
                "that operation's modules out of `at`, or capture without grad=True."
            )
        return True

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        return [self.zero]


def with_backward_pass(program: Program, owners: frozenset[int]) -> Program:
    """`program`, followed by the backward pass from its first result to the seeds of `owners`."""

    def run(zero: jax.Array, args: Args) -> tuple[jax.Array, list[Any]]:
        outs = rewrite.evaluate(program, _Seeder(zero, owners), *args)
        return outs[0], outs

    def forward_and_backward(*args: Any) -> list[Any]:
        # The gradient itself is of no use. The backward pass is run for the hooks along its way.
        _, outs = jax.grad(run, has_aux=True)(_ZERO, args)
        return outs

    return jax.make_jaxpr(forward_and_backward)(*program.in_avals)
