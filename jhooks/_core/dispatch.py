"""Finds the hooks of a site, in the order in which they run."""

from collections.abc import Iterable

from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import numbering
from jhooks._core.sites.site import Site, match
from jhooks._jax import HookError, frames
from jhooks._jax.effects import late_rules


def matching(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, whether or not they will get to run."""
    matches = []
    for hook in hooks:
        found = match(hook, site)
        if found:
            matches.append(found)
    for found in matches:
        diagnostics[found.hook.selector].hits.update(found.parts)
    return matches


def candidates(site: Site) -> list[Hook]:
    """The enabled hooks, without most of those that cannot apply to `site`."""
    if site.bridge:  # Its names have a beginning that differs from hook to hook.
        return list(registry.view().by_id.values())
    return registry.view().candidates(site.pinned(), site.possible_names())


def dispatch(site: Site, *kinds: Kind) -> list[Match]:
    """The enabled hooks of those kinds that apply to `site`, in the order in which they run."""
    hooks = [hook for hook in candidates(site) if hook.kind in kinds]
    return in_order(site, numbering.numbered(site, matching(site, hooks)))


def run_order(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, whose visits are not counted, in order."""
    return in_order(site, matching(site, hooks))


def in_order(site: Site, matches: Iterable[Match]) -> list[Match]:
    """Those of the numbered `matches` that are to run, in order. Each is noted as having fired."""
    due = by_number(site, matches)
    for found in due:
        diagnostics.matched(found, site)
        if found.hook.id not in registry.shared.hooks:
            _guard_custom_derivatives(found)
    return sorted(due, key=lambda found: found.hook.order)


def _guard_custom_derivatives(found: Match) -> None:
    """A hook that ends with its trace would be missing from a rule that JAX traces after that."""
    hook = found.hook
    if hook.kind.is_internal or hook.kind.is_backward or hook.id not in registry.live:
        return
    # A rule that registers the hook itself does so each time that it is traced.
    calls = frames.custom_calls()[diagnostics[hook.selector].custom_calls_around :]
    if not calls:
        return
    # Programs keep the check, so it must not hold the hook, whose closure may have tracers.
    hook_id = hook.id
    message = (
        f"{found} has ended, and would be lost from this gradient: it applies inside a function "
        "with a custom derivative, whose rules JAX traces only now. Take the gradient inside the "
        "hook's `with` or the swept function, or register the hook outside jit."
    )

    def check() -> None:
        if hook_id not in registry.live:
            raise HookError(message)

    late_rules.on_derivative(calls, hook.fn, check)


def by_number(site: Site, matches: Iterable[Match]) -> list[Match]:
    """The numbered `matches`, without those that select another call of the module."""
    due = []
    for found in matches:
        if not found.hook.goes_by_number:
            due.append(found)
            continue
        numbering.check_run(found, site)
        parts = found.parts - diagnostics.shadowed(found.hook.selector)
        kept = site.select_by_number(found._replace(parts=parts)) if parts else None
        if kept:
            due.append(kept)
            diagnostics.note_reached(kept)
    return due
