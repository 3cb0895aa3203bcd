"""Draws a profile: a bar of time, and one of memory, for each line of its table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jhooks._tools.capture.results import display

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Bar(NamedTuple):
    label: str
    forward_time: float
    backward_time: float
    saved: int


def plot(bars: Sequence[Bar], other_time: float) -> "Figure":
    figure = display.figure(9, 1.3 + 0.22 * (len(bars) + 1))
    time, memory = figure.subplots(1, 2, sharey=True)
    lines = range(len(bars))
    forward = [1000 * bar.forward_time for bar in bars]
    backward = [1000 * bar.backward_time for bar in bars]
    time.barh(lines, forward, label="forward")
    time.barh(lines, backward, left=forward, label="backward")
    time.barh(len(bars), 1000 * other_time, color="gray")
    time.set(title="Time in one run", xlabel="ms")
    time.set_yticks(range(len(bars) + 1), [*(bar.label for bar in bars), "(other)"])
    time.set_ylim(len(bars) + 0.6, -0.6)
    time.legend()
    memory.barh(lines, [bar.saved / 1e6 for bar in bars], color="tab:green")
    memory.set(title="Saved for the backward pass", xlabel="MB")
    return figure
