"""Shows a counter each call of its target, so that the steps do not depend on `at`.

A step may reach none of the selected sites, as when a static argument chooses among several heads.
"""

import dataclasses

from jhooks._core import Hook, Kind, Match, Selector, Site
from jhooks._core.attachments import Attachment, from_each_hook
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.registration.runners import QUIETLY_TRACED
from jhooks._core.selectors.parts import ANY_METHOD
from jhooks._tools.steps import marks
from jhooks._tools.steps.gauges import Presence

_PRESENCE = Kind(
    "count of steps",
    ("match", "site"),
    attach=from_each_hook,
    needs=marks.NEEDS,
    is_internal=True,
    warns_of_misses=False,
)


def hook_on_target(main: Hook, target: ModuleOrClass | None, sender: marks.Sender) -> Hook:
    def at_call(found: Match, site: Site) -> Attachment:
        sender.send_presence(Presence(sender.origin(found, has_layers=False)))
        return Attachment()

    selector = Selector.parse("").on_methods((ANY_METHOD,))
    selector = dataclasses.replace(selector, is_lenient=True)
    where = targets.resolve_or_any(target, selector, "__call__")
    return Hook(
        _PRESENCE,
        at_call,
        dataclasses.replace(where, why_unmatched=None),
        selector,
        "__call__",
        runner=QUIETLY_TRACED,
        alias=main.name,
    )
