"""Tells which run of the user's an operation belongs to.

Outside `jit`, a step reaches us as many operations and small programs. JAX's traces do not say
which belong together: a backward pass comes after its trace has ended, and a cached program runs no
Python of the model. But Python's stack does, by the outermost call of JAX or of a module on it.
"""

import inspect
import sys
import types
from typing import NamedTuple

import jax

from jhooks._core.sites import numbering
from jhooks._jax import frames
from jhooks._jax.programs import interpreter

_ENTRIES = frozenset(
    {
        jax.jvp.__code__,  # Nearly all transforms have this wrapper, and Linen's `apply` too.
        jax.jacrev(abs).__code__,
        jax.jacfwd(abs).__code__,
        numbering.as_outermost.__code__,
        interpreter.interpret.__code__,  # A capture evaluates its program by this.
    }
)
_WITH_BACKWARD_PASS = inspect.unwrap(jax.value_and_grad), inspect.unwrap(jax.jacrev)
_JVP = inspect.unwrap(jax.jvp).__code__


class RunToken:
    """Stands for the outermost call, and lives as long as Python's frame of that does."""


class Caller(NamedTuple):
    """Where an operation or a program is called from.

    Attributes:
        token: That of the run. It is None for a program that the user calls alone.
        is_backward: Whether it is in a backward pass.
        takes_gradient: Whether it is in a forward pass that a backward pass is to follow.
        has_pullback: Whether that may come after the run has ended, as with `jax.vjp`.
    """

    token: RunToken | None = None
    is_backward: bool = False
    takes_gradient: bool = False
    has_pullback: bool = False


def caller(is_program: bool) -> Caller:
    entries = []
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code in _ENTRIES:
            entries.append(frame)
        frame = frame.f_back
    # A jitted function has an entry of its own.
    if len(entries) <= is_program and not interpreter.is_differentiated():
        return Caller()
    if not entries:
        return Caller(takes_gradient=True, has_pullback=True)

    token = entries[-1].f_locals.setdefault("jhooks_run", RunToken())
    is_backward = interpreter.is_backward()
    takes_gradient = interpreter.is_differentiated() and not frames.is_running([_JVP])
    ends_in_run = any(map(frames.is_inside, _WITH_BACKWARD_PASS))
    return Caller(token, is_backward, takes_gradient, takes_gradient and not ends_in_run)
