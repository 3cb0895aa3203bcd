"""Shows captured values: as a table in a terminal, and as a tree in a notebook."""

import io
import itertools
from collections.abc import Collection, Iterator, Mapping
from html import escape
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.results import fillers
from jhooks._tools.capture.results.fillers import Runs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROOT = "(root)"  # Shown for the outermost module, whose path is empty.
_TEXT_COLUMNS = ("kind", "path", "type", "output", "result")  # The other columns hold numbers.
_MAX_ROWS = 64  # The most rows over which one dict of statistics is spread.

_Row: TypeAlias = dict[str, str]  # The text in each column.
_Array: TypeAlias = Any  # A JAX or NumPy array, a tracer or a `jax.ShapeDtypeStruct`.
_ByKindAndPath: TypeAlias = Mapping[str, Mapping[str, PyTree]]


def arrays(value: PyTree) -> Iterator[tuple[str, _Array]]:
    """The numeric arrays in a captured value, each with its dotted path in that value."""
    for keypath, leaf in jax.tree.leaves_with_path(value):
        if trees.is_shaped(leaf) and not trees.is_key(leaf):
            yield trees.dotted(keypath), leaf


def array_type(array: _Array) -> str:
    """The dtype and shape, as in `float32[2, 3]`."""
    return f"{array.dtype}{list(array.shape)}"


def indexed(name: str, index: tuple[int, ...]) -> str:
    """`name` with an index for each axis, as in `blocks[0][2]`."""
    return name + "".join(f"[{i}]" for i in index)


def scalar_key(kind: str, name: str, index: tuple[int, ...], label: str) -> str:
    """What a logger calls one number, such as `output/blocks[0]/mean`."""
    parts = kind, indexed(name or ROOT, index), label
    return "/".join(filter(None, parts))


def _is_readable(array: _Array) -> bool:
    """Whether this process can read the numbers. A repr must not fail where it cannot."""
    if isinstance(array, jax.core.Tracer):
        return False
    if not isinstance(array, jax.Array):
        return isinstance(array, np.ndarray | np.generic)
    if array.is_deleted():
        return False
    return array.is_fully_addressable or array.is_fully_replicated


def _format_number(scalar: _Array) -> str:
    return f"{np.asarray(scalar).item():.4g}"


def _real_entries(runs: Runs | None, values: Collection[_Array]) -> np.ndarray | None:
    """A mask over the leading axes of `values`, if some of their entries are fillers."""
    if runs is None or not all(map(_is_readable, [*values, runs.counts])):
        return None
    mask = fillers.real_entries(runs, list(map(np.asarray, values)))
    return None if mask is None or mask.all() else mask


def _rows(name: str, value: PyTree, runs: Runs | None) -> list[_Row]:
    by_label = dict(arrays(value))
    if not by_label:
        return [{"path": name, "type": "no arrays"}]
    is_real = _real_entries(runs, by_label.values())
    if is_real is not None and not is_real.any():
        return [{"path": name, "type": "did not run"}]
    if isinstance(value, dict) and _are_statistics(by_label):
        rows = _statistics_rows(name, by_label)
        return rows if is_real is None else list(itertools.compress(rows, is_real))
    return [_array_row(name, label, array, is_real) for label, array in by_label.items()]


def _are_statistics(by_label: dict[str, _Array]) -> bool:
    """Whether the arrays look like a result of `stats`: scalars, or short vectors of one length."""
    shapes = {array.shape for array in by_label.values()}
    if len(shapes) != 1:
        return False
    (shape,) = shapes
    if len(shape) > 1:
        return False
    return all(_is_readable(array) and array.size <= _MAX_ROWS for array in by_label.values())


