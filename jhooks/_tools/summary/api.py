"""Lists the sites of a model, with their costs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from jhooks._core import At
from jhooks._core.functions import function_names
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.selectors.parts import ANY_METHOD
from jhooks._jax import HookError, trees
from jhooks._tools.capture.recording import Recording
from jhooks._tools.capture.site_list import Listed, Listing, all_sites, selected_sites
from jhooks._tools.capture.traced_calls import START, Note, TracedCall
from jhooks._tools.summary import weights
from jhooks._tools.summary.costs import Costs, Span, SpanEdge
from jhooks._tools.summary.table import Branch, Row, Summary, with_commas
from jhooks._tools.summary.weights import Stored


def _row(site: Listed, span: Span, parameters: Sequence[Stored]) -> Row:
    call = site.event.call
    assert call.details
    arrays, _ = trees.split(site.output, trees.is_shaped)
    return Row(
        path=site.event.name,
        kind=call.site,
        output=site.output,
        type=call.details.cls,
        source=call.details.source,
        params=weights.count([parameters]),
        bytes=sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays),
        flops=span.cost.flops,
    )


def _is_idle_operator(site: Listed, span: Span) -> bool:
    """Whether it is a call such as `jnp.asarray(x)`, which adds nothing to the program."""
    call = site.event.call
    is_operator = call.site == "function" and call.key.function not in function_names.usual()
    return is_operator and not span.cost.equations


class _Entry(NamedTuple):
    """A row, with what it takes to select it, to nest it and to add it up."""

    row: Row
    call: TracedCall
    around: tuple[Any, ...]  # The calls that it lies in.
    parameters: Sequence[Stored]

    @property
    def depth(self) -> int:
        """How many modules lie around it. One that calls its own methods counts once."""
        paths = {call.key.path for call in self.around if call.site == "module"}
        return len(paths - {self.call.key.path} if self.row.kind == "module" else paths)

    @property
    def is_whole_model(self) -> bool:
        """Whether no module holds it. One that a hook calls has no name, or one in brackets."""
        path = self.call.key.path
        return self.row.kind == "module" and (not self.around or not path or path.endswith(">"))


def _entries(listing: Listing) -> tuple[list[_Entry], Costs]:
    listed = {site.event.call for site in listing.sites}

    def mark_of(note: object) -> SpanEdge | None:
        if isinstance(note, Note) and note.call in listed:
            return SpanEdge(note.call, is_start=note.kind == START)
        return None

    def is_start(note: object) -> bool:
        return mark_of(note) is not None and cast(Note, note).kind == START

    costs = Costs(listing.program, mark_of)
    found = weights.Weights(listing.program, is_start).found
    traced = {note.call: iter(each) for note, each in found.items()}
    entries = []
    for site in listing.sites:
        call = site.event.call
        assert call.details
        span = costs.spans[call].pop(0)
        own = next(traced[call], []) if call in traced else []
        parameters = [*own, *map(Stored.of, call.details.constants)]
        if not _is_idle_operator(site, span):
            entries.append(_Entry(_row(site, span, parameters), call, span.around, parameters))
    return entries, costs


def _nested(entries: Sequence[_Entry]) -> list[Branch]:
    """A site finishes just after those inside it."""
    done: list[tuple[_Entry, Branch]] = []
    for entry in entries:
        inside: list[Branch] = []
        while done and entry.call in done[-1][0].around:
            inside.append(done.pop()[1])
        done.append((entry, Branch(entry.row, inside[::-1])))
    return [branch for _, branch in done]


def _footer(entries: Sequence[_Entry], costs: Costs, is_of_one_model: bool) -> Iterator[str]:
    models = [entry for entry in entries if entry.is_whole_model]
    if is_of_one_model and not all(model.call.key.path for model in models):
        models = [model for model in models if not model.call.key.path or "<" in model.row.path]
    params = weights.count(model.parameters for model in models)
    yield f"Total: {with_commas(params)} parameters, {with_commas(costs.total.flops)} FLOPs"
    if is_of_one_model and all(model.call.key.path for model in models):
        yield "No method of the target itself was seen to run. The totals are those of the rows."
    if costs.has_while_loop:
        yield "The FLOPs count one iteration of each while_loop."
    if costs.uncounted:
        yield f"The FLOPs leave out {', '.join(sorted(costs.uncounted))}, whose cost is not known."


def summary(
    fn: Callable[..., Any],
    target: ModuleOrClass | None = None,
    *,
    at: At = None,
    depth: int | None = None,
    operators: bool = False,
) -> Callable[..., Summary]:
    """Returns a function that lists the sites that `fn` reaches, and computes nothing.

    They are the calls of its modules' methods, its points, and its calls of `jax.nn`'s functions,
    `einsum` and `dot_general`. Each row has a `.path`, which as `at` selects that call alone,
    and `.kind`, `.output`, `.type`, `.source`, `.params`, `.bytes` and `.flops`. Arrays may be
    given as `jax.ShapeDtypeStruct`s, so the model need not fit into memory.

    Args:
        fn: The function to trace.
        target: The model, as for `capture`.
        at: Keeps only the rows that this selects, as for `capture`. The totals stay the same.
        depth: Keeps only the rows inside at most this many modules. 1 gives the model's children.
        operators: Also list the calls of `jax.numpy` and `jax.lax`, and operators such as `+`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.relu)
        >>> [(row.path, row.params, row.flops) for row in jhooks.summary(model)(jnp.ones(2))]
        [('layers.0:dot_general', 0, 12), ('layers.0', 9, 15), (':relu', 0, 3), ('', 9, 18)]
    """
    # Building a recording checks `fn` and `target`, so a mistake raises here and not at the call.
    Recording(fn, target, "**" if at is None else at, ("__call__", ANY_METHOD), (), reduce=None)
    if not isinstance(operators, bool):
        raise HookError(f"`operators` must be True or False, not {operators!r}.")
    if depth is not None and (type(depth) is not int or depth < 0):
        raise HookError(f"`depth` must be an integer that is not negative, not {depth!r}.")

    def summarise(*args: Any, **kwargs: Any) -> Summary:
        more: list[At] = [f"**:{name}" for name in function_names.operators()] if operators else []
        selected = None
        if at is not None:
            selected = {site.event.name for site in selected_sites(fn, target, args, kwargs, at)}
            more.append(at)
        entries, costs = _entries(all_sites(fn, target, args, kwargs, more))
        kept = [entry for entry in entries if selected is None or entry.row.path in selected]
        kept = [entry for entry in kept if depth is None or entry.depth <= depth]

        is_of_one_model = target is not None and not isinstance(target, type)
        footer = list(_footer(entries, costs, is_of_one_model))
        return Summary.of([entry.row for entry in kept], _nested(kept), footer)

    return summarise
