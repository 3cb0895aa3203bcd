"""The call of the outermost module, for the hooks that need to know of it from inside."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from jhooks._core.registration import registry
from jhooks._core.registration.needs import Need
from jhooks._core.sites import numbering
from jhooks._core.sites.site import Call
from jhooks._jax import bracket

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Outermost:
    """One call of an outermost module, while it runs."""

    site: Call
    _notes: dict[object, Any] = dataclasses.field(default_factory=dict)

    def note(self, owner: object, make: Callable[[Call], T]) -> T:
        """What `owner` keeps for the length of the call. It is made from `site` at first use."""
        if owner not in self._notes:
            self._notes[owner] = make(self.site)
        return self._notes[owner]


class _OutermostOfThread(threading.local):
    call: Outermost | None = None


_thread = _OutermostOfThread()


def current() -> Outermost | None:
    """The call in progress. It is kept only if a hook had `Need.OUTERMOST_CALL` as it began."""
    return _thread.call


def run(site: Call, fn: Callable[[], T]) -> T:
    """Calls `fn`, which makes the call `site`. That is the outermost, unless one is in progress."""
    if numbering.thread.call is not None:
        return fn()
    view = registry.view()
    if Need.OUTERMOST_CALL not in view.needs:
        return numbering.as_outermost(view.by_id, fn)
    call = Outermost(site)

    def enter() -> None:
        _thread.call = call

    def leave() -> None:
        _thread.call = None

    return bracket(enter, lambda: numbering.as_outermost(view.by_id, fn), leave)
