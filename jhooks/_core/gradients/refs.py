"""Lets a backward hook use a ref inside `scan` and `cond`.

In the forward pass, JAX turns a ref that a body closes over into an operand. In the backward pass
it leaves the ref among the body's constants, where it cannot be lowered. So such a body is traced
once more through `lax.scan` or `lax.switch`, which make an operand of the ref.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core.primitives import cond_p

from jhooks._jax import compat, traces
from jhooks._jax.effects import scans
from jhooks._jax.programs import rewrite
from jhooks._jax.programs.operations import CondOp, ScanOp
from jhooks._jax.types import Program, Run


def any_in(objects: Iterable[Any]) -> bool:
    """Whether one of `objects` is a `jax.Ref` itself. `isinstance` would count tracers too."""
    return any(jax.Ref in type(x).__mro__ for x in objects)


def is_of_outer_program(ref: Any) -> bool:
    """Whether `ref` belongs to a program around the one that is being built."""
    return isinstance(ref, jax.core.Tracer) and compat.trace_of(ref) in traces.staging()[1:]


def _has_ref_constant(program: Program) -> bool:
    _, consts = compat.open_jaxpr(program)
    return any_in(consts)


def _check_scan(scan: ScanOp) -> scans.Rescan | None:
    if not _has_ref_constant(scan.body):
        return None
    return scans.Rescan(lambda _: rewrite.Visitor())


def _bind_cond(bind: Run, index: Any, *args: Any, **params: Any) -> Any:
    cond = CondOp(cond_p, params)
    if not any(map(_has_ref_constant, cond.branches)):
        return bind(index, *args, **params)
    branches = [
        functools.partial(rewrite.evaluate, branch, rewrite.Visitor(), *args)
        for branch in cond.branches
    ]
    return jax.lax.switch(index, branches)


@functools.cache
def intercept() -> None:
    """Makes every later `scan` and `cond` trace its body again if a ref is among the constants.

    This is never undone, because the function that `jax.vjp` returns may be called after the hook
    is removed.
    """
    scans.intercept(_check_scan)
    cond_p.bind = functools.partial(_bind_cond, cond_p.bind)  # type: ignore[method-assign]
