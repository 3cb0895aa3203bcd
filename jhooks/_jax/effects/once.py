"""Primitives that run once for each call of a module, whatever JAX's transforms do around them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import traces, trees
from jhooks._jax.effects import axes, coming_flags, loops


class OncePerCall(core.Primitive):
    """A primitive that is neither dropped, repeated nor hoisted out of a loop.

    It has a parameter `axes`, and ends in one operand for the index of each loop among those.
    The rules for `vmap` and for derivatives are left to its maker.

    Args:
        name: The name of the primitive.
        types: Given the types of the operands, and the parameters, gives those of the results.
        effect: Given the parameters, gives its effect.
        check_flag: Is called if it comes to lie in an operation of an experimental flag of JAX's.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        types: Callable[..., list[Any]],
        effect: Callable[..., core.Effect],
        check_flag: Callable[[core.JaxprEqn, str], None],
    ) -> None:
        super().__init__(name)
        self._types = types
        self.def_effectful_abstract_eval(
            lambda *avals, **params: (types(*avals, **params), {effect(**params)})
        )
        axes.indexed.add(self)
        coming_flags.checks[self] = check_flag

    def stage(self, *args: Any, **params: Any) -> list[Any]:
        """Adds it to the program. Only the rules of a transform call `bind` themselves.

        In a trial it adds nothing, and gives zeros.
        """
        loops.intercept()
        coming_flags.guard()
        if traces.in_trial.value:
            types = self._types(*map(jax.typeof, args), axes=(), **params)
            return list(map(trees.zeros, types))
        return self.bind(*args, axes=(), **params)
