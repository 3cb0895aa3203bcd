"""Makes a site of each call that a module makes of a hooked function."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from jhooks._core import Call, Hook, Kind, Match, Site, call, diagnostics, matching, registry, stack
from jhooks._core.dispatch import candidates
from jhooks._core.site import EagerPack, Packed, Pinned, Recorder
from jhooks._jax import cache_key, checkpoint, frames, functions
from jhooks._jax.counts import Counts
from jhooks._jax.functions import Function
from jhooks._jax.types import Args, Kwargs, Run

T = TypeVar("T")


class _CallLog:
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


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scope(_InModuleCall):
    """The body of a module's method, while it runs.

    A call of a hooked function is a site only while a scope is on top of the stack. That leaves out
    the calls that hooks make, and gives those of a submodule to the submodule.

    Attributes:
        outer: If another method of the same module called this one, its scope. They share `log`.
        start: The counts of the log when this scope began.
        owners: The calls of modules that have run so far. Nested scopes all share this list.
        totals: Once the scope has ended, how often it called each function, by serial number.
        recorders: The recorder that each capture has made for this scope, by the id of its hook.
    """

    outer: "Scope | None"
    log: _CallLog
    start: collections.Counter[Hashable]
    owners: list[Call]
    totals: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    recorders: dict[int, Recorder] = dataclasses.field(default_factory=dict)

    def admits(self, hook: Hook) -> bool:
        return self.owner.is_open_to(hook)

    def narrow(self, found: Match) -> Match | None:
        return found.only(lambda part: part.function is not None)

    def for_later(self) -> "Scope":
        outer = self.outer and self.outer.for_later()
        owner: Any = self.owner.for_later()
        return dataclasses.replace(self, owner=owner, outer=outer, owners=[], recorders={})

    def _self_and_outer(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer

    def counting(self, hook: Hook) -> "Scope | None":
        """The scope from whose start the calls are numbered for `hook`, or None if it has none.

        That is the innermost scope of the hook's method. A hook with the default method,
        `__call__`, applies in any method of the module, and counts from the outermost.
        """
        scopes = list(self._self_and_outer())
        if hook.method == "__call__":
            return scopes[-1]
        return next((scope for scope in scopes if scope.owner.runs(hook.method)), None)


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
        return self.scope.admits(hook) and self.scope.counting(hook) is not None

    def for_later(self) -> "FunctionCall":
        return self.of(self.function, self.scope.for_later(), self.position)

    def with_original(self, module: Any) -> "FunctionCall":
        owner: Any = self.owner.with_original(module)
        return dataclasses.replace(self, owner=owner)

    def number(self, hook: Hook) -> int:
        """How often the module has called the function before, during its present call."""
        scope = self.scope.counting(hook) or self.scope
        return self.position - scope.start[self.function.serial]

    def narrow(self, found: Match) -> Match | None:
        """Keeps the parts of `at` that name this call, and adds the function's name to the path."""
        number = self.number(found.hook)
        # A part without a number selects every call of its function.
        kept = found.only(
            lambda part: part.function is self.function and part.number in (None, number)
        )
        if kept is None:
            return None
        name = kept.hook.selector.parts[min(kept.parts)].name
        return kept._replace(path=f"{kept.path}:{name}", relative=f"{kept.relative}:{name}")

    def arrays(self) -> list[Any]:
        return self.owner.arrays()

    def pack(self) -> Packed:
        return self.owner.pack()

    def pack_for_eager(self) -> EagerPack:
        return self.owner.pack_for_eager()

    def stand_in(self) -> Any:
        return self.owner.stand_in()

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        return self.owner.wrapped(chain, body)

    def rematerialised(self, body: Run, options: checkpoint.Options, is_method: bool = True) -> Run:
        return self.owner.rematerialised(body, options, is_method=False)

    def without_parent(self, fn: Callable[..., T], *args: Any) -> T:
        return self.owner.without_parent(fn, *args)


def scoped(site: Call, body: Run) -> Run:
    """Wraps the `body` of a module's call, so that its calls of hooked functions are sites."""
    if not registry.view().functions:
        return body
    return functools.partial(_run_module, site, body)


