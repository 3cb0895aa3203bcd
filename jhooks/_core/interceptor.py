"""What happens at each call of a module's method, whatever its library.

A library hands every such call to `intercept`, and its `Locator` says where in the model that is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from jhooks._core.call import call
from jhooks._core.functions import function_calls
from jhooks._core.registration import registry
from jhooks._core.registration.registry import View
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import bridges, stack
from jhooks._core.sites.site import Call, Site
from jhooks._jax.types import Args, Kwargs, Run


class Located(NamedTuple):
    """What a library has found out about a call.

    Attributes:
        site: None if no hook can apply to it.
        around: Given the call as a function, makes it with all that the library must set up.
        model: If it is the outermost call of a model, gives that model's sites once it has run.
        has_hooks: False if it only carries on a call whose hooks are running already.
    """

    site: Call | None = None
    around: Callable[[Callable[[], Any]], Any] | None = None
    model: Callable[[], Sequence[Site]] | None = None
    has_hooks: bool = True


class Locator(Protocol):
    """A library's part in a call. `context` is whatever that library gave to `intercept`."""

    def is_run(self, context: Any) -> bool:
        """Whether the call shows that a model is running. One that sets a model up does not."""

    def locate(self, context: Any, args: Args, kwargs: Kwargs, view: View) -> Located: ...


def intercept(locator: Locator, body: Run, args: Args, kwargs: Kwargs, context: Any) -> Any:
    """Runs `body`, a bound method of a module, with its hooks.

    Each frame under `body` is repeated for every level of a deep model, and JAX records them all
    for each operation. So the helpers return before the body runs.
    """
    view = registry.consult(is_call=locator.is_run(context))
    if not view.sees_calls:
        return body(*args, **kwargs)

    located = locator.locate(context, args, kwargs, view)
    run = _with_hooks(located, view, body, args, kwargs)
    if located.model:
        for hook in view.unpinned:
            diagnostics.report_hidden(hook)

    output = located.around(run) if located.around else run()

    # A hook that was added during the call has seen only part of the model, and may seem to match
    # nothing. So misses are reported only if the hooks have stayed the same.
    if located.site and located.model and registry.view() is view:
        _report_misses(located.site, located.model(), view)
    return output


def _with_hooks(
    located: Located, view: View, body: Run, args: Args, kwargs: Kwargs
) -> Callable[[], Any]:
    site = located.site
    if site is None:
        plainly = functools.partial(body, *args, **kwargs)
        if not view.functions:
            return plainly
        # The functions called in here must not count as calls of the module that called this one.
        # An empty site on top of the stack hides that module.
        return functools.partial(stack.within, Site(""), plainly)

    if site.is_bridge:
        bridges.open_for_hooks(site)
    body = function_calls.scoped(site, body)
    if not located.has_hooks:
        return functools.partial(stack.within, site, functools.partial(body, *args, **kwargs))
    return functools.partial(call, site, body, args, kwargs)


def _report_misses(outermost: Call, sites: Sequence[Site], view: View) -> None:
    """Warns of each hook whose `at` has found nothing in the model that has just run."""
    if outermost.bridge:
        bridges.note_sites(outermost.bridge, sites)
    expected = filter(outermost.covers_target, view.expected_in(outermost.method))
    diagnostics.report_misses(expected, sites)

    # What lies behind a bridge shows only as it runs, so it is all known only when all has run.
    if outermost.method == "__call__" and stack.innermost(Call) is None:
        diagnostics.report_misses_behind_bridges(view.by_id.values())
