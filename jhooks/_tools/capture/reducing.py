"""Applies a capture's `reduce`, and tells when that would no longer do what a cache has kept."""

import dataclasses
import weakref
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jhooks._core import Key, Match
from jhooks._core.host import run_reduce
from jhooks._core.sites import stack
from jhooks._jax import HookError, compat, traces, trees
from jhooks._jax.programs import jaxprs
from jhooks._jax.programs.staging import Staged
from jhooks._jax.types import Program, PyTree, Run


@dataclasses.dataclass(frozen=True)
class _Reduced:
    """The type of an array that is reduced, and its site if `reduce` asks for that."""

    aval: Any
    key: Key | None = None
    match: Match | None = dataclasses.field(default=None, compare=False)


class _Reduction(NamedTuple):
    """All that the program of one call of `reduce` computes with."""

    text: str
    structure: object  # That of the result.
    constants: list[Any]

    @classmethod
    def of(cls, program: Program, result: PyTree) -> "_Reduction":
        jaxpr, consts = compat.open_jaxpr(program)
        constants = list(consts)
        for eqn, _ in jaxprs.walk(jaxpr.eqns):
            constants += [x.val for x in eqn.invars if isinstance(x, core.Literal)]
            constants += jaxprs.constants(eqn.params)
        # A NumPy array may be changed in place later.
        constants = [x.copy() if isinstance(x, np.ndarray) else x for x in constants]
        return cls(str(jaxpr), jax.tree.structure(result), constants)

    def is_like(self, other: "_Reduction") -> bool:
        is_alike = self.text == other.text and self.structure == other.structure
        return is_alike and all(map(_is_equal, self.constants, other.constants))


def _is_equal(a: Any, b: Any) -> bool:
    is_on_host = not isinstance(a, jax.Array | jax.Ref) and not isinstance(b, jax.Array | jax.Ref)
    return a is b or (is_on_host and np.asarray(a).tobytes() == np.asarray(b).tobytes())


class JitCache:
    """The rewritten bodies of jits, by which a capture of a jitted function compiles only once.

    They have `reduce` traced into them, which may read a variable that has changed since. So each
    call traces `reduce` again, apart: once for each type of array, or for each site if it asks.
    """

    def __init__(self, reduce: Run | None) -> None:
        self._reduce = reduce
        self._bodies = weakref.WeakKeyDictionary[Program, Staged]()
        self._reductions: dict[_Reduced, _Reduction | None] = {}

    def bodies(self) -> MutableMapping[Program, Staged]:
        """The cache for one call of the capture."""
        # Under `debug_nans` the fillers are not NaN. In a transform, `reduce` may hold its tracers.
        if jax.debug_nans.value or (self._reduce and traces.current() is not None):
            return {}
        if not all(map(self._is_as_before, list(self._reductions))):
            self._bodies = weakref.WeakKeyDictionary()
            self._reductions = {}
        return self._bodies

    def note(self, found: Match, x: jax.Array) -> None:
        """Is called as `reduce` is traced into one of the bodies, at that site and for `x`."""
        aval = jax.typeof(x)
        if self._traced(_Reduced(aval)) is None:
            self._traced(_Reduced(aval, found.key, found))

    def _traced(self, use: _Reduced) -> _Reduction | None:
        if use not in self._reductions:
            self._reductions[use] = self._trace(use)
        return self._reductions[use]

    def _is_as_before(self, use: _Reduced) -> bool:
        before = self._reductions.get(use)
        now = self._trace(use)
        if before is None or now is None:
            return before is now and use.match is None
        return now.is_like(before)

    def _trace(self, use: _Reduced) -> _Reduction | None:
        """None if `reduce` cannot be traced apart, as when it needs a site and is given none."""

        def reduce(x: jax.Array) -> PyTree:  # A new function, which JAX has not cached.
            assert self._reduce
            entries = (stack.Running(use.match),) if use.match else ()
            return stack.resuming(entries, self._reduce, x)

        try:
            return _Reduction.of(*jax.make_jaxpr(reduce, return_shape=True)(use.aval))
        except Exception:  # Any real mistake is raised where `reduce` is applied.
            return None


def apply(reduce: Run, found: Match, kind: str, x: jax.Array) -> PyTree:
    result = run_reduce(found, reduce, x, f"the {kind}")
    for leaf in jax.tree.leaves(result):
        if not trees.is_number(leaf):
            raise HookError(f"{found} needs arrays from `reduce`, but got {leaf!r}.")
    return result
