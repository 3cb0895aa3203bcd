"""Joins the warnings to the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from jhooks._core import Hook, Listener, Match
from jhooks._hooks.lint import audit, staleness
from jhooks._jax.types import Args, Run


class Lint(Listener):
    def before_trace(self, match: Match, fn: Run) -> None:
        if not match.hook.runner.is_quiet:
            staleness.note_run(match.hook, fn)
        staleness.check_refs(match.hook, fn)

    def around_run(
        self, match: Match, args: Args, held: Callable[[], list[Any]], run: Callable[[], Any]
    ) -> Any:
        return audit.run_audited(match, args, held, run)

    def after_removal(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            staleness.check(hook)
