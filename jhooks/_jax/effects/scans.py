"""Wraps `scan_p.bind`, so that a scan's body can be rewritten before any transform sees it.

loops.py does that to give the body its index, and refs.py to turn its refs into operands.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core.primitives import scan_p

from jhooks._jax.programs import rewrite
from jhooks._jax.programs.operations import ScanOp
from jhooks._jax.types import PyTree, Run


class Rescan(NamedTuple):
    """How to rewrite a scan. The fields are the arguments of `rewrite.rescan`."""

    make_visitor: Callable[[Any], rewrite.Visitor]
    extra_xs: PyTree = None


# Given a scan, a check says how to rewrite it, or returns None to let it pass.
Check = Callable[[ScanOp], Rescan | None]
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
    scan = ScanOp(scan_p, params)
    for check in _checks:
        rescan = check(scan)
        if rescan is not None:
            # The new scan is bound through this wrapper too, so the other checks still see it.
            return rewrite.rescan(scan, args, rescan.make_visitor, rescan.extra_xs)
    return bind(*args, **params)
