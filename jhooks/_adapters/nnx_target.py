"""An NNX object as a target: its modules are selected once, and pinned while the hook lives."""

import weakref
from typing import Any

from flax import nnx

from jhooks._adapters import nnx_classes, nnx_graph, nnx_marks
from jhooks._adapters.nnx import calls
from jhooks._core import Hook, Selector, Site, State, Target, diagnostics, registry
from jhooks._core.selector import Part

NEEDS = calls, nnx_marks.patches


def of_object(model: nnx.Module, selector: Selector, method: str | None) -> Target:
    """The modules of one NNX object that `selector` picks now, and copies made while marked."""
    notes, selected = diagnostics[selector], dict[int, tuple[weakref.ref[nnx.Module], str]]()

    def is_hookable(x: Any) -> bool:
        return isinstance(x, nnx.Module) and (not method or nnx_classes.has_method(type(x), method))

    def at_once(part: Part) -> list[Site]:
        found = (Site(path, nnx_graph.find(model, path)) for path in part.spellings)
        return [site for site in found if is_hookable(site.subject)]

    named = list(map(at_once, selector.parts))  # For a hook on each path, no walk for each.
    sites = [site for found in named for site in found]
    if not all(named):
        sites = [site for site in nnx_graph.modules(model) if is_hookable(site.subject)]
    for site in sites:
        if hits := selector.hits(site.path, site.subject):
            notes.hits |= hits
            selected.setdefault(id(site.subject), (weakref.ref(site.subject), site.path))
    if diagnostics.misses(selector):
        notes.choices = [site.path for site in sites]

    unmarked: set[str] = set()

    def follow(hook: Hook, state: State) -> str | None:
        # Unmarked, the model finds its unhooked programs again. But a hook disabled before its
        # first use stays marked: a step that returns a new model would otherwise lose it for good.
        is_asleep = state is State.DISABLED and notes.has_matched
        is_on = hook.id in registry.live and not is_asleep
        for ref, path in selected.values():
            if (module := ref()) is not None:
                nnx_marks.pin(module, hook.id, path if is_on else None)
                nnx_marks.pin(module, nnx_marks.asleep(hook.id), path if is_asleep else None)
                (unmarked.add if is_asleep else unmarked.discard)(path)
        if state is not State.ENABLED or not unmarked:
            return None
        return (
            f"has lost {min(unmarked)!r}: while it was disabled, that object was replaced by "
            "copies, as when a jitted step returns the model. Register it again, or on the class."
        )

    why_unmatched = (
        "An NNX target reaches that object and the copies made of it after registration. It "
        "misses a graphdef split earlier and nnx.cached_partial (register on the class, or split "
        "again), and a bound method taken earlier (call the module itself)."
    )
    return Target(type(model).__name__, why_unmatched, None, NEEDS, follow=follow)
