"""How the function of a hook is run."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from jhooks._core.registration.needs import Need
from jhooks._jax.types import Args, PyTree

if TYPE_CHECKING:
    from jhooks._core.registration.hook import Hook
    from jhooks._core.registration.matches import Match


class StateAccess(Protocol):
    """What `handle.state` reads and assigns: a state for each path."""

    def read(self) -> dict[str, PyTree]: ...

    def assign(self, states: Mapping[str, PyTree]) -> None: ...


class Runner:
    """Traces the function into the program. A subclass may run it in another way.

    Attributes:
        is_quiet: Whether it is meant to be traced, and may keep tracers, as `host=False` says.
        is_on_host: Whether it runs after the trace. It then cannot change the program, gets no
            tracer, and is waited for when the hook is removed.
        has_state: Whether the function takes a state last.
        stops_when_disabled: Whether it does so even in a program that cannot be traced again.
    """

    needs = Need.NOTHING
    is_on_host = False
    has_state = False
    stops_when_disabled = False

    def __init__(self, is_quiet: bool = False) -> None:
        self.is_quiet = is_quiet

    def check(self, hook: "Hook", parameters: Sequence[str]) -> None:
        """Refuses a hook that it cannot run. `parameters` are those of the hook's kind."""

    def prepare(self, match: "Match", weights: Sequence[Any] | None = None) -> PyTree:
        """Finds out, in the forward pass, what `run` will need. A backward pass gets it saved.

        `weights` tell one layer from the next, at a site that lies in no module.
        """
        return None

    def run(self, match: "Match", prepared: PyTree, module: Args, args: Args) -> Any:
        """Runs `hook(*module, *args)`, and returns its result."""
        return match.hook.fn(*module, *args)

    def state_for(self, handle: object) -> StateAccess | None:
        """The state, if there is one. It must stay readable for as long as `handle` lives."""
        return None

    def close(self) -> None:
        """Is called as the hook is removed. It must be safe to repeat."""

    def report(self, hook: "Hook") -> None:
        """May warn of how the hook has fared, after its removal or when Python exits."""


TRACED = Runner()
QUIETLY_TRACED = Runner(is_quiet=True)

# By the name of an option of `register_…`, a feature's function that makes the runner for it. That
# is given the option's value, the name of the hook, and `is_quiet`.
for_option: dict[str, Callable[[Any, str, bool], Runner]] = {}
