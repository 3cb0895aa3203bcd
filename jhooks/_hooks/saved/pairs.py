"""Runs the user's `pack` and `unpack`, and checks what they return."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jhooks._core import Kind, Match, run_plainly
from jhooks._core.gradients import refs
from jhooks._hooks.saved import gates, views
from jhooks._jax import HookError, closures, traces, trees
from jhooks._jax.effects import loops, ref_writes
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Run

_PACK = Kind("pack hook")
_UNPACK = Kind("unpack hook")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedArray:
    """What `pack` has returned, and the type of what it was given."""

    arrays: list[Any]
    skeleton: trees.Skeleton = trees.static()
    aval: Any = trees.static()


def is_packable(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)


class Pair:
    """The two functions of one registration, at one site.

    Attributes:
        closed_over: The tracers that they use. JAX runs a derivative's rule apart from the trace
            that has those, so they must be among the arguments of that rule.
    """

    def __init__(self, match: Match) -> None:
        pack, unpack = match.hook.fn()
        self.who = str(match)
        self._pack = _with_function(match, _PACK, pack)
        self._unpack = _with_function(match, _UNPACK, unpack)
        self.closed_over = list(filter(trees.is_array, closures.live_tracers((pack, unpack))))
        self._stand_ins: dict[int, Any] = {}
        if refs.any_in(closures.reachable((pack, unpack))):  # As for a backward hook.
            refs.intercept()

    def given(self, values: Sequence[Any]) -> "Pair":
        """The pair, with these `values` for what it has `closed_over`."""
        pair = copy.copy(self)
        pair._stand_ins = dict(zip(map(id, self.closed_over), values, strict=True))
        return pair

    def pack(self, x: Any) -> PackedArray:
        packed = self._packed(self._checking_derivative(x))
        # Without the barrier XLA would undo a cast, or put it off until the backward pass.
        return dataclasses.replace(packed, arrays=jax.lax.optimization_barrier(packed.arrays))

    def _packed(self, x: Any) -> PackedArray:
        has_written_ref = ref_writes.detector()
        arrays, skeleton = trees.split(self._run(self._pack, x))
        if has_written_ref():
            raise HookError(
                f"{self._pack} writes a ref, and JAX would move that write out of any scan around "
                "it. Write the ref in `unpack`, or use a forward hook with `state=`."
            )
        if problem := closures.blind_spot(skeleton.rest, "its result"):
            raise HookError(f"{self._pack} {problem}")
        return PackedArray(arrays, skeleton, jax.typeof(x))

    def unpack(self, packed: PackedArray) -> jax.Array:
        x = self._run(self._unpack, packed.skeleton.fill(packed.arrays))
        wanted = packed.aval
        if not trees.is_array(x):
            problem = type(x).__name__
            fix = "Return the array."
        elif x.shape != wanted.shape:
            problem = f"the shape {x.shape}"
            fix = "Have `pack` return x.shape too, and reshape to that."
        elif x.dtype != wanted.dtype:
            problem = f"the dtype {x.dtype}"
            fix = "Have `pack` return x.dtype too, and cast to that."
        elif jax.typeof(x).memory_space != wanted.memory_space:
            problem = f"an array in {jax.typeof(x).memory_space.name.lower()} memory"
            fix = "Bring it back with jax.device_put."
        else:
            return x
        raise HookError(
            f"{self._unpack} returned {problem}, where `pack` was given "
            f"{wanted.dtype}{list(wanted.shape)}. {fix}"
        )

    def _checking_derivative(self, x: Any) -> Any:
        """`x`, with a check that runs if a second derivative is taken.

        That reaches `x` through the pair, where rounding to an integer would make it zero.
        """
        aval = jax.typeof(x)

        def check(tangent: Any) -> Any:
            if not views.is_differentiable_view(lambda x: self.unpack(self._packed(x)), aval):
                raise HookError(
                    f"{self.who} does more than cast, reshape or move an array, so a second "
                    "derivative through it would be wrong. Disable it for that derivative."
                )
            return tangent

        return gates.gate(x, check)

    def _run(self, match: Match, value: Any) -> Any:
        new_equations = traces.equations_from_here()
        if self._stand_ins:
            result = _with_stand_ins(match, value, self._stand_ins)
        else:
            result = run_plainly(match, value)
        # The loops around a call were given their indices before it was differentiated.
        if loops.is_asked_in(new_equations()):
            raise HookError(
                f"{match} cannot be told the iteration of a loop, which scan_index(), loop_index() "
                "and site_key() need. For random numbers, close over a key."
            )
        return result


def _with_stand_ins(match: Match, value: Any, stand_ins: dict[int, Any]) -> Any:
    """Runs the hook with other arrays for the tracers that have those ids."""
    arrays, skeleton = trees.split(value)
    skeletons = []

    def on_arrays(*arrays: Any) -> list[Any]:
        results, rest = trees.split(run_plainly(match, skeleton.fill(arrays)))
        skeletons.append(rest)
        return results

    staged = Staged(on_arrays, *arrays)
    consts = [stand_ins.get(id(x), x) for x in staged.consts]
    return skeletons[0].fill(staged(*arrays, consts=consts))


def _with_function(match: Match, kind: Kind, fn: Run) -> Match:
    return match._replace(hook=dataclasses.replace(match.hook, kind=kind, fn=fn))
