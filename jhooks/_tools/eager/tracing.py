"""Traces a function with pauses at its sites, and says for which calls that trace will do."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import jax

from jhooks._core import At, Hook, Kind, Selector, diagnostics
from jhooks._core.api.registering import with_runner
from jhooks._core.functions.functions import Function
from jhooks._core.modules import libraries
from jhooks._core.modules.mutable_objects import AllMutableObjects, candidates
from jhooks._core.registration import registry, targets
from jhooks._core.registration.needs import Need
from jhooks._core.selectors.parts import Calls
from jhooks._hooks.state import state_passing
from jhooks._jax import HookError, cache_key, closures, describe, meshes, trees, warn
from jhooks._jax.types import Args, Kwargs, Program, PyTree, Run
from jhooks._tools.eager import pausing
from jhooks._tools.eager.pausing import EAGER, EAGER_KINDS, PausedSite


@jax.tree_util.register_static
class _Token:
    pass


@jax.jit
def _settings() -> _Token:
    """This gives another object whenever JAX would trace again, as for another mesh or dtype."""
    return _Token()


class EagerInputs:
    """What one call is given.

    Attributes:
        arrays: Those among the arguments and in the objects, which are the program's inputs.
        signature: All else that a trace could see of those. It is None if that cannot be compared.
    """

    def __init__(self, fn: Run, target: object, args: Args, kwargs: Kwargs) -> None:
        # The search finds objects in no fixed order, so those are known by their identity.
        closed_over = sorted(filter(trees.is_opaque, candidates(fn, ())), key=id)
        self.objects = AllMutableObjects(None, (args, kwargs, target, closed_over))
        own, self.skeleton = trees.split((args, kwargs))
        # An object may also hold mere shapes, as one from `nnx.eval_shape` does.
        self.arrays, self.layout = trees.split((own, self.objects.arrays))
        self.numbers = {id(member): i for i, member in enumerate(self.objects.members)}
        constants = [x for x in self.skeleton.rest if id(x) not in self.numbers]
        self.types = list(map(jax.typeof, self.arrays))
        self.signature: list[object] | None = None
        if all(map(_has_hash, constants)):
            self.signature = [
                cache_key.without_hooks(_settings),
                self.skeleton.treedef,
                self.skeleton.taken,
                [self.numbers.get(id(x), _comparable(x)) for x in self.skeleton.rest],
                [_Identity(x) for x in closed_over if id(x) in self.numbers],
                self.types,
                self.objects.structure(),
            ]


def _comparable(x: object) -> object:
    """Python holds 1, 1.0 and True to be equal, and 0.0 and -0.0."""
    return type(x), repr(x) if isinstance(x, float) else x


class _Identity:
    """It equals another for the same object, which it does not keep alive."""

    def __init__(self, x: object) -> None:
        self._ref = weakref.ref(x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._ref() is other._ref()


def _has_hash(x: object) -> bool:
    """What has none may have changed since a trace, or hold arrays as a bound Linen module does."""
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _is_same(a: object, b: object) -> bool:
    # `==` raises on a config object that holds arrays, which then counts as different.
    with contextlib.suppress(TypeError, ValueError):
        return a is not None and a == b
    return False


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
        origins: For each site whose hooks are known by marks, where its module is.
        follows_objects: Whether `origins` is enough to match any later hook on an object.
        finish: See `_End.finish`.
        signature: That of the calls for which it will do. None if it is good for only one.
    """

    program: Program
    sites: list[PausedSite]
    needs: TraceDemands
    origins: dict[PausedSite, ModuleAddress]
    follows_objects: bool
    finish: Callable[[EagerInputs, list[Any], Set[int]], PyTree]
    signature: list[object] | None

    def serves(self, inputs: EagerInputs, needs: TraceDemands) -> bool:
        own = self.needs
        return (
            needs.traced == own.traced
            and (self.follows_objects or needs.on_objects == own.on_objects)
            and needs.methods <= own.methods
            and needs.functions <= own.functions
            and needs.has_states <= own.has_states
            and _is_same(self.signature, inputs.signature)
        )


_MARKING = Kind(EAGER.title, is_internal=True)


def _no_function() -> None:
    """The hooks of `eager` only say which sites are which."""


def _hooks_on_every_site(needs: TraceDemands) -> list[Hook]:
    functions = needs.functions
    at: list[At] = ["**", *(Calls(function, str(function.serial), "**") for function in functions)]
    hooks = []
    for method in sorted(needs.methods):
        every = dataclasses.replace(targets.selector(at), is_lenient=True)
        target = targets.every_module()
        hook = Hook(EAGER, _no_function, target, every, method, own_needs=Need.KEPT_SITES)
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


def trace(
    fn: Run, target: object, at: At, inputs: EagerInputs, needs: TraceDemands
) -> PausedProgram:
    """Traces `fn`. NNX's transforms copy its models, so those are marked if `fn` allows that."""
    choosing = choosing_hook(target, at)
    marking = _marking_hooks(inputs.objects.roots)
    try:
        return _trace(fn, inputs, needs, choosing, marking)
    except (TypeError, ValueError) as error:
        if not libraries.is_caused_by_pins(error):
            raise
    # The function maps over a marked model together with an unmarked copy, as Optax does.
    return _trace(fn, inputs, needs, choosing_hook(target, at, with_marks=False), {})


