"""Reads Python's stack to learn where a call comes from.

JAX's own rules, such as those for derivatives, call the same functions that a model does. Only the
frames between the model and the call tell the two apart.
"""

import dataclasses
import inspect
import itertools
import sys
import traceback
from collections.abc import Hashable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from jhooks._jax import compat
from jhooks._jax.effects import trial_traces
from jhooks._jax.errors import describe, is_library

_BIND = core.Primitive.bind.__code__
_EVAL_SHAPE = inspect.unwrap(jax.eval_shape).__code__  # Linen checks each parameter with it.
_LOWERING_MODULE = mlir.lower_fun.__module__
_CUSTOM_VMAP = inspect.unwrap(jax.custom_batching.custom_vmap.__call__).__code__
_SCAN = inspect.unwrap(jax.lax.scan).__code__
_WHILE = inspect.unwrap(jax.lax.while_loop).__code__
_TRIAL = trial_traces.run.__code__
_CONDITIONALS = [inspect.unwrap(fn).__code__ for fn in (jax.lax.cond, jax.lax.switch)]


@dataclasses.dataclass
class Route:
    """What lies between a call and some caller of it.

    Attributes:
        is_own: Whether the model makes the call, rather than a rule of JAX's or a check of shapes.
        custom: If the call is not the model's own only because it is inside a function with a
            custom derivative, the name of that function.
        is_in_jax: Whether that function is one of JAX's own.
        custom_vmap: If the call is inside a function with its own batching rule, the name of that.
        is_cached: Whether JAX may cache the trace that contains the call, and skip it next time.
    """

    is_own: bool = True
    custom: str | None = None
    is_in_jax: bool = False
    custom_vmap: str | None = None
    is_cached: bool = False

    def note_custom(self, fn: object) -> None:
        self.custom = describe(fn)
        self.is_in_jax = is_library(getattr(fn, "__module__", None) or "")


def route(caller: int) -> Route:
    """The route to here from the frame whose id is `caller`."""
    found = Route()
    backward_pass = inspect.unwrap(compat.backward_pass.get()).__code__
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        module = frame.f_globals.get("__name__")
        if id(frame) == caller:
            break
        # What runs beneath `bind` is normally a rule. But `shard_map` traces the user's body there.
        if code is _BIND and frame.f_locals["self"].name == "shard_map":
            continue
        # Outside any transform, newer JAX lowers a jitted function without binding anything.
        is_rule = code is _BIND or code is backward_pass or module == _LOWERING_MODULE
        if is_rule or code is _EVAL_SHAPE:
            custom = _custom_function(frame)
            if not custom:
                found.custom = None
            elif found.is_own:  # Of nested custom derivatives, the innermost is named.
                found.note_custom(custom)
            found.is_own = False
            if not found.custom:
                break
        elif code.co_qualname in compat.HIJAX_CUSTOM_CALLS:
            if not found.custom:
                found.note_custom(frame.f_locals["self"])
            found.is_own = False
        elif code is _CUSTOM_VMAP:
            found.custom_vmap = describe(frame.f_locals["self"])
        elif found.is_own and module == compat.STAGING_MODULE:
            found.is_cached = True
    return found


def _custom_function(bind: FrameType) -> object | None:
    """The `custom_jvp` or `custom_vjp` function that called this frame, if one did."""
    caller = bind.f_back
    if caller is None or caller.f_code.co_name != "__call__":
        return None
    owner = caller.f_locals.get("self")
    if isinstance(owner, jax.custom_jvp | jax.custom_vjp):
        return owner
    return None


class BodyRun(NamedTuple):
    """One run of the Python in the body of a loop.

    Attributes:
        body: The same for all runs of that body.
        run: It differs between the runs of that body.
        is_trial: Whether the run is no part of the program.
    """

    body: Hashable
    run: Hashable
    is_trial: bool


def _token_of(frame: FrameType) -> object:
    """An object that stands for a loop's frame, and is kept among that frame's locals.

    Keeping the frame itself would keep its tracers alive, and its id is soon used again.
    """
    return frame.f_locals.setdefault("jhooks_token", object())


