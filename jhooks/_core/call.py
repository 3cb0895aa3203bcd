"""Runs a call with its hooks."""

from jhooks._core import lifting
from jhooks._core.attachments import attached
from jhooks._core.dispatch import dispatch
from jhooks._core.forward import ForwardHooks, PreHook
from jhooks._core.gradients.backward import Backward
from jhooks._core.registration import registry
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.sites import numbering, outermost, stack
from jhooks._core.sites.site import Call
from jhooks._jax.types import Args, Kwargs, PyTree, Run

_MODULE_HOOKS = Kind.FORWARD_PRE, Kind.FORWARD, Kind.BACKWARD_PRE, Kind.BACKWARD


def call(site: Call, body: Run, args: Args, kwargs: Kwargs) -> PyTree:
    """Runs `body(*args, **kwargs)` with the hooks that apply to `site`."""
    outer = stack.thread.entries
    if numbering.thread.call is None:
        return outermost.run(site, lambda: call(site, body, args, kwargs))
    # A frame that stays on Python's stack while `body` runs is repeated for every level of a deep
    # model. So this function calls `body` itself, and pushes the site without `stack.within`.
    try:
        stack.thread.entries = (site, *outer)
        matches = dispatch(site, *_MODULE_HOOKS, *registry.view().attaching_kinds)
        if not matches:
            return body(*args, **kwargs)
        hooked = HookedCall(site, matches, args, kwargs)
        try:
            site.without_parent(hooked.before)
            forward = hooked.wrap(body)
            output = forward(*hooked.args, **hooked.kwargs)
            site.without_parent(hooked.after, output)
        except Exception:
            site.without_parent(hooked.on_error)
            raise
        return site.without_parent(hooked.finish)
    finally:
        stack.thread.entries = outer


class HookedCall:
    """One call that has hooks: its arguments and output, as the hooks so far have left them."""

    def __init__(self, site: Call, matches: list[Match], args: Args, kwargs: Kwargs) -> None:
        self._site = site
        self.args = args
        self.kwargs = kwargs
        self._output: PyTree = None

        def of_kind(kind: Kind) -> list[Match]:
            return [match for match in matches if match.hook.kind is kind]

        pre_hooks = [PreHook(site, match) for match in of_kind(Kind.FORWARD_PRE)]
        forward_hooks = ForwardHooks(site, of_kind(Kind.FORWARD))
        self._attachments = attached(site, matches, own=[*pre_hooks, forward_hooks])
        self._backward = Backward(
            site, of_kind(Kind.BACKWARD_PRE), of_kind(Kind.BACKWARD), self._attachments
        )

    def before(self) -> None:
        for attachment in self._attachments:
            self.args, self.kwargs = attachment.before(self.args, self.kwargs)
        self.args = self._backward.tap_inputs(self.args, self.kwargs)
        for attachment in self._attachments:
            self.args, self.kwargs = attachment.inside(self.args, self.kwargs)

    def wrap(self, body: Run) -> Run:
        body = lifting.lifted(self._site, body, self._attachments)
        for attachment in reversed(self._attachments):
            body = attachment.wrap(body)
        return body

    def after(self, output: PyTree) -> None:
        for attachment in self._attachments:
            output = attachment.after(self.args, self.kwargs, output)
        self._output = output

    def on_error(self) -> None:
        for attachment in self._attachments:
            attachment.on_error(self.args, self.kwargs)

    def finish(self) -> PyTree:
        output = self._backward.tap_output(self._output)
        for attachment in self._attachments:
            attachment.finish(output)
        return output
