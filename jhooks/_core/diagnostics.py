"""What has matched, and what has been warned about."""

import collections
import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

from jhooks._core import paths
from jhooks._core.hook import Hook
from jhooks._core.kinds import Kind
from jhooks._core.selector import Part, Selector
from jhooks._core.site import Match, Site
from jhooks._jax import describe, traces, warn

_COMPILES_BEFORE_WARNING = 10
_BYTES_BEFORE_WARNING = 2**30


@dataclasses.dataclass
class Notes:
    """What is known of one hook."""

    has_matched: bool = False
    # For each class of site and of subject that it has matched, one path.
    classes: dict[tuple[type[Site], type], str] = dataclasses.field(default_factory=dict)
    hits: set[int] = dataclasses.field(default_factory=set)  # The parts of `at` that have.
    # Of those, a function's part counts here only once its module has made such a call.
    fired: set[int] = dataclasses.field(default_factory=set)
    choices: Sequence[str] = ()  # The paths that `at` could have named.
    warned: set[str] = dataclasses.field(default_factory=set)
    enabled_at: int | None = None  # The activity then, while it is enabled.
    switched_by: int = 0  # The thread that last enabled or disabled it.
    had_a_chance: bool = False
    is_compiled: bool = False
    has_clashed: bool = False  # Its mark has made a module's structure differ from another's.
    traced_calls: int = 0
    has_acted: bool = False  # It has returned a value, or left an effect in a program.
    read: Any = None  # The variables that it read when it was last traced.


def _is_redefined(cls: Any) -> TypeGuard[type]:
    """Whether the module that defined `cls` now has another class of its own by that name."""
    now = cls and getattr(sys.modules.get(cls.__module__), cls.__qualname__, cls)
    is_other = now is not cls and isinstance(now, type) and not issubclass(now, cls)
    return is_other and now.__module__ == cls.__module__


