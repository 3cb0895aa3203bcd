"""Runs a function and records the calls made in it. `capture` and the tools are built on this."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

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
from jhooks._core.mutable_objects import AllMutableObjects
from jhooks._core.selector import Calls
from jhooks._jax import HookError, closures, collect, describe, jaxprs, rewrite, trees
from jhooks._jax.seeds import with_backward_pass


class _Miss(Exception):
    """A part of `at` has selected nothing."""


class Recording:
    """The hooks and caches of one capture.

    An NNX target has a second hook, on its class. That one stands in if the object is not met,
    because an outer transform has copied it, or if it cannot be marked.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        target: Any,
        at: At,
        method: str,
        kinds: Collection[str],
        reduce: Callable[[Any], Any] | None,
        is_lenient: bool = False,
        grad: bool = False,
        max_iterations: int | None = None,
    ) -> None:
        if not callable(fn):
            raise HookError(f"Expected the function to run first, but got {type(fn).__name__}.")
        self.fn, self.target, self.kinds, self.reduce = fn, target, kinds, reduce
        self.method, self.grad, self.max_iterations = (
            targets.checked_method(method),
            grad,
            max_iterations,
        )
        selector = dataclasses.replace(targets.selector(at), is_lenient=is_lenient)
        self._selectors = {new_id(): dataclasses.replace(selector) for _ in range(2)}
        self._caches = {i: weakref.WeakKeyDictionary[Any, Any]() for i in self._selectors}
        self._can_mark = True
        self.hooks()  # To refuse a bad target now.

    def path_of(self, match: Match) -> str:
        """Paths are counted from an instance, but a class may have many."""
        return match.path if isinstance(self.target, type) else match.relative

    def hooks(self) -> list[Hook]:
        """Built for each run, since an NNX model may have changed. Their ids stay the same."""

        def recorder(match: Match, site: Site) -> TracedCall:
            return traced(match, site, self.path_of(match), self.kinds, self.grad)

        first, _ = self._selectors.values()
        found = [targets.any_model()]
        if self.target is not None:
            found = [targets.resolve(self.target, first, self.method)]
        if found[0].accepts is None:  # It is known by marks alone.
            found.append(targets.of_class(type(self.target), outermost=True))
        return [
            Hook(Kind.CAPTURE, recorder, where, selector, self.method, id=i)
            for where, (i, selector) in zip(found, self._selectors.items(), strict=False)
        ]

    def run(
        self, args: Any, kwargs: Any, needs_gradients: bool = False
    ) -> tuple[Any, list[Event], Hook]:
        """Returns the function's result, what was recorded, and the hook that met the modules."""
        hooks = self.hooks()
        if self._can_mark:
            notes = diagnostics[hooks[0].selector]
            notes.has_clashed = False
            try:
                return self._run(hooks, args, kwargs, needs_gradients)
            except (TypeError, ValueError):
                if not notes.has_clashed:
                    raise
        # The function maps over the marked target and an unmarked copy, as Optax does.
        outcome = self._run(hooks[1:], args, kwargs, needs_gradients)
        self._can_mark = False
        return outcome

    @jax.disable_jit(False)  # Else scans would be unrolled, and their values lose an axis.
    def _run(
        self, hooks: list[Hook], args: Any, kwargs: Any, needs_gradients: bool
    ) -> tuple[Any, list[Event], Hook]:
        objects = AllMutableObjects(self.fn, (args, kwargs, self.target))
        statics: dict[str, Any] = {}

        def body() -> Any:
            result = registry.using(hooks, lambda: self.fn(*args, **kwargs))
            if self.grad:
                self._check_scalar(result)
            arrays, statics["result"] = trees.split(result, is_leaf=objects.holds)
            if problem := closures.blind_spot(statics["result"].rest, "its result"):
                raise HookError(f"The capture of {describe(self.fn)} {problem}")
            statics["write"], changed = objects.take_changes()
            return arrays, changed

        def keeps(note: Note) -> bool:
            return note.call.hook_id == hook.id and note.kind in self.kinds

        def reduce(note: Note, x: Any) -> Any:
            assert self.reduce
            return stack.within(stack.Running(Match(hook, note.call.full_path, "")), self.reduce, x)

        try:
            program, shapes = jax.make_jaxpr(
                lambda: objects.mutable_during(body), return_shape=True
            )()
            ours = collect.find(program, self._owns)
            met = {note.call.hook_id for note in ours if note.call.site != "point"}
            hook = next((hook for hook in hooks if hook.id in met), hooks[0])
            notes = [n for n in ours if n.call.hook_id == hook.id and n.call.site != "scope"]
            self._check(hook, notes)
            if self.grad:
                seeded = functools.partial(with_backward_pass, program, frozenset(self._selectors))
                program = registry.using(hooks, seeded)
                notes = [n for n in collect.find(program, self._owns) if n.call.hook_id == hook.id]
            if needs_gradients and not any(note.kind in GRADIENTS for note in notes):
                raise self._no_gradients(program)
            cache = {} if jax.debug_nans.value else self._caches[hook.id]  # The fillers differ.
            collector = collect.Collector(
                self._owns, keeps, self.reduce and reduce, cache, self.max_iterations
            )
            # If a module runs this capture, the functions that it calls are not that module's.
            outs, records = stack.within(Site(""), rewrite.evaluate, program, collector)
            events = stack.within(Site(""), name_events, records, hook.id)
        except _Miss:
            objects.revert()
            raise self._miss(hook, args, kwargs) from None
        except BaseException:
            objects.revert()
            raise
        arrays, changed = jax.tree.unflatten(jax.tree.structure(shapes), outs)
        statics["write"](changed)
        return statics["result"].fill(arrays), [e for e in events if e.kind in self.kinds], hook

    def _owns(self, note: Any) -> bool:
        return isinstance(note, Note) and note.call.hook_id in self._selectors

    def _check(self, hook: Hook, notes: list[Note]) -> None:
        selector = hook.selector
        misses = diagnostics.misses(selector) or diagnostics.uncalled(selector)
        has_run = notes or diagnostics[selector].choices or diagnostics[selector].hits
        if misses and has_run and not selector.is_lenient:
            raise _Miss
        if not notes:
            where = "" if selector.is_lenient else f" at {selector}"
            raise HookError(
                f"Cannot capture from {describe(self.fn)}: it calls {self.method!r} on no module "
                f"of {hook.target.label}{where}, and reaches no such point. Check the target, `at` "
                "and `method`; in Linen's `init` nothing is captured."
            )

    def _check_scalar(self, result: Any) -> None:
        if not (trees.is_float(result) and result.shape == ()):
            got = (
                jax.typeof(result).str_short() if trees.is_array(result) else type(result).__name__
            )
            raise HookError(
                f"With grad=True, {describe(self.fn)} must return the floating-point scalar to "
                f"differentiate, but it returned {got}."
            )

    def _miss(self, hook: Hook, args: Any, kwargs: Any) -> HookError:
        parts, sites = hook.selector.parts, []
        calls = [Calls(part.function, part.name, "**") for part in parts if part.function]
        with contextlib.suppress(Exception):  # Then the paths of the modules will do.
            sites = all_sites(self.fn, self.target, args, kwargs, self.method, calls)
        having = "" if self.method == "__call__" else f" with the method {self.method!r}"
        what = f"module{having}{', function call' if calls else ''} or point"
        miss = diagnostics.explain_miss(hook.selector, what, [call.label for call, _ in sites])
        return HookError(f"Cannot capture from {describe(self.fn)}: {miss}")

    def _no_gradients(self, program: Any) -> HookError:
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
        return HookError(
            f"Cannot capture from {describe(self.fn)}: gradients are asked for, but {problem}, or "
            "ask only for forward values."
        )


def all_sites(
    fn: Callable[..., Any], target: Any, args: Any, kwargs: Any, method: str, more: At = ()
) -> list[tuple[TracedCall, Any]]:
    """Each module call, point and call of a usual function, with the types of its output.

    It only traces `fn`. Arrays may be given as their types, and NNX objects are left as they were.
    """
    at = [more, "**", *(f"**:{name}" for name in function_names.usual())]
    recording = Recording(fn, target, at, method, ["output"], reduce=None, is_lenient=True)
    objects, sites = AllMutableObjects(fn, (args, kwargs, target)), []
    types, skeleton = trees.split((args, kwargs), lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def look(arrays: list[Any], lent: Any) -> None:
        for event in objects.unchanged_by(lambda: recording.run(*skeleton.fill(arrays))[1], lent):
            output = event.skeleton.fill(map(trees.abstract, event.record.values))
            sites.append((event.call, output))

    jax.eval_shape(look, types, objects.arrays)
    return sites
