"""Runs a trace whose program is thrown away, such that hooks leave no mark on the world."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import linear_util

from jhooks._jax import emit, ref_writes

T = TypeVar("T")


def run(trace: Callable[..., T], fn: linear_util.WrappedFun, /, *args: Any, **kwargs: Any) -> T:
    """Calls `trace(fn, ...)`, in which `fn` emits nothing, writes no ref and uses up no number."""

    def without_effects(*inputs: Any) -> list[Any]:
        program = jax.make_jaxpr(fn.call_wrapped)(*inputs)
        return ref_writes.evaluate_without(program, *inputs)

    harmless = linear_util.wrap_init(without_effects, debug_info=fn.debug_info)
    with emit.discarding(True):
        return trace(harmless, *args, **kwargs)
