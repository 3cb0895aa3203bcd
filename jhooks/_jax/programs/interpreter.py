"""Evaluates a jaxpr one equation at a time, with a function that decides what each one does."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util

from jhooks._jax import compat
from jhooks._jax.types import Program

# What JAX puts on the name stack of a backward pass. A `named_scope` is of another type.
(_TRANSPOSE,) = source_info_util.new_name_stack().transform("transpose").stack
(_JVP,) = source_info_util.new_name_stack().transform("jvp").stack


def interpret(
    program: Program, rule: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]], *args: Any
) -> list[Any]:
    """Evaluates a program, with `rule(eqn, operands)` giving the results of each equation."""
    jaxpr, consts = compat.open_jaxpr(program)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    # Outside jit the values are real buffers, so each is dropped after the last equation that
    # reads it. The program's outputs have no such equation.
    last_use: dict[int, core.JaxprEqn | None]
    last_use = {id(var): eqn for eqn in jaxpr.eqns for var in eqn.invars}
    for var in jaxpr.outvars:
        last_use[id(var)] = None

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else env[var]

    for eqn in jaxpr.eqns:
        with context_of(eqn):
            # The operands and results get no local names, which would keep their buffers alive.
            env.update(zip(eqn.outvars, rule(eqn, list(map(read, eqn.invars))), strict=True))
        for var in eqn.invars:
            if last_use[id(var)] is eqn and not isinstance(var, core.Literal):
                env.pop(var, None)
    return list(map(read, jaxpr.outvars))


def context_of(eqn: core.JaxprEqn) -> contextlib.ExitStack:
    """A context that gives new operations the source line, named scopes and settings of `eqn`."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    traceback = eqn.source_info.traceback
    context = contextlib.ExitStack()
    context.enter_context(source_info_util.user_context(traceback, name_stack=name_stack))
    context.enter_context(eqn.ctx.manager)
    return context


def bind(eqn: core.JaxprEqn, *args: Any, **changes: Any) -> list[Any]:
    """Applies the primitive of `eqn` to `args`, with `changes` made to its parameters."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    out = eqn.primitive.bind(*args, **params)
    return list(out) if eqn.primitive.multiple_results else [out]


def _is_under(transform: Any, eqn: core.JaxprEqn | None) -> bool:
    names = eqn.source_info.name_stack if eqn else source_info_util.current_name_stack()
    return any(type(entry) is type(transform) and entry == transform for entry in names.stack)


def is_backward(eqn: core.JaxprEqn | None = None) -> bool:
    """Whether `eqn` was traced as part of a backward pass. By default, whether this runs in one."""
    return _is_under(_TRANSPOSE, eqn)


def is_differentiated(eqn: core.JaxprEqn | None = None) -> bool:
    """The same for a function whose derivative is being taken, in either mode."""
    return _is_under(_JVP, eqn)
