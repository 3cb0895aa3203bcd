"""What kind of hook a registration is."""

from typing import ClassVar


class Kind:
    """A kind's name in messages, and the arguments that its hooks are called with.

    The kinds that `call` runs are attributes of this class. Every other kind is defined beside the
    site that runs it.

    Attributes:
        sees_points: Whether its hooks run at points in the forward pass.
        may_have_state: Whether its hooks can be registered with `state=`.
        can_be_eager: Whether `eager` runs its hooks as Python, rather than tracing them.
    """

    FORWARD_PRE: ClassVar["Kind"]
    FORWARD: ClassVar["Kind"]
    WRAPPER: ClassVar["Kind"]
    REMAT: ClassVar["Kind"]
    PARAMETRIZATION: ClassVar["Kind"]
    BACKWARD_PRE: ClassVar["Kind"]
    BACKWARD: ClassVar["Kind"]
    CAPTURE: ClassVar["Kind"]
    ANOMALY: ClassVar["Kind"]
    WATCH: ClassVar["Kind"]
    EAGER: ClassVar["Kind"]

    def __init__(
        self,
        title: str,
        *parameters: str,
        sees_points: bool = False,
        may_have_state: bool = False,
        can_be_eager: bool = False,
    ) -> None:
        self.title = title
        self.parameters = parameters
        self.sees_points = sees_points
        self.may_have_state = may_have_state
        self.can_be_eager = can_be_eager

    def __repr__(self) -> str:
        return f"Kind({self.title!r})"


Kind.FORWARD_PRE = Kind(
    "forward pre-hook", "module", "args", may_have_state=True, can_be_eager=True
)
Kind.FORWARD = Kind(
    "forward hook", "module", "args", "output", may_have_state=True, can_be_eager=True
)
Kind.WRAPPER = Kind("forward wrapper", "module", "forward", "args", "kwargs")
Kind.REMAT = Kind("remat")  # Its function gives the policy.
Kind.PARAMETRIZATION = Kind("parametrization", "value")
Kind.BACKWARD_PRE = Kind(
    "backward pre-hook", "module", "grad_output", may_have_state=True, can_be_eager=True
)
Kind.BACKWARD = Kind(
    "backward hook", "module", "grad_input", "grad_output", may_have_state=True, can_be_eager=True
)
Kind.CAPTURE = Kind("capture", "match", "site", sees_points=True)
Kind.ANOMALY = Kind("anomaly detection", "match", "site")
Kind.WATCH = Kind("watch", "match", "site")
Kind.EAGER = Kind("eager function")  # It has no function. Its sites get pauses.

OBSERVERS = Kind.CAPTURE, Kind.ANOMALY, Kind.WATCH  # The functions of these give a `Recorder`.
