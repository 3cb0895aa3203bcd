"""What the call loop needs to know about a call, from Linen and NNX alike."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jhooks._core.hook import Match
from jhooks._core.view import View


class Site(Protocol):
    """One call of one module's method."""

    module: Any

    def matches(self, view: View) -> list[Match]:
        """The hooks that apply to this call, in any order."""

    def arrays(self) -> list[Any]:
        """The arrays that the module holds or draws on."""

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        """The module's arrays, and a function without tracers that rebuilds it from them."""

    def stand_in(self) -> Any:
        """A module of the same class that holds no arrays."""


class Recorder(Protocol):
    """A capture's view of one call or point. It holds no tracer."""

    wants_gradients: bool

    def record(self, kind: str, value: Any) -> None: ...
