"""Lists the sites that a function reaches: for a summary, and to suggest to an `at` that misses."""

import collections
import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from jhooks._core import At, Key, diagnostics
from jhooks._core.functions import function_names
from jhooks._core.selectors.parts import ANY_METHOD, Calls
from jhooks._core.tracing import Inputs
from jhooks._jax import HookError, describe, trees
from jhooks._jax.types import Args, Kwargs, Program, PyTree, Run
from jhooks._tools.capture.events import Event
from jhooks._tools.capture.recording import Miss, Recorded, Recording
from jhooks._tools.capture.traced_calls import TracedFunction


class Listed(NamedTuple):
    """One site, with the types of its output."""

    event: Event
    output: PyTree


class Listing(NamedTuple):
    sites: list[Listed]
    program: Program


def all_sites(fn: Run, target: object, args: Args, kwargs: Kwargs, more: At = ()) -> Listing:
    """Each call of a module's method, point, and call of a usual function or of one in `more`.

    It only traces `fn`. Arrays may be given as their types, and NNX objects are left as they were.
    """
    at: list[At] = [more, "**", *(f"**:{name}" for name in function_names.usual())]
    listing = _list(fn, target, args, kwargs, at)
    by_method = _named_by_method(listing.sites)
    return _list(fn, target, args, kwargs, [*at, *by_method]) if by_method else listing


def selected_sites(fn: Run, target: object, args: Args, kwargs: Kwargs, at: At) -> list[Listed]:
    """Like `all_sites`, for those that a user's `at` selects. It is an error if that misses."""
    return _list(fn, target, args, kwargs, at, is_lenient=False).sites


def run(
    recording: Recording, args: Args, kwargs: Kwargs, needs_gradients: bool = False
) -> Recorded:
    """Runs a user's `recording`. If its `at` misses, the error offers the sites that there are."""
    try:
        return recording.run(args, kwargs, needs_gradients)
    except Miss as miss:
        raise _explain(miss, recording, args, kwargs) from None


def _explain(miss: Miss, recording: Recording, args: Args, kwargs: Kwargs) -> HookError:
    selector = miss.hook.selector
    calls = [Calls(part.function, part.name, "**") for part in selector.parts if part.function]
    keys = []
    with contextlib.suppress(Exception):  # Then the paths of the modules will do.
        sites, _ = all_sites(recording.fn, recording.target, args, kwargs, calls)
        # With a class, `at` counts from each instance, and the keys from the outermost module.
        is_class = isinstance(recording.target, type)
        keys = [str(_from_target(site.event)) if is_class else site.event.name for site in sites]
    if not keys and not miss.has_run:
        return recording.nothing_reached(miss.hook)
    what = "module"
    if recording.method != "__call__":
        what += f" with the method {recording.method!r}"
    if calls:
        what += ", function call"
    problem = diagnostics.explain_miss(selector, f"{what} or point", keys, miss.part)
    return HookError(f"Cannot capture from {describe(recording.fn)}: {problem}")


def _from_target(event: Event) -> Key:
    return dataclasses.replace(event.call.key, path=event.call.relative)


def _named_by_method(sites: list[Listed]) -> list[At]:
    """The function calls that only the name of their method tells from others.

    That is so if several methods of a module call one function, or a module in its scope does.
    """
    methods = collections.defaultdict[Key, set[str]](set)
    shared = set()
    for site in sites:
        call = site.event.call
        if isinstance(call, TracedFunction) and call.details:
            key = _from_target(site.event)
            methods[key].add(call.scope.method)
            shared |= {Key(alias, function=key.function) for alias in call.details.aliases}
    at: list[At] = []
    for key, names in methods.items():
        is_ambiguous = len(names) > 1 or key in shared
        if is_ambiguous and function_names.is_known(key.function or ""):
            at += [str(dataclasses.replace(key, method=name)) for name in sorted(names)]
    return at


@jax.check_tracer_leaks(False)  # The sites are kept, though their tracers are never used again.
def _list(
    fn: Run, target: object, args: Args, kwargs: Kwargs, at: At, is_lenient: bool = True
) -> Listing:
    methods = "__call__", ANY_METHOD
    recording = Recording(
        fn, target, at, methods, ["output"], reduce=None, is_listing=True, is_lenient=is_lenient
    )
    # The arrays stay as they are, since nothing is computed.
    inputs = Inputs(fn, target, args, kwargs, take=lambda x: isinstance(x, jax.ShapeDtypeStruct))
    listings = []

    def list_sites(arrays: list[Any]) -> None:
        recorded = inputs.try_out(functools.partial(run, recording), arrays)
        sites = []
        for event in recorded.events:
            output = event.skeleton.fill(map(trees.abstract, event.record.values))
            sites.append(Listed(event, output))
        listings.append(Listing(sites, recorded.program))

    jax.eval_shape(list_sites, inputs.arrays)
    return listings[-1]
