"""The record of one registration."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from jhooks._core.gradients import refs
from jhooks._core.registration.kinds import OBSERVERS, Kind
from jhooks._core.selectors.selector import Selector
from jhooks._hooks.state import state_passing
from jhooks._hooks.state.states import States
from jhooks._jax import HookError, Patches, accepts, closures, describe, traces, trees
from jhooks._jax.types import PyTree, Run

new_id = itertools.count(1).__next__


class State(enum.Enum):
    ENABLED = enum.auto()
    DISABLED = enum.auto()
    REMOVED = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """What a hook is registered on.

    Attributes:
        label: Names the target in messages.
        why_unmatched: Explains a hook that never matched while models ran. None if that is normal.
        accepts: Tells whether a site's subject is the target. It is None if the hook is matched at
            registration, after which its sites report it in `Site.pinned`.
        needs: The patches without which the target's sites cannot be seen.
        recognised_by: Those of the patches without which the target itself cannot be recognised.
        is_global: Whether its hooks are global ones, which run before all others.
        outermost: Whether a target that lies inside another is passed over.
        cls: The class by which the target is recognised, if any.
        is_class: Whether any instance of that class will do.
        given: Returns the object that the user passed, if that is still alive.
        on_state_change: Is called with the hook and its new state at each change, and may return
            a warning. It must be safe to repeat.
    """

    label: str
    why_unmatched: str | None
    accepts: Callable[[Any], bool] | None = lambda subject: True
    needs: tuple[Patches, ...] = ()
    recognised_by: tuple[Patches, ...] = ()
    is_global: bool = False
    outermost: bool = False
    cls: type | None = None
    is_class: bool = False
    given: Callable[[], Any] = lambda: None
    on_state_change: Callable[["Hook", State], str | None] = lambda hook, state: None

    @property
    def likeness(self) -> Hashable:
        """It is equal for two targets that have the same roots at every site."""
        return self.accepts, self.outermost


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """A function, where it applies, and the options that it was registered with.

    `host` has three values. True runs the function on the host. False and None both trace it, but
    False says that the user means to, which silences the warnings about traced hooks.

    A tool that `counts_steps` is told of each call of an outermost module; see outermost.py.
    If a tool registers a hook of a user's kind, `alias` names that in messages. If the tool
    numbers calls within its own function, `counter` gives the number of each match.
    """

    kind: Kind
    fn: Run
    target: Target
    selector: Selector = dataclasses.field(default_factory=Selector.parse)
    method: str | None = None
    prepend: bool = False
    with_kwargs: bool = False
    always_call: bool = False
    host: bool | None = None
    reduce: Callable[[Any], Any] | None = None
    states: States | None = None
    counts_steps: bool = False
    alias: str | None = None
    counter: Callable[[Any, Hashable], int] | None = None
    needs_behind_bridges: list[Patches] = dataclasses.field(default_factory=list, init=False)
    id: int = dataclasses.field(default_factory=new_id)

    @functools.cached_property
    def name(self) -> str:
        """Names the hook at the start of a message."""
        if self.alias:
            return self.alias
        title = self.kind.title
        is_internal = self.kind in (*OBSERVERS, Kind.REMAT, Kind.EAGER)
        if is_internal:  # Its function is one of ours, whose name would tell the user nothing.
            return f"The {title}"
        return f"{title.capitalize()} {describe(self.fn)}"

    @functools.cached_property
    def methods(self) -> frozenset[str]:
        """Its own `method`, and those that `at` names in its place."""
        methods = {self.method, *(part.method for part in self.selector.parts)}
        return frozenset(filter(None, methods))

    @functools.cached_property
    def goes_by_number(self) -> bool:
        """Whether calls are counted for it as they are traced. A capture counts afterwards."""
        return self.selector.has_call_numbers and self.kind is not Kind.CAPTURE

    def leads_inside(self, path: str) -> bool:
        """Whether it may select a call behind a bridge that has this path from its target."""
        if self.method is None:
            return False
        return self.target.is_global or bool(self.selector.behind_bridge(path, self.method))

    def with_state(self, state: PyTree) -> "Hook":
        """This hook, with the `state` that it was registered with. None stands for no state."""
        if state is None:
            return self
        if traces.current() is not None:
            raise HookError(
                f"{self.name} has `state`, but is registered inside a transform such as jit, and "
                "would end with that trace. Register it outside."
            )
        state_passing.intercept()
        return dataclasses.replace(self, states=States(state, self.name))

    @property
    def needs(self) -> list[Patches]:
        """The patches that must be installed while the hook is registered."""
        needs = [*self.target.needs, *self.needs_behind_bridges]
        for function in self.selector.functions:
            needs.extend(function.patches)
        return needs

    @functools.cached_property
    def minds_trials(self) -> bool:
        """Whether it must be kept out of the trial traces of every library, not only its own.

        Points and functions may lie in any library's loop. So may a module, behind a bridge, and
        then it matters if the hook sends values to the host, has state or writes a ref.
        """
        if self.kind is Kind.EAGER:
            return True
        if self.kind.sees_points or self.selector.functions or self.host or self.states:
            return True
        if self.method is None and self.kind is not Kind.PARAMETRIZATION:
            return False
        return refs.any_in(closures.reachable(self.fn, stop=trees.is_opaque, roughly=True))

    @property
    def order(self) -> tuple[bool, int]:
        """A sort key. Global hooks run first. In each group, prepended hooks lead, newest first."""
        position = -self.id if self.prepend else self.id
        return not self.target.is_global, position

    def check(self) -> None:
        """Refuses a function that cannot take the arguments that it will be given."""
        check_reduce(self.reduce)
        if self.reduce and not self.host:
            raise HookError(
                f"{self.name} has `reduce`, which shrinks what goes to the host. Pass host=True."
            )
        if self.states and self.host:
            raise HookError(
                f"{self.name} has both `state`, which stays on the device, and host=True. On the "
                "host a hook is plain Python, and can remember in a list or an object. Pass one."
            )
        parameters = list(self.kind.parameters)
        if self.states:
            parameters.append("state")
        if self.with_kwargs:
            parameters.insert(parameters.index("args") + 1, "kwargs")
        count = len(parameters)
        signature = f"({', '.join(parameters)})"
        if not callable(self.fn):
            raise HookError(
                f"A {self.kind.title} must be a function of {signature}, but got {self.fn!r}."
            )
        if not accepts(self.fn, count):
            options = []  # Those that would give it one more argument.
            if "args" in parameters and not self.with_kwargs:
                options.append("with_kwargs=True")
            if self.kind.may_have_state and not self.states and not self.host:
                options.append("an initial `state`")
            expects_more = options and accepts(self.fn, count + 1)
            alternative = f", or pass {' or '.join(options)}" if expects_more else ""
            raise HookError(
                f"{self.name} cannot be called with the {count} arguments {signature}. Give "
                f"it that signature{alternative}."
            )
        if self.states and callable(self.states.initial):
            self._check_state_function(self.states.initial, parameters[:-1])

    def _check_state_function(self, fn: Run, parameters: list[str]) -> None:
        if not accepts(fn, len(parameters)):
            raise HookError(
                f"{self.name} has a `state` function that cannot be called with the hook's other "
                f"arguments ({', '.join(parameters)}). Give it that signature."
            )


def check_reduce(reduce: object) -> None:
    if reduce is not None and not (callable(reduce) and accepts(reduce, 1)):
        raise HookError(f"`reduce` must be a function of one array, but got {reduce!r}.")
