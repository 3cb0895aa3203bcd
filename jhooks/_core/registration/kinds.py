"""What kind of hook a registration is."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from jhooks._core.registration.needs import Need

if TYPE_CHECKING:
    from jhooks._core.attachments import Attachment
    from jhooks._core.registration.hook import Hook
    from jhooks._core.registration.matches import Match


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kind:
    """PyTorch's four kinds of module hook are attributes of this class. Features define the rest.

    Attributes:
        title: Its name in messages.
        parameters: What its functions are called with.
        attach: If its hooks take part in calls, makes their attachments for a site and its matches.
        attaches_to_points: Whether that is asked at points too.
        hides: While a tool uses a hook of this kind, says which hooks are left out. It is given
            those that are registered outside a trace, and those of all the tools in use.
        is_backward: Whether its hooks run in the backward pass.
        may_have_state: Whether its hooks can be registered with `state=`.
        is_internal: Whether its functions are ours, whose names would tell the user nothing.
        warns_of_misses: Whether an `at` that selects nothing gets a warning.
        blame: What a note on an exception says of the hook that the exception has passed through.
    """

    FORWARD_PRE: ClassVar["Kind"]
    FORWARD: ClassVar["Kind"]
    BACKWARD_PRE: ClassVar["Kind"]
    BACKWARD: ClassVar["Kind"]

    title: str
    parameters: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    needs: Need = Need.NOTHING
    attach: Callable[[Any, list["Match"]], Iterable["Attachment"]] | None = None
    attaches_to_points: bool = False
    hides: Callable[[list["Hook"], list["Hook"]], Iterable["Hook"]] | None = None
    is_backward: bool = False
    may_have_state: bool = False
    is_internal: bool = False
    warns_of_misses: bool = True
    blame: str = "raised this"

    def __repr__(self) -> str:
        return f"Kind({self.title!r})"


Kind.FORWARD_PRE = Kind("forward pre-hook", ("module", "args"), may_have_state=True)
Kind.FORWARD = Kind("forward hook", ("module", "args", "output"), may_have_state=True)
Kind.BACKWARD_PRE = Kind(
    "backward pre-hook", ("module", "grad_output"), is_backward=True, may_have_state=True
)
Kind.BACKWARD = Kind(
    "backward hook", ("module", "grad_input", "grad_output"), is_backward=True, may_have_state=True
)
