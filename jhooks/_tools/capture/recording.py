"""Runs a function and records the calls made in it. `capture` and the tools are built on this."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jhooks._core import At, Hook, Kind, Match, Need, Site, diagnostics, new_id, tracing
from jhooks._core.attachments import Attachment, Recorder, from_each_hook
from jhooks._core.functions import function_names
from jhooks._core.modules import libraries
from jhooks._core.registration import registry, targets
from jhooks._core.registration.targets import Method
from jhooks._core.selectors.parts import Part
from jhooks._core.sites import numbering, stack
from jhooks._core.tracing import Inputs
from jhooks._jax import HookError, describe, traces, trees
from jhooks._jax.programs import interpreter, jaxprs
from jhooks._jax.types import Args, Kwargs, Program, PyTree, Run
from jhooks._tools.capture import carrying, collect, reducing
from jhooks._tools.capture.details import details_of, is_worth_listing
from jhooks._tools.capture.events import GRADIENTS, Event, name_events
from jhooks._tools.capture.scopes import NamedScopes
from jhooks._tools.capture.seeds import with_backward_pass
from jhooks._tools.capture.traced_calls import Note, TracedCall, traced


def _attach(site: Site, matches: list[Match]) -> list[Attachment]:
    recorders = from_each_hook(site, matches)
    scopes = [x.details.scope for x in recorders if isinstance(x, TracedCall) and x.details]
    return [NamedScopes(scopes), *recorders] if scopes else recorders


CAPTURE = Kind(
    "capture",
    ("match", "site"),
    attach=_attach,
    attaches_to_points=True,
    needs=Need.SCOPES | Need.NO_TRIALS,
    is_internal=True,
    warns_of_misses=False,  # It raises an error itself, once it has traced.
)


class Miss(Exception):
    """A part of `at` has selected nothing. `site_list.run` makes a helpful error of it.

    Attributes:
        has_run: Whether the target was seen to run. If not, the fault may lie with the target.
    """

    def __init__(self, hook: Hook, part: Part, has_run: bool = True) -> None:
        self.hook = hook
        self.part = part
        self.has_run = has_run


class Recorded(NamedTuple):
    """The function's result, its values in order, the hook that met the modules, and the trace."""

    result: PyTree
    events: list[Event]
    hook: Hook
    program: Program


