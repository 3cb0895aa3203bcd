"""Makes a site of each call of an NNX module."""

import collections
import dataclasses
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from jhooks._core import Call, Hook, Kind, Match, Site, Target, call, diagnostics, matching
from jhooks._core.functions import function_calls
from jhooks._core.modules.mutable_objects import candidates
from jhooks._core.registration import registry
from jhooks._core.sites import bridges, points, stack
from jhooks._core.sites.site import Bridge, Crossing, Packed, Pinned
from jhooks._hooks.parameters import parameter_reads
from jhooks._hooks.wrappers import checkpoint
from jhooks._jax import Patches, trees
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._nnx import classes, compat, graph, labels, marks
from jhooks._nnx.kept_calls import KeptCall
from jhooks._nnx.mutation import NnxObjects
from jhooks._nnx.survey import Model, Positions, ToMark, position_of

T = TypeVar("T")

# Hooks of these kinds run in the forward pass, and may change the NNX objects that they close over.
_MUTATING_KINDS = (Kind.FORWARD_PRE, Kind.WRAPPER, Kind.FORWARD, points.VALUE)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Call(Call):
    """One call of an NNX module's method. Its hooks were matched ahead of time."""

    model: Model
    positions: Positions

    # The latest result of `pinned`, after what it was made from. Each hook asks for it again.
    _latest: list[Any] = dataclasses.field(default_factory=list, init=False)

    def pinned(self) -> dict[int, Pinned]:
        # Neither of these is changed in place when a hook comes or goes.
        position = position_of(self.module, self.positions)
        pins = marks.pins_of(self.module)
        if not trees.same(self._latest[:2], [position, pins]):
            self._latest[:] = position, pins, self._combine(position, pins)
        return self._latest[2]

    def _combine(self, position: marks.Position, pins: marks.Pins) -> dict[int, Pinned]:
        found = dict(position.hooks)
        for hook_id, pin in pins.items():
            # A path starts at the outermost module called. But if that is only a part of the hook's
            # target, the path from the target is the longer one, and says more.
            path_in_model = self.model.pinned_paths.get((hook_id, pin), "")
            path = max(path_in_model, pin.path, key=len)
            found[hook_id] = Pinned(path, pin.path, pin.parts)
        return found

    def pinned_in_model(self, hook: Hook) -> list[Match]:
        modules = [site.subject for site in self.model.sites]
        found = [self._combine(position_of(x, self.positions), marks.pins_of(x)) for x in modules]
        return [Match(hook, *pinned[hook.id]) for pinned in found if hook.id in pinned]

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        if hook.id in self.model.considered:  # The survey has decided, and `pinned` has the answer.
            return ()
        # The hook was added after the survey, as by a pre-hook of this call.
        return super().names(hook)

    def crossing(self, hook: Hook) -> Crossing | None:
        if hook.id in self.model.considered:
            return dict(position_of(self.module, self.positions).crossings).get(hook.id)
        return super().crossing(hook)

    def is_in_run_of_part(self, hook: Hook) -> bool:
        pin = marks.pins_of(self.module).get(hook.id)
        if pin is None:
            return False
        path_in_model = self.model.pinned_paths.get((hook.id, pin), pin.path)
        return len(path_in_model) < len(pin.path)

    def is_bare_bridge(self) -> bool:
        method = getattr(type(self.module), self.method, None)
        return self.is_bridge and method.__module__.startswith("flax.")

    def for_later(self) -> KeptCall:
        return KeptCall.of(self, self.model)

    def continues(self, caller: Call) -> bool:
        if self.module is caller.module:
            return True
        if type(self.module) is not type(caller.module):
            return False
        # A transform's copy of a module is known by having the same hooks at the same paths.
        pinned = self.pinned()
        return bool(pinned) and pinned == caller.pinned()

    def rematerialised(self, body: Run, options: checkpoint.Options, is_method: bool = True) -> Run:
        def under_checkpoint(fn: Callable[[], Any]) -> Any:
            return jax.checkpoint(fn, policy=options.policy)()

        def run(*args: Any, **kwargs: Any) -> Any:
            # `jax.checkpoint` starts a trace, in which NNX would refuse changes to outer objects.
            # The body may change its module and arguments, and a hook whatever it closes over.
            enabled = registry.view().by_id.values()
            hook_fns = [hook.fn for hook in enabled if hook.kind in _MUTATING_KINDS]
            objects = NnxObjects(candidates((hook_fns, args, kwargs), (self.module, args, kwargs)))

            def transform(flat: Run) -> Any:
                return objects.across(under_checkpoint, flat)

            return checkpoint.through(
                transform, lambda: body(*args, **kwargs), (args, kwargs), options
            )

        return run

    def arrays(self) -> list[Any]:
        members = graph.walk(self.module)
        leaves = [x for _, x, _ in members if nnx.Pytree not in type(x).__mro__]
        arrays, _ = trees.split(leaves, is_leaf=None)
        return arrays

    def parameters(self) -> list[Any]:
        members = [x for _, x, _ in graph.walk(self.module) if nnx.Param in type(x).__mro__]
        arrays, _ = trees.split([x.get_raw_value() for x in members])
        return arrays

    def parameter_path(self) -> str | None:
        # A module has its path only if a hook on a class has had the model surveyed.
        return self.path if self.path or self.module is self.model.module else None

    def stored_parameters(self, path: str) -> list[Any]:
        held = jax.tree.leaves(graph.find(self.module, path), graph.is_node)
        members = {id(x): x for node in held for _, x, _ in graph.walk(node)}
        return [x.get_raw_value() for x in members.values() if isinstance(x, nnx.Param)]

    def pack(self) -> Packed:
        graphdef, state = nnx.split(self.module, graph=True)
        stored, skeleton = trees.split(state, is_leaf=None)
        own_labels = labels.labels_in(self.module)
        paths = labels.paths_of_arrays(state) if own_labels else [None] * len(stored)
        arrays, changed = parameter_reads.as_read(stored, paths)
        # A hook should get the user's own module where it can. A module that holds tracers is
        # of no use once its trace has ended, so that one is always built again.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in stored)
        original = None if is_traced else weakref.ref(self.module)
        # The user's module has the stored arrays. One that several parameters hold cannot stand for
        # the value of any, so their parametrizations run again.
        holders = collections.Counter(id(stored[i]) for i in changed)
        replaced = {i: stored[i] for i in changed if not is_traced and holders[id(stored[i])] == 1}

        def own_module() -> nnx.Module | None:
            # It has the stored values, so it will not do once its parametrizations have gone.
            return original() if original and labels.are_enabled(own_labels) else None

        def rebuild(arrays: Sequence[Any]) -> nnx.Module:
            module = own_module()
            return nnx.merge(graphdef, skeleton.fill(arrays)) if module is None else module

        def around(arrays: Sequence[Any], fn: Callable[[], T]) -> T:
            module = own_module()
            if module is not None:
                fn = functools.partial(labels.with_labels_again, module, own_labels, fn)
            pairs = [(replaced.get(i, arrays[i]), arrays[i]) for i in changed]
            return parameter_reads.replaying(pairs, fn)

        return Packed(arrays, rebuild, around) if own_labels else Packed(arrays, rebuild)

    def stand_in(self) -> nnx.Module:
        return graph.stand_in(self.module, self.model.stand_ins)


