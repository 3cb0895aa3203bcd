"""Makes a site of each call of an NNX module."""

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from jhooks._core import Call, Hook, Kind, Match, Site, Target, diagnostics, lifting, matching
from jhooks._core.interceptor import Located, Locator, intercept
from jhooks._core.modules.mutable_objects import candidates
from jhooks._core.registration import registry
from jhooks._core.registration.registry import View
from jhooks._core.sites import bridges, points, stack
from jhooks._core.sites.owners import Identity
from jhooks._core.sites.site import Bridge, Crossing, Packed, Pinned, Transform
from jhooks._hooks.parameters import parameter_reads
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION
from jhooks._hooks.wrappers.wrapping import WRAPPER
from jhooks._jax import Patches, trees
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._nnx import classes, compat, earlier_graphdefs, graph, identity, marks
from jhooks._nnx.kept_calls import KeptCall
from jhooks._nnx.mutation import NnxObjects
from jhooks._nnx.reads import labels
from jhooks._nnx.survey import NnxModel, Positions, ToMark, position_of

T = TypeVar("T")

# Hooks of these kinds run in the forward pass, and may change the NNX objects that they close over.
_MUTATING_KINDS = (Kind.FORWARD_PRE, WRAPPER, Kind.FORWARD, points.VALUE)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class NnxCall(Call):
    """One call of an NNX module's method. Its hooks were matched ahead of time."""

    model: NnxModel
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

    def _combine(self, position: marks.PositionInModel, pins: marks.Pins) -> dict[int, Pinned]:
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

    def identity(self) -> Identity:
        # A module that the model does not hold has a path such as `<Teacher>`, and is a model too.
        calls = [self, *(x for x in stack.thread.entries if isinstance(x, NnxCall))]
        foreign = (call.module for call in calls if call.path.endswith(">"))
        return identity.of(next(foreign, self.model.module), self.module)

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

    def lifted(self, body: Run, transform: Transform, is_method: bool = True) -> Run:
        def run(*args: Any, **kwargs: Any) -> Any:
            # A transform starts a trace, in which NNX would refuse changes to outer objects.
            # The body may change its module and arguments, and a hook whatever it closes over.
            enabled = registry.view().by_id.values()
            hook_fns = [hook.fn for hook in enabled if hook.kind in _MUTATING_KINDS]
            objects = NnxObjects(candidates((hook_fns, args, kwargs), (self.module, args, kwargs)))

            def with_objects(flat: Run) -> Any:
                return objects.across(lambda fn: transform(fn)(), flat)

            return lifting.through(with_objects, lambda: body(*args, **kwargs), (args, kwargs))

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

    def stored_parameters(self) -> list[Any]:
        members = {id(x): x for _, x, _ in graph.walk(self.module)}
        held = [x.get_raw_value() for x in members.values() if isinstance(x, nnx.Param)]
        return trees.numbers(held)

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


class _NnxLocator(Locator):
    def is_run(self, context: classes.CalledMethod) -> bool:
        return context.name == "__call__" or context.name in registry.view().methods

    def locate(
        self, context: classes.CalledMethod, args: Args, kwargs: Kwargs, view: View
    ) -> Located:
        module, method = context
        bridge = bridges.entered(NnxCall)
        enclosing = None if bridge else stack.innermost(NnxCall)
        bridge = enclosing.model.bridge if enclosing else bridge
        class_hooks = view.needing(patches)
        if bridge:  # These are matched as the hooks on classes are, whatever their targets.
            class_hooks |= bridge.crossings.keys() & view.by_id.keys()
        if enclosing and _needs_no_site(module, enclosing, class_hooks, view):
            return Located()

        site, to_mark = _make_site(module, method, enclosing, class_hooks, view, bridge)
        is_outermost = enclosing is None
        earlier_graphdefs.refuse_missed_hooks(module, method)
        if is_outermost:
            _refuse_stale_methods(site, view, has_class_target=bool(to_mark))
        has_labels = bool(view.of_kind(PARAMETRIZATION))

        def with_marks(run: Callable[[], T]) -> T:
            if has_labels:
                labelled = site.model.labelled
                run = functools.partial(labels.with_labels, site, labelled, (args, kwargs), run)
            if not to_mark:
                return run()
            output = marks.with_positions(to_mark, run)
            if is_outermost:
                marks.clear_positions_of_copies(output)
            return output

        def own_sites() -> list[Site]:
            # Only a hook on a class can have missed unnoticed, and only if its target is here.
            sites = site.model.sites if to_mark else []
            return [x for x in sites if type(x.subject) not in classes.NNX_OWN_CLASSES]

        around = with_marks if to_mark or has_labels else None
        return Located(site, around, model=own_sites if is_outermost else None)


def _needs_no_site(
    module: nnx.Module, enclosing: NnxCall, class_hooks: frozenset[int], view: View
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
    enclosing: NnxCall | None,
    class_hooks: frozenset[int],
    view: View,
    bridge: Bridge | None,
) -> tuple[NnxCall, ToMark]:
    """The site of a call, and the modules to mark while it runs, if it needed a survey."""
    if enclosing and class_hooks <= enclosing.model.considered:
        model = enclosing.model
    else:
        model = NnxModel(module, class_hooks, bridge)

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

    site = NnxCall(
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


def _refuse_stale_methods(outermost: NnxCall, view: View, has_class_target: bool) -> None:
    """Raises for a hook that a method which this model has stored will bypass.

    `has_class_target` is whether some hook on a class has its target in the model.
    """
    has_hooks_on_objects = len(view.unpinned) < len(view.by_id)
    if has_class_target or has_hooks_on_objects:
        for site in outermost.model.sites:
            for bound in classes.stale_methods(site.subject):
                _refuse_stale_method(bound, outermost, view)


def _refuse_stale_method(bound: types.MethodType, outermost: NnxCall, view: View) -> None:
    """Raises for a hook that is bypassed by `bound`, a method which the model has stored."""
    # In a transform's copy of the model, the method is still bound to the original module. We
    # cannot tell which module is the copy of that one, so we check all those of its class.
    modules = [site.subject for site in outermost.model.sites]
    same_class = [module for module in modules if type(module) is type(bound.__self__)]
    same_object = [module for module in same_class if module is bound.__self__]
    for module in same_object or same_class:
        site = dataclasses.replace(outermost, subject=module, module=module, method=bound.__name__)
        hooks = [view.by_id[hook_id] for hook_id in site.pinned() if hook_id in view.by_id]
        for match in matching(site, hooks):
            diagnostics.cannot_reach(
                match.hook,
                "lost",
                f"{match} misses calls through the bound method {bound.__name__} that the model "
                "stored before registration. Call it on the module, or leave it out of `at`.",
            )


def _install(patches: Patches) -> None:
    compat.NNX.require()
    classes.install(patches, functools.partial(intercept, _NnxLocator()))


patches = Patches(_install)
