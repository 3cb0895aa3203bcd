"""What a program asks of the tool whose gauges it has."""

from collections.abc import Callable
from typing import Any

from jhooks._core import Runner
from jhooks._tools.steps.parts import PartPlan


class Meter(Runner):
    """The runner of a tool's hook.

    Attributes:
        who: Names the tool in messages.
        every: The steps whose number this divides are due.
        checks_all: Whether calls that are no steps are measured too.
        most_rows: How many steps of one call have entries, at most, in a `while_loop` or if it
            checks all.
    """

    is_on_host = True

    def __init__(self, who: str, every: int, checks_all: bool, most_rows: int) -> None:
        super().__init__()
        self.who = who
        self.every = every
        self.checks_all = checks_all
        self.most_rows = most_rows

    def run_part(self, plan: PartPlan, launch: Callable[[int], Any]) -> None:
        """Calls `launch` with the number of the part's first step. It gives the part's result."""
        raise NotImplementedError
