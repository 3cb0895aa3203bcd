"""The call of the outermost module, for the hooks that need to know of it from inside."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core

from jhooks._core.registration import registry
from jhooks._core.registration.needs import Need
from jhooks._core.sites import numbering
from jhooks._core.sites.site import Call
from jhooks._jax import bracket, frames

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Outermost:
    """One call of an outermost module, while it runs.

    Attributes:
        mesh: The abstract mesh under which it was made.
        is_in_rule: Whether it was made in a custom derivative, where it may well be a mere part of
            a model that has returned long since.
        notes: What each tool keeps for the length of the call.
        on_end: Called in turn as the call returns or raises.
    """

    site: Call
    mesh: Any
    is_in_rule: bool
    notes: dict[object, Any] = dataclasses.field(default_factory=dict)
    on_end: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def at_top(self, fn: Callable[[], T]) -> T:
        """Calls `fn` outside the transforms that the model has entered since."""
        with core.set_current_trace(self.site.trace()), jax.sharding.use_abstract_mesh(self.mesh):
            return fn()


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
    call = Outermost(site, jax.sharding.get_abstract_mesh(), frames.is_in_custom_derivative())

    def enter() -> None:
        _thread.call = call

    def leave() -> None:
        _thread.call = None

    try:
        return bracket(enter, lambda: numbering.as_outermost(view.by_id, fn), leave)
    finally:
        for end in call.on_end:
            end()