def _statistics_rows(name: str, by_label: dict[str, _Array]) -> list[_Row]:
    """Gives each statistic a column, and each index of its axis, such as a scan's layer, a row."""
    on_host = jax.device_get(by_label)
    (shape,) = {array.shape for array in by_label.values()}
    rows = []
    for index in np.ndindex(shape):
        # `device_get` sorts a dict's keys, so the order of the columns comes from `by_label`.
        numbers = {label: _format_number(on_host[label][index]) for label in by_label}
        rows.append({"path": indexed(name, index), **numbers})
    return rows


def _array_row(name: str, label: str, array: _Array, is_real: np.ndarray | None) -> _Row:
    path = f"{name} [{label}]" if label else name
    row = {"path": path, "type": array_type(array)}
    if not _is_readable(array) or array.size == 0:
        return row

    numbers = np.asarray(array)
    if is_real is not None:
        numbers = numbers[is_real]
    is_complex = numbers.dtype.kind == "c"
    numbers = np.abs(numbers) if is_complex else numbers.astype(np.float64)
    if numbers.size == 1:
        row["value"] = _format_number(numbers)
        return row
    with np.errstate(all="ignore"):  # A NaN or Inf is to be shown, without a warning from NumPy.
        row["mean"] = _format_number(numbers.mean())
        row["min"] = _format_number(numbers.min())
        row["max"] = _format_number(numbers.max())
    return row


def table(kinds: _ByKindAndPath, runs: Mapping[str, Mapping[str, Runs]]) -> str:
    """A table of captured values. Under the kind "", it has no column for the kind."""
    rows: list[_Row] = []
    for kind, values in kinds.items():
        kind_cell = {"kind": kind} if kind else {}
        for name, value in values.items():
            own_rows = _rows(name or ROOT, value, runs[kind].get(name))
            rows.extend(kind_cell | row for row in own_rows)
    return grid(rows)


def dropped_notes(runs: _ByKindAndPath, dropped: _ByKindAndPath) -> list[str]:
    """A line for each call in a `while_loop` of which some iterations were not kept."""
    lines = {}  # By path, so that a call has one line however many kinds were captured.
    for kind, run_counts in runs.items():
        for name, run_count in run_counts.items():
            if not _is_readable(run_count):
                continue
            # Only a capture with `max_iterations` counts what it drops. Others keep the last run.
            all_but_last = np.maximum(np.asarray(run_count) - 1, 0)
            drop_count = np.sum(dropped.get(kind, {}).get(name, all_but_last))
            if drop_count:
                total = np.sum(run_count)
                lines[name] = f"{name or ROOT}: {drop_count} of {total} iterations dropped"
    if not lines:
        return []
    advice = "Without max_iterations the last is kept, and with it that many from the first."
    return [*lines.values(), advice]


def grid(rows: list[_Row]) -> str:
    """Lays out `rows` as plain text. A row may leave out columns."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    if not rows:
        return "(no values)"
    columns = list(dict.fromkeys(column for row in rows for column in row))
    layout = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        layout.add_column(column, justify="left" if column in _TEXT_COLUMNS else "right")
    for row in rows:
        layout.add_row(*(row.get(column, "") for column in columns))

    # Rich would read the brackets and colons of a path as markup and emoji codes, and in a notebook
    # it would display the table and write no text.
    text = io.StringIO()
    console = Console(file=text, width=400, markup=False, emoji=False, force_jupyter=False)
    console.print(layout)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def tree(values: Mapping[str, PyTree], path: str | None, subtree_renderer: Any) -> Any:
    """The `__treescope_repr__` of a mapping, which treescope then shows like a dict."""
    from treescope import repr_lib

    return repr_lib.render_dictionary_wrapper(type(values), dict(values), path, subtree_renderer)


def html(values: Mapping[str, PyTree], notes: list[str]) -> str:
    import treescope

    with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
        rendered = treescope.render_to_html(dict(values), compressed=False)
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return rendered + paragraphs


def figure(width: float, height: float) -> "Figure":
    """An empty figure of that size in inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise HookError("plot() needs Matplotlib. Run: pip install matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")
