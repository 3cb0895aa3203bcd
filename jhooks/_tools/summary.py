"""Lists the sites of a model."""

import dataclasses
import html
from collections.abc import Callable
from typing import Any

from jhooks._api.module_types import ModuleOrClass
from jhooks._capture import display
from jhooks._capture.recording import Recording, all_sites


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
    output: Any


class Summary(tuple[Row, ...]):
    """The sites of a function, in the order in which they finish. It prints as a table."""

    def _cells(self) -> list[dict[str, str]]:
        def types(output: Any) -> str:
            return ", ".join(f"{x.dtype}{list(x.shape)}" for _, x in display.arrays(output))

        return [
            {"path": row.path or display.ROOT, "kind": row.kind, "output": types(row.output)}
            for row in self
        ]

    def __repr__(self) -> str:
        return display.grid(self._cells())

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any) -> str:
            inner = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        lines = [line("td", cells.values()) for cells in self._cells()]
        return f"<table>{line('th', ['path', 'kind', 'output'])}{''.join(lines)}</table>"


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
    Recording(fn, target, "**", "__call__", (), reduce=None)  # To refuse a mistake now.

    def summarise(*args: Any, **kwargs: Any) -> Summary:
        sites = all_sites(fn, target, args, kwargs, "__call__")
        return Summary(Row(call.label, call.site, output) for call, output in sites)

    return summarise