class Recording:
    """The hooks and caches of one capture.

    An NNX model is recognised by the marks on it. If a transform copies the model before capture
    sees it, the copy has none. So such a target gets a second hook, on its class, which is used
    if the first meets nothing, or if the marks get in the function's way.

    A recording that `is_listing` gives only types, and has the details and scope of each site.
    In one that `is_lenient`, parts of `at` may select nothing.
    """

    def __init__(
        self,
        fn: Run,
        target: object,
        at: At,
        method: Method,
        kinds: Collection[str],
        reduce: Callable[[Any], Any] | None,
        grad: bool = False,
        has_aux: bool = False,
        max_iterations: int | None = None,
        is_listing: bool = False,
        is_lenient: bool = False,
    ) -> None:
        tracing.require_traceable(fn)
        self.fn = fn
        self.target = target
        self.kinds = kinds
        self.reduce = reduce
        self.grad = grad
        self.has_aux = has_aux
        self.max_iterations = max_iterations
        self.is_listing = is_listing
        self._needs = Need.BEST_EFFORT if is_listing else Need.NOTHING
        selector, self.method = targets.with_method(targets.selector(at), method)
        selector = dataclasses.replace(selector, is_lenient=is_lenient)
        # By the id of each hook. Diagnostics go by selector, so each hook has a copy of its own.
        self._selectors = {new_id(): dataclasses.replace(selector) for _ in range(2)}
        self._caches = {i: reducing.JitCache(reduce) for i in self._selectors}
        self._can_pin = True
        self._scope_numbers = itertools.count()
        # Under it JAX reuses no trace that has a site, so each call gets a scope of its own.
        self._counter = numbering.FunctionCounter() if is_listing else None
        self.hooks()  # To refuse a bad target now.

    def hooks(self) -> list[Hook]:
        """Built for each run, since an NNX model may have changed. Their ids stay the same."""

        def recorder(match: Match, site: Site) -> Recorder:
            if not self.is_listing:
                return traced(match, site, self.kinds, self.grad)
            if not is_worth_listing(match, site):
                return Recorder()
            details = details_of(match, site, next(self._scope_numbers))
            return traced(match, site, self.kinds, self.grad, details)

        first_selector, _ = self._selectors.values()
        found = [targets.resolve_or_any(self.target, first_selector, self.method)]
        is_known_by_marks = found[0].accepts is None
        if is_known_by_marks:
            found.append(targets.of_class(type(self.target), outermost=True))
        make_hook = functools.partial(Hook, own_needs=self._needs, counter=self._counter)
        return [
            make_hook(CAPTURE, recorder, where, selector, self.method, id=i)
            for where, (i, selector) in zip(found, self._selectors.items(), strict=False)
        ]

    @jax.disable_jit(False)  # Else scans would be unrolled, and their values lose an axis.
    def run(self, args: Args, kwargs: Kwargs, needs_gradients: bool = False) -> Recorded:
        hooks: Sequence[Hook] = self.hooks()
        # Arrays are left as they are, unless NumPy would make some of the calls to be numbered.
        has_operators = function_names.has_operators(hooks[0].selector.functions)
        take = trees.is_numpy_data if has_operators else lambda x: False
        inputs = Inputs(self.fn, self.target, args, kwargs, take)
        program, ending, hooks = self._trace(inputs, hooks)
        hook = self._hook_that_met_the_modules(program, hooks)
        if self.grad:
            owners = frozenset(self._selectors)
            program = registry.using(hooks, functools.partial(with_backward_pass, program, owners))
        if needs_gradients:
            self._require_gradients(program, hook)
        outputs, events = self._evaluate(program, hook, inputs.arrays)
        if hook.target.is_class and not isinstance(self.target, type):
            self._require_one_model(events, inputs, may_have_run_itself=len(hooks) == 1)
        return Recorded(ending(inputs, outputs), events, hook, program)

    def _trace(self, inputs: Inputs, hooks: Sequence[Hook]) -> tracing.Traced:
        def run(*args: Any, **kwargs: Any) -> PyTree:
            call = functools.partial(libraries.run, self.fn, args, kwargs)
            result = self._counter.during(call) if self._counter else call()
            if self.grad:
                self._require_scalar(result)
            return result

        who = f"The capture of {describe(self.fn)}"
        by_class = hooks[1:]
        if not self._can_pin:
            return tracing.trace(run, inputs, who, by_class, unpinned=None)
        traced = tracing.trace(run, inputs, who, hooks, unpinned=by_class or None)
        self._can_pin = traced.hooks is hooks
        return traced

    def _require_one_model(
        self, events: list[Event], inputs: Inputs, may_have_run_itself: bool
    ) -> None:
        """The target's class has stood in for it, which is right only if no other model has run."""
        calls = [event for event in events if event.call.site != "point"]
        met = [event.call.owner.model for event in calls if not event.key.path.startswith("<")]
        has_twins = any(model.differs_from(met[0]) for model in met)

        # Nothing tells a clone from a copy. But if two have run, every site has been called twice.
        models = [x for x in inputs.objects.members if type(x) is type(self.target)]
        if not may_have_run_itself:
            models = [model for model in models if model is not self.target]
        may_have_clones = len(models) > 1 and all(event.key.call is not None for event in calls)
        if calls and (has_twins or may_have_clones):
            name = type(self.target).__name__
            raise HookError(
                f"Cannot capture from {describe(self.fn)}: it has several models of the class "
                f"{name}, and which is the target cannot be told once jit or an earlier nnx.split "
                "has copied that, or if the function maps over them together. Put jit inside, as "
                f"in capture(jax.jit(fn), model), or make {name} the target to get them all."
            )

    def _owns(self, note: object) -> bool:
        return isinstance(note, Note) and note.call.hook_id in self._selectors

    def _hook_that_met_the_modules(self, program: Program, hooks: Sequence[Hook]) -> Hook:
        """The first of `hooks` that did. Raises if it has not found all that `at` names."""
        calls = [note.call for note in collect.find(program, self._owns)]
        # A point belongs to no module, so every hook meets it.
        met = {call.hook_id for call in calls if call.site != "point"}
        hook = next((hook for hook in hooks if hook.id in met), hooks[0])
        has_values = any(call.hook_id == hook.id and call.site != "scope" for call in calls)
        selector = hook.selector
        misses = diagnostics.misses(selector) or diagnostics.uncalled(selector)
        if misses and not selector.is_lenient:
            seen = diagnostics[selector]
            raise Miss(hook, misses[0], has_run=bool(has_values or seen.choices or seen.hits))
        if not has_values:
            collect.find(program, self._owns, is_strict=True)  # It may say where they all lie.
            raise self.nothing_reached(hook)
        return hook

    def nothing_reached(self, hook: Hook) -> HookError:
        where = "" if hook.selector.is_lenient else f" at {hook.selector}"
        return HookError(
            f"Cannot capture from {describe(self.fn)}: it calls no module of "
            f"{hook.target.label}{where}, and reaches no such point. Check the target, `at` and "
            "`method`; in Linen's `init` nothing is captured."
        )

    def _evaluate(
        self, program: Program, hook: Hook, arrays: list[Any]
    ) -> tuple[list[Any], list[Event]]:
        """Runs `program`, with the values that `hook` has emitted turned into outputs."""

        def keeps(note: Note) -> bool:
            return note.call.hook_id == hook.id and note.kind in self.kinds

        cache = self._caches[hook.id].bodies()
        collector = collect.Collector(
            self._owns, keeps, None, cache, self.max_iterations, self.is_listing
        )
        if self.reduce:
            collector = self._reducing(collector, program, hook)
        # A module may run this capture. The empty site keeps the functions that are called here
        # from counting as that module's calls.
        outputs, records = stack.within(Site(""), carrying.evaluate, program, collector, *arrays)
        events = stack.within(Site(""), name_events, records, hook.id)
        if hook.selector.has_call_numbers:
            events = _with_wanted_numbers(hook, events)
        return outputs, [event for event in events if event.kind in self.kinds]

    def _reducing(
        self, collector: collect.Collector, program: Program, hook: Hook
    ) -> collect.Collector:
        """`collector`, with `reduce` applied to each array."""
        is_outside_transforms = traces.current() is None
        numbers: dict[Note, Iterator[int]] = {}
        if len({part.call for part in hook.selector.parts} - {None}) > 1:
            # Calls that share a trace differ in `current_path()`, so each is rewritten on its own.
            numbers = _call_numbers(program, collector, hook)
            collector = dataclasses.replace(collector, cache=None)

        def reduce_for(note: Note) -> Callable[[jax.Array], PyTree]:
            found = note.call.match(hook, next(numbers[note]) if note in numbers else None)

            def reduce(x: jax.Array) -> PyTree:
                assert self.reduce
                if is_outside_transforms and traces.staging():
                    self._caches[hook.id].note(found, x)
                return reducing.apply(self.reduce, found, note.kind, x)

            return reduce

        return dataclasses.replace(collector, reduce_for=reduce_for)

    def _require_scalar(self, result: Any) -> None:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self.has_aux and not is_pair:
            raise HookError(
                f"With has_aux=True, {describe(self.fn)} must return a pair (scalar, aux), but it "
                f"returned {_show(result)}."
            )
        loss = result[0] if self.has_aux else result
        if trees.is_float(loss) and loss.shape == ():
            return
        fix = " For a pair (scalar, aux), pass has_aux=True." if is_pair and loss is result else ""
        raise HookError(
            f"With grad=True, {describe(self.fn)} must return the floating-point scalar to "
            f"differentiate, but it returned {_show(loss)}.{fix}"
        )

    def _require_gradients(self, program: Program, hook: Hook) -> None:
        notes = collect.find(program, self._owns)
        if any(note.call.hook_id == hook.id and note.kind in GRADIENTS for note in notes):
            return
        if self.grad:
            problem = "its result does not depend on the selected sites. Select others"
        elif any(interpreter.is_backward(eqn) for eqn, _ in jaxprs.walk(program.eqns)):
            problem = (
                "its gradient does not pass through the selected modules: they are frozen, or do "
                "not lead to the loss. Have it return the loss, and pass grad=True"
            )
        else:
            problem = (
                "it takes none. Pass grad=True, or put the gradient inside the capture, as in "
                "capture(jax.grad(loss), ...)"
            )
        raise HookError(
            f"Cannot capture from {describe(self.fn)}: gradients are asked for, but {problem}, or "
            "ask only for forward values."
        )


def _call_numbers(
    program: Program, collector: collect.Collector, hook: Hook
) -> dict[Note, Iterator[int]]:
    """For each note, the number of each call that has it, in the order of the program."""
    numbers = collections.defaultdict[Note, list[int]](list)

    def list_calls(*arrays: Any) -> None:
        for_types = dataclasses.replace(collector, cache={}, is_for_types=True)
        _, records = carrying.evaluate(program, for_types, *arrays)
        for event in name_events(records, hook.id):
            numbers[event.record.note].append(event.call_number)

    stack.within(Site(""), jax.make_jaxpr(list_calls), *program.in_avals)
    # JAX may trace the body of a loop twice.
    return {note: itertools.cycle(own) for note, own in numbers.items()}


def _show(x: object) -> str:
    return jax.typeof(x).str_short() if trees.is_array(x) else type(x).__name__


def _with_wanted_numbers(hook: Hook, events: list[Event]) -> list[Event]:
    """Every call was recorded, since only the whole program shows which has what number."""
    shadowed = diagnostics.shadowed(hook.selector)
    reached = {i for event in events for i in event.parts} - shadowed
    for part in hook.selector.misses(reached):
        if part.call is not None:
            raise Miss(hook, part)
    return [event for event in events if event.parts - shadowed]
