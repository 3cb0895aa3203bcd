"""Makes a site of each call that a module makes of a hooked function."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

from jhooks._core import Call, Hook, Kind, Match, Site, call, diagnostics, matching, registry, stack
from jhooks._core.site import Pinned, Recorder
from jhooks._jax import cache_key, emit, frames, functions
from jhooks._jax.functions import Function, Run

T = TypeVar("T")


class _Log:
    """The calls of watched functions during one module call, in order."""

    def __init__(self, frame: int) -> None:
        self.frame = frame  # The id of the frame that runs the module.
        self.calls: list[Function] = []
        self.loops: dict[FrameType, tuple[int, int]] = {}  # Its instruction, and `len(calls)`.
        self.running: frozenset[Function] = frozenset()  # Their derivative rules call them again.

    def while_running(self, function: Function, run: Callable[[], T]) -> T:
        outer, self.running = self.running, self.running | {function}
        try:
            return run()
        finally:
            self.running = outer

    def forget_discarded(self, loops: Iterable[FrameType]) -> None:
        """A loop whose carry changes type traces its body again, and drops the first trace."""
        for loop in loops:
            instruction, count = self.loops.setdefault(loop, (loop.f_lasti, len(self.calls)))
            if instruction != loop.f_lasti:
                self.loops[loop] = loop.f_lasti, count
                del self.calls[count:]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Within(Site):
    """A site that hooks reach by way of a module's call."""

    owner: Call

    def pinned(self) -> Mapping[int, Pinned]:
        return self.owner.pinned()

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        return self.owner.names(hook)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scope(_Within):
    """A module's own code, running. Its calls are sites while this is on top of the stack.

    Attributes:
        outer: The scope of the same module's method that called this one. They share `log`.
        start: The length of the log when it began.
        totals: Once it has ended, how often it called each function, by serial number.
        recorders: What each capture has made of it, by the id of the hook.
        targets: The hooks whose targets have run during the outermost scope.
    """

    outer: "Scope | None"
    log: _Log
    start: int
    targets: set[Hook]
    totals: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    recorders: dict[int, Recorder] = dataclasses.field(default_factory=dict)

    def admits(self, hook: Hook) -> bool:
        return self.owner.is_open_to(hook)

    def narrow(self, found: Match) -> Match | None:
        return found.only(lambda part: part.function is not None)

    def _outwards(self) -> Iterator["Scope"]:
        yield self
        yield from self.outer._outwards() if self.outer else ()

    def counting(self, hook: Hook) -> "Scope | None":
        """The module call in which `hook` counts: of its method, or by default of any."""
        scopes = list(self._outwards())
        if hook.method == "__call__":
            return scopes[-1]
        return next((scope for scope in scopes if scope.owner.runs(hook.method)), None)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FunctionCall(_Within, Call):
    function: Function
    scope: Scope
    position: int  # In the log.

    @classmethod
    def of(cls, function: Function, scope: Scope) -> "FunctionCall":
        owner, position = scope.owner, len(scope.log.calls)
        place: Any = {"owner": owner, "module": owner.module, "method": owner.method}
        return cls(
            owner.path, owner.subject, function=function, scope=scope, position=position, **place
        )

    def admits(self, hook: Hook) -> bool:
        is_named = self.function in hook.selector.functions and self.scope.admits(hook)
        return is_named and self.scope.counting(hook) is not None

    def number(self, hook: Hook) -> int:
        """How many calls of the function the module's call has made before."""
        start = (self.scope.counting(hook) or self.scope).start
        return self.scope.log.calls[start : self.position].count(self.function)

    def narrow(self, found: Match) -> Match | None:
        numbers = None, self.number(found.hook)
        own = found.only(lambda part: part.function is self.function and part.number in numbers)
        if own is None:
            return None
        name = own.hook.selector.parts[min(own.parts)].name
        return own._replace(path=f"{own.path}:{name}", relative=f"{own.relative}:{name}")

    def arrays(self) -> list[Any]:
        return self.owner.arrays()

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        return self.owner.pack()

    def stand_in(self) -> Any:
        return self.owner.stand_in()

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        return self.owner.wrapped(chain, body)

    def rematerialised(self, body: Run, policy: Any, is_method: bool = True) -> Run:
        return self.owner.rematerialised(body, policy, is_method=False)

    def aside(self, fn: Callable[..., T], *args: Any) -> T:
        return self.owner.aside(fn, *args)


def scoped(site: Call, body: Run) -> Run:
    """The `body` of a module's call, with the functions that it calls as sites."""
    return functools.partial(_run_module, site, body) if registry.view().functions else body


def _run_module(site: Call, body: Run, /, *args: Any, **kwargs: Any) -> Any:
    view, enclosing = registry.view(), stack.innermost(Scope)
    is_helper = enclosing and enclosing in stack.thread.entries[:2]
    outer = enclosing if enclosing and is_helper and site.continues(enclosing.owner) else None
    log = outer.log if outer else _Log(id(sys._getframe()))
    targets = enclosing.targets if enclosing else set()
    scope = Scope(
        site.path, owner=site, outer=outer, log=log, start=len(log.calls), targets=targets
    )
    matches = matching(scope, view.on_functions)
    scope.targets.update(
        hook for hook in view.on_functions if scope.admits(hook) and site.is_target(hook)
    )
    for found in matches:
        if found.hook.kind is Kind.CAPTURE and scope.counting(found.hook) is scope:
            scope.recorders[found.hook.id] = found.hook.fn(found, scope)
    entries, watched = stack.thread.entries, functions.watched()
    try:  # Not `stack.within`: JAX records every frame of the stack for each operation.
        functions.watch(view.functions if matches else (), _intercept)
        stack.thread.entries = (scope, *entries)
        output = body(*args, **kwargs)
    finally:
        stack.thread.entries = entries
        functions.watch(watched, _intercept)
        if not outer:
            log.loops.clear()
    scope.totals.update(function.serial for function in log.calls[scope.start :])
    for recorder in scope.recorders.values():
        recorder.record("output", ())  # By these, a capture numbers the module's calls.
    if not enclosing and site.runs("__call__") and registry.view() is view:
        diagnostics.report_uncalled(hook for hook in scope.targets if hook.method == "__call__")
    return output


def _intercept(function: Function, run: Run, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (scope := stack.innermost(Scope)):
        return run(*args, **kwargs)
    log, route = scope.log, frames.route(scope.log.frame)
    if route.is_cached:  # The next caller would get this call's hooks, and not be counted.
        cache_key.renew_inner()
    is_modules = stack.thread.entries[0] is scope and function not in log.running
    if not (is_modules and (route.is_own or route.custom)):
        return run(*args, **kwargs)
    log.forget_discarded(route.loops)
    site = FunctionCall.of(function, scope)
    if route.custom:
        _report_hidden(site, route.custom)
        return run(*args, **kwargs)
    if not emit.discarding.value:
        log.calls.append(function)

    def body(*args: Any, **kwargs: Any) -> Any:
        return stack.within(scope, log.while_running, function, lambda: run(*args, **kwargs))

    return call(site, body, args, kwargs)


def _report_hidden(site: FunctionCall, custom: str) -> None:
    """JAX may trace a custom derivative after the module has returned, and hooks would be lost."""
    for found in matching(site, registry.view().on_functions):
        if not found.hook.selector.is_lenient:
            diagnostics.warn_once(
                found.hook,
                "custom",
                f"{found} misses a call inside {custom}, which has a custom derivative. Hook that "
                "function itself, by its name or with jhooks.calls.",
            )
