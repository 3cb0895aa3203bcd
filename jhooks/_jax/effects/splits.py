"""Keeps a hook from being lost or repeated where JAX splits an operation in two.

Partial evaluation splits a program into what can be computed now and what comes later. `grad` does
so twice: to part the values from their tangents, and to hoist out of a scan what is the same in
each iteration. Some of JAX's rules for that take no account of effects:

- The later part of a `remat` or `cond` is dropped unless one of its results is used.
- The later part of a `while_loop` is the whole loop again, with all its effects.
"""

import functools
import types
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import cond_p, remat_p, while_p
from jax.interpreters import mlir, partial_eval

from jhooks._jax.effects.axes import indexed
from jhooks._jax.errors import HookError
from jhooks._jax.patches import Patches
from jhooks._jax.programs import jaxprs, rewrite
from jhooks._jax.programs.operations import WhileOp
from jhooks._jax.types import Kwargs, Run


def install(patches: Patches) -> None:
    """Wraps those rules. An operation that has nothing of ours in it is passed on."""
    rules = partial_eval.custom_partial_eval_rules
    for primitive in (remat_p, cond_p, while_p):
        split = functools.partial(_split, primitive)
        patches.set(rules, primitive, functools.partial(_if_ours, split, rules[primitive]))
    for_remat = partial_eval.partial_eval_jaxpr_custom_rules
    split_while = functools.partial(_if_ours, _split_while_for_remat, for_remat[while_p])
    patches.set(for_remat, while_p, split_while)


def _if_ours(ours: Run, rule: Run, /, *args: Any, **kwargs: Any) -> Any:
    """A rule gets the programs by keyword, or in an equation."""
    equations = [x for x in args if isinstance(x, core.JaxprEqn)]
    if jaxprs.has_any([kwargs, equations], indexed):
        return ours(rule, *args, **kwargs)
    return rule(*args, **kwargs)


def _ours(eqns: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Those that must run once for each call of a module, at any depth."""
    return [eqn for eqn, _ in jaxprs.walk(eqns) if eqn.primitive in indexed]


def _is_hoisting(later: Sequence[Any]) -> bool:
    """Whether the operands that come `later` are those that differ between a scan's iterations.

    JAX does not tell a rule why it splits. But otherwise they are tangents, which are never
    integers, and each loop around something of ours has given that its integer index.
    """
    return any(getattr(x.aval, "dtype", None) == np.int32 for x in later)


def _split(primitive: core.Primitive, rule: Run, trace: Any, *args: Any, **params: Any) -> Any:
    later = [x for x in args if not x.is_known()]
    if _is_hoisting(later):
        return trace.default_process_primitive(primitive, args, params)
    if not (later and primitive is while_p):
        return rule(trace, *args, **params)

    # The rule runs the known part of the loop at once, and hands the later part to the trace.
    def stage(primitive: core.Primitive, args: Sequence[Any], params: Kwargs) -> Any:
        return trace.default_process_primitive(primitive, args, _silenced(params))

    return rule(types.SimpleNamespace(default_process_primitive=stage), *args, **params)


def _split_while_for_remat(
    rule: Run, policy: Any, unknown: Sequence[bool], recomputed: Any, eqn: core.JaxprEqn
) -> Any:
    if not any(unknown):  # Its results are saved, as are those of any operation with an effect.
        none = [False] * len(eqn.outvars)
        return eqn, None, none, none, []
    ours = _ours([eqn])
    if any(inner.outvars for inner in ours):
        _refuse()  # JAX's rule would have to save what they return in each iteration.
    known, later, *rest = rule(policy, unknown, recomputed, eqn)
    if known is not None:
        our_effects = {effect for inner in ours for effect in inner.effects}
        later = later.replace(params=_silenced(later.params), effects=later.effects - our_effects)
    return known, later, *rest


def _silenced(params: Kwargs) -> Kwargs:
    """The parameters of a `while_loop`, without the hooks' effects."""
    loop = WhileOp(while_p, params)
    condition = rewrite.rewritten(loop.condition, _Silencer())
    return loop.params_with(condition, rewrite.rewritten(loop.body, _Silencer()))


@jax.tree_util.register_static
class _Silencer(rewrite.Visitor):
    def wants(self, eqn: core.JaxprEqn) -> bool:
        return bool(_ours([eqn]))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if not eqn.outvars:
            return []
        return _refusal_p.bind(avals=tuple(var.aval for var in eqn.outvars))


# Stands for the results that such a primitive gave the first time. It raises only if they are
# needed: `grad` drops the later part of a loop whose results end in `stop_gradient`.
_refusal_p = core.Primitive("jhooks_repeated")
_refusal_p.multiple_results = True
_refusal_p.def_abstract_eval(lambda *, avals: avals)


def _refuse(*args: Any, **params: Any) -> NoReturn:
    raise HookError(
        "A hook with state, a count of steps or an eager hook cannot be in a while_loop that JAX "
        "runs again for its tangents, as under linearize or remat. Put stop_gradient on the loop's "
        "inputs, or use lax.scan."
    )


_refusal_p.def_impl(_refuse)
mlir.register_lowering(_refusal_p, _refuse)
