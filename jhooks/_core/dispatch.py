"""Finds the hooks of a site, and runs one: traced into the program, or on the host."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jhooks._core import audit, registry, stack
from jhooks._core.diagnostics import diagnostics
from jhooks._core.hook import Hook
from jhooks._core.kinds import Kind
from jhooks._core.site import Match, Site, match
from jhooks._jax import HookError, callbacks, trees


def select(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, whether or not they will get to run."""
    matches = [found for hook in hooks if (found := match(hook, site))]
    for found in matches:
        diagnostics[found.hook.selector].hits.update(found.parts)
    return matches


def dispatch(site: Site, *kinds: Kind) -> list[Match]:
    """The enabled hooks of those kinds that apply to `site`, in the order in which they run."""
    view, pinned = registry.view(), site.pinned()
    hooks = [view.by_id[i] for i in pinned if i in view.by_id]
    hooks += [hook for hook in view.unpinned if hook.id not in pinned]
    matches = select(site, [hook for hook in hooks if hook.kind in kinds])
    for found in matches:
        diagnostics[found.hook.selector].has_matched = True
    return sorted(matches, key=lambda found: found.hook.order)


def run_plainly(found: Match, *args: Any, scan_indices: Sequence[Any] | None = None) -> Any:
    """Calls the hook here and now."""
    return stack.within(stack.Running(found, scan_indices), found.hook.fn, *args)


def run(found: Match, *args: Any, module: Sequence[Any] = (), state: audit.Arrays = list) -> Any:
    """Runs `hook(*module, *args)` as part of the program. A host hook gives None.

    `state` lists arrays that the hook might replace instead of returning something.
    """
    if not found.hook.host:
        return audit.traced(found, functools.partial(run_plainly, found), (*module, *args), state)
    arrays, skeleton = trees.export(args)

    def receive(arrays: list[Any], scan_indices: list[Any]) -> None:
        result = run_plainly(found, *module, *skeleton.fill(arrays), scan_indices=scan_indices)
        check_observer(str(found), result)

    return callbacks.send(arrays, receive)


def check_observer(who: str, result: Any) -> None:
    if result is not None:
        raise HookError(
            f"{who} returned {type(result).__name__}, but it runs on the host, where a hook only "
            "observes. Return None. To change the value, use a hook without host=True."
        )