def body_runs(caller: int | None = None) -> list[BodyRun]:
    """The runs in progress, outermost first: all, or those under the frame whose id is `caller`."""
    is_unrolled = compat.is_on("jax_disable_jit")
    runs = []
    callee = sys._getframe()
    frame = callee.f_back
    while frame is not None and id(frame) != caller:
        code = frame.f_code
        is_trial = code is _TRIAL or code is _EVAL_SHAPE
        if code is _SCAN or code is _WHILE or is_trial:
            # An unrolled `while_loop` calls its condition and its body in turn, from two lines.
            line = frame.f_lineno if is_unrolled and code is _WHILE else None
            # JAX starts a second trace from another place. It starts each iteration from the same.
            run = callee if is_unrolled else frame.f_lasti
            runs.append(BodyRun((_token_of(frame), line), run, is_trial))
        callee = frame
        frame = frame.f_back
    return runs[::-1]


def is_running(codes: Sequence[CodeType]) -> bool:
    """Whether a frame on this thread's stack runs one of `codes`."""
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_in_jit() -> bool:
    """Whether a call of a jitted function is in progress, and not only `make_jaxpr`."""
    if not compat.FUNCTION_SITES.is_available:
        return False
    # All jitted functions share this code, so any one of them can supply it.
    python_half = inspect.unwrap(compat.python_half_of_jit(jax.nn.silu))
    return is_running([python_half.__code__])


def is_in_unrolled_loop() -> bool:
    """Whether a `scan` or `while_loop` is running as a Python loop, under `jax.disable_jit`."""
    return compat.is_on("jax_disable_jit") and is_running([_SCAN, _WHILE])


def is_in_python_branch() -> bool:
    """Whether a `cond` or `switch` is running one branch alone, under `jax.disable_jit`."""
    return compat.is_on("jax_disable_jit") and is_running(_CONDITIONALS)


def is_in_rule() -> bool:
    """Whether a primitive is being bound, as when JAX traces the rule of a custom derivative."""
    return is_running([_BIND])


def is_in_custom_derivative(caller: int | None = None) -> bool:
    """Whether a function with a custom derivative is running, or any of its rules.

    With `caller`, only those count that were called under the frame with that id.
    """
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if id(frame) == caller:
            break
        if frame.f_globals.get("__name__") == jax.custom_vjp.__module__:
            return True
    return False


class CustomCall(NamedTuple):
    """The call of a function with a custom derivative, and the trace in which it is made."""

    args: Any
    trace: Any


def custom_calls() -> list[CustomCall]:
    """Those that are in progress, outermost first."""
    calls = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is _BIND and frame.f_back and _custom_function(frame):
            calls.append(CustomCall(frame.f_back.f_locals["args"], compat.trace_of_bind(frame)))
    return calls[::-1]


def users_line() -> str:
    """The file and line of the nearest code on the stack that is the user's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_globals.get("__name__", "")):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


def receivers(method: Any) -> list[Any]:
    """The `self` of each call of `method` that is in progress, innermost first."""
    code = inspect.unwrap(method).__code__
    frames = traceback.walk_stack(sys._getframe())
    return [frame.f_locals["self"] for frame, _ in frames if frame.f_code is code]


def calling_module() -> str:
    """The name of the Python module whose code has called the caller of this."""
    return sys._getframe(2).f_globals.get("__name__", "")


def is_called_through(package: str) -> bool:
    """Whether code of `package` lies between here and the nearest code of the user's."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(name.startswith(package) for name in itertools.takewhile(is_library, modules))


def has_code_of(module: str) -> bool:
    """Whether any code of the Python module or package with that name is running on this thread."""
    frames = traceback.walk_stack(sys._getframe())
    names = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(f"{name}.".startswith(f"{module}.") for name in names)


def is_inside(fn: Any) -> bool:
    """Whether a function that is defined directly in the body of `fn` is running."""
    nested_codes = [const for const in fn.__code__.co_consts if inspect.iscode(const)]
    return is_running(nested_codes)
