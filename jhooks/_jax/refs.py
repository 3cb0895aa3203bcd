"""Lets a backward hook use a ref inside `scan` and `cond`.

Going forward, JAX passes a ref that a body closes over as an operand. Going back it leaves the ref
among the body's constants, which cannot be lowered. So such a body is traced once more.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend.core.primitives import cond_p, scan_p

from jhooks._jax import compat, rewrite


def any_in(objects: Iterable[Any]) -> bool:
    return any(jax.Ref in type(x).__mro__ for x in objects)


def _holds_one(program: Any) -> bool:
    return any_in(compat.open_jaxpr(program)[1])


def _bind_scan(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    if not _holds_one(params["jaxpr"]):
        return bind(*args, **params)
    return rewrite.rescan(params, args, lambda _: rewrite.Visitor(), None)[0]


def _bind_cond(bind: Callable[..., Any], index: Any, *args: Any, **params: Any) -> Any:
    if not any(map(_holds_one, params["branches"])):
        return bind(index, *args, **params)
    branches = [
        functools.partial(rewrite.evaluate, b, rewrite.Visitor(), *args) for b in params["branches"]
    ]
    return jax.lax.switch(index, branches)[0]


@functools.cache
def intercept() -> None:
    """It is never undone: a pullback may be called after its hook has gone."""
    scan_p.bind = functools.partial(_bind_scan, scan_p.bind)  # type: ignore[method-assign]
    cond_p.bind = functools.partial(_bind_cond, cond_p.bind)  # type: ignore[method-assign]
