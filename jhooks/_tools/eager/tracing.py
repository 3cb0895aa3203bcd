"""Traces a function with pauses at its sites, and says for which calls that trace will do."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from jhooks._core import At, Hook, Kind, Selector, diagnostics, tracing
from jhooks._core.api.registering import with_runner
from jhooks._core.functions.functions import Function
from jhooks._core.modules import libraries
from jhooks._core.registration import registry, targets
from jhooks._core.registration.needs import Need
from jhooks._core.selectors.parts import Calls
from jhooks._core.tracing import Ending
from jhooks._hooks.state import state_passing
from jhooks._jax import HookError, compat, describe
from jhooks._jax.effects import passing
from jhooks._jax.effects.effect_types import returned_effect
from jhooks._jax.types import Program, Run
from jhooks._tools.eager import captures
from jhooks._tools.eager.pausing import EAGER, EAGER_KINDS, PausedSite
from jhooks._tools.eager.signatures import EagerInputs


class TraceDemands(NamedTuple):
    """What the hooks of the moment need from a trace.

    Attributes:
        traced: The ids of the hooks that cannot be eager, and so are part of the trace.
        on_objects: The ids of the others that know their modules by marks, as on an NNX object.
    """

    traced: frozenset[int]
    on_objects: frozenset[int]
    methods: frozenset[str]
    functions: frozenset[Function]
    has_states: bool

    @classmethod
    def now(cls) -> "TraceDemands":
        hooks = registry.view().by_id.values()
        eager = [hook for hook in hooks if hook.kind in EAGER_KINDS]
        return cls(
            traced=frozenset(hook.id for hook in hooks if hook.kind not in EAGER_KINDS),
            on_objects=frozenset(hook.id for hook in eager if hook.target.accepts is None),
            methods=frozenset({"__call__", *(name for hook in eager for name in hook.methods)}),
            functions=frozenset(function for hook in eager for function in hook.selector.functions),
            has_states=any(hook.runner.has_state for hook in eager),
        )


class ModuleAddress(NamedTuple):
    """Where to find the user's own module for a site: in which of the objects, and at what path."""

    root: int
    path: str


@dataclasses.dataclass
class PausedProgram:
    """A function as a program.

    Attributes:
        passengers: Those of the program's last arguments and results.
        origins: For each site whose hooks are known by marks, where its module is.
        follows_objects: Whether `origins` is enough to match any later hook on an object.
        tripwires: One for each hook of a capture in the function; see `captures.py`.
        traced_with_captures: The ids of the hooks that those have made part of the trace.
        signature: That of the calls for which it will do. None if it is good for only one.
    """

    program: Program
    passengers: list[passing.Passenger]
    sites: list[PausedSite]
    needs: TraceDemands
    origins: dict[PausedSite, ModuleAddress]
    follows_objects: bool
    ending: Ending
    tripwires: list[Hook]
    traced_with_captures: frozenset[int]
    signature: list[object] | None

    def serves(self, inputs: EagerInputs, needs: TraceDemands) -> bool:
        own = self.needs
        return (
            needs.traced == own.traced
            and (self.follows_objects or needs.on_objects == own.on_objects)
            and needs.methods <= own.methods
            and needs.functions <= own.functions
            and needs.has_states <= own.has_states
            and (not self.tripwires or self.traced_with_captures == _traced_with_captures())
            and inputs.has_signature(self.signature)
        )


def _traced_with_captures() -> frozenset[int]:
    return captures.traced_with_captures(registry.view().by_id.values())


_MARKING = Kind(EAGER.title, is_internal=True)


def _no_function() -> None:
    """These hooks only say which sites are which."""


class _Gatherer:
    """The function of a hook that adds each site to a list."""

    # Each site searches what the hooks hold. Without a `__dict__`, that skips the earlier sites.
    __slots__ = ("_sites",)

    def __init__(self, sites: list[PausedSite]) -> None:
        self._sites = sites

    def __call__(self, site: PausedSite) -> None:
        self._sites.append(site)


def _hooks_on_every_site(needs: TraceDemands, sites: list[PausedSite]) -> list[Hook]:
    """Each site that they meet is added to `sites`."""
    functions = needs.functions
    at: list[At] = ["**", *(Calls(function, str(function.serial), "**") for function in functions)]
    hooks = []
    for method in sorted(needs.methods):
        every = dataclasses.replace(targets.selector(at), is_lenient=True)
        target = targets.every_module()
        hook = Hook(EAGER, _Gatherer(sites), target, every, method, own_needs=Need.KEPT_SITES)
        hooks.append(with_runner(hook, state=() if needs.has_states else None))
    return hooks