def _intercept(module: nnx.Module, method: str, body: Run, args: Args, kwargs: Kwargs) -> Any:
    """Runs `body`, a bound method of `module`, with its hooks.

    Each frame under `body` is repeated for every level of a deep model, and counts towards Python's
    recursion limit. So the helpers return before the body runs.
    """
    is_call = method == "__call__" or method in registry.view().methods
    view = registry.consult(is_call)
    if not view.sees_calls:
        return body(*args, **kwargs)
    bridge = bridges.entered(_Call)
    enclosing = None if bridge else stack.innermost(_Call)
    bridge = enclosing.model.bridge if enclosing else bridge
    class_hooks = view.needing(patches)
    if bridge:  # These are matched as the hooks on classes are, whatever their targets.
        class_hooks |= bridge.crossings.keys() & view.by_id.keys()
    if enclosing and _needs_no_site(module, enclosing, class_hooks, view):
        return body(*args, **kwargs)

    site, to_mark = _make_site(module, method, enclosing, class_hooks, view, bridge)
    is_outermost = enclosing is None
    _report_copy_made_while_disabled(site, view)
    if is_outermost:
        _report_lost_hooks(site, view, has_class_target=bool(to_mark))
    if site.is_bridge:
        bridges.open_for_hooks(site)

    run = functools.partial(call, site, function_calls.scoped(site, body), args, kwargs)
    if view.parametrizations:
        run = functools.partial(labels.with_labels, site, site.model.labelled, (args, kwargs), run)
    if not (to_mark or is_outermost):
        return run()
    output = marks.with_positions(to_mark, run) if to_mark else run()
    if is_outermost and to_mark:
        marks.clear_positions_of_copies(output)
    # Points and bridged modules show only as they run. A hook that was added meanwhile has seen
    # only part of the model, so misses are reported only if the hooks have stayed the same.
    if is_outermost and registry.view() is view:
        _report_misses(site, view, has_class_target=bool(to_mark))
    return output


