"""How a kind of hook takes part in a call, or at a point.

A call goes through the methods of `Attachment` from top to bottom. Each is called on all the
attachments, in the order of their stages, before the next. Only `wrap` goes in reverse, so that an
earlier stage wraps a later one.
"""

import collections
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

from jhooks._core.gradients.gradient_steps import GradientLayout, GradientStep
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.sites.site import Site
from jhooks._jax.types import Args, Kwargs, PyTree, Run

# Takes the residuals, "grad_output" or "grad_input", and that gradient.
RecordLater: TypeAlias = Callable[[list[Any], str, PyTree], None]


class Stage(enum.IntEnum):
    """When an attachment has its turn. Of two that wrap the body, the earlier is the outer."""

    BEFORE_HOOKS = enum.auto()
    HOOKS = enum.auto()  # The user's forward and backward hooks come first in this stage.
    AFTER_HOOKS = enum.auto()
    LAST = enum.auto()


class Attachment:
    """What some hooks add to one site. This base class adds nothing.

    Attributes:
        wants_gradients: Whether the methods for the backward pass are to be called.
        editor: If its gradient steps may change a gradient, its name for messages.
        refuses_forward_mode: Whether forward mode, which would bypass such a change, is an error.
    """

    stage = Stage.HOOKS
    editor: str | None = None
    refuses_forward_mode = True

    @property
    def wants_gradients(self) -> bool:
        return False

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments of the call, before their gradient is tapped."""
        return args, kwargs

    def inside(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Returns the arguments of the call, after their gradient is tapped."""
        return args, kwargs

    def wrap(self, body: Run) -> Run:
        return body

    def after(self, args: Args, kwargs: Kwargs, output: PyTree) -> PyTree:
        """Returns the output of the call, before its gradient is tapped."""
        return output

    def at_point(self, value: PyTree) -> PyTree:
        """Returns the value of a point, which has this in place of the four methods above."""
        return value

    def finish(self, output: PyTree) -> None:
        """Is shown the output as the caller will get it."""

    def on_error(self, args: Args, kwargs: Kwargs) -> None:
        """Is called in place of the rest, if the body or an attachment has raised."""

    # The backward pass. Programs keep what these return, which must therefore hold no tracer.
    # An array that it needs is appended to `residuals`, and it gets those back.

    def seed(self, side: Literal["input", "output"], floats: list[Any]) -> list[Any]:
        """Is given the arrays of that side just before their tap, and returns them."""
        return floats

    def gradient_steps(
        self, kind: Kind, layouts: Sequence[GradientLayout], residuals: list[Any]
    ) -> list[GradientStep]:
        """The steps to run where gradient hooks of that kind run, and with their arguments."""
        return []

    def for_backward_pass(self, residuals: list[Any]) -> RecordLater | None:
        """A function that is shown each gradient, as all the steps have left it."""
        return None


class Recorder(Attachment):
    """An attachment that only observes. It needs no more than `record`."""

    stage = Stage.LAST

    def record(self, kind: str, value: PyTree) -> None:
        """`kind` is "input", "kwargs", "output", "grad_output" or "grad_input"."""

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        self.record("input", args)
        self.record("kwargs", kwargs)
        return args, kwargs

    def finish(self, output: PyTree) -> None:
        self.record("output", output)

    def for_backward_pass(self, residuals: list[Any]) -> RecordLater:
        return lambda saved, kind, grads: self.record(kind, grads)


def from_each_hook(site: Site, matches: list[Match]) -> list[Attachment]:
    """The `Kind.attach` for hooks whose function takes `(match, site)` and gives an attachment."""
    return [match.hook.fn(match, site) for match in matches]


def attached(
    site: Site, matches: Iterable[Match], own: Iterable[Attachment] = ()
) -> list[Attachment]:
    """The attachments of `matches`, and the kernel's `own`, in the order of their stages."""
    by_kind = collections.defaultdict[Kind, list[Match]](list)
    for match in matches:
        by_kind[match.hook.kind].append(match)
    attachments = list(own)
    for kind, of_kind in by_kind.items():
        if kind.attach:
            attachments += kind.attach(site, of_kind)
    return sorted(attachments, key=lambda attachment: attachment.stage)


class GradientAttachments:
    """Those of a site's attachments that want gradients, as its taps need them."""

    def __init__(self, attachments: Iterable[Attachment]) -> None:
        self._attachments = [x for x in attachments if x.wants_gradients]
        editing = [x for x in self._attachments if x.editor]
        self.editor = editing[0].editor if editing else None
        self.refuses_forward_mode = any(x.refuses_forward_mode for x in editing)

    def __bool__(self) -> bool:
        return bool(self._attachments)

    def seed(self, side: Literal["input", "output"], floats: list[Any]) -> list[Any]:
        for attachment in self._attachments:
            floats = attachment.seed(side, floats)
        return floats

    def around(
        self,
        hooks: list[GradientStep],
        kind: Kind,
        layouts: Sequence[GradientLayout],
        residuals: list[Any],
    ) -> list[GradientStep]:
        """The steps of the user's `hooks` of that kind, between the earlier and the later ones."""
        earlier: list[GradientStep] = []
        later: list[GradientStep] = []
        for attachment in self._attachments:
            steps = earlier if attachment.stage < Stage.HOOKS else later
            steps += attachment.gradient_steps(kind, layouts, residuals)
        return [*earlier, *hooks, *later]

    def records(self, residuals: list[Any]) -> list[RecordLater]:
        records = [attachment.for_backward_pass(residuals) for attachment in self._attachments]
        return [record for record in records if record]
