"""Sites, the places where hooks apply, and the one rule for which hook applies where."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol, TypeVar

from jhooks._core.hook import Hook, Target
from jhooks._core.paths import relative
from jhooks._core.selector import Part

T = TypeVar("T")
Run = Callable[..., Any]


class Pinned(NamedTuple):
    """A `Match` without its hook, made ahead of time."""

    path: str
    relative: str
    parts: frozenset[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A place in a model. An adapter may subclass it, to change what hooks see of it.

    Attributes:
        subject: What targets and selectors are shown, such as the module.
        parent: The site that this one lies in.
    """

    path: str
    subject: Any = None
    parent: "Site | None" = None
    _roots: dict[Any, tuple[str, ...]] = dataclasses.field(default_factory=dict, init=False)

    def admits(self, hook: Hook) -> bool:
        """Whether `hook` may apply here, whatever its target and selector."""
        return True

    @staticmethod
    def why_hidden(cls: type, hook: Hook) -> str | None:
        """Explains it if sites of this kind, with subjects of `cls`, can no longer be seen."""
        return None

    def pinned(self) -> Mapping[int, Pinned]:
        """The hooks that were matched ahead of time, by id."""
        return {}

    def narrow(self, found: "Match") -> "Match | None":
        """What is left of a match once the site has had its say on the parts of the selector."""
        return found

    def roots(self, target: Target, only_first: bool = False) -> tuple[str, ...]:
        """The paths of the sites, from the outermost down to this, whose subject is `target`."""
        key = target, only_first or target.outermost
        if key not in self._roots:
            found = self.parent.roots(*key) if self.parent else ()
            if target.accepts and not (found and key[1]) and target.accepts(self.subject):
                found += (self.path,)
            self._roots[key] = found
        return self._roots[key]

    def names(self, hook: Hook) -> Iterable[tuple[str, Any]]:
        """What to show `hook`'s selector: a path from each of its targets, with the subject."""
        # Looking for targets inside the first is costly, and most selectors are content before.
        if first := self.roots(hook.target, only_first=True):
            yield relative(self.path, first[0]), self.subject
            inner = self.roots(hook.target)[1:]
            for root in inner[-1:] if hook.selector.is_default else inner:
                yield relative(self.path, root), self.subject


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Call(Site):
    """One call of a module's method."""

    module: Any  # What the hooks are given. It may be a transform's copy of the subject.
    method: str

    def runs(self, method: str | None) -> bool:
        """Whether it is a call of the module's `method`."""
        return method == self.method

    def continues(self, caller: "Call") -> bool:
        """Whether `caller` is a call of the same module, of which a transform may have a copy."""
        return self.module is caller.module

    def is_open_to(self, hook: Hook) -> bool:
        """Whether hooks of that kind apply to this call, and to the calls that it makes."""
        return True

    def admits(self, hook: Hook) -> bool:
        return self.runs(hook.method) and self.is_open_to(hook)

    def narrow(self, found: "Match") -> "Match | None":
        return (
            found.only(lambda part: not part.function) if found.hook.selector.functions else found
        )

    def is_target(self, hook: Hook) -> bool:
        pinned = self.pinned().get(hook.id)
        return (pinned and not pinned.relative) or self.path in self.roots(hook.target)

    def aside(self, fn: Callable[..., T], *args: Any) -> T:
        """Calls `fn`, which runs hooks, so that what it builds is no part of the module."""
        return fn(*args)

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        """`chain(body)`, where `chain` puts the wrappers around a function."""
        return chain(body)

    def rematerialised(self, body: Run, policy: Any, is_method: bool = True) -> Run:
        """`body` under remat. Unless it `is_method`, it is a function that the module calls."""
        raise NotImplementedError

    def arrays(self) -> list[Any]:
        """The arrays that the module holds or draws on."""
        raise NotImplementedError

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        """The module's arrays, and a function without tracers that rebuilds it from them."""
        raise NotImplementedError

    def stand_in(self) -> Any:
        """A module of the same class that holds no arrays."""
        raise NotImplementedError


class Recorder(Protocol):
    """What a capture's hook returns for a site, to be told its values. It holds no tracer."""

    wants_gradients: bool

    def seed(self, kind: str, floats: list[Any]) -> list[Any]:
        """The arrays of an input or output. It may make them ones that have a gradient."""

    def record(self, kind: str, value: Any) -> None: ...


class Match(NamedTuple):
    """A hook, and the place where it applies. It holds no module, so a program may keep it."""

    hook: Hook
    path: str  # From the outermost module.
    relative: str  # From the hook's target.
    parts: Set[int] = frozenset()  # The parts of `at` that selected it.
    number: int = 0  # How often it has applied there before, during the outermost call.

    def only(self, keep: Callable[[Part], bool]) -> "Match | None":
        parts = {i for i in self.parts if keep(self.hook.selector.parts[i])}
        return self._replace(parts=parts) if parts else None

    def __str__(self) -> str:
        return f"{self.hook.name} on {repr(self.path) if self.path else 'the root module'}"


def match(hook: Hook, site: Site) -> Match | None:
    """Says whether and where `hook` applies to `site`. It records nothing."""
    if not site.admits(hook):
        return None
    if pinned := site.pinned().get(hook.id):
        return site.narrow(Match(hook, *pinned))
    first, parts = None, set[int]()
    for path, subject in site.names(hook):
        parts |= hook.selector.hits(path, subject)
        first = path if parts and first is None else first
        if len(parts) == len(hook.selector.parts):
            break
    return None if first is None else site.narrow(Match(hook, site.path, first, parts))
