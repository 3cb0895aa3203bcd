"""The one table of which operation runs which jaxpr.

JAX documents neither the names of these primitives nor those of their parameters, and changes
both. So no other file reads them: it asks `of(eqn)`, and matches on the class of the answer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Kwargs, Program, PyTree, Run

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A primitive that runs programs of its own, with its parameters."""

    primitive: core.Primitive
    params: Kwargs

    def _bind(self, *args: Any, **changes: Any) -> list[Any]:
        params = self.primitive.get_bind_params({**self.params, **changes})
        return list(self.primitive.bind(*args, **params))


class CallOp(Operation):
    """Runs one program once, on all its operands."""

    @property
    def body(self) -> Program:
        return self.params["jaxpr" if "jaxpr" in self.params else "call_jaxpr"]


class JitOp(CallOp):
    @property
    def donates(self) -> Sequence[bool]:
        """For each operand, whether the user gives it up."""
        return self.params["donated_invars"]

    @property
    def has_shardings(self) -> bool:
        """Whether the user gave it a sharding, which inlining would lose."""
        shardings = (*self.params["in_shardings"], *self.params["out_shardings"])
        return any(sharding is not unspecified_sharding() for sharding in shardings)

    def run_with(self, body: Staged, args: Sequence[Any]) -> PyTree:
        """Runs it with another `body`, which may return more after the original results."""
        if self.has_shardings and any(map(_is_ref, body.consts)):
            return self._run_with_constraints(body, args)
        params = self.params

        # The new body takes its constants first. Each parameter that has an entry per input or
        # output is padded to match.
        extra_inputs = len(body.consts)
        extra_outputs = len(body.jaxpr.outvars) - len(params["out_shardings"])
        unspecified = unspecified_sharding()
        outs = self._bind(
            *body.consts,
            *args,
            jaxpr=body.closed,
            in_shardings=(unspecified,) * extra_inputs + params["in_shardings"],
            out_shardings=params["out_shardings"] + (unspecified,) * extra_outputs,
            in_layouts=(None,) * extra_inputs + params["in_layouts"],
            out_layouts=params["out_layouts"] + (None,) * extra_outputs,
            donated_invars=(False,) * extra_inputs + params["donated_invars"],
        )
        return body.tree.unflatten(outs)

    def _run_with_constraints(self, body: Staged, args: Sequence[Any]) -> PyTree:
        """JAX cannot lower an inner jit that has both shardings and refs."""
        of_args = self.params["in_shardings"]
        of_outs = self.params["out_shardings"]
        unsharded = {
            "in_shardings": (unspecified_sharding(),) * len(of_args),
            "out_shardings": (unspecified_sharding(),) * len(of_outs),
        }
        plain = JitOp(self.primitive, {**self.params, **unsharded})
        outs = jax.tree.leaves(plain.run_with(body, _constrained(args, of_args)))
        return body.tree.unflatten(_constrained(outs, of_outs))


