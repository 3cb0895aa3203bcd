"""Makes a site of each read of a parameter. `_linen` and `_nnx` find the reads."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from jhooks._core import Hook, Kind, Match, Site, diagnostics, matching, run_plainly
from jhooks._core.dispatch import run_order
from jhooks._core.registration import registry
from jhooks._core.registration.needs import Need
from jhooks._core.selectors.paths import is_under, stretches
from jhooks._core.selectors.selector import names_of_parameter
from jhooks._core.sites import stack
from jhooks._jax import HookError, bracket, closures, traces, trees

T = TypeVar("T")

# A module's parameters are found by way of its call, whether or not that has hooks.
PARAMETRIZATION = Kind("parametrization", ("value",), needs=Need.EVERY_CALL, may_have_state=True)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Parameter(Site):
    """A parameter that is being read. The subject is its stored value.

    Its parent is the place of its module, if a read can come before that module is called.

    Attributes:
        paths: By the id of a hook, the parameter's path from each of that hook's targets.
    """

    paths: Mapping[int, Sequence[str]]

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        for path in self.paths.get(hook.id, ()):
            yield from names_of_parameter(path, self.subject)


class _Use(threading.local):
    """What has been read during one use of a model, which is one call of its outermost module.

    A model may read a parameter several times, but the hooks should run on it only once.

    Attributes:
        reads: The stored value and the parametrized value of each read. The key has the id of the
            stored value, its path, and the ids of the hooks.
        stored: By the id of a parametrized value, the stored value from which it was made.
        guarded: The keys of the `reads` whose results the model must not store.
        kept: The paths of the parameters that were read and that no hook has changed.
        replayed: In a backward hook, what the forward pass read, by the id of what the module has.
    """

    def __init__(self) -> None:
        self.reads: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.stored: dict[int, Any] = {}
        self.guarded: set[tuple[Any, ...]] = set()
        self.kept: set[str] = set()
        self.replayed: dict[int, Any] = {}

    def end(self) -> None:
        self.reads = {}
        self.stored = {}
        self.guarded = set()
        self.kept = set()


use = _Use()


def hooks() -> list[Hook]:
    """The parametrizations that apply to a read made at this moment.

    None apply while one of them runs, so a parametrization itself reads the stored values.
    """
    running = stack.innermost(stack.Running)
    if running and running.match.hook.kind is PARAMETRIZATION:
        return []
    return registry.view().of_kind(PARAMETRIZATION)


def hooks_for(site: Parameter) -> list[Hook]:
    """Those of `hooks()` by whose targets the parameter is known."""
    if not hooks():
        return []
    enabled = registry.view().by_id
    return [enabled[hook_id] for hook_id in site.paths if hook_id in enabled]


def strict(hooks: Iterable[Hook]) -> list[Hook]:
    """Those that are refused where they would miss a read, or get a wrong one."""
    return [hook for hook in hooks if Need.NO_REFUSALS not in hook.needs]


def candidates(path: str, pinned: Collection[int] = ()) -> list[Hook]:
    """The parametrizations that may select the parameter at `path`, whose module has `pinned`."""
    found = registry.view().candidates(pinned, stretches(path))
    return [hook for hook in found if hook.kind is PARAMETRIZATION]


def read(site: Parameter) -> Any:
    """The value that the model computes with in place of the parameter."""
    stored = site.subject
    if id(stored) in use.replayed:
        return use.replayed[id(stored)]
    if id(stored) in use.stored and has_read(use.stored[id(stored)]):
        # The value is parametrized already. The model has passed it on as another module's
        # parameter, as it does for a tied head.
        return stored

    key = id(stored), site.path, *site.paths
    if key in use.reads and _is_usable(use.reads[key]):
        _, value = use.reads[key]
        return value

    value = stored
    for match in run_order(site, hooks_for(site)):
        result = stack.within(site, _run, match, stored, value)
        if result is not None:
            value = _checked(result, value, str(match))
            if strict([match.hook]):
                use.guarded.add(key)
    if key not in use.guarded:
        use.kept.add(site.path)
    if value is not stored:
        use.reads[key] = stored, value
        use.stored[id(value)] = stored
    return value


def _run(match: Match, stored: Any, value: Any) -> Any:
    prepared = match.hook.runner.prepare(match, weights=[stored])
    return run_plainly(match, value, prepared=prepared)


def _is_usable(earlier_read: tuple[Any, Any]) -> bool:
    """False for a read made in an inner trace that has ended, whose tracers would leak."""
    tracers = closures.tracers_in(earlier_read).values()
    return all(map(traces.is_live, tracers))


def has_read(value: Any) -> bool:
    """Whether the model has been given a parametrized value for the stored `value` in this use."""
    return any(key[0] == id(value) for key in use.guarded)


def has_read_under(path: str, value: Any) -> bool:
    """Like `has_read`, for a read at `path` or inside it."""
    return any(key[0] == id(value) and is_under(key[1], path) for key in use.guarded)


def as_read(arrays: Sequence[Any], paths: Sequence[str | None]) -> tuple[list[Any], list[int]]:
    """For a backward hook, `arrays` as the forward pass has read them, and which have changed.

    Two parameters may hold one array, so each is also known by its path, or one inside its box.
    """
    reads = collections.defaultdict[int, list[tuple[str, Any]]](list)
    for (stored_id, read_path, *_), read in use.reads.items():
        if _is_usable(read):
            reads[stored_id].append((read_path, read[1]))
    values = list(arrays)
    changed = []
    for i, (array, path) in enumerate(zip(arrays, paths, strict=True)):
        for read_path, value in reads.get(id(array), ()):
            if path is not None and is_under(path, read_path):
                values[i] = value
                changed.append(i)
                break
    return values, changed


def replaying(pairs: Sequence[tuple[Any, Any]], fn: Callable[[], T]) -> T:
    """Calls `fn`, a backward hook, in which the first array of each pair reads as the second."""
    outer = dict(vars(use))

    def enter() -> None:
        use.end()
        use.replayed = {id(x): value for held, value in pairs for x in (held, value)}

    return bracket(enter, fn, lambda: vars(use).update(outer))


def write_refusal(path: str, example: str = "") -> HookError:
    return HookError(
        f"The model writes to the parameter {path!r} after reading it{example}. That would store "
        "the parametrization's result for good. Leave it out of `at`, or do that work in the "
        "parametrization. A watch of 'param_grad' is a parametrization too."
    )


def _checked(result: Any, value: Any, who: str) -> Any:
    if not (trees.is_array(result) and result.shape == jnp.shape(value)):
        got = f"shape {result.shape}" if trees.is_array(result) else type(result).__name__
        raise HookError(
            f"{who} returned {got} for a parameter of shape {jnp.shape(value)}. Return an array of "
            "that shape, or None to keep it."
        )
    # Parametrized values are recognised by their id, but a hook may return an array that is also in
    # use elsewhere. The copy has an id of its own.
    return jnp.array(result, copy=True)


def report_misses(
    list_sites: Callable[[list[Hook]], Iterable[Parameter]],
    is_covered: Callable[[Hook], bool] = lambda hook: True,
) -> None:
    """Warns of each parametrization whose `at` names no parameter of a model.

    Listing every parameter is costly, so `list_sites` is called only if a hook may have missed.
    `is_covered` tells whether they include all the parameters of a hook's target.
    """
    with_misses = filter(_has_unreported_miss, registry.view().of_kind(PARAMETRIZATION))
    suspects = list(filter(is_covered, with_misses))
    if not suspects:
        return
    sites = list(list_sites(suspects))
    # A parameter that exists is no miss, even if this call has not read it.
    for site in sites:
        matching(site, suspects)
    diagnostics.report_misses(suspects, sites, "parameter")


def _has_unreported_miss(hook: Hook) -> bool:
    is_reported = bool(diagnostics[hook.selector].choices)
    return not is_reported and bool(diagnostics.misses(hook.selector))