def choosing_hook(target: object, at: At, with_marks: bool = True) -> Hook:
    """The hook that selects the sites at which to cut ahead of time."""
    selector = dataclasses.replace(targets.selector(at), is_lenient=True)
    if target is None:
        return Hook(EAGER, _no_function, targets.any_model(), selector, "__call__")
    found = targets.resolve(target, selector, "__call__")
    if found.accepts is None and not with_marks:
        found = targets.of_class(type(target), outermost=True)
    return Hook(EAGER, _no_function, found, selector, "__call__")


def _marking_hooks(roots: Sequence[object]) -> dict[int, Hook]:
    """For each root that is a model, a hook that never fires, but marks each module in it."""
    hooks = {}
    for i, root in enumerate(roots):
        if libraries.is_module(root):
            selector = dataclasses.replace(Selector.parse("**"), is_lenient=True)
            hooks[i] = Hook(_MARKING, _no_function, targets.resolve(root, selector, None), selector)
    return hooks


@jax.check_tracer_leaks(False)  # The sites are kept, though their tracers are never used again.
def trace(
    fn: Run, target: object, at: At, inputs: EagerInputs, needs: TraceDemands
) -> PausedProgram:
    """Traces `fn`. NNX's transforms copy its models, so those are marked if `fn` allows that."""
    choosing = choosing_hook(target, at)
    needs = needs._replace(
        methods=needs.methods | choosing.methods,
        functions=needs.functions | choosing.selector.functions,
    )
    marking = _marking_hooks(inputs.objects.roots)
    sites: list[PausedSite] = []
    hooks = [*_hooks_on_every_site(needs, sites), choosing, *marking.values()]

    choosing_by_class = choosing_hook(target, at, with_marks=False)
    sites_by_class: list[PausedSite] = []
    unpinned = [*_hooks_on_every_site(needs, sites_by_class), choosing_by_class]

    traced = tracing.trace(fn, inputs, f"The eager form of {describe(fn)}", hooks, unpinned)
    if traced.hooks is unpinned:
        choosing = choosing_by_class
        sites = sites_by_class
    _require_chosen(fn, choosing, sites)
    _require_plain_arrays(fn, traced.program)

    # A call is one step of a watch, though it runs as many pieces.
    program, passengers = passing.rewritten(traced.program, None, [returned_effect])
    origins = {site: origin for site in sites if (origin := _origin(site, marking))}
    unknown = [site for site in sites if site.pinned and site not in origins]
    capturing = {hook.id: hook for site in sites for hook in site.captures}
    return PausedProgram(
        program=state_passing.with_positions(program),
        passengers=passengers,
        sites=sites,
        needs=needs,
        origins=origins,
        # A copy that is returned has the marks of the trace, and must not lack a later hook's.
        follows_objects=not unknown and not traced.ending.returns_copies,
        ending=traced.ending,
        tripwires=list(map(captures.tripwire, capturing.values())),
        traced_with_captures=_traced_with_captures() if capturing else frozenset(),
        signature=inputs.signature,
    )


def _origin(site: PausedSite, marking: dict[int, Hook]) -> ModuleAddress | None:
    for root, hook in marking.items():
        if pinned := site.pinned.get(hook.id):
            return ModuleAddress(root, pinned.relative)
    return None


def _require_plain_arrays(fn: Run, program: Program) -> None:
    jaxpr, consts = compat.open_jaxpr(program)
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        if not isinstance(var.aval, jax.core.ShapedArray) and not isinstance(value, jax.Ref):
            raise HookError(
                f"Cannot run {describe(fn)} eagerly: it uses a value of one of JAX's experimental "
                "types, such as an NNX variable with hijax=True. Use plain variables."
            )


def _require_chosen(fn: Run, choosing: Hook, sites: Iterable[PausedSite]) -> None:
    selector = choosing.selector
    is_everything = all(part.given == "**" for part in selector.parts)
    misses = diagnostics.misses(selector) or diagnostics.uncalled(selector)
    misses = misses or diagnostics.unreached(selector)
    if misses and not is_everything:
        paths = [path for site in sites for path, _ in site.site.names(choosing)]
        miss = diagnostics.explain_miss(
            selector, "module, function call or point", paths, misses[0]
        )
        raise HookError(f"Cannot run {describe(fn)} eagerly: {miss}")
