"""Keeps track of what each hook has matched, and warns about hooks that seem not to work."""

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeGuard

from jhooks._core.registration.hook import Hook
from jhooks._core.registration.matches import Match
from jhooks._core.registration.needs import Need
from jhooks._core.reports import suggestions
from jhooks._core.reports.notes import Notes
from jhooks._core.selectors import paths
from jhooks._core.selectors.parts import Part
from jhooks._core.selectors.selector import NAME_ONLY, Selector
from jhooks._core.sites.site import Call, Site
from jhooks._jax import HookError, describe, traces, warn


def _is_redefined(cls: type | None) -> TypeGuard[type]:
    """Whether the Python module that defined `cls` has since defined another class by that name."""
    if cls is None:
        return False
    current = getattr(sys.modules.get(cls.__module__), cls.__qualname__, cls)
    if current is cls or not isinstance(current, type):
        return False
    # Instances of a subclass still match, and a class that was imported is no new definition.
    return not issubclass(current, cls) and current.__module__ == cls.__module__


class Diagnostics:
    """The notes on every hook, and the warnings that are drawn from them."""

    def __init__(self) -> None:
        # A tool may build a new `Hook` for each trace, and its notes must carry over. So they are
        # stored by selector: every registration has its own, and a tool keeps the same one.
        self._notes = weakref.WeakKeyDictionary[Selector, Notes]()
        # How often modules, points and optimizers were called while any hook was registered.
        self.calls = 0
        # How often programs that were compiled ahead of time, or exported, were called meanwhile.
        self.fixed_programs = 0

    def __getitem__(self, selector: Selector) -> Notes:
        notes = self._notes.get(selector)
        if notes is None:
            notes = self._notes.setdefault(selector, Notes())
        return notes

    def warn_once(self, hook: Hook, topic: str, message: str) -> None:
        """Warns, unless `hook` has had a warning on that `topic` already."""
        warned = self[hook.selector].warned
        if topic not in warned:
            warned.add(topic)
            warn(message)

    def cannot_reach(self, hook: Hook, topic: str, message: str) -> None:
        """Raises for something that `hook` selects and would miss, unless it may miss some."""
        if Need.BEST_EFFORT not in hook.needs:
            raise HookError(message)
        self.warn_once(hook, topic, message)

    def matched(self, match: Match, site: Site) -> None:
        """Notes that a hook is due to run at `site`."""
        notes = self[match.hook.selector]
        notes.has_matched = True
        method = site.method if isinstance(site, Call) else ""
        notes.classes[type(site), type(site.subject), method] = str(match.key.unnumbered)
        notes.fired.update(match.parts)

    def refuse_blind_spot(self, match: Match, problem: str | None) -> None:
        """For the value that a hook is about, if `closures.blind_spot` has found arrays hidden."""
        if problem:
            self.cannot_reach(match.hook, "blind", f"{match} {problem}")

    def report_blind_spot(self, match: Match, problem: str | None) -> None:
        """The same for a further argument, which the hook may well do without."""
        if problem:
            self.warn_once(match.hook, "blind", f"{match} {problem}")

    def misses(self, selector: Selector) -> list[Part]:
        """The parts that have selected no module or other site."""
        return selector.misses(self[selector].hits)

    def uncalled(self, selector: Selector) -> list[Part]:
        """The parts that have found no call of their function."""
        notes = self[selector]
        hits = {i for i in notes.hits if i in notes.fired or not selector.parts[i].function}
        return [part for part in selector.misses(hits) if part.function]

    def explain_miss(
        self, selector: Selector, what: str, sites: Sequence[str] = (), miss: Part | None = None
    ) -> str:
        """Says which part of `selector` matches no `what`, and suggests the closest paths.

        The suggestions come from `sites` if any are given, and otherwise from the noted choices.
        """
        # Another thread may have matched every part meanwhile. The first part is then named.
        miss = miss or (self.misses(selector) or self.uncalled(selector) or selector.parts)[0]
        return suggestions.explain(selector, self[selector], miss, what, sites)

    def note_choices(self, selector: Selector, sites: Iterable[tuple[str, Site]]) -> None:
        """Keeps the paths that `at` could have named, given with their sites, for a message."""
        choices = []
        for path, site in sites:
            choices.append(path)
            self._note_methods(selector, path, site)
        self[selector].choices = choices

    def note_site(self, hook: Hook, site: Site) -> None:
        """Keeps one such path, of a site that does not show the whole model."""
        for path, _ in itertools.islice(site.names(hook), 1):
            self._note_methods(hook.selector, path, site)

    def _note_methods(self, selector: Selector, path: str, site: Site) -> None:
        for method in site.other_methods():
            methods = self[selector].methods.setdefault(path, [])
            if method not in methods:
                methods.append(method)

    def has_uncalled(self, hook: Hook) -> bool:
        """Whether `hook` has found its modules but not its function, and has not been told."""
        is_quiet = not hook.kind.warns_of_misses or hook.selector.is_lenient
        if is_quiet or "unmatched" in self[hook.selector].warned:
            return False
        # A selector that finds no module at all is left to `report_misses`.
        return not self.misses(hook.selector) and bool(self._uncalled_in_any_run(hook.selector))

    def _uncalled_in_any_run(self, selector: Selector) -> list[Part]:
        """A later run may have a call with a number that this one has not."""
        numbered = {id(part.given) for part in selector.parts if part.call is not None}
        return [part for part in self.uncalled(selector) if id(part.given) not in numbered]

    def report_uncalled(self, hook: Hook) -> None:
        """After its target has run, warns of a function that the selected modules never call."""
        for part in self._uncalled_in_any_run(hook.selector):
            problem = f"so far, at={part} matches no call: those modules do not make it."
            hint = part.advice or "summary() lists the calls that each module makes."
            self.warn_once(hook, "unmatched", f"{hook.name} has not fired: {problem} {hint}")

    def report_misses(self, hooks: Iterable[Hook], sites: Sequence[Site], what: str = "") -> None:
        """Given all the sites of a model, warns of each selector that found nothing in it.

        `what` is the word for those sites, if they are not modules.
        """
        for hook in hooks:
            notes = self[hook.selector]
            is_reported = bool(notes.choices)
            if is_reported or not self._reportable(hook):
                continue
            # A site's first name is its path from the outermost target that it lies in. If that
            # lies outside a bridge, these sites are not the whole of it.
            named = [
                (path, site)
                for site in sites
                if not site.entered_by(hook)
                for path, _ in itertools.islice(site.names(hook), 1)
            ]
            self.note_choices(hook.selector, named)
            self._note_waiting(hook.selector, named)
            if not notes.choices or notes.leading_into_bridges:
                continue
            trace = traces.outermost()
            if hook.kind.attaches_to_points and hook.kind.warns_of_misses and trace is not None:
                # Its `at` may name a point that comes after the model, as in the loss.
                traces.on_end(trace, functools.partial(self._warn_of_miss, hook, what))
            else:
                self._warn_of_miss(hook, what)

    def _note_waiting(self, selector: Selector, named: Sequence[tuple[str, Site]]) -> None:
        """A module that this run has left out, such as a second head, may be called by the next."""
        held = {paths.join(path, x) for path, site in named for x in site.parts_with_variables()}
        for path in held.difference(path for path, _ in named):
            self[selector].waiting |= selector.hits(path, NAME_ONLY)

    def report_misses_behind_bridges(self, hooks: Iterable[Hook]) -> None:
        """After a model has run, warns of the selectors that had to wait for its bridges."""
        for hook in hooks:
            notes = self[hook.selector]
            if notes.leading_into_bridges and notes.has_met_bridge:
                self._warn_of_miss(hook)

    def _reportable(self, hook: Hook) -> list[Part]:
        """The parts that have selected nothing, and that nothing is known to be left for."""
        selector = hook.selector
        if selector.is_default or selector.is_lenient:
            return []
        notes = self[selector]
        misses = selector.misses(notes.hits | notes.waiting)
        # The target's own methods were checked at registration, and may run in another call.
        own = {id(part.given) for part in misses if part.method and part.spellings == ("",)}
        return [part for part in misses if id(part.given) not in own]

    def _warn_of_miss(self, hook: Hook, what: str = "") -> None:
        misses = self._reportable(hook)
        if not misses or not hook.kind.warns_of_misses:
            return
        among = f"{what or 'module'} of {hook.target.label}"
        miss = self.explain_miss(hook.selector, among, miss=misses[0])
        hint = "" if what else " summary() lists them all."
        self.warn_once(hook, "unmatched", f"{hook.name} has not fired: so far, {miss}{hint}")

    def shadowed(self, selector: Selector) -> set[int]:
        """The indices of the parts such as "fc#1" that give way to a module of that very name."""
        parts = selector.parts
        named = {id(parts[i].given) for i in self[selector].hits if parts[i].call is None}
        return {
            i for i, part in enumerate(parts) if part.call is not None and id(part.given) in named
        }

    def note_reached(self, found: Match) -> None:
        """Notes a match that has the number which its parts ask for, if they ask for any."""
        selector = found.hook.selector
        reached = self[selector].reached
        reached.update(found.parts)
        for i in reached & self.shadowed(selector):
            raise HookError(
                f"{found.hook.name} at {selector.parts[i]} selects both a call with that number "
                "and a module with that name. Rename the module, or select by a predicate."
            )

    def unreached(self, selector: Selector) -> list[Part]:
        """The parts that have found their module, but not a call with their number."""
        notes = self[selector]
        reached = {id(selector.parts[i].given) for i in notes.reached}
        found = [selector.parts[i] for i in sorted(notes.hits)]
        return [part for part in found if part.call is not None and id(part.given) not in reached]

    def switched(self, hook: Hook, is_enabled: bool) -> None:
        """Keeps track of whether anything ran while `hook` was enabled."""
        notes = self[hook.selector]
        activity = self.calls
        if hook.target.why_unmatched and not hook.target.patches:
            # This hook patches nothing, so models can run without being counted. JAX's own count
            # of traces and compiles shows that something ran.
            activity += traces.counter().total()
        if notes.enabled_at is not None and notes.enabled_at != activity:
            notes.had_a_chance = True
        notes.enabled_at = activity if is_enabled else None
        if notes.fixed_programs_at not in (None, self.fixed_programs):
            notes.had_a_chance = True
            notes.met_fixed_program = True
        notes.fixed_programs_at = self.fixed_programs if is_enabled else None
        notes.switched_by = threading.get_ident()

    def report_unmatched(self, hook: Hook) -> None:
        """As `hook` is removed, warns if it never matched although models ran."""
        notes = self[hook.selector]
        for part in self.unreached(hook.selector) if notes.had_a_chance else ():
            self.warn_once(
                hook,
                "unmatched",
                f"{hook.name} never fired at {part}: no run of the outermost module made that "
                "call. Calls are numbered from 0 in each run, or in each step if a tool counts "
                "those, and a loop's body counts once. summary() lists them.",
            )
        why = hook.target.why_unmatched
        if why and notes.had_a_chance and not notes.has_matched:
            at = "" if hook.selector.is_default else f" at {hook.selector}"
            problem = f"{hook.name} on {hook.target.label}{at} never matched while models ran."
            if notes.met_fixed_program:
                why = (
                    "A function that was compiled ahead of time, or exported, keeps the hooks that "
                    f"it was traced with: register before `lower` or `export`. Otherwise: {why}"
                )
            self.warn_once(hook, "unmatched", f"{problem} {why}")

    def report_hidden(self, hook: Hook) -> None:
        """Warns if a class, function or method that `hook` is meant for has been replaced."""
        # A target without `accepts` was matched ahead of time, so classes no longer matter to it.
        classes = [hook.target.cls, *hook.selector.classes] if hook.target.accepts else []
        for cls in filter(_is_redefined, classes):
            self.warn_once(
                hook,
                "lost",
                f"{hook.name} at {hook.selector} goes by the class {cls.__name__}, which has been "
                "defined anew, as by autoreload. Register it again to reach the new class.",
            )
        for function in hook.selector.functions:
            if function.is_redefined:
                problem = f"stopped firing on {describe(function.fn)}, whose code has been replaced"
                self.warn_once(hook, "lost", f"{hook.name} {problem}. Register it again.")
        # The items are copied, because another thread may add to them.
        for (site_class, cls, method), path in list(self[hook.selector].classes.items()):
            hooked = method if hook.selector.has_methods else hook.method
            if why := site_class.why_hidden(cls, hooked or ""):
                self.warn_once(hook, "lost", f"{hook.name} stopped firing on {path!r}: {why}")


diagnostics = Diagnostics()
