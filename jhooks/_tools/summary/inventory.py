"""Makes a row of each site that a function reaches, and a table of those that were asked for."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from jax.interpreters import partial_eval

from jhooks._core import At
from jhooks._core.functions import function_names
from jhooks._core.selectors.parts import ANY_METHOD
from jhooks._jax import HookError, compat, trees
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._tools.capture.recording import Recording
from jhooks._tools.capture.site_list import Listing, all_sites, selected_sites
from jhooks._tools.capture.traced_calls import START, Note
from jhooks._tools.summary import residuals, weights
from jhooks._tools.summary.attribution import ANY_SITE, Attribution
from jhooks._tools.summary.costs import Costs
from jhooks._tools.summary.table import Branch, Row, Summary, with_commas
from jhooks._tools.summary.weights import Stored

T = TypeVar("T", bound=Summary[Any])


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `summary`. A mistake in them raises here, and not at the call."""

    fn: Run
    target: object
    at: At
    depth: int | None
    operators: bool = False

    def __post_init__(self) -> None:
        at = "**" if self.at is None else self.at
        Recording(self.fn, self.target, at, ("__call__", ANY_METHOD), (), reduce=None)
        if not isinstance(self.operators, bool):
            raise HookError(f"`operators` must be True or False, not {self.operators!r}.")
        if self.depth is not None and (type(self.depth) is not int or self.depth < 0):
            raise HookError(f"`depth` must be an integer that is not negative, not {self.depth!r}.")


def _parameters(listing: Listing) -> list[list[Stored]]:
    """Those of each site."""
    listed = {site.event.call for site in listing.sites}

    def is_start(note: object) -> bool:
        return isinstance(note, Note) and note.call in listed and note.kind == START

    found = weights.Weights(listing.program, is_start).found
    traced = {note.call: iter(each) for note, each in found.items()}
    parameters = []
    for site in listing.sites:
        call = site.event.call
        assert call.details
        own = next(traced[call], []) if call in traced else []
        parameters.append([*own, *map(Stored.of, call.details.constants)])
    return parameters


class Inventory:
    """All the sites of one call of a function. Each is known by its number in `listing`.

    Attributes:
        rows: One for each site, also for those that the table leaves out.
        shown: The numbers of those that it has.
    """

    def __init__(self, request: Request, args: Args, kwargs: Kwargs) -> None:
        fn = request.fn
        more: list[At] = []
        if request.operators:
            more += [f"**:{name}" for name in function_names.operators()]
        selected = None
        if request.at is not None:
            sites = selected_sites(fn, request.target, args, kwargs, request.at)
            selected = {site.event.name for site in sites}
            more.append(request.at)
        self.listing = all_sites(fn, request.target, args, kwargs, more)
        self.attribution = Attribution(self.listing)
        self._is_of_one_model = request.target is not None and not isinstance(request.target, type)
        self._calls = [site.event.call for site in self.listing.sites]
        self._around = list(map(self.attribution.sites_around, self._calls))
        self._parameters = _parameters(self.listing)

        # XLA would drop what is unused, such as a gradient that the optimizer ignores.
        jaxpr, _ = compat.without_consts(self.listing.program)
        used, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        self._costs = Costs(used, self.attribution)
        self._saved = residuals.saved_bytes(jaxpr, used, self.attribution)
        self.rows = self._rows()

        equations = self.attribution.by_site(self._costs.of("equations"))
        self.shown = [
            number
            for number, row in enumerate(self.rows)
            if (equations[number] or not self._is_operator(number))  # As `jnp.asarray(x)` has none.
            and (selected is None or row.path in selected)
            and (request.depth is None or row.depth <= request.depth)
        ]

    def _rows(self) -> list[Row]:
        flops = self.attribution.by_site(self._costs.of("flops"))
        backward_flops = self.attribution.by_site(self._costs.of("backward_flops"))
        saved = self.attribution.by_site(self._saved)
        rows = []
        for number, site in enumerate(self.listing.sites):
            call = site.event.call
            assert call.details
            arrays, _ = trees.split(site.output, trees.is_shaped)
            row = Row(
                path=site.event.name,
                kind=call.site,
                output=site.output,
                type=call.details.cls,
                source=call.details.source,
                params=weights.count([self._parameters[number]]),
                bytes=sum(map(residuals.bytes_of, arrays)),
                flops=flops[number],
                backward_flops=backward_flops[number],
                saved=saved[number],
                depth=self._depth(number),
            )
            rows.append(row)
        return rows

    def _is_operator(self, number: int) -> bool:
        call = self._calls[number]
        return call.site == "function" and call.key.function not in function_names.usual()

    def _depth(self, number: int) -> int:
        """How many modules lie around a site. One that calls its own methods counts once."""
        call = self._calls[number]
        around = [self._calls[i] for i in self._around[number]]
        paths = {outer.key.path for outer in around if outer.site == "module"}
        return len(paths - {call.key.path} if call.site == "module" else paths)

    def _is_whole_model(self, number: int) -> bool:
        """Whether no module holds it. One that a hook calls has no name, or one in brackets."""
        call = self._calls[number]
        path = call.key.path
        return call.site == "module" and (
            not self._around[number] or not path or path.endswith(">")
        )

    def table(self, cls: type[T], rows: Sequence[Row]) -> T:
        """A table of those among `rows`, which has one for each site, that are shown."""
        done: list[tuple[int, Branch]] = []
        for number in self.shown:  # A site finishes just after those inside it.
            inside: list[Branch] = []
            while done and number in self._around[done[-1][0]]:
                inside.append(done.pop()[1])
            done.append((number, Branch(rows[number], inside[::-1])))
        branches = [branch for _, branch in done]
        return cls.of([rows[number] for number in self.shown], branches, list(self._footer()))

    def _footer(self) -> Iterator[str]:
        paths = {i: call.key.path for i, call in enumerate(self._calls) if self._is_whole_model(i)}
        if self._is_of_one_model and not all(paths.values()):
            paths = {i: path for i, path in paths.items() if not path or "<" in self.rows[i].path}
        params = weights.count(self._parameters[i] for i in paths)
        flops = self._costs.of("flops").get(ANY_SITE, 0)
        yield f"Total: {with_commas(params)} parameters, {with_commas(flops)} FLOPs"
        if ANY_SITE in self._saved:
            backward_flops = with_commas(self._costs.of("backward_flops").get(ANY_SITE, 0))
            saved = with_commas(self._saved[ANY_SITE])
            yield f"Backward pass: {backward_flops} FLOPs, {saved} bytes saved for it"
        if self._is_of_one_model and all(paths.values()):
            yield "No method of the target itself was seen to run. The totals are of the rows."
        if self._costs.has_while_loop:
            yield "The FLOPs count one iteration of each while_loop."
        if self._costs.uncounted:
            names = ", ".join(sorted(self._costs.uncounted))
            yield f"The FLOPs leave out {names}, whose cost is not known."
