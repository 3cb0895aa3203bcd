"""Notices the calls of programs that were compiled ahead of time, or exported.

Such a program is never traced again, so no hook can join it, and no other code of ours runs.
"""

import functools
from typing import Any

import jax

from jhooks._core.reports.diagnostics import diagnostics
from jhooks._jax import Patches
from jhooks._jax.effects import callbacks
from jhooks._jax.types import Run


def _counted(method: Run) -> Run:
    @functools.wraps(method)
    def counted(*args: Any, **kwargs: Any) -> Any:
        diagnostics.fixed_programs += 1
        callbacks.raise_pending()
        return method(*args, **kwargs)

    return counted


def _install(patches: Patches) -> None:
    patches.set(jax.stages.Compiled, "__call__", _counted(jax.stages.Compiled.__call__))
    patches.set(jax.export.Exported, "call", _counted(jax.export.Exported.call))


patches = Patches(_install)
