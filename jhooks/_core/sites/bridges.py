"""Carries hooks into a model of another library, as `nnx.bridge.ToNNX` and `ToLinen` wrap one.

The wrapped model is placed by its own library, from its own root. So a hook whose target lies
inside it needs nothing from here. For a hook from outside, the wrapper's path goes in front.
"""

from collections.abc import Iterable

from jhooks._core.registration import registry
from jhooks._core.registration.needs import Need
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import stack
from jhooks._core.sites.site import Bridge, Call, Site


def open_for_hooks(wrapper: Call) -> None:
    """As a bridge is called, lets the hooks that lead into it see the other library's calls."""
    for hook in registry.view().by_id.values():
        if wrapper.is_open_to(hook) and wrapper.crossing(hook):
            diagnostics[hook.selector].has_met_bridge = True
            registry.patch_every_library(hook)


def entered(own: type[Call]) -> Bridge | None:
    """The bridge that has just called a model whose calls are of the class `own`, if one has."""
    wrapper = stack.innermost(Call)
    if wrapper is None or not wrapper.is_bridge or isinstance(wrapper, own):
        return None
    hooks = filter(wrapper.is_open_to, registry.view().by_id.values())
    crossings = {hook: crossing for hook in hooks if (crossing := wrapper.crossing(hook))}
    if not crossings:
        return None
    is_kept = any(Need.KEPT_SITES in hook.needs for hook in crossings)
    by_id = {hook.id: crossing for hook, crossing in crossings.items()}
    return Bridge(by_id, wrapper.for_later() if is_kept else None)


def note_sites(bridge: Bridge, sites: Iterable[Site]) -> None:
    """Keeps the paths of a wrapped model, to suggest to a hook that selects nothing."""
    enabled = registry.view().by_id
    hooks = [enabled[hook_id] for hook_id in bridge.crossings if hook_id in enabled]
    suspects = [hook for hook in hooks if diagnostics.misses(hook.selector)]
    for site in sites if suspects else ():
        for hook in suspects:
            diagnostics.note_site(hook, site)
