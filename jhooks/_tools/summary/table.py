"""The rows of a summary, and the shorter table in which they are printed."""

import builtins
import dataclasses
import functools
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from jhooks._core import Key
from jhooks._jax.types import PyTree
from jhooks._tools.capture.results import display

_PRODUCTS = ("dot_general", "einsum")
_LONGEST_PERIOD = 8  # Layers may repeat in groups, as local and global attention do.


@dataclasses.dataclass(frozen=True)
class Row:
    """One site.

    Attributes:
        path: The key that a capture gives it, and an `at` that selects it and no other.
        kind: "module", "point" or "function".
        output: Its output as `capture` gives it, with a `jax.ShapeDtypeStruct` for each array.
        type: The class of the module, or of the one that calls the function. None for a point.
        source: The file and line of the call, or of the nearest one outside JAX and Flax.
        params: How many parameters the module has, with its children and all its scanned layers.
        bytes: The size of `output`.
        flops: The arithmetic of its forward pass, with its children and all its scanned layers.
        backward_flops: The same for its backward pass, with what that recomputes.
        saved: The bytes of the arrays that its backward pass reads, other than `fn`'s arguments.
        depth: How many modules lie around it. It is 1 for the model's children.
    """

    path: str
    kind: str
    output: PyTree
    type: builtins.type | None = None
    source: str = dataclasses.field(default="", compare=False)
    params: int = 0
    bytes: int = 0
    flops: int = 0
    backward_flops: int = 0
    saved: int = 0
    depth: int = 0


R = TypeVar("R", bound=Row)


class Branch(NamedTuple):
    """A row, with those of the sites inside it."""

    row: Row
    inside: Sequence["Branch"]

    @property
    def form(self) -> tuple[Any, ...]:
        """All that a summary prints of it, but for the numbers in its paths."""
        cells = (
            _cells(self.row)
            | _backward_cells(self.row)
            | {"path": re.sub(r"\d+", "", self.row.path)}
        )
        return *cells.values(), *(branch.form for branch in self.inside)

    @property
    def has_only_a_product(self) -> bool:
        functions = [Key.parse(branch.row.path).function for branch in self.inside]
        return self.row.kind == "module" and len(functions) == 1 and functions[0] in _PRODUCTS


def _repeat(branches: Sequence[Branch], forms: Sequence[Any], start: int) -> tuple[int, int]:
    """The length of the group of layers that begins at `start`, and how often it comes in a row."""
    for length in range(1, _LONGEST_PERIOD + 1):
        group = forms[start : start + length]
        times = 1
        while forms[start + times * length :][:length] == group:
            times += 1
        rows = [branch.row for branch in branches[start : start + times * length]]
        modules = [Key.parse(row.path).path for row in rows if row.kind == "module"]
        # The calls of one module are no layers: they share its parameters.
        if times > 1 and modules and len(set(modules)) == len(modules):
            return length, times
    return 1, 1


def _printed(copies: Sequence[Sequence[Branch]]) -> Iterator[list[Any]]:
    """For each line that is printed, the rows that it stands for.

    The `copies` are lists of branches that all have the same forms.
    """
    branches = copies[0]
    forms = [branch.form for branch in branches]
    start = 0
    while start < len(branches):
        length, times = _repeat(branches, forms, start)
        end = start + length * times
        for first in range(start, start + length):
            alike = [branch for copy in copies for branch in copy[first:end:length]]
            if not alike[0].has_only_a_product:
                yield from _printed([branch.inside for branch in alike])
            yield [branch.row for branch in alike]
        start = end


class Summary(tuple[R, ...], Generic[R]):
    """The sites of a function, in the order in which they finish. It prints as a table.

    That has equal layers once, with their count, and no row for a module's only product.
    """

    _branches: Sequence[Branch] = ()
    _footer: Sequence[str] = ()

    @classmethod
    def of(cls, rows: Iterable[R], branches: Sequence[Branch], footer: Sequence[str]) -> Self:
        summary = cls(rows)
        summary._branches = branches
        summary._footer = footer
        return summary

    def _lines(self) -> list[list[R]]:
        return list(_printed([self._branches]))

    @functools.cached_property
    def _has_backward_pass(self) -> bool:
        return any(row.backward_flops or row.saved for row in self)

    def _cells_of(self, alike: Sequence[R]) -> dict[str, str]:
        """The columns of the line that stands for these rows."""
        if self._has_backward_pass:
            return _cells(alike[0]) | _backward_cells(alike[0])
        return _cells(alike[0])

    def _table(self) -> list[dict[str, str]]:
        lines = self._lines()
        table = list(map(self._cells_of, lines))
        if any(len(alike) > 1 for alike in lines):
            for cells, alike in zip(table, lines, strict=True):
                cells["count"] = f"x{len(alike)}" if len(alike) > 1 else ""
        return table

    def __repr__(self) -> str:
        return "\n".join([display.grid(self._table()), *self._footer])

    def _repr_html_(self) -> str:
        table = self._table()
        header = _html_row("th", table[0] if table else ())
        body = "".join(_html_row("td", cells.values()) for cells in table)
        footer = "".join(f"<p>{html.escape(line)}</p>" for line in self._footer)
        return f"<table>{header}{body}</table>{footer}"


def _cells(row: Row) -> dict[str, str]:
    types = [display.array_type(array) for _, array in display.arrays(row.output)]
    return {
        "path": row.path or display.ROOT,
        "kind": row.kind,
        "type": row.type.__name__ if row.type and row.kind == "module" else "",
        "output": ", ".join(types),
        "params": with_commas(row.params) if row.kind == "module" else "",
        "bytes": with_commas(row.bytes),
        "flops": with_commas(row.flops),
    }


def _backward_cells(row: Row) -> dict[str, str]:
    return {"backward flops": with_commas(row.backward_flops), "saved": with_commas(row.saved)}


def with_commas(number: Any) -> str:
    return f"{number:,}" if isinstance(number, int) else str(number)  # A shape may be symbolic.


def _html_row(tag: str, texts: Iterable[str]) -> str:
    cells = (f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
    return f"<tr>{''.join(cells)}</tr>"
