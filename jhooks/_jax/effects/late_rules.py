"""Notices when a function with a custom derivative is differentiated.

Inside `jit`, JAX traces only the function itself. It traces the rules when the program is
differentiated, which may be long after, and then drops all that was in the first trace. So a marker
is put beside the call, on its arguments, where differentiation does reach it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax import closures, frames, trees
from jhooks._jax.effects.effect_types import pending_effect

_marker_p = core.Primitive("jhooks_late_rule")
_marker_p.multiple_results = True
_marker_p.def_impl(lambda x, *, check: [])
# JAX drops an operation that has neither a result nor an effect.
_marker_p.def_effectful_abstract_eval(lambda x, *, check: ([], {pending_effect}))
mlir.register_lowering(_marker_p, lambda ctx, x, *, check: [], cacheable=False)
batching.primitive_batchers[_marker_p] = lambda xs, _, check: (_marker_p.bind(*xs, check=check), [])


def _marker_jvp(primals: Any, tangents: Sequence[Any], *, check: Callable[[], None]) -> Any:
    if isinstance(tangents[0], ad.Zero):
        return _marker_p.bind(*primals, check=check), []
    check()
    return [], []


ad.primitive_jvps[_marker_p] = _marker_jvp


def on_derivative(
    calls: Iterable[frames.CustomCall], inner: object, check: Callable[[], None]
) -> None:
    """Has `check` called when the program is first differentiated through one of `calls`.

    `inner` is a function that runs inside them, and may bring in further tracers.
    """
    for call in calls:
        with core.set_current_trace(call.trace):
            for x in [*jax.tree.leaves(call.args), *closures.live_tracers(inner)]:
                if isinstance(x, jax.core.Tracer) and trees.is_float(x):
                    _marker_p.bind(x, check=check)
