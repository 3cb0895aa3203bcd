"""A summary whose rows have times."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from jhooks._tools.capture.results import display
from jhooks._tools.profile import plotting
from jhooks._tools.summary.table import Row, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class TimedRow(Row):
    """A row of a summary, with its seconds on the device in one run.

    Attributes:
        forward_time: That of its forward pass, with its children and all its scanned layers.
        backward_time: The same for its backward pass, with what that recomputes.
    """

    forward_time: float = 0.0
    backward_time: float = 0.0


class Profile(Summary[TimedRow]):
    """Where the time and the memory of a function go. Equal layers are printed as their mean.

    Attributes:
        other_time: The seconds of one run that lie outside every row.
        total_time: The seconds for which the device is busy in one run.
    """

    other_time = 0.0
    total_time = 0.0

    def with_times(self, other: float, total: float) -> Self:
        self.other_time = other
        self.total_time = total
        share = self._share(other)
        line = f"One run: {_ms(total)} ms, of which {_ms(other)} ms ({share}) lie outside the rows"
        self._footer = [line, *self._footer]
        return self

    def _share(self, seconds: float) -> str:
        return f"{seconds / self.total_time:.1%}" if self.total_time else ""

    def _cells_of(self, alike: Sequence[TimedRow]) -> dict[str, str]:
        row = _mean(alike)
        return {
            "path": row.path or display.ROOT,
            "type": row.type.__name__ if row.type and row.kind == "module" else "",
            "forward ms": _ms(row.forward_time),
            "backward ms": _ms(row.backward_time),
            "of a run": self._share(row.forward_time + row.backward_time),
            "GFLOP": f"{(row.flops + row.backward_flops) / 1e9:,.3f}",
            "saved MB": f"{row.saved / 1e6:,.3f}",
        }

    def plot(self) -> "Figure":
        """Draws the time and the saved memory of each line of the table. It needs Matplotlib."""
        bars = []
        for alike in self._lines():
            row = _mean(alike)
            label = (row.path or display.ROOT) + (f" (x{len(alike)})" if len(alike) > 1 else "")
            bars.append(plotting.Bar(label, row.forward_time, row.backward_time, row.saved))
        return plotting.plot(bars, self.other_time)


def _mean(alike: Sequence[TimedRow]) -> TimedRow:
    return dataclasses.replace(
        alike[0],
        forward_time=statistics.fmean(row.forward_time for row in alike),
        backward_time=statistics.fmean(row.backward_time for row in alike),
    )


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.3f}"
