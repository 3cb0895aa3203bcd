"""Traces each selected call, and finds the parameters among what its program reads."""

import weakref
from typing import Any

import jax

from jhooks._core import Call, Kind, Need
from jhooks._core.lifting import Lift
from jhooks._core.sites import stack
from jhooks._hooks.saved import evaluating
from jhooks._hooks.saved.pairs import Pair
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import PyTree, Run

# Every selected call of a model asks for these, and listing them takes a walk of the model.
_parameters = weakref.WeakKeyDictionary[Call, dict[int, Any]]()


def _parameters_of(call: Call) -> dict[int, Any]:
    """By id."""
    if call not in _parameters:
        _parameters[call] = {id(x): x for x in call.stored_parameters()}
    return _parameters[call]


class _PackingLift(Lift):
    def transform(self, fn: Run) -> Run:
        def run(*args: Any) -> PyTree:
            # The call may be given the parameters of any module around it, as a tied head is.
            known = [_parameters_of(x) for x in stack.thread.entries if isinstance(x, Call)]
            staged = Staged(fn, *args)
            inputs = [*staged.consts, *jax.tree.leaves(args)]
            are_parameters = [any(id(x) in each for each in known) for x in inputs]
            outputs = evaluating.evaluate(staged.closed, Pair(self.match), are_parameters, *inputs)
            return staged.tree.unflatten(outputs)

        return run


# Its function gives `pack` and `unpack`. A call that is selected twice has the latest.
SAVED_TENSORS = Kind(
    "pair of saved-tensor hooks",
    attach=lambda site, matches: [_PackingLift(matches[-1])],
    needs=Need.LIFTS,
    is_internal=True,
)