def _is_ref(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def _constrained(arrays: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    """The first of `arrays` get those `shardings`. On an explicit mesh, their types decide."""
    results = list(arrays)
    for i, sharding in enumerate(shardings):
        is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
        if sharding is not unspecified_sharding() and not is_explicit:
            results[i] = jax.lax.with_sharding_constraint(results[i], sharding)
    return results


class RematOp(CallOp):
    @property
    def policy(self) -> Callable[..., Any]:
        return self.params["policy"] or jax.checkpoint_policies.nothing_saveable

    def with_policy(self, policy: Callable[..., Any]) -> "RematOp":
        return RematOp(self.primitive, {**self.params, "policy": policy})

    def run_with(self, body: Staged, args: Sequence[Any]) -> PyTree:
        """Runs it with another `body`, which may return more after the original results."""
        prevent_cse = self.params["prevent_cse"]
        if isinstance(prevent_cse, tuple):  # It has one flag for each input.
            prevent_cse = (False,) * len(body.consts) + prevent_cse
        outs = self._bind(*body.consts, *args, jaxpr=body.jaxpr, prevent_cse=prevent_cse)
        return body.tree.unflatten(outs)


class CustomDerivativeOp(CallOp):
    def run_with(self, body: Program, args: Sequence[Any]) -> list[Any]:
        """Runs it with another `body`. The user's rule stays, so the types must be the same."""
        return self._bind(*args, call_jaxpr=body)


class ScanOp(Operation):
    @property
    def body(self) -> Program:
        return self.params["jaxpr"]

    @property
    def length(self) -> int:
        return self.params["length"]

    @property
    def is_reversed(self) -> bool:
        return self.params["reverse"]

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The constants, the carry and the scanned arrays, among its operands or its body's."""
        if "num_consts" in self.params:
            carry_start = self.params["num_consts"]
            scanned_start = carry_start + self.params["num_carry"]
        else:
            consts, carry, _ = self.params["ft_in"].unpack()
            carry_start = len(consts)
            scanned_start = carry_start + len(carry)
        return _cut(operands, carry_start, scanned_start)

    def run_with(
        self, body: Callable[..., tuple[list[Any], PyTree]], args: Sequence[Any], extra_xs: PyTree
    ) -> tuple[list[Any], PyTree]:
        """Runs it with another `body`, which takes and returns one thing more.

        That is called as `body(a slice of extra_xs, *operands)`, and returns the original results
        and a pytree. The pytrees of all iterations are returned stacked.
        """
        consts, init, xs = self.split(args)

        def step(carry: list[Any], slices: PyTree) -> tuple[list[Any], PyTree]:
            x, extra_x, _ = slices
            outs, extra_y = body(extra_x, *consts, *carry, *x)
            return outs[: len(init)], (outs[len(init) :], extra_y)

        # `scan` refuses a symbolic `length`, but takes one from the arrays that it is given.
        counter = jnp.arange(self.length) if jax.export.is_symbolic_dim(self.length) else None
        carry, (ys, extra_ys) = jax.lax.scan(
            step,
            init,
            (xs, extra_xs, counter),
            length=self.length if counter is None else None,
            reverse=self.is_reversed,
            unroll=self.params["unroll"],
        )
        return [*carry, *ys], extra_ys


class WhileOp(Operation):
    @property
    def condition(self) -> Program:
        return self.params["cond_jaxpr"]

    @property
    def body(self) -> Program:
        return self.params["body_jaxpr"]

    @property
    def has_batched_condition(self) -> bool:
        """Whether vmap has given it one condition for each example."""
        return bool(self.condition.out_avals[0].shape)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The constants of its condition, those of its body, and its carry."""
        body_start = self.params["cond_nconsts"]
        return _cut(operands, body_start, body_start + self.params["body_nconsts"])

    def params_with(self, condition: Program, body: Program) -> Kwargs:
        """Its parameters, with other programs of the same types."""
        return {**self.params, "cond_jaxpr": condition, "body_jaxpr": body}


class CondOp(Operation):
    """Its first operand is the index of a branch, which gets the others."""

    @property
    def branches(self) -> tuple[Program, ...]:
        return self.params["branches"]

    def run_with(
        self,
        bodies: Sequence[Staged],
        args: Sequence[Any],
        complete: Callable[[Staged, PyTree], PyTree] = lambda body, result: result,
    ) -> PyTree:
        """Runs it with other `bodies`. `complete` must give their results all the same types."""
        index, *operands = args

        # All branches must also take the same inputs, so each gets the constants of all. One that
        # they share is passed once, since it may be a ref.
        consts = list({id(x): x for body in bodies for x in body.consts}.values())
        numbers = {id(x): i for i, x in enumerate(consts)}

        def branch(body: Staged, consts: list[Any], operands: list[Any]) -> PyTree:
            own_consts = [consts[numbers[id(x)]] for x in body.consts]
            return complete(body, body(*operands, consts=own_consts))

        branches = []
        shapes = []
        for body in bodies:
            trace_branch = jax.make_jaxpr(functools.partial(branch, body), return_shape=True)
            program, shape = trace_branch(consts, operands)
            branches.append(program)
            shapes.append(shape)
        flat_args = jax.tree.leaves((consts, operands))
        outs = self._bind(index, *flat_args, branches=tuple(branches))
        return jax.tree.unflatten(jax.tree.structure(shapes[0]), outs)


class ShardMapOp(Operation):
    @property
    def body(self) -> Program:
        return self.params["jaxpr"]

    @property
    def axes(self) -> tuple[Any, ...]:
        """The names of the axes that it maps, in the order of its mesh."""
        mapped = self.params["newly_manual_axes"]
        return tuple(name for name in self.params["mesh"].axis_names if name in mapped)

    @property
    def in_specs(self) -> tuple[Any, ...]:
        return self.params["in_specs"]

    @property
    def size(self) -> int:
        """How many shards its body runs on."""
        return math.prod(self.params["mesh"].shape[axis] for axis in self.axes)

    def like(self, body: Run, first_in: Any, last_out: Any) -> Run:
        """The same map of a `body` that has one more argument and result, with those specs."""
        return jax.shard_map(
            body,
            mesh=self.params["mesh"],
            in_specs=(first_in, *self.in_specs),
            out_specs=(tuple(self.params["out_specs"]), last_out),
            axis_names=set(self.axes),
            check_vma=self.params["check_vma"],
        )


_BY_NAME: dict[str, type[Operation]] = {
    "jit": JitOp,
    "closed_call": CallOp,
    "eval_jaxpr": CallOp,
    "remat2": RematOp,
    "custom_jvp_call": CustomDerivativeOp,
    "custom_vjp_call": CustomDerivativeOp,
    "scan": ScanOp,
    "while": WhileOp,
    "cond": CondOp,
    "shard_map": ShardMapOp,
}


def of(eqn: core.JaxprEqn) -> Operation | None:
    """The operation of `eqn`, or None if it runs no program, or runs one in a way not known."""
    cls = _BY_NAME.get(eqn.primitive.name)
    return cls(eqn.primitive, eqn.params) if cls else None


def solver_of(eqn: core.JaxprEqn) -> Program | None:
    """What a `custom_linear_solve` runs. It has no `Operation`, since no rewrite can enter it."""
    return eqn.params["jaxprs"].solve if eqn.primitive.name == "custom_linear_solve" else None


def is_loop(eqn: core.JaxprEqn) -> bool:
    return isinstance(of(eqn), ScanOp | WhileOp)


def shows_effects(eqn: core.JaxprEqn) -> bool:
    """For an equation with an effect inside it, whether a rewrite can find that and reach it."""
    return of(eqn) is not None and bool(eqn.effects)


def name_of(primitive: core.Primitive, params: Kwargs) -> str:
    """Newer JAX has one primitive for many operations, and tells them apart by a parameter."""
    if "_prim" in params:
        return type(params["_prim"]).__name__
    return primitive.name


@functools.cache
def unspecified_sharding() -> object:
    """What a jit equation has in place of a sharding that the user did not give."""
    (eqn,) = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns
    return eqn.params["in_shardings"][0]


def _cut(items: Sequence[T], first: int, second: int) -> tuple[list[T], list[T], list[T]]:
    return list(items[:first]), list(items[first:second]), list(items[second:])
