"""Differentiates a program for some of its intermediate values, and for nothing else.

A backward pass goes only where the input that is differentiated leads. So each of those values has
a zero added to it, and once the program is traced, that zero becomes the input.
"""

import dataclasses
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat, jaxprs, rewrite
from jhooks._jax.emit import discarding, pending_effect
from jhooks._jax.errors import HookError
from jhooks._jax.rewrite import Result, static

_ZERO = -0.0  # To add this changes no number, not even the sign of a zero.
_seed_p = core.Primitive("jhooks_seed")
_seed_p.multiple_results = True
_seed_p.def_effectful_abstract_eval(lambda *, owner: ([jax.typeof(_ZERO)], {pending_effect}))
_seed_p.def_impl(lambda *, owner: [_ZERO])


def plant(floats: list[Any], owner: int) -> list[Any]:
    if discarding.value or not floats:
        return floats
    (zero,) = _seed_p.bind(owner=owner)
    return [x + zero for x in floats]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Seeder(rewrite.Visitor):
    zero: Any
    owners: frozenset[int] = static()

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if eqn.primitive is _seed_p:
            return eqn.params["owner"] in self.owners
        is_wanted = bool(eqn.effects) and any(map(self.wants, jaxprs.inside(eqn.params)))
        if is_wanted and (eqn.primitive.name == "while" or not rewrite.can_enter(eqn)):
            name = compat.operation_name(eqn.primitive, eqn.params)
            raise HookError(
                f"Cannot differentiate for a value inside {name!r}. Leave "
                "that operation's modules out of `at`, or capture without grad=True."
            )
        return is_wanted

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        return [self.zero], []


def with_backward_pass(program: Any, owners: frozenset[int]) -> Any:
    """`program`, followed by the backward pass from its first result to the seeds of `owners`."""

    def run(zero: Any) -> tuple[Any, list[Any]]:
        outs, _ = rewrite.evaluate(program, _Seeder(zero, owners))
        return outs[0], outs

    return jax.make_jaxpr(lambda: jax.grad(run, has_aux=True)(_ZERO)[1])()
