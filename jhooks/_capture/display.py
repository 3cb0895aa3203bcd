"""Shows captured values: as a table in a terminal, and as a tree in a notebook."""

import io
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

import jax
import numpy as np

from jhooks._jax import trees

ROOT = "(root)"
_WORDS = "kind", "path", "type", "output"  # The other columns hold numbers.
_MAX_ROWS = 64  # For one value's leading axes.


def arrays(value: Any) -> Iterator[tuple[str, Any]]:
    """The numeric arrays in a captured value, each with its place in it."""
    leaves = [(trees.dotted(keys), x) for keys, x in jax.tree.leaves_with_path(value)]
    for label, x in leaves:
        if trees.is_shaped(x) and not trees.is_key(x):
            yield label, x


def _is_concrete(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return isinstance(x, np.ndarray | np.generic)
    return not x.is_deleted() and (x.is_fully_addressable or x.is_fully_replicated)


def _number(x: Any) -> str:
    return f"{np.asarray(x).item():.4g}"


def _rows(name: str, value: Any) -> Iterator[dict[str, str]]:
    found = dict(arrays(value))
    shapes = {x.shape for x in found.values()}
    is_summary = isinstance(value, dict) and len(shapes) == 1 and len(min(shapes)) <= 1
    if is_summary and all(_is_concrete(x) and x.size <= _MAX_ROWS for x in found.values()):
        host = jax.device_get(found)  # Such as `stats` gives: a column for each entry.
        for index in np.ndindex(min(shapes)):
            place = name + "".join(f"[{i}]" for i in index)
            yield {"path": place, **{label: _number(host[label][index]) for label in found}}
        return
    for label, x in found.items():
        row = {"path": f"{name} [{label}]" if label else name, "type": f"{x.dtype}{list(x.shape)}"}
        if _is_concrete(x) and x.size:
            x = np.asarray(x)
            x = np.abs(x) if x.dtype.kind == "c" else x.astype(np.float64)
            with np.errstate(all="ignore"):
                spread = {"mean": x.mean(), "min": x.min(), "max": x.max()}
            row |= {k: _number(v) for k, v in (spread if x.size > 1 else {"value": x}).items()}
        yield row
    if not found:
        yield {"path": name, "type": "no arrays"}


def table(kinds: Mapping[str, Mapping[str, Any]]) -> str:
    return grid(
        [
            ({"kind": kind} if kind else {}) | row
            for kind, values in kinds.items()
            for name, value in values.items()
            for row in _rows(name or ROOT, value)
        ]
    )


def dropped(runs: Mapping[str, Any], lost: Mapping[str, Any]) -> list[str]:
    """A line for each call in a `while_loop` of which some iterations were not kept."""
    lines = {}
    for kind, counts in runs.items():
        for name, count in ((name, x) for name, x in counts.items() if _is_concrete(x)):
            missing = np.sum(lost.get(kind, {}).get(name, np.maximum(np.asarray(count) - 1, 0)))
            if missing:
                lines[name] = f"{name or ROOT}: {missing} of {np.sum(count)} iterations dropped"
    advice = "Without max_iterations the last is kept, and with it that many from the first."
    return [*lines.values(), advice] if lines else []


def grid(rows: list[dict[str, str]]) -> str:
    from rich import box, console
    from rich.table import Table

    if not rows:
        return "(no values)"
    columns = list(dict.fromkeys(column for row in rows for column in row))
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        result.add_column(column, justify="left" if column in _WORDS else "right")
    for row in rows:
        result.add_row(*(row.get(column, "") for column in columns))
    text = io.StringIO()
    console.Console(file=text, width=400, markup=False, emoji=False, force_jupyter=False).print(
        result
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def tree(values: Mapping[str, Any], path: Any, subtree_renderer: Any) -> Any:
    from treescope import repr_lib

    return repr_lib.render_dictionary_wrapper(type(values), dict(values), path, subtree_renderer)


def html(values: Mapping[str, Any], notes: list[str]) -> str:
    import treescope

    with treescope.active_autovisualizer.set_scoped(treescope.ArrayAutovisualizer()):
        rendered = treescope.render_to_html(dict(values), compressed=False)
    return "".join([rendered, *(f"<p>{escape(note)}</p>" for note in notes)])
