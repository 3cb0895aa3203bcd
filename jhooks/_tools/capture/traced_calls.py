"""Records the values of each call while the captured function is traced.

Each value is emitted into the program with a `Note` that says which call it belongs to. The calls
cannot be numbered yet, because JAX may reuse one trace for several of them. `events.py` does that
afterwards, from the finished program.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Literal, TypeAlias, cast

import jax

from jhooks._core import Call, Hook, Key, Match, Need, Site, Stage
from jhooks._core.attachments import Recorder
from jhooks._core.functions.function_sites import FunctionCall, Scope
from jhooks._core.registration import registry
from jhooks._core.sites import stack
from jhooks._core.sites.owners import UNKNOWN, Owner
from jhooks._jax import HookError, closures, trees, warn
from jhooks._jax.effects import emit
from jhooks._jax.types import Args, Kwargs, PyTree
from jhooks._tools.capture import seeds
from jhooks._tools.capture.details import Details, traced_parameters

START = "start"  # The kind of an emit of parameters, by which a summary follows them.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TracedCall(Recorder):
    """The recorder of a site. If JAX caches the trace, one of these stands for several calls."""

    # With `grad=True` it makes values differentiable, which the other recorders must see.
    stage = Stage.AFTER_HOOKS

    hook_id: int
    key: Key  # Without numbers.
    kinds: Collection[str]  # The kinds of value that the user asked for.
    site: Literal["module", "point", "function", "scope"]
    full_path: str  # That of the module, from the outermost one.
    is_seeded: bool  # Whether the capture takes the gradient itself, as with `grad=True`.
    relative: str  # The same, from the target.
    owner: Owner
    is_best_effort: bool
    # For each part of `at` that selects it, the number of the module's call that the part names.
    wanted_calls: Mapping[int, int | None]
    details: Details | None  # For a summary.
    tool: str  # Names it in messages.
    send: "Send"

    @property
    def label(self) -> Key:
        """Its key, but for the number of the module's call."""
        return self.key

    def match(self, hook: Hook, number: int | None) -> Match:
        """What `reduce` is told of the site. `number` is that of the call, if that is known."""
        wanted = set(self.wanted_calls.values())
        if None in wanted:
            number = None
        elif number is None:
            number = wanted.pop()  # The values of any other call are dropped.
        parts = frozenset(self.wanted_calls)
        key = self.key
        return Match(hook, self.full_path, "", parts, key.method, key.function, call=number)

    @property
    def wants_gradients(self) -> bool:
        if "grad_output" in self.kinds:
            return True
        has_inputs = self.site != "point"
        return has_inputs and "grad_input" in self.kinds

    def seed(self, side: str, floats: list[jax.Array]) -> list[jax.Array]:
        """With `grad=True`, makes the capture's backward pass reach these arrays."""
        if self.is_seeded and f"grad_{side}" in self.kinds:
            return seeds.plant(floats, self.hook_id)
        return floats

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if self.details:
            site = stack.innermost(Site)
            self.record(START, traced_parameters(site) if site else [])
        return super().before(args, kwargs)

    def record(self, kind: str, value: PyTree) -> None:
        is_asked_for = kind in self.kinds
        # Calls are counted by their outputs, so an output is emitted even if nobody asked for it.
        if not is_asked_for and kind not in ("output", START):
            return
        arrays, skeleton = trees.split(value)
        who = f"{self.tool} of {str(self.key)!r}"
        # An array inside an object that is not a pytree can be neither captured nor differentiated.
        problem = closures.blind_spot(skeleton.rest, f"its {kind}", constants_too=is_asked_for)
        if problem and (is_asked_for or self.wants_gradients):
            if not self.is_best_effort:
                raise HookError(f"{who} {problem}")
            warn(f"{who} {problem}")

        # The note outlives the trace, so it keeps no leaf that might hold a tracer.
        note = Note(self, kind, skeleton.blank(keep=closures.is_constant))
        self.send(who, note, arrays)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TracedScope(TracedCall):
    """A module call whose function calls are captured.

    It has no values of its own. It is recorded so that the key of a function call can say which
    call of the module made it, as in `block#1:relu`.
    """

    method: str
    totals: Mapping[Hashable, int]  # How often it called each function, by its serial number.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TracedFunction(TracedCall):
    """A call of a function, such as `relu`, in a module's own code."""

    scope: TracedScope
    function_serial: int
    number: int  # How many calls of this function the scope had made before.

    def match(self, hook: Hook, number: int | None) -> Match:
        return super().match(hook, number)._replace(function_call=self.number)

    @property
    def label(self) -> Key:
        is_repeated = self.scope.totals[self.function_serial] > 1
        return dataclasses.replace(self.key, function_call=self.number) if is_repeated else self.key


@dataclasses.dataclass(frozen=True, eq=False)
class Note:
    """What an emit carries besides its arrays: whose value they are, and how to rebuild it."""

    call: TracedCall
    kind: str
    skeleton: trees.Skeleton


Send: TypeAlias = Callable[[str, Note, list[Any]], None]  # Emits arrays. It is told whose they are.


def _to_be_collected(who: str, note: Note, arrays: list[Any]) -> None:
    # A backward pass may be traced after the capture has ended, when nothing collects emits.
    if note.call.hook_id in registry.local().internal:
        emit.emit(arrays, emit.Collected(who, note, may_be_lost=note.call.is_best_effort))


def traced(
    match: Match,
    site: Site,
    kinds: Collection[str],
    grad: bool = False,
    details: Details | None = None,
    send: Send = _to_be_collected,
) -> TracedCall:
    """The recorder for a site that the hook of a capture or a watch has matched."""
    hook = match.hook
    key = match.own_key.unnumbered
    common: dict[str, Any] = {
        "hook_id": hook.id,
        "full_path": match.path,
        "relative": match.relative,
        "is_seeded": grad,
        "tool": hook.name,
        "send": send,
        "is_best_effort": Need.BEST_EFFORT in hook.needs,
        "owner": Owner.of(match, site.identity() if isinstance(site, Call) else UNKNOWN),
    }
    if isinstance(site, Scope):
        return TracedScope(
            key=dataclasses.replace(key, function=""),  # Apart from the module's own call.
            kinds=(),
            site="scope",
            wanted_calls={},
            details=None,
            method=site.owner.method,
            totals=site.totals,
            **common,
        )
    common["wanted_calls"] = {i: hook.selector.parts[i].call for i in match.parts}
    common["details"] = details
    if isinstance(site, FunctionCall):
        part, scope = site.naming(match)
        return TracedFunction(
            key=key,
            kinds=kinds,
            site="function",
            scope=cast(TracedScope, scope.attachments[hook.id, part.method]),
            function_serial=site.function.serial,
            number=site.number_in(scope),
            **common,
        )
    kind: Literal["module", "point"] = "module" if isinstance(site, Call) else "point"
    return TracedCall(key=key, kinds=kinds, site=kind, **common)
