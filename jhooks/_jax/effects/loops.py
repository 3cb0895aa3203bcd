"""Tells the body of a scan or `while_loop` which iteration it is in.

JAX traces a body without an index. So a hook that asks for one binds a placeholder primitive, and
the loop is rewritten to put its counter in that place. Each emit in the body gets the counter too.

The rewrite has to happen as the loop is bound, before any transform sees it. Otherwise `grad` would
hoist an emit that does not depend on the iteration out of the loop, and an emit would not know how
the loop nests among the vmaps around it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import scan_p, while_p
from jax.interpreters import mlir

from jhooks._jax import compat, traces
from jhooks._jax.effects import coming_flags, splits
from jhooks._jax.effects.axes import Axis, Loops, count_loops, indexed
from jhooks._jax.effects.effect_types import pending_effect
from jhooks._jax.errors import HookError
from jhooks._jax.patches import LastingPatches, Patches
from jhooks._jax.programs import jaxprs, operations, rewrite
from jhooks._jax.programs.operations import ScanOp, WhileOp
from jhooks._jax.trees import static
from jhooks._jax.types import Kwargs, Program, PyTree, Run

NO_LOOP = -1
_ASKER = "A hook that calls scan_index(), loop_index() or site_key()"
_STRIDE = 1_000_003  # A prime, by which the indices of nested loops are combined into one number.


class Question(NamedTuple):
    """A request for the index of an enclosing loop.

    Attributes:
        kind: Which loops count. "all" asks for one number that combines the indices of all loops.
        level: Which loop of that kind is meant, where 0 is the innermost.
        is_strict: Whether it is an error if there is no such loop. If not, the answer is `NO_LOOP`.
    """

    kind: Literal["scan", "while", "all"]
    level: int = 0
    is_strict: bool = False


# The placeholder for an index. It is run or lowered only if no loop has replaced it.
_index_p = core.Primitive("jhooks_index")
_index_p.multiple_results = True


@_index_p.def_effectful_abstract_eval
def _index_type(*, question: Question) -> tuple[list[Any], set[core.Effect]]:
    aval = jax.typeof(np.zeros((), np.int32))
    if question.is_strict:
        return [aval], {pending_effect}
    # This placeholder may stay in the program, and an effect would slow every call of that program.
    return [aval], set()


@_index_p.def_impl
def _index_now(*, question: Question) -> list[jax.Array]:
    return [jnp.int32(_answer_without_loop(question))]


def _lower_index(ctx: mlir.LoweringRuleContext, *, question: Question) -> list[Any]:
    return [mlir.ir_constant(np.int32(_answer_without_loop(question)))]


def _refuse_index(eqn: core.JaxprEqn, flag: str) -> None:
    raise coming_flags.refusal(_ASKER, flag)


mlir.register_lowering(_index_p, _lower_index)
coming_flags.checks[_index_p] = _refuse_index


def _answer_without_loop(question: Question) -> int:
    if not question.is_strict:
        return NO_LOOP
    if question.kind == "while":
        raise HookError(
            "loop_index() has no loop to count: the module is called outside any while_loop, as in "
            "the prefill of `generate`. Pass a `default` for those calls."
        )
    raise HookError(
        "scan_index() has no scan to count: the module is not called in "
        "the body of nn.scan, nnx.scan or lax.scan, or not of that many, or a custom "
        "derivative lies in between. Narrow `at` to modules inside the scanned stack, or tell "
        "the layers of an unrolled model by current_path()."
    )


def ask(question: Question) -> jax.Array:
    """A traced index, which the enclosing loop fills in when it is bound."""
    if traces.in_trial.value:
        return jnp.int32(0)
    intercept()
    coming_flags.guard()
    (index,) = _index_p.bind(question=question)
    return index


def answer(question: Question, loops: Loops) -> int:
    """What `ask` would give inside `loops`, for code that runs on the host or eagerly."""
    if any(kind == coming_flags.SCAN for kind, _ in loops):
        raise coming_flags.refusal(_ASKER, coming_flags.SCAN)
    if question.kind == "all":
        combined = np.int64(NO_LOOP)
        for _, index in reversed(loops):
            # The traced number has 32 bits, and wraps around.
            combined = _combine(combined, np.int64(index)) % 2**32
        return int(combined)
    indices = [index for kind, index in loops if kind == question.kind]
    if question.level < len(indices):
        return indices[question.level]
    return _answer_without_loop(question)


def is_asked_in(eqns: Sequence[core.JaxprEqn]) -> bool:
    return any(eqn.primitive is _index_p for eqn, _ in jaxprs.walk(eqns))


def _combine(outer: Any, index: Any) -> Any:
    return (outer + 1) * _STRIDE + index


# An emit needs the index without asking for it. In a set of questions, this one stands for that.
_EMIT = Question("all", level=-1)


def _open_questions(eqns: list[core.JaxprEqn], depth: int) -> set[Question]:
    """What `eqns` need from the loop that is `depth` loops out, where 1 is the innermost."""
    found = set()
    for eqn in eqns:
        if eqn.primitive is _index_p:
            found.add(eqn.params["question"])
        elif eqn.primitive in indexed and count_loops(eqn.params["axes"]) < depth:
            found.add(_EMIT)

        if not _may_need_index(eqn.params):
            continue
        inner_depth = depth + 1 if operations.is_loop(eqn) else depth
        for program in jaxprs.subprograms(eqn.params):
            inner = _open_questions(program.eqns, inner_depth)
            if inner and rewrite.can_enter(eqn):
                found |= inner
            elif any(not question.is_strict for question in inner - {_EMIT}):
                # A strict question raises its own error later. This one would silently get NO_LOOP.
                name = operations.name_of(eqn.primitive, eqn.params)
                raise HookError(
                    f"A hook inside {name!r} cannot be told the iteration of "
                    "the loop around it, which site_key() and loop_index() need. Narrow `at`."
                )
    return found


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Indexer(rewrite.Visitor):
    """Gives the index of one loop to the placeholders and emits in its body.

    Attributes:
        index: The loop's counter.
        outer: The answers that have to come from loops further out.
        axis: Describes the loop.
        depth: How many loops out it is from the equations that are being visited.
    """

    index: jax.Array
    outer: dict[Question, jax.Array]
    axis: Axis = static()
    depth: int = static(default=1)

    def wants(self, eqn: core.JaxprEqn) -> bool:
        return bool(_open_questions([eqn], self.depth))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive in indexed:
            params = {**eqn.params, "axes": (*eqn.params["axes"], self.axis)}
            return eqn.primitive.bind(*args, self.index, **params)
        question = eqn.params["question"]
        if question.kind == "all" and self.axis.kind != "hidden":
            return [_combine(self.outer[question], self.index)]
        return [self.outer.get(question, self.index)]

    def inside_loop(self) -> "_Indexer":
        return dataclasses.replace(self, depth=self.depth + 1)


def _indexer_factory(axis: Axis, *programs: Program) -> Callable[[jax.Array], _Indexer] | None:
    """A function from a loop's counter to its visitor, or None if its `programs` need no index."""
    eqns = []
    for program in programs:
        jaxpr, _ = compat.open_jaxpr(program)
        eqns += jaxpr.eqns
    questions = _open_questions(eqns, depth=1)
    if not questions:
        return None

    # A question that this loop cannot answer is asked again outside it. That includes one about
    # another kind of loop: JAX lowers a scan to a `while_loop`, which would answer it by mistake.
    outer = {}
    for question in sorted(questions - {_EMIT}):
        if question.kind != axis.kind:
            outer[question] = ask(question)
        elif question.level:
            outer[question] = ask(question._replace(level=question.level - 1))
    return lambda index: _Indexer(index, outer, axis)


