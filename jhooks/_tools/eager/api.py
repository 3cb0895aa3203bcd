"""Runs a model compiled between its sites, and its hooks as plain Python."""

import collections
import contextlib
import functools
from collections.abc import Callable, Set
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import core

from jhooks._core import At, Call, Site, diagnostics
from jhooks._core.functions.function_sites import FunctionCall
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import registry, targets
from jhooks._core.sites import stack
from jhooks._core.tracing import require_traceable
from jhooks._jax import HookError, describe, meshes, traces, warn
from jhooks._jax.effects import passing
from jhooks._tools.eager import compat, pauses, tracing
from jhooks._tools.eager.pausing import EAGER_KINDS, PausedSite
from jhooks._tools.eager.schedules import Plan, Schedule
from jhooks._tools.eager.signatures import Checksum, EagerInputs
from jhooks._tools.eager.stops import Hooked, Stops
from jhooks._tools.eager.tracing import PausedProgram, TraceDemands

P = ParamSpec("P")
T = TypeVar("T")
_TRACES_KEPT = 32
_REPEATS_BEFORE_WARNING = 5


class _CutTrace:
    """A trace, cut at the sites that `at` selects and at all that have had a hook since."""

    def __init__(self, traced: PausedProgram, checksums: list[Checksum]) -> None:
        self.traced = traced
        self.checksums = checksums
        self._cuts: Set[PausedSite] = {site for site in traced.sites if site.is_chosen}
        self._scheduled: tuple[Plan, Schedule] | None = None

    def _schedule(self, hooked: Set[PausedSite]) -> tuple[Plan, Schedule]:
        if self._scheduled is None or not hooked <= self._cuts:
            cuts = self._cuts | hooked
            plan = Plan(functools.partial(_is_cut, cuts))
            self._scheduled = plan, Schedule.of(self.traced.program, plan)
            self._cuts = cuts
        return self._scheduled

    def _current_form(self, inputs: EagerInputs) -> Callable[[PausedSite], Site]:
        @functools.cache
        def modules(root: int) -> dict[str, Any]:
            model = inputs.objects.roots[root]
            return dict(targets.library_of(model).named_modules(model, (), {}))

        def current_form(paused: PausedSite) -> Site:
            origin = self.traced.origins.get(paused)
            if origin is None:
                return paused.site
            return paused.site.with_original(modules(origin.root)[origin.path])

        return current_form

    def run(self, inputs: EagerInputs) -> Any:
        hooked = Hooked(self.traced.sites, self._current_form(inputs))
        self._report_mistakes(hooked)
        plan, schedule = self._schedule(hooked.now().keys())
        arrays = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in inputs.arrays]
        stops = Stops(hooked, plan, arrays)

        def launch(hidden: list[Any]) -> list[Any]:
            return stops.during(lambda: schedule([*arrays, *hidden], stops, []))

        run = functools.partial(passing.carry, self.traced.passengers, launch)
        tripwires = self.traced.tripwires if hooked.now() else []
        outputs = registry.using(tripwires, run) if tripwires else run()
        _refuse_late_hooks(hooked, self._cuts)
        if stops.have_run_hooks and inputs.are_outdated(self.traced.program):
            raise HookError(
                "An NNX object of an eager function was changed while that ran, by a hook or by "
                "another thread. The call had read the object already, so it has used the old "
                "value. Change the object between calls, or use register_parametrization."
            )
        taken = plan.constants | set(map(id, [*arrays, *inputs.arrays]))
        return self.traced.ending(inputs, _each_its_own(outputs, taken))

    def _report_mistakes(self, hooked: Hooked) -> None:
        """Gives the warnings that a call of the model would give."""
        for site, matches in hooked.now().items():
            if site.is_out_of_reach:
                raise HookError(
                    f"{matches[0]} cannot run eagerly, because that call is made "
                    f"{site.is_out_of_reach}. Leave it out of the hook's `at`."
                )
        expected = registry.view().expected_in("__call__")
        if suspects := [hook for hook in expected if diagnostics.misses(hook.selector)]:
            sites = [paused.site for paused in self.traced.sites]
            calls = [x for x in sites if isinstance(x, Call) and not isinstance(x, FunctionCall)]
            eager = [h for h in suspects if h.kind in EAGER_KINDS and not h.selector.functions]
            diagnostics.report_misses(eager, calls)


