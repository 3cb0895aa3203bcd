"""Checks what a function returns and writes, which may have gone bad outside any module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core.modules.mutable_objects import ArrayKey
from jhooks._jax import compat, trees
from jhooks._jax.programs import lineage
from jhooks._jax.types import Program, PyTree
from jhooks._tools.nonfinite.flags import is_bad


def _words(what: str, path: str) -> str:
    return f"{what}, at {path!r}" if path else what


def _bad_counts(x: jax.Array, inf: bool) -> jax.Array:
    """How many entries are NaN, and with `inf` how many are infinite."""
    x = trees.summed(x)
    return jnp.stack([jnp.isnan(x).sum(), jnp.isinf(x).sum() * int(inf)])


def of_result(
    result: PyTree, program: Program, outputs: Sequence[Any], inf: bool
) -> Iterator[tuple[str, Any]]:
    """Words for each array of `result`, and whether it has a NaN or Inf that is new.

    An optimizer's state may hold Inf by design. So an array passes if it is made from one of its
    size that had as many. `program` has closed over all the arrays of the function.
    """
    jaxpr, given = compat.without_consts(program)
    lineages = lineage.Flow().through_program(jaxpr, lineage.of_inputs(len(given)))
    sources = {id(x): own.values for x, own in zip(outputs, lineages, strict=True)}
    counts: dict[int, dict[int, jax.Array]] = {}  # By size, and then by number.
    for number, x in enumerate(given):
        if trees.is_float(x):
            of_size = counts.setdefault(x.size, {})
            of_size[number] = _bad_counts(x, inf)
    stacks = {key: jnp.stack(list(own.values())) for key, own in counts.items()}

    for keypath, x in jax.tree.leaves_with_path(result):
        if not trees.is_float(x):
            continue
        own = _bad_counts(x, inf)
        flag = own.any()
        if x.size in counts:
            its_sources = sources.get(id(x), -1)
            is_source = np.array([its_sources >> i & 1 for i in counts[x.size]], bool)
            flag &= ~(is_source & (own <= stacks[x.size]).all(axis=1)).any()
        yield _words("the result", trees.dotted(keypath)), flag


def of_writes(
    before: Mapping[ArrayKey, Any], after: Mapping[ArrayKey, Any], inf: bool
) -> Iterator[tuple[str, Any]]:
    """The same for the arrays in mutable objects. Each is judged against what it replaces."""
    for key, new in after.items():
        old = before.get(key)
        if new is old or not trees.is_float(new):
            continue
        if old is not None and trees.is_float(old) and old.shape == new.shape:
            was_bad = jnp.isnan(old) | (jnp.isinf(old) & ~jnp.isnan(new))
            new = jnp.where(was_bad, jnp.zeros_like(new), new)
        path, _, _ = key
        yield _words("what is written", path), is_bad(new, inf)