def _may_need_index(params: Kwargs) -> bool:
    return jaxprs.has_any(params, indexed | {_index_p})


def _bind_scan(bind: Run, *args: Any, **params: Any) -> Any:
    if not _may_need_index(params):
        return bind(*args, **params)
    scan = ScanOp(scan_p, params)
    make_indexer = _indexer_factory(Axis("scan", scan.length, scan.is_reversed), scan.body)
    if make_indexer is None:
        return bind(*args, **params)
    return rewrite.rescan(scan, args, make_indexer, jnp.arange(scan.length, dtype=jnp.int32))


def map_unseen(fn: Callable[[jax.Array], PyTree], xs: jax.Array) -> PyTree:
    """Like `lax.map`, for a loop of our own. To the hooks inside it, there is no such loop."""
    x_type = jax.ShapeDtypeStruct(xs.shape[1:], xs.dtype)
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(x_type)
    make_indexer = _indexer_factory(Axis("hidden", len(xs)), program)

    # The body leaves no question open, so the scan passes `_bind_scan` as it is.
    def body(index_and_x: tuple[jax.Array, jax.Array]) -> list[Any]:
        index, x = index_and_x
        visitor = make_indexer(index) if make_indexer else rewrite.Visitor()
        return rewrite.evaluate(program, visitor, x)

    outs = jax.lax.map(body, (jnp.arange(len(xs), dtype=jnp.int32), xs))
    return jax.tree.unflatten(jax.tree.structure(shapes), outs)


def _bind_while(bind: Run, *args: Any, **params: Any) -> Any:
    if not _may_need_index(params):
        return bind(*args, **params)
    loop = WhileOp(while_p, params)
    if loop.has_batched_condition:
        return bind(*args, **params)
    make_indexer = _indexer_factory(Axis("while", 0), loop.condition, loop.body)
    if make_indexer is None:
        return bind(*args, **params)
    return rewrite.rewhile(loop, args, make_indexer)


def _install(patches: Patches) -> None:
    patches.set(scan_p, "bind", functools.partial(_bind_scan, scan_p.bind))
    patches.set(while_p, "bind", functools.partial(_bind_while, while_p.bind))
    splits.install(patches)


_patches = LastingPatches(_install)


def intercept() -> None:
    """Rewrites every later loop whose body needs its index. Other loops pass untouched."""
    _patches.install()
