"""Runs a function and records the calls made in it. `capture` and the tools are built on this."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax

from jhooks._capture.events import GRADIENTS, Event, name_events
from jhooks._capture.traced_calls import Note, TracedCall, traced
from jhooks._core import (
    At,
    Hook,
    Kind,
    Match,
    Site,
    diagnostics,
    function_names,
    new_id,
    registry,
    stack,
    targets,
)
from jhooks._core.dispatch import run_reduce
from jhooks._core.mutable_objects import AllMutableObjects
from jhooks._core.selector import Calls
from jhooks._jax import HookError, closures, collect, describe, jaxprs, rewrite, trees
from jhooks._jax.seeds import with_backward_pass
from jhooks._jax.types import Args, Kwargs, Program, PyTree, Run


class _Miss(Exception):
    """A part of `at` has selected nothing."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook


class Recorded(NamedTuple):
    """The function's result, its values in program order, and the hook that met the modules."""

    result: PyTree
    events: list[Event]
    hook: Hook


class _Traced(NamedTuple):
    """A function as a program without arguments, and what turns its outputs into the result."""

    program: Program
    finish: Callable[[list[Any]], PyTree]


class Recording:
    """The hooks and caches of one capture.

    An NNX model is recognised by the marks on it. If a transform copies the model before capture
    sees it, the copy has none. So such a target gets a second hook, on its class, which is used
    if the first meets nothing, or if the marks get in the function's way.
    """

    def __init__(
        self,
        fn: Run,
        target: object,
        at: At,
        method: str,
        kinds: Collection[str],
        reduce: Callable[[Any], Any] | None,
        is_lenient: bool = False,
        grad: bool = False,
        max_iterations: int | None = None,
        is_for_types: bool = False,
    ) -> None:
        if not callable(fn):
            raise HookError(f"Expected the function to run first, but got {type(fn).__name__}.")
        self.fn = fn
        self.target = target
        self.method = targets.checked_method(method)
        self.kinds = kinds
        self.reduce = reduce
        self.grad = grad
        self.max_iterations = max_iterations
        self.is_for_types = is_for_types
        selector = dataclasses.replace(targets.selector(at), is_lenient=is_lenient)
        # By the id of each hook. Diagnostics go by selector, so each hook has a copy of its own.
        self._selectors = {new_id(): dataclasses.replace(selector) for _ in range(2)}
        self._caches = {i: weakref.WeakKeyDictionary[Any, Any]() for i in self._selectors}
        self._can_mark = True
        self.hooks()  # To refuse a bad target now.

    def path_of(self, match: Match) -> str:
        """Paths count from the target if that is an instance, else from the outermost module."""
        return match.path if isinstance(self.target, type) else match.relative

    def hooks(self) -> list[Hook]:
        """Built for each run, since an NNX model may have changed. Their ids stay the same."""

        def recorder(match: Match, site: Site) -> TracedCall:
            return traced(match, site, self.path_of(match), self.kinds, self.grad)

        first_selector, _ = self._selectors.values()
        found = [targets.resolve_or_any(self.target, first_selector, self.method)]
        is_known_by_marks = found[0].accepts is None
        if is_known_by_marks:
            found.append(targets.of_class(type(self.target), outermost=True))
        return [
            Hook(Kind.CAPTURE, recorder, where, selector, self.method, id=i)
            for where, (i, selector) in zip(found, self._selectors.items(), strict=False)
        ]

    def run(self, args: Args, kwargs: Kwargs, needs_gradients: bool = False) -> Recorded:
        hooks = self.hooks()
        if self._can_mark:
            notes = diagnostics[hooks[0].selector]
            notes.has_clashed = False
            try:
                return self._run(hooks, args, kwargs, needs_gradients)
            except (TypeError, ValueError):
                if not notes.has_clashed:
                    raise
        # The function maps over the marked model together with an unmarked copy, as Optax does,
        # and JAX has found that their structures differ. The hook on the class marks nothing.
        recorded = self._run(hooks[1:], args, kwargs, needs_gradients)
        self._can_mark = False
        return recorded

    @jax.disable_jit(False)  # Else scans would be unrolled, and their values lose an axis.
    def _run(
        self, hooks: list[Hook], args: Args, kwargs: Kwargs, needs_gradients: bool
    ) -> Recorded:
        objects = AllMutableObjects(self.fn, (args, kwargs, self.target))
        try:
            program, finish = self._trace(hooks, objects, args, kwargs)
            hook = self._hook_that_met_the_modules(program, hooks)
            if self.grad:
                owners = frozenset(self._selectors)
                program = registry.using(
                    hooks, functools.partial(with_backward_pass, program, owners)
                )
            if needs_gradients:
                self._require_gradients(program, hook)
            outputs, events = self._evaluate(program, hook)
        except _Miss as miss:
            objects.revert()
            raise self._explain_miss(miss.hook, args, kwargs) from None
        except BaseException:
            objects.revert()
            raise
        return Recorded(finish(outputs), events, hook)

    def _trace(
        self, hooks: list[Hook], objects: AllMutableObjects, args: Args, kwargs: Kwargs
    ) -> _Traced:
        # What the trace leaves behind that is no array, and so cannot be one of its outputs.
        statics = []

        def body() -> tuple[list[Any], PyTree]:
            result = registry.using(hooks, lambda: self.fn(*args, **kwargs))
            if self.grad:
                self._require_scalar(result)
            arrays, skeleton = trees.split(result, is_leaf=objects.holds)
            problem = closures.blind_spot(skeleton.rest, "its result")
            if problem:
                raise HookError(f"The capture of {describe(self.fn)} {problem}")
            write_changes, changes = objects.take_changes()
            statics.append((skeleton, write_changes))
            return arrays, changes

        program, shapes = jax.make_jaxpr(lambda: objects.mutable_during(body), return_shape=True)()

        def finish(outputs: list[Any]) -> PyTree:
            skeleton, write_changes = statics[-1]
            arrays, changes = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
            write_changes(changes)
            return skeleton.fill(arrays)

        return _Traced(program, finish)

    def _owns(self, note: object) -> bool:
        return isinstance(note, Note) and note.call.hook_id in self._selectors

    def _hook_that_met_the_modules(self, program: Program, hooks: list[Hook]) -> Hook:
        """The first of `hooks` that did. Raises if it has not found all that `at` names."""
        calls = [note.call for note in collect.find(program, self._owns)]
        # A point belongs to no module, so every hook meets it.
        met = {call.hook_id for call in calls if call.site != "point"}
        hook = next((hook for hook in hooks if hook.id in met), hooks[0])
        has_values = any(call.hook_id == hook.id and call.site != "scope" for call in calls)
        selector = hook.selector
        misses = diagnostics.misses(selector) or diagnostics.uncalled(selector)
        has_run = has_values or diagnostics[selector].choices or diagnostics[selector].hits
        if misses and has_run and not selector.is_lenient:
            raise _Miss(hook)
        if not has_values:
            where = "" if selector.is_lenient else f" at {selector}"
            raise HookError(
                f"Cannot capture from {describe(self.fn)}: it calls {self.method!r} on no module "
                f"of {hook.target.label}{where}, and reaches no such point. Check the target, `at` "
                "and `method`; in Linen's `init` nothing is captured."
            )
        return hook

    def _evaluate(self, program: Program, hook: Hook) -> tuple[list[Any], list[Event]]:
        """Runs `program`, with the values that `hook` has emitted turned into outputs."""

        def keeps(note: Note) -> bool:
            return note.call.hook_id == hook.id and note.kind in self.kinds

        def reduce(note: Note, x: jax.Array) -> PyTree:
            assert self.reduce
            found = Match(hook, note.call.full_path, "")
            result = run_reduce(found, self.reduce, x, f"the {note.kind}")
            for leaf in jax.tree.leaves(result):
                if not trees.is_number(leaf):
                    raise HookError(f"{found} needs arrays from `reduce`, but got {leaf!r}.")
            return result

        # Under `debug_nans` the fillers are not NaN, so those programs are kept out of the cache.
        cache = {} if jax.debug_nans.value else self._caches[hook.id]
        collector = collect.Collector(
            self._owns,
            keeps,
            reduce if self.reduce else None,
            cache,
            self.max_iterations,
            self.is_for_types,
        )
        # A module may run this capture. The empty site keeps the functions that are called here
        # from counting as that module's calls.
        outputs, records = stack.within(Site(""), rewrite.evaluate, program, collector)
        events = stack.within(Site(""), name_events, records, hook.id)
        return outputs, [event for event in events if event.kind in self.kinds]

    def _require_scalar(self, result: Any) -> None:
        if trees.is_float(result) and result.shape == ():
            return
        got = jax.typeof(result).str_short() if trees.is_array(result) else type(result).__name__
        raise HookError(
            f"With grad=True, {describe(self.fn)} must return the floating-point scalar to "
            f"differentiate, but it returned {got}."
        )

    def _require_gradients(self, program: Program, hook: Hook) -> None:
        notes = collect.find(program, self._owns)
        if any(note.call.hook_id == hook.id and note.kind in GRADIENTS for note in notes):
            return
        if self.grad:
            problem = "its result does not depend on the selected sites. Select others"
        elif any(rewrite.is_backward(eqn) for eqn, _ in jaxprs.walk(program.eqns)):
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

    def _explain_miss(self, hook: Hook, args: Args, kwargs: Kwargs) -> HookError:
        """Traces the function once more, to offer the paths that `at` could have named."""
        parts = hook.selector.parts
        calls = [Calls(part.function, part.name, "**") for part in parts if part.function]
        labels = []
        with contextlib.suppress(Exception):  # Then the paths of the modules will do.
            sites = all_sites(self.fn, self.target, args, kwargs, self.method, calls)
            labels = [call.label for call, _ in sites]
        what = "module"
        if self.method != "__call__":
            what += f" with the method {self.method!r}"
        if calls:
            what += ", function call"
        miss = diagnostics.explain_miss(hook.selector, f"{what} or point", labels)
        return HookError(f"Cannot capture from {describe(self.fn)}: {miss}")


def all_sites(
    fn: Run, target: object, args: Args, kwargs: Kwargs, method: str, more: At = ()
) -> list[tuple[TracedCall, PyTree]]:
    """Each module call, point and call of a usual function, with the types of its output.

    It only traces `fn`. Arrays may be given as their types, and NNX objects are left as they were.
    """
    at = [more, "**", *(f"**:{name}" for name in function_names.usual())]
    recording = Recording(
        fn, target, at, method, ["output"], reduce=None, is_lenient=True, is_for_types=True
    )
    objects = AllMutableObjects(fn, (args, kwargs, target))
    types, skeleton = trees.split((args, kwargs), lambda x: isinstance(x, jax.ShapeDtypeStruct))
    sites = []

    def list_sites(arrays: list[Any], held_arrays: PyTree) -> None:
        recorded = objects.unchanged_by(lambda: recording.run(*skeleton.fill(arrays)), held_arrays)
        for event in recorded.events:
            output = event.skeleton.fill(map(trees.abstract, event.record.values))
            sites.append((event.call, output))

    jax.eval_shape(list_sites, types, objects.arrays)
    return sites
