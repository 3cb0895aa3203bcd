"""Draws the history of a watch: layer against step."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jhooks._jax import HookError
from jhooks._tools.capture.results import display
from jhooks._tools.watch.history import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELS = 48


def _rows(history: History, kind: str, statistic: str) -> dict[str, np.ndarray]:
    """The series of each array of that kind, by a name such as `layers[3]` or `attn/0`."""
    rows = {}
    for key in history:
        own_kind, _, name = key.partition("/")
        ends = [f"/{statistic}", f".{statistic}"] if statistic else [""]
        ending = next((end for end in ends if name.endswith(end)), None)
        if own_kind == kind and ending is not None and isinstance(history[key], np.ndarray):
            rows[name.removesuffix(ending)] = history[key]
    return rows


def plot(history: History, steps: np.ndarray, kinds: Sequence[str], statistic: str) -> "Figure":
    if not len(steps):
        raise HookError(
            history.advice or "There is nothing to plot, because no step has been recorded yet."
        )
    panels = {kind: _rows(history, kind, statistic) for kind in kinds}
    if not any(panels.values()):
        raise HookError(
            f"No recorded number is a {statistic!r}. The keys are like {list(history)[:5]}, so "
            "pass the end of one, or '' for all."
        )

    label_count = min(max(map(len, panels.values())), _MAX_LABELS)
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = display.figure(5.5 * columns, (1.6 + 0.16 * label_count) * rows)
    for i, (kind, series) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, i + 1)
        axes.set(title=f"{kind}: {statistic}" if statistic else kind, xlabel="step")
        if series:
            _draw(axes, steps, series)
        else:
            axes.text(0.5, 0.5, "not recorded", ha="center", transform=axes.transAxes)
            axes.set(xticks=[], yticks=[])
    return figure


def _draw(axes: Any, steps: np.ndarray, series: dict[str, np.ndarray]) -> None:
    """A heat map with the first layer on top. What is missing or not finite is left blank."""
    values = np.ma.masked_invalid(np.stack(list(series.values())))
    numbers = values.compressed()
    positive = numbers[numbers > 0]
    # Layers often differ by orders of magnitude, which a linear scale would hide.
    is_wide = positive.size and numbers.min() >= 0 and positive.max() > 10 * positive.min()
    if is_wide:
        values = np.ma.maximum(values, positive.min())  # Zero gets the lowest colour.
    layers = np.arange(len(series))
    norm = "log" if is_wide else "linear"
    mesh = axes.pcolormesh(steps, layers, values, shading="nearest", norm=norm, rasterized=True)
    stride = math.ceil(len(series) / _MAX_LABELS)
    axes.set_yticks(layers[::stride], list(series)[::stride], fontsize="small")
    axes.invert_yaxis()
    axes.figure.colorbar(mesh, ax=axes)
