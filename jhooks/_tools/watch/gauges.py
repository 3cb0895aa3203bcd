"""What a watch takes from the arrays at a site: pooled statistics, or what `reduce` makes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._core import Match
from jhooks._core.gradients import refs
from jhooks._core.host import run_reduce
from jhooks._jax import HookError, compat, trees
from jhooks._jax.programs.loop_roles import LoopOver
from jhooks._jax.types import Program, PyTree
from jhooks._tools.capture.results import display
from jhooks._tools.capture.results.captured import MAX_SCALARS
from jhooks._tools.capture.traced_calls import Note
from jhooks._tools.reducers.api import Histogram, stats, within
from jhooks._tools.steps.gauges import Gauge, Origin


def is_histogram(x: object) -> bool:
    return isinstance(x, Histogram)


@dataclasses.dataclass(eq=False)
class WatchGauge(Gauge):
    """This base class takes nothing. It stands for an output, by which calls are named and ordered.

    Attributes:
        note: As in a capture, to which a parameter is the output of its read.
        kind: The user's word for the value.
        types: Those of the value's arrays, with None for each random key.
        use: For a parameter, it is the same for all reads in one run of one model.
    """

    origin: Origin
    note: Note
    kind: str
    types: Sequence[Any]
    use: Hashable

    def __post_init__(self) -> None:
        self.is_gradient = self.note.kind == "grad_output"
        self.is_constant = self.kind == "param"

    def results(self, entry: PyTree) -> list[PyTree]:
        """What `reduce` would give for each array that is no key."""
        return entry

    def labelled(self, entry: PyTree) -> dict[str, Any]:
        """The numbers and histograms in an entry, by their dotted paths in the reduced value."""
        results = iter(self.results(entry))
        value = self.note.skeleton.blank().fill(x and next(results) for x in self.types)
        leaves = jax.tree.leaves_with_path(value, is_histogram)
        return {trees.dotted(keys): x for keys, x in leaves}


class _Pool(NamedTuple):
    """The statistics of `count` numbers."""

    count: Any
    statistics: dict[str, Any]


class StatsGauge(WatchGauge):
    """`stats`, as if the values of all microbatches, times, examples and devices were one array."""

    @property
    def has_entry(self) -> bool:
        return any(self.types)

    def entry_types(self, loop_count: int) -> PyTree:
        return [_pool_types(x.dtype) for x in self.types if x]

    def keeps(self, role: LoopOver) -> bool:
        return role is LoopOver.LAYERS

    def measure(self, arrays: Sequence[Any], step: Any, times: Sequence[Any]) -> PyTree:
        return [_Pool(jnp.float32(x.size), stats(x)) for x in arrays]

    def merge(self, old: PyTree, new: PyTree) -> PyTree:
        return list(map(_pooled, old, new))

    def results(self, entry: PyTree) -> list[PyTree]:
        return [pool.statistics for pool in entry]


@functools.cache
def _pool_types(dtype: Any) -> _Pool:
    statistics = jax.eval_shape(stats, jax.ShapeDtypeStruct((), dtype))
    return _Pool(jax.ShapeDtypeStruct((), jnp.float32), statistics)


def _pooled(first: _Pool, second: _Pool) -> _Pool:
    count = first.count + second.count
    a = first.statistics
    b = second.statistics
    share_a = (first.count / count).astype(a["mean"].dtype)
    share_b = (second.count / count).astype(a["mean"].dtype)

    # The variance is that within each part, plus that between their means. Nothing is squared here,
    # since the squares of a vanishing gradient would underflow.
    inside = jnp.hypot(a["std"] * jnp.sqrt(share_a), b["std"] * jnp.sqrt(share_b))
    weight = jnp.sqrt(share_a * share_b)
    std = jnp.hypot(inside, a["mean"] * weight - b["mean"] * weight)
    nonfinite = a["nonfinite"] + b["nonfinite"]
    std = jnp.where(jnp.isnan(a["std"] + b["std"]), jnp.nan, std)  # `hypot(nan, inf)` is Inf.
    absmax = jnp.maximum(a["absmax"], b["absmax"])
    statistics = {
        "mean": within(a["mean"] * share_a + b["mean"] * share_b, absmax),
        "std": within(std, absmax),
        "absmax": absmax,
        "zeros": (a["zeros"] * first.count + b["zeros"] * second.count) / count,
        "nonfinite": jnp.where(nonfinite < 0, np.iinfo(np.int32).max, nonfinite),
    }
    return _Pool(count, statistics)


@dataclasses.dataclass(eq=False)
class ReduceGauge(WatchGauge):
    """The user's `reduce`. Its results cannot be pooled, so they keep every index."""

    reduce: Callable[[Any], PyTree]
    found: Match
    can_merge = False

    @functools.cached_property
    def traced(self) -> tuple[Program, PyTree]:
        """`reduce` on one example. It is traced at the site, where its errors belong."""

        def reduce_all(*arrays: Any) -> list[PyTree]:
            what = f"the {self.kind}"
            return [run_reduce(self.found, self._checked, trees.summed(x), what) for x in arrays]

        program, types = jax.make_jaxpr(reduce_all, return_shape=True)(*filter(None, self.types))
        if refs.any_in(compat.open_jaxpr(program)[1]):
            raise HookError(
                f"{self.found} has a `reduce` that uses a ref. Close over a plain array."
            )
        return program, types

    def _checked(self, x: jax.Array) -> PyTree:
        """The result of `reduce`, as arrays of at least 32 bits."""
        result = self.reduce(x)
        for leaf in jax.tree.leaves(result, is_histogram) or [result]:
            is_real = trees.is_number(leaf) and not jnp.iscomplexobj(leaf)
            if not (is_histogram(leaf) or (is_real and jnp.size(leaf) <= MAX_SCALARS)):
                got = display.array_type(leaf) if trees.is_array(leaf) else repr(leaf)
                raise HookError(
                    f"{self.found} got {got} from `reduce`, which cannot be logged. Return a few "
                    f"real numbers, as jhooks.stats does, at most {MAX_SCALARS} in an array, or a "
                    "jhooks.histogram."
                )
        return jax.tree.map(_widened, result)

    @property
    def has_entry(self) -> bool:
        return any(self.types)

    def entry_types(self, loop_count: int) -> PyTree:
        _, types = self.traced
        return types

    def keeps(self, role: LoopOver) -> bool:
        return not (self.is_constant and role is LoopOver.DATA)

    def measure(self, arrays: Sequence[Any], step: Any, times: Sequence[Any]) -> PyTree:
        program, types = self.traced
        return jax.tree.unflatten(jax.tree.structure(types), core.jaxpr_as_fun(program)(*arrays))


def _widened(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32 if trees.is_float(x) else jnp.int32)
