"""Makes a site of each call of an NNX module."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from flax import nnx

from jhooks._core import Call, Hook, Kind, Match, call, diagnostics, matching, registry, stack
from jhooks._core.mutable_objects import candidates
from jhooks._core.site import Pinned, Run
from jhooks._jax import Patches, checkpoint, trees
from jhooks._nnx import classes, compat, graph, marks, parameters
from jhooks._nnx.marks import mark_of
from jhooks._nnx.mutation import NnxObjects
from jhooks._nnx.survey import Known, Model, Placed, position_of
from jhooks._sites import function_calls, points

_WRITERS = (
    Kind.FORWARD_PRE,
    Kind.WRAPPER,
    Kind.FORWARD,
    points.VALUE,
)  # They may change NNX objects.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Call(Call):
    model: Model
    known: Known

    def pinned(self) -> dict[int, Pinned]:
        found = dict(position_of(self.module, self.known).hooks)
        for hook, pin in mark_of(self.module)[0].items():
            path = max(self.model.paths.get((hook, pin), ""), pin.path, key=len)
            found[hook] = Pinned(path, *pin)
        return found

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        # A hook that a pre-hook has just added is not among those that the survey considered.
        return () if hook.id in self.model.considered else super().names(hook)

    def continues(self, caller: Call) -> bool:
        is_copy = type(self.module) is type(caller.module) and self.pinned() == caller.pinned()
        return self.module is caller.module or (is_copy and bool(self.pinned()))

    def rematerialised(self, body: Run, policy: Any, is_method: bool = True) -> Run:
        def run(*args: Any, **kwargs: Any) -> Any:
            hooks = [hook.fn for hook in registry.view().by_id.values() if hook.kind in _WRITERS]
            objects = NnxObjects(candidates((hooks, args, kwargs), (self.module, args, kwargs)))

            def transform(flat: Run) -> Any:
                return objects.across(lambda fn: jax.checkpoint(fn, policy=policy)(), flat)

            return checkpoint.through(transform, lambda: body(*args, **kwargs), (args, kwargs))

        return run

    def arrays(self) -> list[Any]:
        held = [x for _, x, _ in graph.walk(self.module) if nnx.Pytree not in type(x).__mro__]
        return trees.split(held, is_leaf=None)[0]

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
        return graph.stand_in(self.module, self.model.stand_ins)


def _intercept(
    module: nnx.Module, method: str, body: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    view = registry.consult(method == "__call__" or method in registry.view().methods)
    if not view.sees_calls:
        return body(*args, **kwargs)
    considered, enclosing = view.needing(patches), stack.innermost(_Call)
    is_inside = enclosing and considered <= enclosing.model.considered
    model = enclosing.model if enclosing and is_inside else Model(module, considered)
    known, to_mark = enclosing.known if enclosing else Known(), Placed()
    position = position_of(module, known)
    if not considered <= position.considered:
        sites, hooks = model.sites_in(module), [view.by_id[i] for i in sorted(considered)]
        hooks = [hook for hook in hooks if any(site.roots(hook.target, True) for site in sites)]
        to_mark, known = model.survey(sites, hooks, known)
        position = known[id(module)]
    elif is_inside and not (position.hooks or mark_of(module)[0] or view.needs_every_call):
        return body(*args, **kwargs)
    site = _Call(position.path, module, module=module, method=method, model=model, known=known)
    _report_copy_made_while_disabled(site, view)
    if not enclosing:
        _report_lost_hooks(site, view, is_reached=bool(to_mark))
    run = functools.partial(call, site, function_calls.scoped(site, body), args, kwargs)
    if view.parametrizations:
        run = functools.partial(parameters.during, site, model.labelled, run)
    output = marks.while_placed(to_mark, run) if to_mark else run()
    if to_mark and not enclosing:
        marks.unplace_copies(output)
    return output


def _report_lost_hooks(outermost: _Call, view: registry.View, is_reached: bool) -> None:
    """`is_reached` is whether a hook on a class has a target in the model."""
    if is_reached:
        own = [s for s in outermost.model.sites if type(s.subject) not in classes.NNX_ITSELF]
        diagnostics.report_misses(view.expected_in(outermost.method), own)
    for hook in view.unpinned:
        diagnostics.report_hidden(hook)
    if is_reached or len(view.unpinned) < len(view.by_id):
        _report_bound_methods(outermost, view)


def _report_copy_made_while_disabled(site: _Call, view: registry.View) -> None:
    for key, (path, _) in mark_of(site.module)[0].items():
        hook = view.by_id.get(marks.disabled_key(key))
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
    for bound in (bound for site in sites for bound in classes.stale_methods(site.subject)):
        # In a transform's copy of the model, it is still bound to the original.
        alike = [site.subject for site in sites if type(site.subject) is type(bound.__self__)]
        for module in [m for m in alike if m is bound.__self__] or alike:
            site = dataclasses.replace(
                outermost, subject=module, module=module, method=bound.__name__
            )
            for match in matching(site, [view.by_id[i] for i in site.pinned() if i in view.by_id]):
                diagnostics.warn_once(
                    match.hook,
                    "lost",
                    f"{match} misses calls through the bound method {bound.__name__} that the "
                    "model stored before registration. Call it on the module, or store it again.",
                )


def _install(patches: Patches) -> None:
    compat.NNX.require()
    classes.install(patches, _intercept)


patches = Patches(_install)
