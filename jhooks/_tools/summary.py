"""Lists the sites of a model."""

import dataclasses
import html
from collections.abc import Callable, Iterable
from typing import Any

from jhooks._api.module_types import ModuleOrClass
from jhooks._capture import display
from jhooks._capture.recording import Recording, all_sites
from jhooks._jax.types import PyTree


@dataclasses.dataclass(frozen=True)
class Row:
    """One site.

    Attributes:
        path: An `at` that selects it.
        kind: "module", "point" or "function".
        output: Its output as `capture` gives it, with a `jax.ShapeDtypeStruct` for each array.
    """

    path: str
    kind: str
    output: PyTree


class Summary(tuple[Row, ...]):
    """The sites of a function, in the order in which they finish. It prints as a table."""

    def __repr__(self) -> str:
        return display.grid([_cells(row) for row in self])

    def _repr_html_(self) -> str:
        header = _html_row("th", ["path", "kind", "output"])
        body = "".join(_html_row("td", _cells(row).values()) for row in self)
        return f"<table>{header}{body}</table>"


def _cells(row: Row) -> dict[str, str]:
    types = [display.array_type(array) for _, array in display.arrays(row.output)]
    return {"path": row.path or display.ROOT, "kind": row.kind, "output": ", ".join(types)}


def _html_row(tag: str, texts: Iterable[str]) -> str:
    cells = (f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
    return f"<tr>{''.join(cells)}</tr>"


def summary(fn: Callable[..., Any], target: ModuleOrClass | None = None) -> Callable[..., Summary]:
    """Returns a function that lists the sites that `fn` reaches, and computes nothing.

    They are its modules, its points, and its calls of `jax.nn`'s functions, `einsum` and
    `dot_general`. Each row has `.path`, which `at` takes, `.kind` and `.output`. Arrays may be
    given as `jax.ShapeDtypeStruct`s. `target` is as for `capture`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.relu)
        >>> [(row.path, row.output.shape) for row in jhooks.summary(model)(jnp.ones(2))]
        [('layers.0:dot_general', (3,)), ('layers.0', (3,)), (':relu', (3,)), ('', (3,))]
    """
    # Building a recording checks `fn` and `target`, so a mistake raises here and not at the call.
    Recording(fn, target, "**", "__call__", (), reduce=None)

    def summarise(*args: Any, **kwargs: Any) -> Summary:
        sites = all_sites(fn, target, args, kwargs, "__call__")
        return Summary(Row(call.label, call.site, output) for call, output in sites)

    return summarise
