"""Runs a function and records the calls made in it. `capture` and the tools are built on this."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from jhooks._core import registry
from jhooks._core.hook import Hook, Kind, Match, Target, new_id
from jhooks._core.invoke import Running
from jhooks._core.selector import At, Selector
from jhooks._flax import targets
from jhooks._flax.nnx_loan import Loan
from jhooks._flax.nnx_marks import MARKED
from jhooks._jax import collect, emit, rewrite, scans, trees
from jhooks._jax.errors import HookError, describe
from jhooks._jax.rewrite import Record

FORWARD = ("input", "kwargs", "output")
GRADIENTS = ("grad_input", "grad_output")


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A module call or a point, as traced. A cached trace may replay it several times."""

    hook_id: int
    path: str
    kinds: Collection[str]
    is_point: bool

    @property
    def wants_gradients(self) -> bool:
        return "grad_output" in self.kinds or ("grad_input" in self.kinds and not self.is_point)

    def record(self, kind: str, value: Any) -> None:
        # An output always goes: it numbers the call. After the capture, nobody is listening.
        if (kind == "output" or kind in self.kinds) and self.hook_id in registry.local().hooks:
            arrays, skeleton = trees.export(value)
            scans.intercept()
            emit.emit(arrays, emit.Sink(_Note(self, kind, skeleton)))


@dataclasses.dataclass(frozen=True, eq=False)
class _Note:
    call: _Call
    kind: str
    skeleton: trees.Skeleton


@dataclasses.dataclass
class Event:
    """One recorded value, in program order."""

    kind: str
    path: str
    name: str  # The path, numbered if there was more than one call or backward pass.
    is_point: bool
    skeleton: trees.Skeleton
    record: Record  # With its leading axes in the order of `axes`.
    axes: list[emit.Axis]  # Outermost first.
    loop_starts: list[int]  # For each enclosing scan, the position of its first record.
    position: int


class Recording:
    """The hooks and caches of one capture."""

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
        self.fn, self.target = fn, target
        self.method, self.kinds, self.reduce = method, kinds, reduce
        # The second of each pair is for the class, which stands in for an NNX object not met.
        self._ids = new_id(), new_id()
        self._selectors = targets.selector(at), targets.selector(at)
        self._caches: dict[int, weakref.WeakKeyDictionary[Any, Any]]
        self._caches = {i: weakref.WeakKeyDictionary() for i in self._ids}
        self._by_class = False
        targets.check_method_name(method)
        self._hooks()  # To refuse a bad target now.

    def path_of(self, where: Match | Running) -> str:
        """Paths are counted from an instance, but a class may have many."""
        return where.path if isinstance(self.target, type) else where.relative

    def resolve(self, selector: Selector) -> list[Target]:
        """The target and, for an NNX object, the class that stands in for it."""
        if self.target is None:
            return [targets.ClassTarget(object, outermost=True)]
        found = [targets.resolve(self.target, selector, self.method)]
        if targets.is_nnx(self.target):
            found.append(targets.ClassTarget(type(self.target), outermost=True))
        return found

    def _hooks(self) -> list[Hook]:
        def recorder(match: Match, is_point: bool = False) -> _Call:
            return _Call(match.hook.id, self.path_of(match), self.kinds, is_point)

        found = self.resolve(self._selectors[0])
        return [
            Hook(Kind.CAPTURE, recorder, where, selector, self.method, id=i)
            for where, selector, i in zip(found, self._selectors, self._ids, strict=False)
        ]

    def run(
        self, args: Any, kwargs: Any, needs_gradients: bool = False
    ) -> tuple[Any, list[Event], Hook]:
        """Returns the function's result, what was recorded, and the hook that met the modules."""
        hooks = self._hooks()
        if not self._by_class:
            try:
                return self._run(hooks, args, kwargs, needs_gradients)
            except (TypeError, ValueError) as error:
                # The function maps over the marked target and an unmarked copy, as Optax does.
                if not (targets.is_nnx(self.target) and MARKED in str(error)):
                    raise
                self._by_class = True
        return self._run(hooks[1:], args, kwargs, needs_gradients)

    def _run(
        self, hooks: list[Hook], args: Any, kwargs: Any, needs_gradients: bool
    ) -> tuple[Any, list[Event], Hook]:
        loan = Loan(self.fn, (args, kwargs, self.target))
        statics: dict[str, Any] = {}

        def traced() -> Any:
            with loan.lent():
                with registry.using(hooks):
                    result = self.fn(*args, **kwargs)
                arrays, statics["result"] = trees.split(result, is_leaf=loan.holds)
                statics["changes"], changed = loan.take_changes()
                return arrays, changed

        program, shapes = jax.make_jaxpr(traced, return_shape=True)()
        ours = [n for n in collect.notes(program.eqns) if self._owns(n)]
        met = {note.call.hook_id for note in ours if not note.call.is_point}
        hook = next((hook for hook in hooks if hook.id in met), hooks[0])
        try:
            self._check(
                hook, [note for note in ours if note.call.hook_id == hook.id], needs_gradients
            )
            collector = collect.Collector(
                self._owns,
                lambda note: note.call.hook_id == hook.id and note.kind in self.kinds,
                self.reduce,
                self._caches[hook.id],
            )
            outs, records = rewrite.evaluate(program, collector)
            events = _events(records, hook.id)
        except BaseException:
            loan.revert()
            raise
        arrays, changed = jax.tree.unflatten(jax.tree.structure(shapes), outs)
        statics["changes"].write(changed)
        return statics["result"].fill(arrays), [e for e in events if e.kind in self.kinds], hook

    def _owns(self, note: Any) -> bool:
        return isinstance(note, _Note) and note.call.hook_id in self._ids

    def _check(self, hook: Hook, notes: list[_Note], needs_gradients: bool) -> None:
        who, selector = f"Cannot capture from {describe(self.fn)}:", hook.selector
        if selector.misses() and (notes or selector.seen):
            having = "" if self.method == "__call__" else f" with the method {self.method!r}"
            raise HookError(f"{who} {selector.explain_miss(f'module{having} or point')}")
        if not notes:
            raise HookError(
                f"{who} it calls {self.method!r} on no module of {hook.target.label} at "
                f"{selector}, and reaches no such point. Check the target, `at` and `method`; in "
                "Linen's `init` nothing is captured."
            )
        if needs_gradients and not any(note.kind in GRADIENTS for note in notes):
            raise HookError(
                f"{who} gradients are asked for, but it takes none through the selected modules. "
                "Put the gradient inside the capture, as in capture(jax.grad(loss), ...), or ask "
                "only for forward values."
            )


