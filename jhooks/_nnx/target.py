"""An NNX object as a target: its modules are selected once, and pinned while the hook lives."""

import weakref
from typing import Any

from flax import nnx

from jhooks._core import Hook, Selector, Site, State, Target, diagnostics, registry
from jhooks._core.selector import Part
from jhooks._nnx import calls, classes, graph, marks
from jhooks._nnx.marks import Pin


def selected_modules(
    model: nnx.Module, selector: Selector, method: str | None
) -> list[tuple[Any, Pin]]:
    def has_method(x: Any) -> bool:
        return isinstance(x, nnx.Module) and (not method or classes.has_method(type(x), method))

    def at_once(part: Part) -> list[Site]:
        found = (Site(path, graph.find(model, path)) for path in part.spellings)
        return [site for site in found if has_method(site.subject)]

    named = list(map(at_once, selector.parts))  # For a hook on each path, no walk for each.
    sites = [site for found in named for site in found] if all(named) else graph.modules(model)
    # Any method of a module may call a function.
    of_any = {i for i, part in enumerate(selector.parts) if part.function and method == "__call__"}
    sites = [site for site in sites if of_any or has_method(site.subject)]
    # By this pin its calls tell that the whole model has run.
    selected = {id(model): (model, Pin("", frozenset()))} if selector.functions else {}
    for site in sites:
        hits = selector.hits(site.path, site.subject)
        if hits := hits if has_method(site.subject) else hits & of_any:
            _, first = selected.get(id(site.subject), (None, Pin(site.path, frozenset())))
            selected[id(site.subject)] = site.subject, Pin(first.path, first.parts | hits)
            diagnostics[selector].hits |= hits
    if diagnostics.misses(selector):
        diagnostics[selector].choices = [site.path for site in sites]
    return list(selected.values())


def of_object(model: nnx.Module, selector: Selector, modules: list[tuple[Any, Pin]]) -> Target:
    """Some `modules` of one NNX object, and the copies that are made of them while marked."""
    notes = diagnostics[selector]
    selected = [(weakref.ref(module), pin) for module, pin in modules]
    unmarked: set[str] = set()

    def follow(hook: Hook, state: State) -> str | None:
        # Unmarked, the model finds its unhooked programs again. But a hook disabled before its
        # first use stays marked: a step that returns a new model would otherwise lose it for good.
        is_unmarked = state is State.DISABLED and notes.has_matched
        is_on = hook.id in registry.live and not is_unmarked
        for ref, pin in selected:
            if (module := ref()) is not None:
                marks.pin(module, hook.id, pin if is_on else None)
                marks.pin(module, marks.disabled_key(hook.id), pin if is_unmarked else None)
                (unmarked.add if is_unmarked else unmarked.discard)(pin.path)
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
    return Target(
        label=type(model).__name__,
        why_unmatched=why_unmatched,
        accepts=None,
        needs=(calls.patches, marks.patches),
        recognised_by=(marks.patches,),
        given=weakref.ref(model),
        follow=follow,
    )
