"""Reads Python's stack to learn where a call comes from.

JAX's own rules, such as those for derivatives, call the same functions that a model does. Only the
frames between the model and the call tell the two apart.
"""

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.errors import describe

_BIND = core.Primitive.bind.__code__
_EVAL_SHAPE = inspect.unwrap(jax.eval_shape).__code__  # Linen checks each parameter with it.
_LOOPS = [inspect.unwrap(loop).__code__ for loop in (jax.lax.scan, jax.lax.while_loop)]


@dataclasses.dataclass
class Route:
    """What lies between a call and some caller of it.

    Attributes:
        is_own: Whether the model makes the call, rather than a rule of JAX's or a check of shapes.
        custom: If the call is not the model's own only because it is inside a function with a
            custom derivative, the name of that function.
        is_cached: Whether JAX may cache the trace that contains the call, and skip it next time.
        loops: The frames of `scan` and `while_loop`, outermost first.
    """

    is_own: bool = True
    custom: str | None = None
    is_cached: bool = False
    loops: list[FrameType] = dataclasses.field(default_factory=list)


def route(caller: int) -> Route:
    """The route to here from the frame whose id is `caller`."""
    found = Route()
    backward_pass = compat.backward_pass.get().__code__
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if id(frame) == caller:
            break
        # What runs beneath `bind` is normally a rule. But `shard_map` traces the user's body there.
        if code is _BIND and frame.f_locals["self"].name == "shard_map":
            continue
        if code is _BIND or code is backward_pass or code is _EVAL_SHAPE:
            custom = _custom_function(frame)
            if not custom:
                found.custom = None
            elif found.is_own:  # Of nested custom derivatives, the innermost is named.
                found.custom = custom
            found.is_own = False
            if not found.custom:
                break
        elif code.co_qualname in compat.HIJAX_CUSTOM_CALLS:
            if not found.custom:
                found.custom = describe(frame.f_locals["self"])
            found.is_own = False
        elif frame.f_globals.get("__name__") == compat.STAGING_MODULE:
            if found.is_own:
                found.is_cached = True
        elif any(code is loop for loop in _LOOPS):
            found.loops.insert(0, frame)
    return found


def _custom_function(bind: FrameType) -> str | None:
    """The name of the `custom_jvp` or `custom_vjp` function that called this frame, if one did."""
    caller = bind.f_back
    if caller is None or caller.f_code.co_name != "__call__":
        return None
    owner = caller.f_locals.get("self")
    if isinstance(owner, jax.custom_jvp | jax.custom_vjp):
        return describe(owner)
    return None


def _is_running(codes: Sequence[CodeType]) -> bool:
    """Whether a frame on this thread's stack runs one of `codes`."""
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_in_jit() -> bool:
    """Whether a call of a jitted function is in progress, and not only `make_jaxpr`."""
    if not compat.FUNCTION_SITES.is_available:
        return False
    # All jitted functions share this code, so any one of them can supply it.
    python_half = inspect.unwrap(compat.python_half_of_jit(jax.nn.silu))
    return _is_running([python_half.__code__])


def is_in_unrolled_loop() -> bool:
    """Whether a `scan` or `while_loop` is running as a Python loop, under `jax.disable_jit`."""
    return compat.is_on("jax_disable_jit") and _is_running(_LOOPS)


def is_inside(fn: Any) -> bool:
    """Whether a function that is defined directly in the body of `fn` is running."""
    nested_codes = [const for const in fn.__code__.co_consts if inspect.iscode(const)]
    return _is_running(nested_codes)
