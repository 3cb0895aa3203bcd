"""Lists the sites of a model, with their costs."""

import builtins
import dataclasses
import html
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jhooks._core.functions import function_names
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.selectors.paths import is_under
from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.recording import Recording
from jhooks._tools.capture.results import display
from jhooks._tools.capture.site_list import Listed, all_sites
from jhooks._tools.capture.traced_calls import START, Note
from jhooks._tools.summary.costs import Costs, Span, SpanEdge

_COLUMNS = ("path", "kind", "type", "output", "params", "bytes", "flops")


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
    """

    path: str
    kind: str
    output: PyTree
    type: builtins.type | None = None
    source: str = dataclasses.field(default="", compare=False)
    params: int = 0
    bytes: int = 0
    flops: int = 0


class Summary(tuple[Row, ...]):
    """The sites of a function, in the order in which they finish. It prints as a table."""

    _footer: Sequence[str] = ()

    def __repr__(self) -> str:
        return "\n".join([display.grid([_cells(row) for row in self]), *self._footer])

    def _repr_html_(self) -> str:
        header = _html_row("th", _COLUMNS)
        body = "".join(_html_row("td", _cells(row).values()) for row in self)
        footer = "".join(f"<p>{html.escape(line)}</p>" for line in self._footer)
        return f"<table>{header}{body}</table>{footer}"


def _cells(row: Row) -> dict[str, str]:
    types = [display.array_type(array) for _, array in display.arrays(row.output)]
    return {
        "path": row.path or display.ROOT,
        "kind": row.kind,
        "type": row.type.__name__ if row.type and row.kind == "module" else "",
        "output": ", ".join(types),
        "params": _count(row.params) if row.kind == "module" else "",
        "bytes": _count(row.bytes),
        "flops": _count(row.flops),
    }


def _count(number: Any) -> str:
    return f"{number:,}" if isinstance(number, int) else str(number)  # A shape may be symbolic.


def _html_row(tag: str, texts: Iterable[str]) -> str:
    cells = (f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
    return f"<tr>{''.join(cells)}</tr>"


def _row(site: Listed, span: Span) -> Row:
    call = site.event.call
    assert call.details
    arrays, _ = trees.split(site.output, trees.is_shaped)
    return Row(
        path=site.event.name,
        kind=call.site,
        output=site.output,
        type=call.details.cls,
        source=call.details.source,
        params=call.details.params,
        bytes=sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays),
        flops=span.cost.flops,
    )


def _is_idle_operator(site: Listed, span: Span) -> bool:
    """Whether it is a call such as `jnp.asarray(x)`, which adds nothing to the program."""
    call = site.event.call
    is_operator = call.site == "function" and call.key.function not in function_names.usual()
    return is_operator and not span.cost.equations


class _TopModule(NamedTuple):
    """A module that the function itself calls."""

    path: str
    cls: type | None
    params: int

    @classmethod
    def of(cls, site: Listed, row: Row) -> "_TopModule":
        return cls(site.event.key.path, row.type, row.params)


def _total_params(modules: list[_TopModule]) -> int:
    """A module counts once however often it is called, and not at all if its parent counts."""
    paths = {module.path for module in modules}
    return sum(
        module.params
        for module in set(modules)
        if not any(is_under(module.path, other) for other in paths - {module.path})
    )


def _footer(modules: list[_TopModule], costs: Costs, is_of_one_model: bool) -> Iterator[str]:
    yield f"Total: {_count(_total_params(modules))} parameters, {_count(costs.total.flops)} FLOPs"
    if not is_of_one_model and len(set(modules)) < len(modules):
        yield "Models of one class and size count as one in the parameters."
    if is_of_one_model and all(module.path for module in modules):
        yield "No method of the target itself was seen to run. The totals are those of the rows."
    if costs.has_while_loop:
        yield "The FLOPs count one iteration of each while_loop."
    if costs.uncounted:
        yield f"The FLOPs leave out {', '.join(sorted(costs.uncounted))}, whose cost is not known."


def summary(
    fn: Callable[..., Any], target: ModuleOrClass | None = None, *, operators: bool = False
) -> Callable[..., Summary]:
    """Returns a function that lists the sites that `fn` reaches, and computes nothing.

    They are the calls of its modules' methods, its points, and its calls of `jax.nn`'s functions,
    `einsum` and `dot_general`. Each row has a `.path`, which as `at` selects that call alone,
    and `.kind`, `.output`, `.type`, `.source`, `.params`, `.bytes` and `.flops`. Arrays may be
    given as `jax.ShapeDtypeStruct`s, so the model need not fit into memory.

    Args:
        fn: The function to trace.
        target: The model, as for `capture`.
        operators: Also list the calls of `jax.numpy` and `jax.lax`, and operators such as `+`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.relu)
        >>> [(row.path, row.params, row.flops) for row in jhooks.summary(model)(jnp.ones(2))]
        [('layers.0:dot_general', 0, 12), ('layers.0', 9, 15), (':relu', 0, 3), ('', 9, 18)]
    """
    # Building a recording checks `fn` and `target`, so a mistake raises here and not at the call.
    Recording(fn, target, "**", "__call__", (), reduce=None)
    if not isinstance(operators, bool):
        raise HookError(f"`operators` must be True or False, not {operators!r}.")

    def summarise(*args: Any, **kwargs: Any) -> Summary:
        more = [f"**:{name}" for name in function_names.operators()] if operators else []
        sites, program = all_sites(fn, target, args, kwargs, more)
        listed = {site.event.call for site in sites}

        def mark_of(note: object) -> SpanEdge | None:
            if isinstance(note, Note) and note.call in listed:
                return SpanEdge(note.call, is_start=note.kind == START)
            return None

        costs = Costs(program, mark_of)
        rows = []
        outermost = []
        for site in sites:
            span = costs.spans[site.event.call].pop(0)
            if not _is_idle_operator(site, span):
                rows.append(_row(site, span))
                if span.is_outermost and rows[-1].kind == "module":
                    outermost.append(_TopModule.of(site, rows[-1]))
        result = Summary(rows)
        is_of_one_model = target is not None and not isinstance(target, type)
        result._footer = list(_footer(outermost, costs, is_of_one_model))
        return result

    return summarise
