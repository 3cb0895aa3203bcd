"""Wraps `scan_p.bind`, so that a scan's body can be rewritten before any transform sees it.

loops.py does that to give the body its index, and refs.py to turn its refs into operands.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core.primitives import scan_p

from jhooks._jax.programs import rewrite
from jhooks._jax.types import Kwargs, PyTree, Run


class Rescan(NamedTuple):
    """How to rewrite a scan. The fields are the arguments of `rewrite.rescan`."""

    make_visitor: Callable[[Any], rewrite.Visitor]
    extra_xs: PyTree = None


# Given the parameters of a scan, a check says how to rewrite it, or returns None to let it pass.
Check = Callable[[Kwargs], Rescan | None]
_checks: tuple[Check, ...] = ()


def intercept(check: Check) -> None:
    """Shows every later scan to `check`. This cannot be undone."""
    global _checks
    _checks = (check, *_checks)
    _wrap_bind()


@functools.cache
def _wrap_bind() -> None:
    scan_p.bind = functools.partial(_bind_scan, scan_p.bind)  # type: ignore[method-assign]


def _bind_scan(bind: Run, *args: Any, **params: Any) -> Any:
    for check in _checks:
        rescan = check(params)
        if rescan is not None:
            # The new scan is bound through this wrapper too, so the other checks still see it.
            outs, _ = rewrite.rescan(params, args, rescan.make_visitor, rescan.extra_xs)
            return outs
    return bind(*args, **params)
