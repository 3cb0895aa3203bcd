"""The record of one registration."""

import dataclasses
import enum
import itertools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from jhooks._core.selector import Selector
from jhooks._jax.errors import HookError, accepts, describe

new_id = itertools.count(1).__next__


class Kind(enum.Enum):
    """Each kind of hook, with its name in messages and the arguments it is called with."""

    FORWARD_PRE = "forward pre-hook", "module, args"
    FORWARD = "forward hook", "module, args, output"
    BACKWARD_PRE = "backward pre-hook", "module, grad_output"
    BACKWARD = "backward hook", "module, grad_input, grad_output"
    CAPTURE = "capture", "match"
    TENSOR = "tensor hook", "grad"
    RETAIN = "retain_grad", "grad"
    MULTI_GRAD = "multi-grad hook", "grads"
    SAVE_PRE = "state-dict pre-hook", "module, prefix, keep_vars"
    SAVE_POST = "state-dict post-hook", "module, state_dict, prefix, local_metadata"
    LOAD_PRE = (
        "load pre-hook",
        "module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, "
        "error_msgs",
    )
    LOAD_POST = "load post-hook", "module, incompatible_keys"
    PARAMETER = "parameter registration hook", "module, name, param"
    BUFFER = "buffer registration hook", "module, name, buffer"
    SUBMODULE = "module registration hook", "module, name, submodule"
    PARAM_GRAD = "parameter gradient hook", "grad"
    STEP_PRE = "step pre-hook", "grads, state, params"
    STEP_POST = "step post-hook", "updates, state, params"

    def __init__(self, title: str, parameters: str) -> None:
        self.title = title
        self.parameters = parameters

    __hash__ = object.__hash__  # Enum's own runs in Python, and kinds key every lookup.


STATE_KINDS = (Kind.SAVE_PRE, Kind.SAVE_POST, Kind.LOAD_PRE, Kind.LOAD_POST)


class Target:
    """What a hook is registered on. This base class stands for everything: a global hook."""

    label = "global"
    cls: type | None = object  # Modules of this class may be the target; None if no class tells.
    outermost = False  # Whether an instance inside another instance is passed over.
    is_global = True
    why_unmatched = "No module with that method was called."

    def accepts(self, module: Any) -> bool:
        return True

    def attach(self, hook: "Hook") -> None:
        """Called when the hook is registered or enabled."""

    def detach(self, hook: "Hook") -> None:
        """Called when the hook is disabled or removed."""


@dataclasses.dataclass
class Status:
    """The part of a hook that a backward pass may keep. It refers to nothing of the user's."""

    enabled: bool = False
    removed: bool = False
    trace_ended: bool = False  # Registered inside a trace that has since finished.


@dataclasses.dataclass(eq=False)
class Hook:
    kind: Kind
    fn: Callable[..., Any]
    target: Target
    selector: Selector
    method: str | None = None
    prepend: bool = False
    with_kwargs: bool = False
    always_call: bool = False
    host: bool | None = None
    id: int = dataclasses.field(default_factory=new_id)

    def __post_init__(self) -> None:
        self.status = Status()
        self.salt = uuid.uuid4().int
        self.name = f"{self.kind.title.capitalize()} {describe(self.fn)}"
        self.matched = False
        self.expects_calls = True  # It is a mistake if models run and it never matches.
        self.compiled = False
        self.warned_unmatched = False
        self.warned_tracer = False
        self.traced_calls = 0
        self.has_acted = False  # It has returned a value or left an effect in a program.

    @property
    def order(self) -> tuple[bool, int]:
        """Global hooks first; in each group the prepended newest first, then the rest."""
        return not self.target.is_global, -self.id if self.prepend else self.id

    def is_due_in(self, method: str) -> bool:
        """Whether a model's `method` should reach this hook. A mere helper need not."""
        return self.method is not None and method in (self.method, "__call__")

    def check(self) -> None:
        parameters = self.kind.parameters
        if self.with_kwargs:
            parameters = parameters.replace("args", "args, kwargs")
        if not callable(self.fn):
            raise HookError(
                f"A {self.kind.title} must be a function of ({parameters}), but got {self.fn!r}."
            )
        count = parameters.count(",") + 1
        if not accepts(self.fn, count):
            could_be_kwargs = self.kind in (Kind.FORWARD_PRE, Kind.FORWARD) and not self.with_kwargs
            also = could_be_kwargs and accepts(self.fn, count + 1)
            raise HookError(
                f"{self.name} cannot be called with the {count} arguments ({parameters}). Give "
                f"it that signature{', or pass with_kwargs=True' if also else ''}."
            )


class Match(NamedTuple):
    """A hook, and the place where it applies."""

    hook: Hook
    path: str  # From the outermost module.
    relative: str  # From the hook's target.

    def __str__(self) -> str:
        return f"{self.hook.name} on {repr(self.path) if self.path else 'the root module'}"
