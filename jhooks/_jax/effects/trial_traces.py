"""Runs a trace whose program is thrown away, such that hooks leave no mark on the world."""

from collections.abc import Callable
from typing import Any, TypeVar

from jhooks._jax import traces
from jhooks._jax.effects import ref_writes
from jhooks._jax.patches import bracket

T = TypeVar("T")


def run(trace: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `trace`, during which hooks emit nothing, write no ref and use up no number."""
    holder = object()
    with traces.in_trial(True):
        return bracket(
            lambda: ref_writes.patches.hold(holder),
            lambda: trace(*args, **kwargs),
            lambda: ref_writes.patches.release(holder),
        )
