"""The two sites inside a module's call: its scope, and each call of a function in that."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from jhooks._core.attachments import Attachment
from jhooks._core.functions.functions import Function
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.selectors.keys import Key
from jhooks._core.selectors.parts import Part
from jhooks._core.sites.counts import Counts
from jhooks._core.sites.owners import Identity
from jhooks._core.sites.site import Call, Packed, Pinned, Site, Transform
from jhooks._jax import HookError, frames
from jhooks._jax.types import Run

T = TypeVar("T")
# The id of a hook, and the method that a part of its `at` names, if any.
_Key: TypeAlias = tuple[int, str | None]
ANY_HOOK = 0  # In place of an id, for the hooks that will be matched after the trace.


class CallLog:
    """The calls of hooked functions during one call of a module.

    Attributes:
        frame: The id of the Python frame that runs the module.
        counts: How often each function has been called, by its serial number.
        running: The functions that are in progress. A function's derivative rule may call that
            function again, which must not count as another call by the module.
    """

    def __init__(self, frame: int) -> None:
        self.frame = frame
        self.counts = Counts()
        self.running: frozenset[Function] = frozenset()

    def while_running(self, function: Function, run: Callable[[], T]) -> T:
        before = self.running
        self.running = before | {function}
        try:
            return run()
        finally:
            self.running = before

    def counter(self) -> collections.Counter[Hashable]:
        """The counts as they stand at this place in the module's code."""
        return self.counts.inside(frames.body_runs(self.frame))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _InModuleCall(Site):
    """A site inside the module call `owner`. Hooks match it by the path of that module."""

    owner: Call

    def pinned(self) -> Mapping[int, Pinned]:
        return self.owner.pinned()

    def possible_names(self) -> Iterable[str]:
        for site in (self.owner, *self.owner.aliases()):
            yield from site.possible_names()

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        for site in (self.owner, *self.owner.aliases()):
            yield from site.names(hook)

    def outside_bridges(self) -> Site:
        return self.owner.outside_bridges()

    def _without_aliases_for_exact_parts(self, found: Match) -> Match | None:
        """A part with a method or a module's call number means one module, and no other."""
        if not self.owner.aliases():
            return found
        selector = found.hook.selector
        own = {
            selector.parts[i]
            for name, subject in self.owner.names(found.hook)
            for i in selector.hits(name, subject, found.parts)
        }
        return found.only(lambda part: part in own or (part.method, part.call) == (None, None))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scope(_InModuleCall):
    """The body of a module's method, while it runs.

    A call of a hooked function is a site only while a scope is on top of the stack. That leaves out
    the calls that hooks make, and gives those of a submodule to the submodule.

    Attributes:
        outer: If another method of the same module called this one, its scope. They share `log`.
        start: The counts of the log when this scope began.
        owners: The calls of modules that have run so far. Nested scopes all share this list.
        matches: Those of the hooks that select function calls of this module.
        totals: Once the scope has ended, how often it called each function, by serial number.
        attachments: Those of the hooks with `Need.SCOPES`, by the id of the hook and the method
            that its `at` names.
        call_numbers: For the hooks that go by number, which call of the module this is.
    """

    outer: "Scope | None"
    log: CallLog
    start: collections.Counter[Hashable]
    owners: list[Call]
    matches: list[Match] = dataclasses.field(default_factory=list)
    totals: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    attachments: dict[_Key, Attachment] = dataclasses.field(default_factory=dict)
    call_numbers: dict[_Key, int] = dataclasses.field(default_factory=dict)

    def admits(self, hook: Hook) -> bool:
        return self.owner.is_open_to(hook)

    def narrow(self, found: Match) -> Match | None:
        kept = found.only(lambda part: part.function is not None)
        return kept and self._without_aliases_for_exact_parts(kept)

    def parts_to_try(self, hook: Hook) -> Sequence[int]:
        return range(len(hook.selector.parts))

    def repeats(self, outer: Site) -> bool:
        return outer is not self.owner and self.owner.repeats(outer)

    def for_later(self) -> "Scope":
        outer = self.outer and self.outer.for_later()
        owner: Any = self.owner.for_later()
        return dataclasses.replace(
            self, owner=owner, outer=outer, owners=[], matches=[], attachments={}
        )

    def _self_and_outer(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer

    def counting(self, hook: Hook, method: str | None) -> "Scope | None":
        """The scope from whose start the calls are numbered, or None if `hook` does not apply.

        That is the innermost scope of the `method` that `at` names, or else of the hook's own. A
        hook with the default, `__call__`, applies in any method, and counts from the outermost.
        """
        scopes = list(self._self_and_outer())
        if method is None and hook.method == "__call__":
            return scopes[-1]
        return next((scope for scope in scopes if scope.owner.runs(method or hook.method)), None)

    @property
    def depth(self) -> int:
        return len(list(self._self_and_outer()))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FunctionCall(_InModuleCall, Call):
    """One call of a hooked function. Whatever concerns the module is left to the owner."""

    function: Function
    scope: Scope
    position: int  # How many calls of this function the scope's log had before.

    @classmethod
    def of(cls, function: Function, scope: Scope, position: int) -> "FunctionCall":
        owner = scope.owner
        return cls(
            owner.path,
            owner.subject,
            bridge=owner.bridge,
            owner=owner,
            module=owner.module,
            method=owner.method,
            function=function,
            scope=scope,
            position=position,
        )

    def admits(self, hook: Hook) -> bool:
        if self.function not in hook.selector.functions:
            return False
        return self.scope.admits(hook)

    def parts_to_try(self, hook: Hook) -> Sequence[int]:
        return hook.selector.parts_by_function[self.function]

    def repeats(self, outer: Site) -> bool:
        return False

    def for_later(self) -> "FunctionCall":
        return self.of(self.function, self.scope.for_later(), self.position)

    def with_original(self, module: Any) -> "FunctionCall":
        owner: Any = self.owner.with_original(module)
        return dataclasses.replace(self, owner=owner, bridge=owner.bridge)

    def _suits(self, hook: Hook, part: Part) -> bool:
        scope = self.scope.counting(hook, part.method) if part.function is self.function else None
        # A part without a number selects every call of its function.
        return scope is not None and part.number in (None, self.number_in(scope))

    def number_in(self, scope: Scope) -> int:
        """How often the module has called the function before, since `scope` began."""
        return self.position - scope.start[self.function.serial]

    def naming(self, found: Match) -> tuple[Part, Scope]:
        """The part that gives this call its path, and the scope in which that numbers it.

        A part that names a method is the more exact, and the outermost method most of all.
        """
        pairs = [(part, self._scope_for(found.hook, part)) for part in found.selecting]
        return min(pairs, key=lambda pair: (pair[0].method is None, pair[1].depth))

    def _scope_for(self, hook: Hook, part: Part) -> Scope:
        return self.scope.counting(hook, part.method) or self.scope

    def narrow(self, found: Match) -> Match | None:
        """Keeps the parts of `at` that name this call, and adds the function's name to the path."""
        own = {i for i in self.parts_to_try(found.hook) if i in found.parts}
        kept = found._replace(parts=own).only(functools.partial(self._suits, found.hook))
        kept = kept and self._without_aliases_for_exact_parts(kept)
        if kept is None:
            return None
        part, scope = self.naming(kept)
        return kept._replace(
            method=part.method, function=part.name, function_call=self.number_in(scope)
        )

    def select_by_number(self, found: Match) -> Match | None:
        hook = found.hook

        def number_for(part: Part) -> int:
            numbers = self._scope_for(hook, part).call_numbers
            of_later_hooks = numbers.get((ANY_HOOK, part.method or own_method(hook)), -1)
            return numbers.get((hook.id, part.method), of_later_hooks)

        self._refuse_several_methods(found)
        return found.of_call(number_for)

    def _refuse_several_methods(self, found: Match) -> None:
        """Each method's calls are counted apart, which is of no use if two call the function."""
        part, scope = self.naming(found)
        if part.call is None or part.method or own_method(found.hook):
            return
        methods = diagnostics[found.hook.selector].callers.setdefault(found.key.unnumbered, set())
        methods.add(scope.owner.method)
        if len(methods) > 1:
            fix = str(Key(found.relative, scope.owner.method, 0, part.name))
            raise HookError(
                f"{found} selects a call of the module by number, but the methods "
                f"{sorted(methods)} all call that function. Name the method, as in {fix!r}."
            )

    def identity(self) -> Identity:
        return self.owner.identity()

    def arrays(self) -> list[Any]:
        return self.owner.arrays()

    def pack(self) -> Packed:
        return self.owner.pack()

    def pack_as_stored(self) -> Packed:
        return self.owner.pack_as_stored()

    def stand_in(self) -> Any:
        return self.owner.stand_in()

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        return self.owner.wrapped(chain, body)

    def lifted(self, body: Run, transform: Transform, is_method: bool = True) -> Run:
        return self.owner.lifted(body, transform, is_method=False)

    def without_parent(self, fn: Callable[..., T], *args: Any) -> T:
        return self.owner.without_parent(fn, *args)


def own_method(hook: Hook) -> str | None:
    """The method in which a hook sees function calls, or None if that is any."""
    return None if hook.method == "__call__" else hook.method