class Diagnostics:
    def __init__(self) -> None:
        # By selector: each hook has its own, which a capture keeps when it builds its hook anew.
        self._notes = weakref.WeakKeyDictionary[Selector, Notes]()
        self.compiles = collections.Counter[Any]()  # By the code of the hook's function.
        self.calls = 0  # Of modules, points and optimizers, while any hook was registered.
        self.is_over_limit = False

    def __getitem__(self, selector: Selector) -> Notes:
        return self._notes.get(selector) or self._notes.setdefault(selector, Notes())

    def warn_once(self, hook: Hook, topic: str, message: str) -> None:
        if topic not in (warned := self[hook.selector].warned):
            warned.add(topic)
            warn(message)

    def matched(self, match: Match, site: Site) -> None:
        notes = self[match.hook.selector]
        notes.has_matched, notes.classes[type(site), type(site.subject)] = True, match.path
        notes.fired.update(match.parts)

    def report_blind_spot(self, match: Match, problem: str | None) -> None:
        if problem:
            self.warn_once(match.hook, "blind", f"{match} {problem}")

    def misses(self, selector: Selector) -> list[Part]:
        """The parts that have found no module, or other site."""
        return selector.misses(self[selector].hits)

    def uncalled(self, selector: Selector) -> list[Part]:
        """The parts that have found no call of their function."""
        notes = self[selector]
        hits = {i for i in notes.hits if i in notes.fired or not selector.parts[i].function}
        return [part for part in selector.misses(hits) if part.function]

    def explain_miss(self, selector: Selector, what: str, sites: Sequence[str] = ()) -> str:
        """`sites` are the paths to offer, if more is known than the modules."""
        # The last is in case another thread has matched it meanwhile.
        miss = (self.misses(selector) or self.uncalled(selector) or selector.parts)[0]
        call = f":{miss.name}" if miss.function else ""
        choices = sites or [path + call for path in self[selector].choices]
        hint = paths.closest(paths.normalise(str(miss)), choices)
        return " ".join(filter(None, [f"at={miss} matches no {what}.", miss.advice, hint]))

    def report_uncalled(self, hooks: Iterable[Hook]) -> None:
        """After their targets have run, warns of functions that the selected modules never call."""
        for hook in hooks:
            is_quiet = hook.kind is Kind.CAPTURE or hook.selector.is_lenient
            if not (is_quiet or self.misses(hook.selector)) and (
                uncalled := self.uncalled(hook.selector)
            ):
                problem = f"at={uncalled[0]} matches no call: those modules do not make it."
                hint = "summary() lists the calls that each module makes."
                self.warn_once(hook, "unmatched", f"{hook.name} does not fire: {problem} {hint}")

    def report_misses(self, hooks: Iterable[Hook], sites: Sequence[Site], what: str = "") -> None:
        """Given all the sites of a model, warns of each selector that found nothing in it."""
        for hook in hooks:
            notes = self[hook.selector]
            is_quiet = hook.selector.is_default or hook.selector.is_lenient
            if is_quiet or notes.choices or not self.misses(hook.selector):
                continue
            notes.choices = [
                path for site in sites for path, _ in itertools.islice(site.names(hook), 1)
            ]
            if notes.choices and hook.kind is not Kind.CAPTURE:  # It raises, once it has traced.
                among = f"{what or 'module'} of {hook.target.label}"
                miss = self.explain_miss(hook.selector, among)
                hint = "" if what else " named_modules() lists them all."
                self.warn_once(hook, "unmatched", f"{hook.name} does not fire: {miss}{hint}")

    def switched(self, hook: Hook, on: bool) -> None:
        """Keeps track of whether anything ran while `hook` was enabled."""
        notes, activity = self[hook.selector], self.calls
        if hook.target.why_unmatched and not hook.target.needs:
            # It patches nothing, so it cannot see models run. JAX tells when it traces.
            activity += traces.counter().total()
        notes.had_a_chance |= notes.enabled_at not in (None, activity)
        notes.enabled_at, notes.switched_by = activity if on else None, threading.get_ident()

    def report_unmatched(self, hook: Hook) -> None:
        notes, why = self[hook.selector], hook.target.why_unmatched
        if why and notes.had_a_chance and not notes.has_matched:
            at = "" if hook.selector.is_default else f" at {hook.selector}"
            problem = f"{hook.name} on {hook.target.label}{at} never matched while models ran."
            self.warn_once(hook, "unmatched", f"{problem} {why}")

    def report_hidden(self, hook: Hook) -> None:
        """Warns if something that `hook` is meant for can no longer be seen."""
        classes = [hook.target.cls, *hook.selector.classes] if hook.target.accepts else []
        for cls in filter(_is_redefined, classes):
            self.warn_once(
                hook,
                "lost",
                f"{hook.name} at {hook.selector} goes by the class {cls.__name__}, which has been "
                "defined anew, as by autoreload. Register it again to reach the new class.",
            )
        for function in (f for f in hook.selector.functions if f.is_redefined):
            problem = f"stopped firing on {describe(function.fn)}, whose code has been replaced"
            self.warn_once(hook, "lost", f"{hook.name} {problem}. Register it again.")
        for (site, cls), path in list(self[hook.selector].classes.items()):
            if why := site.why_hidden(cls, hook):
                self.warn_once(hook, "lost", f"{hook.name} stopped firing on {path!r}: {why}")

    def report_compile(self, hooks: Iterable[Hook]) -> None:
        """Notes that a program is being built for `hooks`, and warns if that keeps happening."""
        new = {}
        for hook in hooks:
            if not self[hook.selector].is_compiled:
                self[hook.selector].is_compiled = True
                new[getattr(hook.fn, "__code__", type(hook.fn))] = hook
        self.compiles.update(new.keys())
        for code, hook in new.items():
            if self.compiles[code] == _COMPILES_BEFORE_WARNING:
                warn(
                    f"{hook.name} has been registered {_COMPILES_BEFORE_WARNING} times, and each "
                    "time costs a trace, and a compile if it has changed. Register it once and use "
                    "the handle's disable() and enable(). Keep values that change in a "
                    "jax.new_ref, or register it inside the jitted function and pass them as "
                    "arguments."
                )

    def report_memory(self, held: int) -> None:
        """JAX cannot free the programs of one set of hooks without those of all the others."""
        was_over, self.is_over_limit = self.is_over_limit, held > _BYTES_BEFORE_WARNING
        if self.is_over_limit and not was_over:
            warn(
                f"The programs compiled for hooks that have been removed hold at least "
                f"{held / 2**30:.1f} GB, mostly in copies of arrays that a jitted function closes "
                "over. Pass weights as arguments instead, and free these with jax.clear_caches()."
            )


diagnostics = Diagnostics()
