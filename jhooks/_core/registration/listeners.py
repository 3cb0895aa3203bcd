"""Lets a feature take part in the life of every hook, whatever its kind."""

from collections.abc import Callable, Sequence
from typing import Any

from jhooks._core.registration.hook import Hook
from jhooks._core.registration.matches import Match
from jhooks._jax import Patches
from jhooks._jax.types import Args, Run


class Listener:
    """This base class does nothing. A feature appends its own to `listeners`.

    Attributes:
        patches: Held for as long as any hook is registered outside a trace.
    """

    patches: Sequence[Patches] = ()

    def before_trace(self, match: Match, fn: Run) -> None:
        """Is called before `fn`, a user's function that belongs to the hook, joins a program."""

    def around_run(
        self, match: Match, args: Args, held: Callable[[], list[Any]], run: Callable[[], Any]
    ) -> Any:
        """Returns `run()`, which traces a hook that could also have been run on the host.

        `held` lists the arrays that the hook might replace instead of returning something.
        """
        return run()

    def after_removal(self, hooks: Sequence[Hook]) -> None:
        """Is called once the user has removed `hooks`. It may warn."""


listeners: list[Listener] = []
