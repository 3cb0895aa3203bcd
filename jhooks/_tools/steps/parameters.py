"""Shows a tool the reads of the parameters that lie in the modules which it selects."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jhooks._core import Call, Hook, Match, Need, Selector, Site, diagnostics
from jhooks._core.modules import libraries
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.registration.runners import QUIETLY_TRACED
from jhooks._core.selectors.selector import NAME_ONLY
from jhooks._core.sites.site import match
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION


def hook_on_parameters(
    main: Hook, target: ModuleOrClass | None, fn: Callable[[Any], Any], needs: Need = Need.NOTHING
) -> Hook:
    """A parametrization of every parameter. It comes first, so that it sees the stored value."""
    everything = dataclasses.replace(Selector.parse("**"), is_lenient=True)
    if target is None:
        where = targets.any_model()
        for_reads = [p for library in libraries.importable() for p in library.parameter_patches]
        where = dataclasses.replace(where, patches=(*where.patches, *for_reads))
    else:
        where = targets.library_of(target).parameter_target(target, everything)
    return Hook(
        PARAMETRIZATION,
        fn,
        dataclasses.replace(where, why_unmatched=None),
        everything,
        prepend=True,
        runner=QUIETLY_TRACED,
        own_needs=Need.BEST_EFFORT | needs,
        alias=main.name,
    )


class SelectedModules:
    """Those of the tool's `hook`, as far as they are known yet in one call of the outermost."""

    def __init__(self, hook: Hook, outermost: Call) -> None:
        self._hook = hook
        self._paths: set[str] = set()
        for found in outermost.pinned_in_model(hook):
            self.add(found)

    def add(self, found: Match) -> None:
        if is_of_module(found):
            self._paths.add(found.own_key.path)

    def hold(self, read: Match, site: Site) -> bool:
        """Whether the parameter at `site` lies in one of them."""
        if not self._paths.isdisjoint(_ancestors(read.own_key.path)):
            return True
        # A module need not be called for its parameters to be read, or even have a `__call__`.
        selector = self._hook.selector
        hits = {i for path in _ancestors(read.relative) for i in selector.hits(path, NAME_ONLY)}
        if hits := {i for i in hits if not selector.parts[i].function}:
            diagnostics[selector].hits.update(hits)
            return True
        # Linen's `setup` reads a module's parameters before that module is called.
        owner = site.parent
        if owner is None or owner.subject is None:
            return False
        found = match(self._hook, owner)
        return found is not None and is_of_module(found)


def _ancestors(path: str) -> list[str]:
    names = path.split(".")
    return [".".join(names[:i]) for i in range(len(names))]


def is_of_module(found: Match) -> bool:
    """False if only the functions that the module calls are selected."""
    return found.only(lambda part: not part.function) is not None
