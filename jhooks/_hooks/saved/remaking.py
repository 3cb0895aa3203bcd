"""Chooses the residuals that are not worth keeping, since the backward pass can make them again.

JAX lists five residuals for a GELU, each a few operations away from its input, and zeros for a
ReLU. XLA fuses those operations into the backward pass, and so stores few of them. It could not do
that once they were packed, and packing would then cost more memory than it saves.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jhooks._hooks.saved import views
from jhooks._jax.programs import slices
from jhooks._jax.programs.slices import Slice

# These are cheap, and a rounded operand changes their result but little. That is not so for a
# comparison, a quotient or an exponential.
_SMOOTH = frozenset(
    {"add", "sub", "mul", "neg", "square", "one_minus_square", "tanh", "logistic", "erf", "erfc"}
)


def _is_cheap(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "integer_pow":
        return eqn.params["y"] >= 0
    return eqn.primitive.name in _SMOOTH or views.makes_view(eqn)


def from_fewer(jaxpr: core.Jaxpr, residuals: Sequence[Any]) -> Slice:
    """A function from some of the `residuals`, which are its `invars`, to all of them.

    It makes those that depend on no input, and those that cheap operations give from one other.
    """
    wanted = set(slices.variables(residuals))
    # For each variable that the backward pass can have, the residuals that it would come from.
    sources = {var: {var} for var in jaxpr.invars if var in wanted}
    remade = []
    for eqn in jaxpr.eqns:
        operands = slices.variables(eqn.invars)
        if all(var in sources for var in operands) and not eqn.effects:
            joined = {source for var in operands for source in sources[var]}
            if not joined or (len(joined) == 1 and _is_cheap(eqn)):
                sources.update(dict.fromkeys(eqn.outvars, joined))
                remade.append(eqn)
                continue
        sources.update({var: {var} for var in eqn.outvars if var in wanted})
    kept = [var for var, own in sources.items() if var in own]
    return Slice(kept, slices.needed_for(remade, residuals), residuals)
