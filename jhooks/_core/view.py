"""An immutable, indexed view of the enabled hooks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jhooks._core.hook import Hook, Kind, Match
from jhooks._core.selector import is_under, relative
from jhooks._jax.errors import warn

Lineage = Sequence[tuple[str, Any]]  # Paths and modules, from the outermost down.


class View:
    def __init__(self, hooks: Iterable[Hook]) -> None:
        self.by_id = {hook.id: hook for hook in sorted(hooks, key=lambda hook: hook.order)}
        self.by_kind: dict[Kind, list[Hook]] = {}
        self.by_class: dict[type, list[Hook]] = {}
        for hook in self.by_id.values():
            self.by_kind.setdefault(hook.kind, []).append(hook)
            if hook.target.cls is not None:
                self.by_class.setdefault(hook.target.cls, []).append(hook)
        self.methods = {hook.method for hook in self.by_id.values() if hook.method}
        self._candidates: dict[type, list[Hook]] = {}
        self._class_hooks: dict[type, frozenset[int]] = {}

    def of_kind(self, kind: Kind) -> Sequence[Hook]:
        return self.by_kind.get(kind, ())

    def candidates(self, cls: type) -> list[Hook]:
        """The hooks whose target could be a module of class `cls`."""
        if cls not in self._candidates:
            self._candidates[cls] = [h for base in cls.__mro__ for h in self.by_class.get(base, ())]
        return self._candidates[cls]

    def class_hooks(self, base: type) -> frozenset[int]:
        """The ids of the call hooks that find some subclass of `base` by its class."""
        if base not in self._class_hooks:
            self._class_hooks[base] = frozenset(
                hook.id
                for cls, hooks in self.by_class.items()
                if cls is object or issubclass(cls, base)
                for hook in hooks
                if hook.method
            )
        return self._class_hooks[base]

    def select(self, lineage: Lineage, wanted: Callable[[Hook], bool]) -> list[Match]:
        """The hooks that reach the last module of `lineage` through a target's class."""
        path, module = lineage[-1]
        found: dict[int, Match | None] = {}
        for root_path, root in lineage:
            below = relative(path, root_path)
            for hook in self.candidates(type(root)):
                if hook.id in found or not wanted(hook):
                    continue
                if hook.selector(below, module, hook.target.accepts, root):
                    found[hook.id] = Match(hook, path, below)
                elif hook.target.outermost:
                    found[hook.id] = None
        return [match for match in found.values() if match]

    def report_misses(self, modules: Lineage, wanted: Callable[[Hook], bool]) -> None:
        """Given all the modules of a model, warns of each selector that found nothing in it."""
        for root_path, root in modules:
            for hook in self.candidates(type(root)):
                selector = hook.selector
                if hook.warned_unmatched or selector.is_default or not selector.misses():
                    continue
                if not (wanted(hook) and hook.target.accepts(root)):
                    continue
                hook.warned_unmatched = True
                selector.seen = [
                    relative(p, root_path) for p, _ in modules if is_under(p, root_path)
                ]
                if hook.kind is not Kind.CAPTURE:  # It raises instead, when its trace is complete.
                    miss = selector.explain_miss(f"module of {hook.target.label}")
                    warn(f"{hook.name} does not fire: {miss} named_modules() lists them all.")
