"""Tells from Python's stack whether a call is the program's own, or one of JAX's machinery.

JAX's rules call the same functions that a model does, and nothing else tells the two apart.
"""

import dataclasses
import inspect
import sys
import traceback
from types import FrameType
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
        is_own: Whether the program makes the call, rather than a rule or a check of shapes.
        custom: Names the function with a custom derivative, if that alone makes it not so.
        is_cached: Whether JAX may keep the trace that has the call, and not make it next time.
        loops: The frames of `scan` and `while_loop`, outermost first.
    """

    is_own: bool = True
    custom: str | None = None
    is_cached: bool = False
    loops: list[FrameType] = dataclasses.field(default_factory=list)


def route(caller: int) -> Route:
    """The route to here from the frame with the id `caller`."""
    found, backward = Route(), compat.backward_pass.get().__code__
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        code = frame.f_code
        if id(frame) == caller:
            break
        if code is _BIND and frame.f_locals["self"].name == "shard_map":
            continue  # It traces its body only as it is bound.
        if code is _BIND or code is backward or code is _EVAL_SHAPE:
            custom = _custom_function(frame)
            found.custom = custom and (custom if found.is_own else found.custom)
            found.is_own = False
            if not found.custom:
                break
        elif code.co_qualname in compat.HIJAX_CUSTOM_CALLS:
            found.custom = found.custom or describe(frame.f_locals["self"])
            found.is_own = False
        elif frame.f_globals.get("__name__") == compat.STAGING_MODULE:
            found.is_cached |= found.is_own
        elif any(code is loop for loop in _LOOPS):
            found.loops.insert(0, frame)
    return found


def _custom_function(bind: FrameType) -> str | None:
    caller = bind.f_back
    owner = caller and caller.f_code.co_name == "__call__" and caller.f_locals.get("self")
    return describe(owner) if isinstance(owner, jax.custom_jvp | jax.custom_vjp) else None


def is_in_jit() -> bool:
    """Whether a call of a jitted function is in progress, and not only `make_jaxpr`."""
    if not compat.FUNCTION_SITES.is_available:
        return False
    code = inspect.unwrap(compat.python_half_of_jit(jax.nn.silu)).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_in_unrolled_loop() -> bool:
    """Whether a `scan` or `while_loop` is running as a loop of Python's."""
    stack = traceback.walk_stack(sys._getframe(1)) if compat.is_on("jax_disable_jit") else ()
    return any(frame.f_code in _LOOPS for frame, _ in stack)


def is_inside(fn: Any) -> bool:
    """Whether a function that `fn` defines is running."""
    codes = [const for const in fn.__code__.co_consts if inspect.iscode(const)]
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe(1)))
