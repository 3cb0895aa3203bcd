"""The pictures that gpt2.py draws."""

import math
import pathlib
from collections.abc import Sequence

import jax
from matplotlib.figure import Figure


def heat_map(
    values: jax.Array, columns: Sequence[str], title: str, unit: str, path: pathlib.Path
) -> None:
    """`values` has a row for each block."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(values, cmap="Blues", origin="lower", aspect="auto")
    axes.set_xticks(range(len(columns)), columns, rotation=45, ha="right", rotation_mode="anchor")
    axes.set(ylabel="block", title=title)
    figure.colorbar(image, label=unit)
    figure.savefig(path, dpi=110)


def patterns(weights: jax.Array, words: Sequence[str], title: str, path: pathlib.Path) -> None:
    """`weights` is (head, query, key)."""
    rows = math.ceil(len(weights) / 4)
    figure = Figure(figsize=(10, 1 + 2.3 * rows), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(rows, 4, sharex=True, sharey=True)
    for head, (axes, pattern) in enumerate(zip(grid.flat, weights, strict=False)):
        axes.imshow(pattern, cmap="Blues", vmin=0, vmax=1)
        axes.set_title(f"head {head}", fontsize=9)
        axes.set_xticks(range(len(words)), words, rotation=90, fontsize=7)
        axes.set_yticks(range(len(words)), words, fontsize=7)
    figure.savefig(path, dpi=90)
