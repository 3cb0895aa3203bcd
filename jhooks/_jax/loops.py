"""Tells the body of a scan or `while_loop` which iteration it is in.

The body asks with a primitive, and its emits wait for the same answer. That has to come as the
loop is bound, before any transform sees it. An emit that does not depend on the iteration would be
hoisted out of the loop by `grad`, and would lose its place among the enclosing vmaps.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import scan_p, while_p
from jax.interpreters import mlir

from jhooks._jax import coming_flags, compat, jaxprs, rewrite
from jhooks._jax.emit import Axis, Loops, count_loops, discarding, emit_p, pending_effect
from jhooks._jax.errors import HookError
from jhooks._jax.rewrite import Result, static

NO_LOOP = -1
_STRIDE = 1_000_003  # A prime, by which the indices of nested loops are combined into one number.


class Question(NamedTuple):
    """Asks for the iteration of the `level`-th loop of a kind, or for one number from all of them.

    Unless it is strict, the answer where there is no such loop is `NO_LOOP`.
    """

    kind: Literal["scan", "while", "all"]
    level: int = 0
    is_strict: bool = False


_index_p = core.Primitive("jhooks_index")
_index_p.multiple_results = True


@_index_p.def_effectful_abstract_eval
def _index_type(*, question: Question) -> tuple[list[Any], set[core.Effect]]:
    # One that may stay in the program has no effect, which would slow every call of that.
    return [jax.typeof(np.zeros((), np.int32))], {pending_effect} if question.is_strict else set()


def unanswered(question: Question) -> int:
    if question.is_strict and question.kind == "while":
        raise HookError(
            "loop_index() has no loop to count: the module is called outside any while_loop, as in "
            "the prefill of `generate`. Pass a `default` for those calls."
        )
    if question.is_strict:
        raise HookError(
            "scan_index() has no scan to count: the module is not called in "
            "the body of nn.scan, nnx.scan or lax.scan, or not of that many, or a custom "
            "derivative lies in between. Narrow `at` to modules inside the scanned stack, or tell "
            "the layers of an unrolled model by current_path()."
        )
    return NO_LOOP


_index_p.def_impl(lambda *, question: [jnp.int32(unanswered(question))])
mlir.register_lowering(
    _index_p, lambda _, *, question: [mlir.ir_constant(np.int32(unanswered(question)))]
)


def _refuse_index(eqn: core.JaxprEqn, flag: str) -> None:
    raise coming_flags.refusal("A hook that calls scan_index(), loop_index() or site_key()", flag)


coming_flags.checks[_index_p] = _refuse_index


def ask(question: Question) -> jax.Array:
    if discarding.value:
        return jnp.int32(0)
    intercept()
    coming_flags.guard()
    return _index_p.bind(question=question)[0]


def answer(question: Question, loops: Loops) -> int:
    """What `ask` would give inside `loops`."""
    if question.kind == "all":
        indices = [np.int64(i) for _, i in reversed(loops)]
        return int(
            functools.reduce(lambda a, b: _combine(a, b) % 2**32, indices, np.int64(NO_LOOP))
        )
    own = [i for kind, i in loops if kind == question.kind]
    return own[question.level] if question.level < len(own) else unanswered(question)


def _combine(outer: Any, index: Any) -> Any:
    return (outer + 1) * _STRIDE + index


_EMIT = Question("all", level=-1)  # Stands for the index that an emit waits for.


def _waiting(eqns: list[core.JaxprEqn], depth: int) -> set[Question]:
    """What `eqns` need from the loop that is `depth` loops out."""
    found = set()
    for eqn in eqns:
        if eqn.primitive is _index_p:
            found.add(eqn.params["question"])
        elif eqn.primitive is emit_p and count_loops(eqn.params["axes"]) < depth:
            found.add(_EMIT)
        for inner in jaxprs.subprograms(eqn.params):
            below = _waiting(inner.eqns, depth + (eqn.primitive in (scan_p, while_p)))
            if below and rewrite.can_enter(eqn):
                found |= below
            elif any(not question.is_strict for question in below - {_EMIT}):
                name = compat.operation_name(eqn.primitive, eqn.params)
                raise HookError(
                    f"A hook inside {name!r} cannot be told the iteration of "
                    "the loop around it, which site_key() and loop_index() need. Narrow `at`."
                )
    return found


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Indexer(rewrite.Visitor):
    index: Any
    outer: dict[Question, Any]  # The answers from further out.
    axis: Axis = static()
    depth: int = static(default=1)

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return bool(_waiting([eqn], self.depth))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> Result:
        if eqn.primitive is emit_p:
            axes = (*eqn.params["axes"], self.axis)
            return emit_p.bind(*args, self.index, **{**eqn.params, "axes": axes}), []
        question = eqn.params["question"]
        if question.kind == "all":
            return [_combine(self.outer[question], self.index)], []
        return [self.outer.get(question, self.index)], []

    def inside_loop(self) -> "_Indexer":
        return dataclasses.replace(self, depth=self.depth + 1)


def _indexer(axis: Axis, *programs: Any) -> Callable[[Any], _Indexer] | None:
    """If the `programs` of a loop wait for its index, what hands that to them."""
    eqns = [eqn for program in programs for eqn in compat.open_jaxpr(program)[0].eqns]
    if not (questions := _waiting(eqns, 1)):
        return None
    # It passes on even the questions for another kind of loop: a scan is lowered to a `while_loop`.
    outer = {
        question: ask(question._replace(level=question.level - (question.kind == axis.kind)))
        for question in sorted(questions - {_EMIT})
        if question.level or question.kind != axis.kind
    }
    return lambda index: _Indexer(index, outer, axis)


def _bind_scan(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    axis = Axis("scan", params["length"], params["reverse"])
    if not (indexer := _indexer(axis, params["jaxpr"])):
        return bind(*args, **params)
    return rewrite.rescan(params, args, indexer, jnp.arange(axis.size, dtype=jnp.int32))[0]


def _bind_while(bind: Callable[..., Any], *args: Any, **params: Any) -> Any:
    test, step = params["cond_jaxpr"], params["body_jaxpr"]
    if test.out_avals[0].shape or not (indexer := _indexer(Axis("while", 0), test, step)):
        return bind(*args, **params)
    test_consts, step_consts, start = rewrite.while_operands(params, args)

    def goes_on(state: Any) -> Any:
        return rewrite.evaluate(test, indexer(state[0]), *test_consts, *state[1])[0][0]

    def body(state: Any) -> Any:
        return state[0] + 1, rewrite.evaluate(step, indexer(state[0]), *step_consts, *state[1])[0]

    return jax.lax.while_loop(goes_on, body, (jnp.int32(0), start))[1]


@functools.cache
def intercept() -> None:
    """From now on, rewrites each loop that waits for an index. Other loops pass untouched.

    It is never undone: a cached body may be scanned, or a scan transposed, after its hook has gone.
    """
    scan_p.bind = functools.partial(_bind_scan, scan_p.bind)  # type: ignore[method-assign]
    while_p.bind = functools.partial(_bind_while, while_p.bind)  # type: ignore[method-assign]
