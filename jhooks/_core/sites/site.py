"""Sites, the places where hooks apply, and the one rule for which hook applies where."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jax.extend import core

from jhooks._core.registration.hook import Hook, Target
from jhooks._core.registration.matches import Match
from jhooks._core.selectors.parts import ANY_METHOD
from jhooks._core.selectors.paths import join, relative, tails
from jhooks._core.sites.owners import UNKNOWN, Identity
from jhooks._jax import HookError
from jhooks._jax.types import PyTree, Run as Run

T = TypeVar("T")
Transform: TypeAlias = Callable[[Run], Run]  # Like `jax.checkpoint`.


class Packed(NamedTuple):
    """A module, taken apart for hooks that run after its trace. Its functions hold no tracer.

    Attributes:
        rebuild: Makes the module from the saved arrays.
        around: Given the saved arrays, calls a function that runs a hook on that module.
        contents: Gives a pytree of all that a hook could change in that module.
    """

    arrays: list[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    around: Callable[[Sequence[Any], Callable[[], Any]], Any] = lambda arrays, fn: fn()
    contents: Callable[[Any], PyTree] = lambda module: module


class Pinned(NamedTuple):
    """A `Match` without its hook, made ahead of time."""

    path: str
    relative: str
    parts: frozenset[int]


class Crossing(NamedTuple):
    """Where a bridge lies, for a hook that may select something behind it."""

    path: str  # From the outermost module.
    from_targets: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Bridge:
    """What the sites of a wrapped model know of the module that wraps it; see bridges.py.

    Attributes:
        crossings: By the id of each hook that leads in.
        wrapper: With `Need.KEPT_SITES`, the site of that module, which can tell of later hooks too.
    """

    crossings: Mapping[int, Crossing]
    wrapper: "Site | None" = None

    def crossing(self, hook: Hook) -> Crossing | None:
        if hook.id not in self.crossings and self.wrapper:
            return self.wrapper.crossing(hook)
        return self.crossings.get(hook.id)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A place in a model. A library may subclass it, to change what hooks see of it.

    Attributes:
        path: The dotted path from the outermost module.
        subject: What targets and selectors are shown, such as the module.
        parent: The site that this one lies in.
        bridge: If another library wraps the model, the way in. `path` starts behind it.
        numbers: By the id of a hook, the number that this site has among its matches.
    """

    path: str
    subject: Any = None
    parent: "Site | None" = None
    bridge: Bridge | None = dataclasses.field(default=None, kw_only=True)
    numbers: dict[int, int] = dataclasses.field(default_factory=dict, init=False)
    # The results of `roots`. Every site inside this one asks again, for all targets that are alike.
    _roots: dict[tuple[object, bool], tuple[str, ...]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def admits(self, hook: Hook) -> bool:
        """Whether `hook` may apply here, whatever its target and selector."""
        return True

    @staticmethod
    def why_hidden(cls: type, method: str) -> str | None:
        """Why hooks can no longer see such sites of that class and method, or None if they can."""
        return None

    def other_methods(self) -> Iterable[str]:
        """For a hint, the methods by which a hook could reach the subject here."""
        return ()

    def parts_with_variables(self) -> Iterable[str]:
        """The paths of such modules in the subject, if a module is known only once it is called."""
        return ()

    def crossing(self, hook: Hook) -> Crossing | None:
        """If the subject is a bridge, where it lies for `hook`. None if that does not lead in."""
        names = tuple(name for name, _ in self.names(hook))
        path = self.full_path(hook)
        if not names and (pinned := self.pinned().get(hook.id)):
            path = pinned.path
            names = (pinned.relative,)
        return Crossing(path, names) if any(map(hook.leads_inside, names)) else None

    def entered_by(self, hook: Hook) -> Crossing | None:
        """The bridge by which `hook` has come to this site, if its target lies outside one."""
        return self.bridge.crossing(hook) if self.bridge else None

    def full_path(self, hook: Hook) -> str:
        """The path from the outermost module, which may lie outside a bridge."""
        crossing = self.entered_by(hook)
        return join(crossing.path, self.path) if crossing else self.path

    def outside_bridges(self) -> "Site":
        """This site, or with `Need.KEPT_SITES` the outermost bridge around it."""
        if self.bridge and self.bridge.wrapper:
            return self.bridge.wrapper.outside_bridges()
        return self

    def pinned(self) -> Mapping[int, Pinned]:
        """The hooks that were matched ahead of time, by id."""
        return {}

    def for_later(self) -> "Site":
        """A site that can still be matched once the trace has ended. It holds no array."""
        return self

    def with_original(self, module: Any) -> "Site":
        """A result of `for_later`, given the user's own module for `outside_bridges()`."""
        if not (self.bridge and self.bridge.wrapper):
            return self
        bridge = dataclasses.replace(self.bridge, wrapper=self.bridge.wrapper.with_original(module))
        return dataclasses.replace(self, bridge=bridge)

    def parts_to_try(self, hook: Hook) -> Sequence[int]:
        """The indices of the selector's parts that could suit this site."""
        return hook.selector.parts_by_function.get(None, ())

    def narrow(self, found: Match) -> Match | None:
        """`found`, with only the selector's parts that suit this site, or None if none does."""
        return found

    def repeats(self, outer: "Site") -> bool:
        """Whether this is a recursive call, of which `outer` is in progress."""
        return False

    def is_in_run_of_part(self, hook: Hook) -> bool:
        """Whether the outermost module that is running is a mere part of `hook`'s target."""
        return False

    def select_by_number(self, found: Match) -> Match | None:
        """`found`, without the parts that select another call than this, or None if all do."""
        return found.of_call(lambda part: found.number)

    def roots(self, target: Target, only_first: bool = False) -> tuple[str, ...]:
        """The paths of the sites, from the outermost down to this, whose subject is `target`."""
        only_first = only_first or target.outermost
        key = target.accepts, only_first
        if key not in self._roots:
            found = self.parent.roots(target, only_first) if self.parent else ()
            is_complete = only_first and bool(found)
            if not is_complete and target.accepts and target.accepts(self.subject):
                found += (self.path,)
            self._roots[key] = found
        return self._roots[key]

    def possible_names(self) -> Iterable[str]:
        """Every path that `names` may give, for whichever hook. Hooks are looked up by these."""
        return tails(self.path)

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        """What to show `hook`'s selector: a path from each of its targets, with the subject."""
        if crossing := self.entered_by(hook):
            for name in crossing.from_targets:
                yield join(name, self.path), self.subject
            if hook.target.outermost:
                return
        # Looking for targets inside the outermost one is costly, and most selectors match without
        # them. So they are looked for only if the caller asks for a second name.
        outermost = self.roots(hook.target, only_first=True)
        if not outermost:
            return
        yield relative(self.path, outermost[0]), self.subject
        inner = self.roots(hook.target)[1:]
        if hook.selector.is_default:
            # The default selects a target itself, and only the innermost one can be this site.
            inner = inner[-1:]
        for root in inner:
            yield relative(self.path, root), self.subject


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Call(Site):
    """One call of a module's method."""

    module: Any  # What the hooks are given. It may be a transform's copy of the subject.
    method: str
    is_bridge: bool = False  # Whether the module wraps a model of another library.
    # The trace in which the call is made.
    trace: weakref.ref[Any] = dataclasses.field(
        default_factory=lambda: weakref.ref(core.find_top_trace(())), init=False
    )

    def runs(self, method: str | None) -> bool:
        """Whether it is a call of the module's `method`."""
        return method == self.method

    def runs_own_method(self) -> bool:
        """False for a call through `super()`, and for those that are Flax's own business."""
        is_helper_of_bridge = self.is_bare_bridge() and self.method != "__call__"
        is_of_class = hasattr(type(self.subject), self.method)
        return is_of_class and self.runs(self.method) and not is_helper_of_bridge

    def method_for(self, method: str | None) -> str | None:
        """The name under which a hook or a part on `method` applies to this call, if it does."""
        if method == ANY_METHOD:
            return self.method if self.runs_own_method() else None
        return method if self.runs(method) else None

    def is_bare_bridge(self) -> bool:
        """Whether it only passes the call on, so that its functions are the wrapped model's."""
        return False

    def continues(self, caller: "Call") -> bool:
        """Whether `caller` is a call of the same module, of which a transform may have a copy."""
        return self.module is caller.module

    def repeats(self, outer: Site) -> bool:
        if not isinstance(outer, type(self)) or self.method != outer.method:
            return False
        # A call through `super()` is of the same method, but is no site.
        return self.module is outer.module and outer.runs_own_method()

    def covers_target(self, hook: Hook) -> bool:
        """False if the hook's target lies around this call, which then runs only a part of it."""
        return True

    def identity(self) -> Identity:
        """What tells the model around this call from others."""
        return UNKNOWN

    def aliases(self) -> list[Site]:
        """Other sites of the module, whose paths also select the functions that it calls."""
        return []

    def is_open_to(self, hook: Hook) -> bool:
        """Whether hooks of that kind apply to this call, and to the calls that it makes."""
        return True

    def admits(self, hook: Hook) -> bool:
        return any(map(self.method_for, hook.methods)) and self.is_open_to(hook)

    def narrow(self, found: Match) -> Match | None:
        hook = found.hook
        if hook.selector.functions or hook.selector.has_methods:
            # A part such as "attn:softmax" selects the calls that a module makes, not its own.
            kept = found.only(
                lambda part: not part.function and bool(self.method_for(part.method or hook.method))
            )
            if kept is None:
                return None
            found = kept
        if not found.parts:  # The module is pinned only to be recognised.
            return None
        methods = (self.method_for(part.method) for part in found.selecting if part.method)
        method = next(methods, None)
        if method not in (None, "__call__"):
            return found._replace(method=method)
        if not self.path and self.runs("__call__") and self.entered_by(hook):
            return self._narrow_wrapped_model(found)
        return found

    def _narrow_wrapped_model(self, found: Match) -> Match | None:
        """A bridge and its model have one path, which selects the bridge. So this needs a class."""
        is_global = found.hook.target.is_global
        kept = found if is_global else found.only(lambda part: isinstance(part.given, type))
        return kept and kept.inside(f"<{type(self.subject).__name__}>")

    def is_target(self, hook: Hook) -> bool:
        """Whether the module is one that `hook` was registered on, and not only inside one."""
        pinned = self.pinned().get(hook.id)
        if pinned and not pinned.relative:
            return True
        return self.path in self.roots(hook.target)

    def without_parent(self, fn: Callable[..., T], *args: Any) -> T:
        """Calls `fn`, which runs hooks. A module that they create must not become a submodule."""
        return fn(*args)

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        """`chain(body)`, where `chain` puts the wrappers around a function."""
        return chain(body)

    def lifted(self, body: Run, transform: Transform, is_method: bool = True) -> Run:
        """`body` under `transform`. It is the module's method, or else a function called by it."""
        raise self._cannot("be put under a transform such as remat")

    def pinned_in_model(self, hook: Hook) -> list[Match]:
        """The matches of `hook` anywhere in the model, if it was matched ahead of time."""
        return []

    def arrays(self) -> list[Any]:
        """The arrays that the module holds or draws on."""
        raise self._cannot("list its arrays")

    def parameters(self) -> list[Any]:
        """The arrays of the parameters in the module. A hook's state lies where these lie."""
        return []

    def parameter_path(self) -> str | None:
        """Where the module's parameters lie among those of its model, if that is known."""
        return self.path

    def stored_parameters(self) -> list[Any]:
        """What each parameter in the module holds, also if that is a ref. A tied one comes once."""
        return self.parameters()

    def pack(self) -> Packed:
        """The module, taken apart for its backward hooks."""
        raise self._cannot("be rebuilt for a backward hook")

    def pack_as_stored(self) -> Packed:
        """Like `pack`, for a copy in which a hook's changes are noticed, and not ignored."""
        return self.pack()

    def stand_in(self) -> Any:
        """A module of the same class that holds no arrays."""
        raise self._cannot("be copied for a host hook")

    def _cannot(self, what: str) -> HookError:
        return HookError(f"A module of the class {type(self.module).__name__} cannot {what}.")


def match(hook: Hook, site: Site) -> Match | None:
    """Says whether and where `hook` applies to `site`. It records nothing."""
    if not site.admits(hook):
        return None
    if pinned := site.pinned().get(hook.id):
        return site.narrow(Match(hook, *pinned))

    # A site has several names if targets are nested. The match takes the first that is selected,
    # but the others are tried too, so that no part is wrongly reported as selecting nothing.
    selected_name = None
    parts: set[int] = set()
    to_try = site.parts_to_try(hook)
    hits = hook.selector.hits_behind_bridge if site.entered_by(hook) else hook.selector.hits
    for name, subject in site.names(hook):
        parts |= hits(name, subject, to_try)
        if parts and selected_name is None:
            selected_name = name
        if len(parts) == len(to_try):
            break
    if selected_name is None:
        return None
    return site.narrow(Match(hook, site.full_path(hook), selected_name, parts))