class _Kept:
    """The latest traces of one function."""

    # Without a `__dict__`, a search of what some function closes over does not go into the traces.
    __slots__ = ("_latest_cause", "_newest_first", "_repeats")

    def __init__(self) -> None:
        self._newest_first = collections.deque[_CutTrace](maxlen=_TRACES_KEPT)
        self._latest_cause: object = None
        self._repeats = 0

    def note_trace(self, fn: object, inputs: EagerInputs, needs: TraceDemands) -> None:
        """Warns if the function keeps being traced, though its arrays and hooks stay alike."""
        cause = inputs.types, needs
        self._repeats = self._repeats + 1 if cause == self._latest_cause else 0
        self._latest_cause = cause
        if self._repeats == _REPEATS_BEFORE_WARNING:
            warn(
                f"The eager form of {describe(fn)} is traced again at each call. Its arguments "
                "have a Python value or plain object that changes, such as the `step` of a new "
                "TrainState, or one without a hash; or it adds to an NNX object. Pass changing "
                "values as arrays."
            )

    def add(self, compiled: _CutTrace) -> None:
        self._newest_first.appendleft(compiled)

    def forget_outdated(self) -> None:
        """Drops the traces that have read a NumPy array which has since been changed in place.

        JAX converts a float64 array only once while a program holds the result, so even a new
        trace would get the old numbers.
        """
        for compiled in list(self._newest_first):
            if not all(checksum.holds() for checksum in compiled.checksums):
                with contextlib.suppress(ValueError):  # Another thread was first.
                    self._newest_first.remove(compiled)

    def find(self, inputs: EagerInputs, needs: TraceDemands) -> _CutTrace | None:
        candidates = list(self._newest_first)  # Another thread may add to them.
        return next((x for x in candidates if x.traced.serves(inputs, needs)), None)


def _is_cut(cuts: Set[PausedSite], eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is pauses.pause_p:
        pause = eqn.params["pause"]
        if pause.note.kind is None and not pause.order:  # It is there only for gradients.
            return False
    return pauses.site_of(eqn) in cuts


def _each_its_own(outputs: list[Any], taken: Set[int]) -> list[Any]:
    """As from `jit`, an output may be donated without harm to any array whose id is `taken`."""
    taken = set(taken)
    results = []
    for x in outputs:
        results.append(meshes.copy(x) if id(x) in taken else x)
        taken.add(id(x))
    return results


def _refuse_late_hooks(hooked: Hooked, cuts: Set[PausedSite]) -> None:
    for site, matches in hooked.now().items():
        if site not in cuts:
            raise HookError(
                f"{matches[0]} was registered during an eager call that was not cut there, so that "
                "call has missed it. Include the site in the `at` of `eager`."
            )


def eager(
    fn: Callable[P, T], target: ModuleOrClass | None = None, *, at: At = "**"
) -> Callable[P, T]:
    """Returns a function with `fn`'s results, whose hooks run as plain Python on real arrays.

    `fn` is traced once, as by `jax.jit`, and compiled in pieces. At each site between those, the
    hooks that are registered at that moment run. So they may print, branch on values, keep arrays,
    call NumPy or raise, and a new hook costs no trace and no compile of the model.

    The first hook on a function or on another method costs one more trace, and so does the first
    with state. So does a hook on an NNX object, if `fn` returns a new model or reaches the object
    only through a graphdef: pass the model as `target`, or register on its class.

    A loop or `cond` without a hooked site runs compiled, whole. But a scan of up to about 150
    transformer layers always runs in Python, so that a later hook finds its pieces compiled.

    Args:
        fn: The function to run, as for `capture`. It may take gradients and update NNX objects.
        target: The model from which `at` counts. By default, the outermost module called.
        at: Where to cut ahead of time. A hook elsewhere works too, and costs a compile at first.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.square), nnx.Sequential(jnp.negative))
        >>> run = jhooks.eager(model)
        >>> def cap(module, args, out):
        ...     print(f"{jhooks.current_path()} gives {out:g}")
        ...     if out > 5:
        ...         return jnp.full_like(out, 5)
        >>> with jhooks.register_forward_hook(model, cap, at="layers.0"):
        ...     float(run(jnp.float32(3)))
        layers.0 gives 9
        -5.0
    """
    require_traceable(fn)
    compat.EAGER.require()
    tracing.choosing_hook(target, at)  # To refuse a mistake now.
    kept = _Kept()

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if traces.current() is not None:
            raise HookError(
                f"The eager form of {describe(fn)} was called inside a transform such as jit or "
                "grad, where there are no real arrays. Put the transform inside: eager(grad(fn))."
            )
        registry.consult(is_call=True)
        inputs = EagerInputs(fn, target, args, kwargs)
        needs = TraceDemands.now()
        kept.forget_outdated()
        if compiled := kept.find(inputs, needs):
            return compiled.run(inputs)

        kept.note_trace(fn, inputs, needs)
        # A hook may be what calls this, and the model must not seem to run inside that hook's site.
        trace = functools.partial(tracing.trace, fn, target, at, inputs, needs)
        compiled = _CutTrace(stack.resuming((), trace), inputs.checksums())
        if compiled.traced.signature is not None:
            kept.add(compiled)
        return compiled.run(inputs)

    return run