def _report_misses(outermost: _Call, view: registry.View, has_class_target: bool) -> None:
    """Warns of each hook whose `at` has found nothing in this model."""
    if has_class_target:
        sites = outermost.model.sites
        own_sites = [site for site in sites if type(site.subject) not in classes.NNX_OWN_CLASSES]
        if outermost.bridge:
            bridges.note_sites(outermost.bridge, own_sites)
        diagnostics.report_misses(view.expected_in(outermost.method), own_sites)
    if outermost.method == "__call__":
        own_hooks = [hook for hook in view.by_id.values() if not outermost.entered_by(hook)]
        diagnostics.report_misses_behind_bridges(own_hooks)


def _needs_no_site(
    module: nnx.Module, enclosing: _Call, class_hooks: frozenset[int], view: registry.View
) -> bool:
    """Whether it is already known that no hook selects `module`, which `enclosing` calls."""
    if view.needs_every_call or not class_hooks <= enclosing.model.considered:
        return False
    position = position_of(module, enclosing.positions)
    is_surveyed = class_hooks <= position.considered
    return is_surveyed and not (position.hooks or position.crossings or marks.pins_of(module))


def _make_site(
    module: nnx.Module,
    method: str,
    enclosing: _Call | None,
    class_hooks: frozenset[int],
    view: registry.View,
    bridge: Bridge | None,
) -> tuple[_Call, ToMark]:
    """The site of a call, and the modules to mark while it runs, if it needed a survey."""
    if enclosing and class_hooks <= enclosing.model.considered:
        model = enclosing.model
    else:
        model = Model(module, class_hooks, bridge)

    positions = enclosing.positions if enclosing else Positions()
    position = position_of(module, positions)
    to_mark: ToMark = []
    is_surveyed = class_hooks <= position.considered
    if not is_surveyed:
        sites = model.sites_in(module)
        hooks = [view.by_id[hook_id] for hook_id in sorted(class_hooks)]
        present = {target.likeness for target in view.targets if _is_in(sites, target)}
        hooks_with_target = [
            hook for hook in hooks if hook.target.likeness in present or sites[0].entered_by(hook)
        ]
        positions, to_mark = model.survey(sites, hooks_with_target, positions)
        position = positions[id(module)]

    site = _Call(
        position.path,
        module,
        bridge=bridge,
        is_bridge=classes.is_bridge(type(module)),
        module=module,
        method=method,
        model=model,
        positions=positions,
    )
    return site, to_mark


def _is_in(sites: list[Site], target: Target) -> bool:
    return any(site.roots(target, only_first=True) for site in sites)


def _report_lost_hooks(outermost: _Call, view: registry.View, has_class_target: bool) -> None:
    """Warns of hooks that were meant for this model, and will not fire in it.

    `has_class_target` is whether some hook on a class has its target in the model.
    """
    for hook in view.unpinned:
        diagnostics.report_hidden(hook)
    has_hooks_on_objects = len(view.unpinned) < len(view.by_id)
    if has_class_target or has_hooks_on_objects:
        for site in outermost.model.sites:
            for bound in classes.stale_methods(site.subject):
                _report_stale_method(bound, outermost, view)


def _report_copy_made_while_disabled(site: _Call, view: registry.View) -> None:
    """Warns if the module still has the pin of a disabled hook, though that hook is enabled."""
    for key, pin in marks.pins_of(site.module).items():
        hook = view.by_id.get(marks.disabled_key(key))
        # Another thread may have enabled the hook in the middle of this call, which is no mistake.
        if hook and diagnostics[hook.selector].switched_by == threading.get_ident():
            match = Match(hook, pin.path, pin.path)
            diagnostics.warn_once(
                hook,
                "lost",
                f"{match} does not fire in a copy or graphdef that was made "
                "while it was disabled. Make that again, or register the hook on the class.",
            )


def _report_stale_method(bound: types.MethodType, outermost: _Call, view: registry.View) -> None:
    """Warns of each hook that is bypassed by `bound`, a method which the model has stored."""
    # In a transform's copy of the model, the method is still bound to the original module. We
    # cannot tell which module is the copy of that one, so we check all those of its class.
    modules = [site.subject for site in outermost.model.sites]
    same_class = [module for module in modules if type(module) is type(bound.__self__)]
    same_object = [module for module in same_class if module is bound.__self__]
    for module in same_object or same_class:
        site = dataclasses.replace(outermost, subject=module, module=module, method=bound.__name__)
        hooks = [view.by_id[hook_id] for hook_id in site.pinned() if hook_id in view.by_id]
        for match in matching(site, hooks):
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