@jax.disable_jit(False)  # Else scans would be unrolled, and their layers would have no index.
@jax.check_tracer_leaks(False)  # The sites are kept, though their tracers are never used again.
def _trace(
    fn: Run, inputs: EagerInputs, needs: TraceDemands, choosing: Hook, marking: dict[int, Hook]
) -> PausedProgram:
    needs = needs._replace(
        methods=needs.methods | choosing.methods,
        functions=needs.functions | choosing.selector.functions,
    )
    hooks = [*_hooks_on_every_site(needs), choosing, *marking.values()]
    objects = inputs.objects
    structure_before = objects.structure()
    sites: list[PausedSite] = []
    ends: list[_End] = []

    def body(*arrays: Any) -> list[Any]:
        own, held = inputs.layout.fill(arrays)
        objects.write(held)
        args, kwargs = inputs.skeleton.fill(own)
        result = registry.using(hooks, lambda: libraries.run(fn, args, kwargs))
        end, outputs = _End.of(fn, result, inputs, held, structure_before)
        ends.append(end)
        return outputs

    outer_sites = pausing.thread.traced
    try:
        pausing.thread.traced = sites
        program = jax.make_jaxpr(lambda *xs: objects.mutable_during(lambda: body(*xs)))(
            *inputs.arrays
        )
        _require_chosen(fn, choosing, sites)
    except BaseException:
        objects.revert()
        raise
    finally:
        pausing.thread.traced = outer_sites
    (end,) = ends
    if end.write_changes:
        objects.write(objects.arrays)
    else:
        objects.revert()

    origins = {site: origin for site in sites if (origin := _origin(site, marking))}
    unknown = [site for site in sites if site.pinned and site not in origins]
    return PausedProgram(
        program=state_passing.with_positions(program),
        sites=sites,
        needs=needs,
        origins=origins,
        # A copy that is returned has the marks of the trace, and must not lack a later hook's.
        follows_objects=not unknown and not end.returns_copies,
        finish=end.finish,
        signature=None if end.write_changes else inputs.signature,
    )


def _origin(site: PausedSite, marking: dict[int, Hook]) -> ModuleAddress | None:
    for root, hook in marking.items():
        if pinned := site.pinned.get(hook.id):
            return ModuleAddress(root, pinned.relative)
    return None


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


@dataclasses.dataclass(frozen=True)
class _End:
    """How a program's outputs become the function's result, and its changes to objects.

    Attributes:
        skeleton: The result without its arrays. Each of the call's objects in it is a `_Member`.
        changed: For each array of the objects, whether the function replaces it.
        write_changes: If the function changes more than arrays, it completes that change. Such a
            trace is good only once.
    """

    skeleton: trees.Skeleton
    returns_copies: bool
    changed: Sequence[bool] = ()
    write_changes: Callable[[list[Any]], None] | None = None

    @classmethod
    def of(
        cls, fn: Run, result: PyTree, inputs: EagerInputs, held: PyTree, structure: list[object]
    ) -> tuple["_End", list[Any]]:
        objects = inputs.objects
        arrays, skeleton = trees.split(result, is_leaf=objects.holds)
        if problem := closures.blind_spot(skeleton.rest, "its result"):
            raise HookError(f"The eager form of {describe(fn)} {problem}")
        members = [_Member(inputs.numbers[id(x)]) if objects.holds(x) else x for x in skeleton.rest]
        skeleton = dataclasses.replace(skeleton, rest=tuple(members))
        leaves = jax.tree.leaves(result, trees.is_opaque)
        returns_copies = any(libraries.is_module(x) and not objects.holds(x) for x in leaves)

        after = AllMutableObjects(None, objects.roots)
        if _is_same(after.structure(), structure):
            pairs = list(zip(jax.tree.leaves(after.arrays), jax.tree.leaves(held), strict=True))
            changed = [new is not old for new, old in pairs]
            new_arrays = [new for new, old in pairs if new is not old]
            return cls(skeleton, returns_copies, changed), [*arrays, *new_arrays]

        write, changes = objects.take_changes()
        new_arrays, layout = jax.tree.flatten(changes)

        def write_changes(values: list[Any]) -> None:
            write(jax.tree.unflatten(layout, values))

        return cls(skeleton, returns_copies, (), write_changes), [*arrays, *new_arrays]

    def finish(self, inputs: EagerInputs, outputs: list[Any], constants: Set[int]) -> PyTree:
        """Updates the objects, and returns the result. `constants` has the ids of kept arrays."""
        objects = inputs.objects
        outputs = _each_its_own(outputs, inputs.arrays, constants)
        count = sum(self.skeleton.taken)
        arrays, layout = jax.tree.flatten(objects.current())
        if not trees.same(arrays, jax.tree.leaves(objects.arrays)):
            warn(
                "A hook has changed an NNX object of the eager function that was running. That "
                "call had read the object already, and may overwrite the change. Change it between "
                "calls."
            )
        if self.write_changes:
            self.write_changes(outputs[count:])
        elif any(self.changed):
            new = iter(outputs[count:])
            pairs = zip(arrays, self.changed, strict=True)
            arrays = [next(new) if is_changed else x for x, is_changed in pairs]
            objects.write(jax.tree.unflatten(layout, arrays))
        rest = [objects.members[x] if isinstance(x, _Member) else x for x in self.skeleton.rest]
        return dataclasses.replace(self.skeleton, rest=tuple(rest)).fill(outputs[:count])


def _each_its_own(outputs: list[Any], inputs: list[Any], constants: Set[int]) -> list[Any]:
    """As from `jit`, an output may be donated without harm to another, or to the next call."""
    passed_on = set(map(id, inputs))
    taken = set()
    results = []
    for x in outputs:
        is_shared = id(x) not in passed_on and (id(x) in constants or id(x) in taken)
        results.append(meshes.copy(x) if is_shared else x)
        taken.add(id(x))
    return results


class _Member(int):
    """The index of an object among the members of a call's objects."""
