"""Tells the forward pass how many derivatives will pass a value, and reports each as it does.

No Python knows that while a module is traced, since JAX may differentiate the trace much later.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jhooks._jax.effects.effect_types import host_effect

Report = Callable[[Any], None]

# Operands: a label, then the values. It gives 0, to which each differentiation adds 1.
_count_p = core.Primitive("jhooks_count_derivatives")
# Operands: the label and a tangent. Only an operation on a tangent gets into the backward pass.
_passed_p = core.Primitive("jhooks_derivative_passed")
_passed_p.multiple_results = True


def count(values: Sequence[Any], label: Any, report: Report) -> jax.Array:
    """How often the program will call `report(label)`, which may send something to the host.

    That is once for each derivative that is taken through `values`. A backward pass reports when it
    is done with all that follows this call, even if it brings no gradient. Forward mode reports at
    once.
    """
    return _count_p.bind(label, *values, report=report)


def _zero(*args: Any, report: Report) -> np.ndarray:
    return np.zeros((), np.int32)


def _count_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, report: Report) -> Any:
    number = _count_p.bind(*primals, report=report)
    nonzero_tangents = [t for t in tangents if not isinstance(t, ad.Zero)]
    if nonzero_tangents:
        _passed_p.bind(primals[0], nonzero_tangents[0], report=report)
        number = number + 1
    return number, ad.Zero(jax.typeof(number).to_tangent_aval())


_count_p.def_impl(_zero)
_count_p.def_abstract_eval(lambda *args, report: jax.typeof(_zero(report=report)))
mlir.register_lowering(_count_p, mlir.lower_fun(_zero, multiple_results=False), cacheable=False)
ad.primitive_jvps[_count_p] = _count_jvp
batching.primitive_batchers[_count_p] = lambda args, _, **kw: (_count_p.bind(*args, **kw), None)


def _report(label: Any, tangent: Any, *, report: Report) -> list[Any]:
    report(label)
    return []


def _passed_transpose(_: Any, label: Any, tangent: Any, *, report: Report) -> list[None]:
    report(label)
    return [None, None]


_passed_p.def_impl(_report)
_passed_p.def_effectful_abstract_eval(lambda *args, report: ([], {host_effect}))
mlir.register_lowering(_passed_p, mlir.lower_fun(_report), cacheable=False)
ad.primitive_jvps[_passed_p] = lambda primals, _, **kw: (_passed_p.bind(*primals, **kw), [])
ad.primitive_transposes[_passed_p] = _passed_transpose
batching.primitive_batchers[_passed_p] = lambda args, _, **kw: (_passed_p.bind(*args, **kw), [])