def _run_module(site: Call, body: Run, /, *args: Any, **kwargs: Any) -> Any:
    view = registry.view()
    enclosing = stack.innermost(Scope)
    outer = enclosing if enclosing and _is_helper_method(site, enclosing) else None
    log = outer.log if outer else _CallLog(id(sys._getframe()))
    scope = Scope(
        site.path,
        owner=site,
        outer=outer,
        log=log,
        start=log.counter().copy(),
        owners=enclosing.owners if enclosing else [],
    )
    matches = matching(scope, [hook for hook in candidates(scope) if hook.selector.functions])
    _begin(scope, matches)

    entries = stack.thread.entries
    watched = functions.watched()
    # `stack.within` would add a Python frame, and JAX records every frame for each operation.
    try:
        functions.watch(view.functions if matches else (), _intercept)
        stack.thread.entries = (scope, *entries)
        output = body(*args, **kwargs)
    finally:
        stack.thread.entries = entries
        functions.watch(watched, _intercept)
        if not outer:
            log.counts.forget_frames()

    _end(scope)
    is_whole_model = not enclosing and site.runs("__call__")
    # A hook that was added during the call has missed the earlier calls of its function, and must
    # not be told that there were none. So this warns only if the hooks have stayed the same.
    if is_whole_model and registry.view() is view:
        for hook in view.on_functions:
            if diagnostics.has_uncalled(hook) and _has_met_target(hook, scope.owners):
                diagnostics.report_uncalled(hook)
    return output


def _is_helper_method(site: Call, enclosing: Scope) -> bool:
    """Whether the body of `enclosing` has itself made the call `site`, on its own module."""
    # `site` is on top of the stack. A hook or a wrapper in between would have an entry of its own.
    is_direct = enclosing in stack.thread.entries[:2]
    return is_direct and site.continues(enclosing.owner)


def _has_met_target(hook: Hook, calls: list[Call]) -> bool:
    if hook.method != "__call__":
        return False
    return any(call.is_open_to(hook) and call.is_target(hook) for call in calls)


def _begin(scope: Scope, matches: list[Match]) -> None:
    """Notes the module's call, and gives each capture a recorder."""
    scope.owners.append(scope.owner)
    for found in matches:
        if found.hook.kind is Kind.CAPTURE and scope.counting(found.hook) is scope:
            scope.recorders[found.hook.id] = found.hook.fn(found, scope)


def _end(scope: Scope) -> None:
    scope.totals.update(scope.log.counter() - scope.start)
    # A capture must know during which call of the module a function was called. It tells the
    # module's calls apart by this empty record at the end of each.
    for recorder in scope.recorders.values():
        recorder.record("output", ())


def _intercept(function: Function, run: Run, args: Args, kwargs: Kwargs) -> Any:
    """Runs one call of a watched function, with its hooks if a module's own code has made it."""
    scope = stack.innermost(Scope)
    if scope is None:
        return run(*args, **kwargs)
    log = scope.log
    route = frames.route(log.frame)
    if route.is_cached:
        # The call is inside a trace that JAX caches, such as a jitted helper's. The next caller of
        # the helper would get this call's hooks, and would not be counted. So the trace is retired.
        cache_key.renew_inner()

    is_in_module_body = stack.thread.entries[0] is scope and function not in log.running
    is_made_by_jax = not route.is_own and not route.custom
    if not is_in_module_body or is_made_by_jax:
        return run(*args, **kwargs)

    counter = log.counter()
    site = FunctionCall.of(function, scope, position=counter[function.serial])
    if route.custom:
        _report_hidden(site, f"inside {route.custom}, which has a custom derivative")
        return run(*args, **kwargs)
    if route.custom_vmap:
        _report_hidden(
            site, f"under vmap, since {route.custom_vmap} has a batching rule of its own"
        )
    counter[function.serial] += 1
    if frames.is_in_python_branch():
        _report_uncounted_branches(site)

    def body(*args: Any, **kwargs: Any) -> Any:
        # With the scope on top again, the hooked functions that this one calls are sites too.
        return stack.within(scope, log.while_running, function, lambda: run(*args, **kwargs))

    return call(site, body, args, kwargs)


def _report_uncounted_branches(site: FunctionCall) -> None:
    """Warns the hooks that go by number. Under `jit`, the calls of every branch would count."""
    for hook in registry.view().on_functions:
        for found in matching(site.scope, [hook]):
            if found.only(lambda part: part.function is site.function and part.number is not None):
                diagnostics.warn_once(
                    hook,
                    "numbers",
                    f"{found} selects a call by number, but under jax.disable_jit() a cond counts "
                    "only the calls of the branch that it takes. Under jit the numbers may differ.",
                )


def _report_hidden(site: FunctionCall, where: str) -> None:
    """Warns that hooks skip a call in a function that has a rule of its own.

    JAX may trace the rule of such a function after the module has returned, without the hooks.
    """
    for found in matching(site, registry.view().on_functions):
        if not found.hook.selector.is_lenient:
            diagnostics.warn_once(
                found.hook,
                "custom",
                f"{found} misses a call {where}. Hook that function itself, by its name or with "
                "jhooks.calls.",
            )
