"""Lets a backward hook use a ref inside `scan` and `cond`.

In the forward pass, JAX turns a ref that a body closes over into an operand. In the backward pass
it leaves the ref among the body's constants, where it cannot be lowered. So such a body is traced
once more through `lax.scan` or `lax.switch`, which make an operand of the ref.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core.primitives import cond_p, scan_p

from jhooks._jax import compat, traces
from jhooks._jax.patches import LastingPatches, Patches
from jhooks._jax.programs import jaxprs, rewrite
from jhooks._jax.programs.operations import CondOp, ScanOp
from jhooks._jax.types import Kwargs, Run


def any_in(objects: Iterable[Any]) -> bool:
    """Whether one of `objects` is a `jax.Ref` itself. `isinstance` would count tracers too."""
    return any(jax.Ref in type(x).__mro__ for x in objects)


def is_of_outer_program(ref: Any) -> bool:
    """Whether `ref` belongs to a program around the one that is being built."""
    return isinstance(ref, jax.core.Tracer) and compat.trace_of(ref) in traces.staging()[1:]


def _has_ref_constant(params: Kwargs) -> bool:
    return any(any_in(compat.open_jaxpr(program)[1]) for program in jaxprs.programs(params))


def _bind_scan(bind: Run, *args: Any, **params: Any) -> Any:
    if not _has_ref_constant(params):
        return bind(*args, **params)
    return rewrite.rescan(ScanOp(scan_p, params), args, lambda _: rewrite.Visitor(), extra_xs=None)


def _bind_cond(bind: Run, *args: Any, **params: Any) -> Any:
    if not _has_ref_constant(params):
        return bind(*args, **params)
    index, *operands = args
    branches = [
        functools.partial(rewrite.evaluate, branch, rewrite.Visitor(), *operands)
        for branch in CondOp(cond_p, params).branches
    ]
    return jax.lax.switch(index, branches)


def _install(patches: Patches) -> None:
    patches.set(scan_p, "bind", functools.partial(_bind_scan, scan_p.bind))
    patches.set(cond_p, "bind", functools.partial(_bind_cond, cond_p.bind))


_patches = LastingPatches(_install)


def intercept() -> None:
    """Makes every later `scan` and `cond` trace its body again if a ref is among the constants."""
    _patches.install()
