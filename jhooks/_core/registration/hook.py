"""The record of one registration."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from jhooks._core.gradients import refs
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.needs import Need
from jhooks._core.registration.runners import TRACED, Runner
from jhooks._core.selectors.selector import Selector
from jhooks._jax import HookError, Patches, accepts, closures, describe, trees
from jhooks._jax.types import Run

new_id = itertools.count(1).__next__


class Status(enum.Enum):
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
        patches: Those without which the target's sites cannot be seen.
        recognised_by: Those of the patches without which the target itself cannot be recognised.
        is_global: Whether its hooks are global ones, which run before all others.
        outermost: Whether a target that lies inside another is passed over.
        cls: The class by which the target is recognised, if any.
        is_class: Whether any instance of that class will do.
        is_named: Whether it has a name, by which it is the same in whatever model it lies.
        starts_keys: Whether the keys of results count from it, and not from the outermost module.
        given: Returns the object that the user passed, if that is still alive.
        on_status_change: Is called with the hook and its new status at each change, and may return
            the text of an error. It must be safe to repeat.
    """

    label: str
    why_unmatched: str | None
    accepts: Callable[[Any], bool] | None = lambda subject: True
    patches: tuple[Patches, ...] = ()
    recognised_by: tuple[Patches, ...] = ()
    is_global: bool = False
    outermost: bool = False
    cls: type | None = None
    is_class: bool = False
    is_named: bool = False
    starts_keys: bool = False
    given: Callable[[], Any] = lambda: None
    on_status_change: Callable[["Hook", Status], str | None] = lambda hook, status: None

    @property
    def likeness(self) -> Hashable:
        """It is equal for two targets that have the same roots at every site."""
        return self.accepts, self.outermost


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """A function, where it applies, and the options that it was registered with.

    Attributes:
        own_needs: What it needs besides what its kind and its runner do.
        alias: If a tool registers a hook of a user's kind, names that in messages.
        counter: If a tool numbers calls within its own function, gives the number of each match.
    """

    kind: Kind
    fn: Run
    target: Target
    selector: Selector = dataclasses.field(default_factory=Selector.parse)
    method: str | None = None
    prepend: bool = False
    with_kwargs: bool = False
    always_call: bool = False
    runner: Runner = TRACED
    own_needs: Need = Need.NOTHING
    alias: str | None = None
    counter: Callable[[Any, Hashable], int] | None = None
    patches_behind_bridges: list[Patches] = dataclasses.field(default_factory=list, init=False)
    id: int = dataclasses.field(default_factory=new_id)

    @functools.cached_property
    def name(self) -> str:
        """Names the hook at the start of a message."""
        if self.alias:
            return self.alias
        title = self.kind.title
        if self.kind.is_internal:
            return f"The {title}"
        return f"{title.capitalize()} {describe(self.fn)}"

    @functools.cached_property
    def methods(self) -> frozenset[str]:
        """Its own `method`, and those that `at` names in its place."""
        methods = {self.method, *(part.method for part in self.selector.parts)}
        return frozenset(filter(None, methods))

    @functools.cached_property
    def goes_by_number(self) -> bool:
        """Whether `at` names a call by its number, and the kernel has to find that call."""
        return self.selector.has_call_numbers and Need.SCOPES not in self.kind.needs

    def leads_inside(self, path: str) -> bool:
        """Whether it may select a call behind a bridge that has this path from its target."""
        if self.method is None:
            return False
        return self.target.is_global or bool(self.selector.behind_bridge(path, self.method))

    @functools.cached_property
    def needs(self) -> Need:
        needs = self.kind.needs | self.runner.needs | self.own_needs
        if self.selector.functions:
            # The function calls of a module without a site would seem to be its caller's. And a
            # function, like a point, may lie in any library's loop.
            needs |= Need.EVERY_CALL | Need.NO_TRIALS
        if self.goes_by_number:
            needs |= Need.CALL_NUMBERS
        runs_in_calls = self.method is not None or Need.EVERY_CALL in needs
        # A module may lie in such a loop too, behind a bridge, where a ref would be written twice.
        if runs_in_calls and Need.NO_TRIALS not in needs and self._holds_ref():
            needs |= Need.NO_TRIALS
        return needs

    def _holds_ref(self) -> bool:
        return refs.any_in(closures.reachable(self.fn, stop=trees.is_opaque, roughly=True))

    @property
    def patches(self) -> list[Patches]:
        """Those that must be installed while the hook is registered."""
        patches = [*self.target.patches, *self.patches_behind_bridges]
        for function in self.selector.functions:
            patches.extend(function.patches)
        return patches

    @property
    def order(self) -> tuple[bool, int]:
        """A sort key. Global hooks run first. In each group, prepended hooks lead, newest first."""
        position = -self.id if self.prepend else self.id
        return not self.target.is_global, position

    def check(self) -> None:
        """Refuses a function that cannot take the arguments that it will be given."""
        own_parameters = list(self.kind.parameters)
        if self.with_kwargs:
            own_parameters.insert(own_parameters.index("args") + 1, "kwargs")
        parameters = [*own_parameters, "state"] if self.runner.has_state else own_parameters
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
            is_plain = not (self.runner.has_state or self.runner.is_on_host)
            if self.kind.may_have_state and is_plain:
                options.append("an initial `state`")
            expects_more = options and accepts(self.fn, count + 1)
            alternative = f", or pass {' or '.join(options)}" if expects_more else ""
            raise HookError(
                f"{self.name} cannot be called with the {count} arguments {signature}. Give "
                f"it that signature{alternative}."
            )
        self.runner.check(self, own_parameters)
