"""Runs a function and records the calls made in it. `capture` and the tools are built on this."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import jax

from jhooks._adapters import targets
from jhooks._adapters.nnx_graph import is_nnx_module
from jhooks._adapters.nnx_loan import Loan
from jhooks._capture.events import GRADIENTS, Event, Note, TracedCall, name_events
from jhooks._core import At, Call, Hook, Kind, Match, Site, diagnostics, new_id, registry
from jhooks._jax import HookError, closures, collect, describe, rewrite, trees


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
    ) -> None:
        if not callable(fn):
            raise HookError(f"Expected the function to run first, but got {type(fn).__name__}.")
        self.fn, self.target, self.kinds, self.reduce = fn, target, kinds, reduce
        self.method = targets.checked(method)
        self._selectors = {new_id(): targets.selector(at) for _ in range(2)}
        self._caches = {i: weakref.WeakKeyDictionary[Any, Any]() for i in self._selectors}
        self._can_mark = True
        self.hooks()  # To refuse a bad target now.

    def path_of(self, match: Match) -> str:
        """Paths are counted from an instance, but a class may have many."""
        return match.path if isinstance(self.target, type) else match.relative

    def hooks(self) -> list[Hook]:
        """Built for each run, since an NNX model may have changed. Their ids stay the same."""

        def recorder(match: Match, site: Site) -> TracedCall:
            is_point = not isinstance(site, Call)
            return TracedCall(match.hook.id, self.path_of(match), self.kinds, is_point)

        first, _ = self._selectors.values()
        found = [targets.ANY_MODEL]
        if self.target is not None:
            found = [targets.resolve(self.target, first, self.method)]
        if is_nnx_module(self.target):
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
        loan = Loan(self.fn, (args, kwargs, self.target))
        statics: dict[str, Any] = {}

        def traced() -> Any:
            result = registry.using(hooks, lambda: self.fn(*args, **kwargs))
            arrays, statics["result"] = trees.split(result, is_leaf=loan.holds)
            if problem := closures.blind_spot(statics["result"].rest, "its result"):
                raise HookError(f"The capture of {describe(self.fn)} {problem}")
            statics["write"], changed = loan.take_changes()
            return arrays, changed

        def keeps(note: Note) -> bool:
            return note.call.hook_id == hook.id and note.kind in self.kinds

        try:
            program, shapes = jax.make_jaxpr(lambda: loan.lend(traced), return_shape=True)()
            ours = collect.find(program, self._owns)
            met = {note.call.hook_id for note in ours if not note.call.is_point}
            hook = next((hook for hook in hooks if hook.id in met), hooks[0])
            notes = [note for note in ours if note.call.hook_id == hook.id]
            self._check(hook, notes)
            if needs_gradients and not any(note.kind in GRADIENTS for note in notes):
                raise self._no_gradients(program)
            cache = {} if jax.debug_nans.value else self._caches[hook.id]  # The fillers differ.
            collector = collect.Collector(self._owns, keeps, self.reduce, cache)
            outs, records = rewrite.evaluate(program, collector)
            events = name_events(records, hook.id)
        except BaseException:
            loan.revert()
            raise
        arrays, changed = jax.tree.unflatten(jax.tree.structure(shapes), outs)
        statics["write"](changed)
        return statics["result"].fill(arrays), [e for e in events if e.kind in self.kinds], hook

    def _owns(self, note: Any) -> bool:
        return isinstance(note, Note) and note.call.hook_id in self._selectors

    def _check(self, hook: Hook, notes: list[Note]) -> None:
        who, selector = f"Cannot capture from {describe(self.fn)}:", hook.selector
        if diagnostics.misses(selector) and (notes or diagnostics[selector].choices):
            having = "" if self.method == "__call__" else f" with the method {self.method!r}"
            miss = diagnostics.explain_miss(selector, f"module{having} or point")
            raise HookError(f"{who} {miss}")
        if not notes:
            raise HookError(
                f"{who} it calls {self.method!r} on no module of {hook.target.label} at "
                f"{selector}, and reaches no such point. Check the target, `at` and `method`; in "
                "Linen's `init` nothing is captured."
            )

    def _no_gradients(self, program: Any) -> HookError:
        if any(rewrite.is_backward(eqn) for eqn, _ in collect.equations(program.eqns)):
            problem = (
                "its gradient does not pass through the selected modules: they are frozen, or do "
                "not lead to the loss. Differentiate their input or parameters too"
            )
        else:
            problem = (
                "it takes none. Put the gradient inside the capture, as in "
                "capture(jax.grad(loss), ...)"
            )
        return HookError(
            f"Cannot capture from {describe(self.fn)}: gradients are asked for, but {problem}, or "
            "ask only for forward values."
        )
