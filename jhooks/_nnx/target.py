"""An NNX object as a target: its modules are selected once, and pinned while the hook lives."""

import weakref

from flax import nnx

from jhooks._core import Hook, Selector, Site, Status, Target, diagnostics
from jhooks._core.registration import registry
from jhooks._nnx import calls, classes, copying, earlier_graphdefs, graph, marks
from jhooks._nnx.marks import Pin, Selected

_WHY_UNMATCHED = (
    "An NNX target reaches that object and the copies made of it after registration. It misses an "
    "earlier copy (register on the class), and a bound method taken earlier (call the module "
    "itself)."
)


def _candidate_sites(model: nnx.Module, selector: Selector, method: str | None) -> list[Site]:
    """The sites that `selector` must be tried on.

    To register a hook on each layer in turn would walk the model once for every layer. So if each
    part of `at` is a plain path to a module, those are looked up directly.
    """
    sites = []
    found_entries = set()  # An entry with two meanings is found if either of them is.
    for part in selector.parts:
        if part.plain_paths is None:
            return graph.modules(model)
        for path in part.plain_paths:
            module = graph.find(model, path)
            if graph.is_nnx_module(module) and graph.can_select(part, type(module), method):
                sites.append(Site(path, module))
                found_entries.add(id(part.given))
    if any(id(part.given) not in found_entries for part in selector.parts):
        return graph.modules(model)
    return sites


def selected_modules(model: nnx.Module, selector: Selector, method: str | None) -> list[Selected]:
    """The modules in `model` that `selector` selects, each with the pin to give it."""
    sites = _candidate_sites(model, selector, method)
    notes = diagnostics[selector]
    selected: dict[int, Selected] = {}
    if selector.functions:
        # We can warn that a function is never called only after the whole model has run. This pin
        # selects nothing, but lets the model's own call be recognised.
        selected[id(model)] = Selected(model, Pin("", frozenset()))
    for site in sites:
        module = site.subject
        hits = selector.hits(site.path, module)
        hits = {i for i in hits if graph.can_select(selector.parts[i], type(module), method)}
        leading_in = set()
        if method and classes.is_bridge(type(module)):
            leading_in = selector.behind_bridge(site.path, method)
            notes.leading_into_bridges |= leading_in
        if not hits and not leading_in:
            continue
        if id(module) in selected:  # A tied module keeps its first path.
            first = selected[id(module)].pin
            pin = Pin(first.path, first.parts | hits)
        else:
            pin = Pin(site.path, frozenset(hits))
        selected[id(module)] = Selected(module, pin)
        notes.hits |= hits
    if diagnostics.misses(selector):
        diagnostics.note_choices(selector, [(site.path, site) for site in sites])
    return list(selected.values())


def of_object(model: nnx.Module, selector: Selector, modules: list[Selected]) -> Target:
    """The target for some `modules` of `model`, and for the copies made while they are pinned."""
    notes = diagnostics[selector]
    selected = [(weakref.ref(module), pin) for module, pin in modules]
    given = weakref.ref(model)
    # The paths of the modules that were unpinned when the hook was disabled, until they are pinned
    # again. One that stays here has been freed meanwhile.
    unpinned_paths: set[str] = set()

    def on_status_change(hook: Hook, status: Status) -> str | None:
        # A pin changes the model's structure, so a disabled hook is unpinned to let the model find
        # its unhooked programs again. But a hook that is disabled before its first use stays
        # pinned: a step that returns a new model would otherwise lose it for good.
        is_suspended = status is Status.DISABLED and notes.has_matched
        is_pinned = hook.id in registry.live and not is_suspended
        alive = [Selected(module, pin) for ref, pin in selected if (module := ref()) is not None]
        earlier_graphdefs.on_status_change(hook, status, given(), alive)
        for module, pin in alive:
            marks.set_pin(module, hook.id, pin if is_pinned else None)
            marks.set_pin(module, marks.idle_key(hook.id), pin if is_suspended else None)
            if is_suspended:
                unpinned_paths.add(pin.path)
            else:
                unpinned_paths.discard(pin.path)
        if status is not Status.ENABLED or not unpinned_paths:
            return None
        lost = min(unpinned_paths)
        return (
            f"has lost {lost!r}: while it was disabled, that object was replaced by "
            "copies, as when a jitted step returns the model. Register it again, or on the class."
        )

    return Target(
        label=type(model).__name__,
        why_unmatched=_WHY_UNMATCHED,
        accepts=None,
        patches=(calls.patches, copying.patches),
        recognised_by=(copying.patches,),
        starts_keys=True,
        given=given,
        on_status_change=on_status_change,
    )
