"""Makes a site of each read of a parameter. The two libraries' adapters find the reads."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jhooks._core import Hook, Kind, Site, diagnostics, matching, registry, run_plainly, stack
from jhooks._core.dispatch import run_order
from jhooks._core.selector import NAME_ONLY
from jhooks._jax import HookError, closures, traces, trees


def names(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a selector is shown of a parameter: its path, and those of the modules above it."""
    yield path, value
    while path:
        yield (path := path.rpartition(".")[0]), NAME_ONLY


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Parameter(Site):
    """Its subject is the stored value."""

    paths: Mapping[int, Sequence[str]]  # From the targets of each hook, by its id.

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        return (name for path in self.paths.get(hook.id, ()) for name in names(path, self.subject))


class _Use(threading.local):
    """What has been read during one use of a model, by the id of the stored value and the path."""

    def __init__(self) -> None:
        self.reads: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.stored: dict[int, Any] = {}  # For the id of each result, what it was made from.

    def end(self) -> None:
        self.reads, self.stored = {}, {}


use = _Use()


def hooks() -> list[Hook]:
    """Those that apply to a read now. A parametrization itself reads what is stored."""
    running = stack.innermost(stack.Running)
    is_inside = running and running.match.hook.kind is Kind.PARAMETRIZATION
    return [] if is_inside else registry.view().parametrizations


def read(site: Parameter) -> Any:
    """What the model computes with in place of the parameter."""
    value = site.subject
    if id(value) in use.stored:  # The model has handed it on, as to a tied head.
        return value
    key = id(value), site.path, *site.paths
    if key in use.reads and all(map(traces.is_live, closures.tracers_in(use.reads[key]).values())):
        return use.reads[key][1]
    for match in run_order(site, hooks()):
        if (result := run_plainly(match, value)) is not None:
            value = _checked(result, value, str(match))
    if value is not site.subject:
        use.reads[key], use.stored[id(value)] = (site.subject, value), site.subject
    return value


def has_read(value: Any) -> bool:
    """Whether the model has got something else in place of this stored `value`."""
    return any(stored is value for stored in use.stored.values())


def _checked(result: Any, value: Any, who: str) -> Any:
    if not (trees.is_array(result) and result.shape == jnp.shape(value)):
        got = f"shape {result.shape}" if trees.is_array(result) else type(result).__name__
        raise HookError(
            f"{who} returned {got} for a parameter of shape {jnp.shape(value)}. Return an array of "
            "that shape, or None to keep it."
        )
    return jnp.array(result, copy=True)  # It is known by its identity, so no other may have that.


def report_misses(sites: Iterable[Parameter]) -> None:
    """Warns of each `at` that names none of the `sites` of a model, if that may be so."""
    unreported = (
        h for h in registry.view().parametrizations if not diagnostics[h.selector].choices
    )
    if hooks := [hook for hook in unreported if diagnostics.misses(hook.selector)]:
        for site in (sites := list(sites)):
            matching(site, hooks)
        diagnostics.report_misses(hooks, sites, "parameter")
