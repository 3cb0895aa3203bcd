"""Traces a function now, for use where the tracers that it closes over are dead."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.types import Program, Run


class Staged:
    """`fn`, traced once. Its jaxpr takes `consts` first, so that it holds no tracer."""

    def __init__(self, fn: Run, *args: Any) -> None:
        closed, out = jax.make_jaxpr(fn, return_shape=True)(*args)
        self.jaxpr, self.consts = compat.without_consts(closed)
        self.closed = core.ClosedJaxpr(self.jaxpr, ())
        self.tree: Any = jax.tree.structure(out)
        self.types = jax.tree.unflatten(self.tree, closed.out_avals)

    def __call__(self, *args: Any, consts: Sequence[Any] | None = None) -> Any:
        consts = self.consts if consts is None else consts
        return self.tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, (), *consts, *args))

    @classmethod
    def in_place_of(cls, program: Program, fn: Run) -> "Staged":
        """`fn`, traced on the inputs of `program`."""
        jaxpr, _ = compat.open_jaxpr(program)
        return cls(fn, *(var.aval for var in jaxpr.invars))
