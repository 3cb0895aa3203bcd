"""Counts steps on the device. A step is one run of the outermost module."""

from typing import Any

import jax
import numpy as np

from jhooks._core import Hook, Kind, Match, Target
from jhooks._core.registration.needs import Need
from jhooks._core.sites import numbering, outermost
from jhooks._core.sites.outermost import Outermost
from jhooks._hooks.state.positions import Position, StatePlace
from jhooks._hooks.state.runner import StatefulRunner
from jhooks._jax import HookError, traces


def _count(number: jax.Array) -> tuple[jax.Array, jax.Array]:
    return number, number + 1


class Steps:
    """The count of one tool. It is the state of a hook that is never registered.

    Only the runs in which the tool asks for the number are counted, so other models are left alone.
    """

    NEEDS = Need.OUTERMOST_CALL | Need.CALL_NUMBERS  # Those of the tool's own hook.

    def __init__(self, kind: Kind, tool: str) -> None:
        if traces.current() is not None:
            raise HookError(
                f"{tool} is called inside a transform such as jit, and would end with that trace. "
                "Call it outside, around the loop."
            )
        counter = Hook(kind, _count, Target("steps", why_unmatched=None))
        self._runner = StatefulRunner(np.int32(0), counter.name)
        self._match = Match(counter, path="", relative="")

    def call_in_progress(self, hook: Hook) -> Outermost | None:
        """The step that a site of `hook` belongs to, or None if that cannot be told."""
        call = outermost.current()
        if call is None or call.is_in_rule or traces.in_trial.value:
            return None
        # An inner trace closes over the step's number, so it is good for no other step.
        numbering.keep_counting(hook)
        return call

    def number(self, call: Outermost) -> Any:
        """The number of that step: a tracer, or outside compiled code a NumPy integer."""
        if self not in call.notes:
            call.notes[self] = call.at_top(self._next)
        return call.notes[self]

    def _next(self) -> Any:
        place = StatePlace(self._match.hook.name, is_same_on_devices=True)
        number = self._runner.run(self._match, Position(place, 0), module=(), args=())
        return number if isinstance(number, jax.core.Tracer) else np.int32(number)