def _events(records: list[Record], hook_id: int) -> list[Event]:
    """Gives each record the name of the call that it belongs to."""
    own = [(i, r) for i, r in enumerate(records) if r.note.call.hook_id == hook_id]
    forward_paths = {r.note.call.path for _, r in own if r.note.kind == "output" and not r.backward}

    def is_recomputed(record: Record) -> bool:  # By the backward rule of a user's custom_vjp.
        return record.backward and record.note.call.path in forward_paths

    own = [(i, r) for i, r in own if r.note.kind in GRADIENTS or not is_recomputed(r)]
    calls = collections.defaultdict(list)  # For each path, the output of each call.
    for i, record in own:
        if record.note.kind == "output":
            calls[record.note.call.path].append((i, record))
    by_key = collections.defaultdict(list)
    for i, record in own:
        by_key[record.note.call.path, record.note.kind].append((i, record))
    events = []
    for (path, kind), group in by_key.items():
        passes: collections.Counter[int] = collections.Counter()
        for (i, record), number in zip(
            group, _numbers(path, kind, group, calls[path]), strict=True
        ):
            name = f"{path}#{number}" if len(calls[path]) > 1 else path
            name += f"@{passes[number]}" if passes[number] else ""
            passes[number] += 1
            ordered, axes = collect.outermost_first(record, calls[path][number][1].axes)
            note, starts = record.note, [i - offset for offset in record.starts]
            events.append(
                Event(kind, path, name, note.call.is_point, note.skeleton, ordered, axes, starts, i)
            )
    return sorted(events, key=lambda event: event.position)


def _numbers(
    path: str, kind: str, group: list[tuple[int, Record]], calls: list[tuple[int, Record]]
) -> Iterator[int]:
    """For each record of one path and kind, the number of its call."""
    traced_as = collections.defaultdict(list)
    for number, (_, output) in enumerate(calls):
        traced_as[output.note.call].append(number)
    used: collections.Counter[int] = collections.Counter()
    count = collections.Counter(record.note.call for _, record in group)
    for position, record in group:
        numbers = traced_as.get(record.note.call)
        if kind in FORWARD:
            number = min(numbers or [0], key=lambda n: used[n])
        else:
            if numbers is None:  # The call was recomputed; the original stands for it.
                numbers = [n for n, (_, r) in enumerate(calls) if r.note.call not in count]
                expected = sum(n for call, n in count.items() if call not in traced_as)
            else:
                numbers = [n for n in numbers if calls[n][1].differentiated] or numbers
                expected = count[record.note.call]
            earlier = [n for n in numbers if calls[n][0] < position]
            if not earlier or expected % len(numbers):
                raise HookError(
                    f"Cannot tell which call of {path!r} a gradient belongs to: one traced "
                    f"function is called {len(numbers)} times, and gradients pass through only "
                    "some. Apply stop_gradient to the inputs and parameters of the others."
                )
            number = min(reversed(earlier), key=lambda n: used[n])  # Last in, first out.
        used[number] += 1
        yield number
