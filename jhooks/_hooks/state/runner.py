"""The runner of a hook that was given `state=`."""

import weakref
from collections.abc import Sequence
from typing import Any

from jhooks._core import Hook, Match, Need, Runner, diagnostics
from jhooks._core.registration import registry
from jhooks._core.selectors import paths
from jhooks._hooks.state import state_passing, stateful
from jhooks._hooks.state.positions import Position
from jhooks._hooks.state.states import States
from jhooks._jax import HookError, accepts, traces
from jhooks._jax.types import Args, PyTree


class StatefulRunner(Runner):
    """Gives the function its state last, and stores the new state that it returns."""

    # A site without parameters finds its state by those of the modules around it.
    needs = Need.EVERY_CALL | Need.CALL_NUMBERS | Need.NO_TRIALS
    has_state = True

    def __init__(self, initial: PyTree, who: str, is_quiet: bool = False) -> None:
        super().__init__(is_quiet)
        if traces.current() is not None:
            raise HookError(
                f"{who} has `state`, but is registered inside a transform such as jit, and would "
                "end with that trace. Register it outside."
            )
        state_passing.intercept()
        self._states = States(initial, who)

    def check(self, hook: Hook, parameters: Sequence[str]) -> None:
        hook_id = hook.id  # Programs keep the test, which must not keep the hook's closure.
        table = registry.shared
        self._states.is_paused = lambda: hook_id in table.hooks and hook_id not in table.enabled
        initial = self._states.initial
        if callable(initial) and not accepts(initial, len(parameters)):
            raise HookError(
                f"{hook.name} has a `state` function that cannot be called with the hook's other "
                f"arguments ({', '.join(parameters)}). Give it that signature."
            )

    def prepare(self, match: Match, weights: Sequence[Any] | None = None) -> Position:
        return stateful.locate(self._states, match, weights)

    def run(self, match: Match, prepared: Position, module: Args, args: Args) -> Any:
        return stateful.run(self._states, match, prepared, (*module, *args))

    def state_for(self, handle: object) -> States:
        # At exit the states are left alone, for the warnings about hooks that are still there.
        weakref.finalize(handle, self._states.release, "handle").atexit = False
        return self._states

    def close(self) -> None:
        self._states.release("hook")

    def report(self, hook: Hook) -> None:
        """Warns of a state that was assigned to a path where the hook never ran."""
        used, unused = self._states.paths()
        if unused:
            problem = (
                f"{hook.name} never ran at {unused}, so the state assigned there was not used."
            )
            hint = paths.closest(unused[0], used)
            diagnostics.warn_once(hook, "state", f"{problem} {hint}".strip())
