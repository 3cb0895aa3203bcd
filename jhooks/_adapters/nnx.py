"""Makes a site of each call of an NNX module.

An NNX module knows neither its parent nor its name, and transforms copy it. So the outermost call
surveys the model, matches the hooks of each module in advance, and marks it with the result.
"""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from jhooks._adapters import compat, nnx_classes, nnx_graph, nnx_marks
from jhooks._adapters.nnx_marks import Position, mark_of
from jhooks._core import Call, Hook, Match, Site, call, diagnostics, registry, select, stack
from jhooks._jax import Patches, trees

_NOWHERE = Position("", (), frozenset())


@dataclasses.dataclass(frozen=True)
class _Model:
    """The outermost module called, since the last hook on a class was added."""

    module: nnx.Module
    considered: frozenset[int]  # The ids of the hooks on classes.
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def sites(self) -> list[Site]:
        return nnx_graph.modules(self.module)

    @functools.cached_property
    def paths(self) -> dict[tuple[int, str], str]:
        """The full path of each module that a hook on an object has pinned."""
        sites = reversed(self.sites)  # A tied module goes by its first path.
        return {pin: site.path for site in sites for pin in mark_of(site.subject)[0].items()}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Call(Call):
    method: str
    model: _Model
    known: collections.ChainMap[int, Position]  # By the id of each module surveyed.

    def pinned(self) -> dict[int, tuple[str, str]]:
        found = dict((_position(self.module, self.known) or _NOWHERE).hooks)
        for hook, below in mark_of(self.module)[0].items():
            found[hook] = max(self.model.paths.get((hook, below), ""), below, key=len), below
        return found

    def admits(self, hook: Hook) -> bool:
        # A hook that a pre-hook has just added is not among those that the survey considered.
        is_ruled_out = hook.id in self.model.considered and hook.id not in self.pinned()
        return hook.method == self.method and not is_ruled_out

    def arrays(self) -> list[Any]:
        return trees.split(nnx.state(self.module, graph=True), is_leaf=None)[0]

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        graphdef, state = nnx.split(self.module, graph=True)
        arrays, skeleton = trees.split(state, is_leaf=None)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        original = (lambda: None) if is_traced else weakref.ref(self.module)

        def rebuild(arrays: Sequence[Any]) -> Any:
            module = original()
            return nnx.merge(graphdef, skeleton.fill(arrays)) if module is None else module

        return arrays, rebuild

    def stand_in(self) -> Any:
        return nnx_graph.stand_in(self.module, self.model.stand_ins)


def _survey(
    sites: list[Site], hooks: list[Hook], considered: frozenset[int], known: Any
) -> list[tuple[nnx.Module, Position]]:
    """Decides which of the hooks on classes reach each module. Earlier decisions stand."""
    found: dict[int, tuple[nnx.Module, Position]] = {}
    for site in sites:
        module = site.subject
        old = _position(module, known) or Position(site.path, (), frozenset())
        so_far = found[id(module)][1] if id(module) in found else old._replace(path=site.path)
        hookable = [h for h in hooks if h.method and nnx_classes.has_method(type(module), h.method)]
        taken = old.considered | {hook for hook, _ in so_far.hooks}
        new = [(m.hook.id, (m.path, m.relative)) for m in select(site, hookable)]
        reaching = (*so_far.hooks, *(entry for entry in new if entry[0] not in taken))
        found[id(module)] = module, Position(so_far.path, reaching, considered)
    return list(found.values())


def _position(module: nnx.Module, known: Any) -> Position | None:
    return known.get(id(module)) or mark_of(module)[1]


def _intercept(
    module: nnx.Module, method: str, body: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    view = registry.consult(method == "__call__" or method in registry.view().methods)
    if not view.methods:
        return body(*args, **kwargs)
    considered, enclosing = view.needing(calls), stack.innermost(_Call)
    is_inside = enclosing and considered <= enclosing.model.considered
    model = enclosing.model if enclosing and is_inside else _Model(module, considered)
    known = enclosing.known if enclosing else collections.ChainMap[int, Position]()
    position, to_mark = _position(module, known) or _NOWHERE, list[tuple[nnx.Module, Position]]()
    if not considered <= position.considered:
        sites, hooks = model.sites, [view.by_id[i] for i in sorted(considered)]
        if module is not model.module:  # No part of the model: an argument, or made in the call.
            sites = nnx_graph.modules(module, f"<{type(module).__name__}>", sites[0])
        hooks = [hook for hook in hooks if any(site.roots(hook.target, True) for site in sites)]
        to_mark = _survey(sites, hooks, model.considered, known) if hooks else []
        unreached = Position("", (), model.considered)
        known = known.new_child({id(site.subject): unreached for site in sites})
        known.update({id(surveyed): position for surveyed, position in to_mark})
        position = known[id(module)]
        if hooks and not enclosing:
            own = [site for site in sites if type(site.subject) not in nnx_classes.NNX_ITSELF]
            diagnostics.report_misses(view.due_in(method), own)
    elif is_inside and not (position.hooks or mark_of(module)[0]):
        return body(*args, **kwargs)
    site = _Call(position.path, module, module=module, method=method, model=model, known=known)
    _report_copy_made_asleep(site, view)
    for hook in () if enclosing else view.unpinned:
        diagnostics.report_hidden(hook)
    if not enclosing and (to_mark or len(view.unpinned) < len(view.by_id)):
        _report_bound_methods(site, view)
    if not to_mark:
        return call(site, body, args, kwargs)
    output = nnx_marks.while_placed(to_mark, lambda: call(site, body, args, kwargs))
    if not enclosing:
        nnx_marks.unplace_copies(output)
    return output


def _report_copy_made_asleep(site: _Call, view: registry.View) -> None:
    for key, path in mark_of(site.module)[0].items():
        hook = view.by_id.get(nnx_marks.asleep(key))
        # If another thread enabled it, that may have been in the middle of this call.
        if hook and diagnostics[hook.selector].switched_by == threading.get_ident():
            diagnostics.warn_once(
                hook,
                "lost",
                f"{Match(hook, path, path)} does not fire in a copy or graphdef that was made "
                "while it was disabled. Make that again, or register the hook on the class.",
            )


def _report_bound_methods(outermost: _Call, view: registry.View) -> None:
    """Warns of each hook that is bypassed by a bound method which the model has stored."""
    sites = outermost.model.sites
    for bound in (bound for site in sites for bound in nnx_classes.stale_methods(site.subject)):
        # In a transform's copy of the model, it is still bound to the original.
        alike = [site.subject for site in sites if type(site.subject) is type(bound.__self__)]
        for module in [m for m in alike if m is bound.__self__] or alike:
            site = dataclasses.replace(
                outermost, subject=module, module=module, method=bound.__name__
            )
            for match in select(site, [view.by_id[i] for i in site.pinned() if i in view.by_id]):
                diagnostics.warn_once(
                    match.hook,
                    "lost",
                    f"{match} misses calls through the bound method {bound.__name__} that the "
                    "model stored before registration. Call it on the module, or store it again.",
                )


def _install(patches: Patches) -> None:
    compat.require()
    nnx_classes.install(patches, _intercept)


calls = Patches(_install)
