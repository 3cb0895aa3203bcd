"""How a tool traces and compiles a function that the user did not write for `jax.jit`.

Such a function reads variables that change between calls, and no cache could know which. So a tool
traces at every call, and is never stale. The arrays that the trace closes over become arguments.
A later trace with other arrays then gives the same program, which is not compiled again.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jhooks._hooks.reuse import executables
from jhooks._jax import compat
from jhooks._jax.programs import jaxprs, operations, rewrite
from jhooks._jax.types import Program, PyTree, Run


class _ConstantHoister(rewrite.Visitor):
    """Has each nested program traced again, which passes its constants in from outside.

    An inner `jit` keeps the arrays that it closes over, and they would be compiled in.
    """

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if not rewrite.can_enter(eqn):
            return False
        operation = operations.of(eqn)
        has_constants = isinstance(operation, operations.JitOp) and bool(operation.body.consts)
        return has_constants or any(map(self.wants, jaxprs.inside(eqn.params)))


def _with_constants_on_top(program: Program) -> Program:
    hoister = _ConstantHoister()
    if not any(map(hoister.wants, program.eqns)):
        return program
    return rewrite.rewritten(program, hoister)


def _have_conflicting_devices(values: Sequence[Any]) -> bool:
    """Whether arrays among `values` are committed to different devices, or not to the mesh's."""
    arrays = [x for x in values if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)]
    placements = {frozenset(x.devices()) for x in arrays if x.committed}
    # Where a tracer will be placed is not known yet.
    has_tracers = any(isinstance(x, jax.core.Tracer) for x in values)
    mesh_size = jax.sharding.get_abstract_mesh().size
    is_off_mesh = any(mesh_size not in (0, len(devices)) for devices in placements)
    return len(placements) > 1 or is_off_mesh or (has_tracers and bool(placements))


class Prepared(NamedTuple):
    """A function that is ready to run."""

    run: Run
    has_effects: bool


class Compiler:
    """Compiles the programs of one tool, and keeps their executables while the tool lives."""

    def __init__(self) -> None:
        self._executables = executables.Store()

    @jax.disable_jit(False)  # Else scans would be unrolled, and their layers would be one site.
    def prepare(self, fn: Run, *example: PyTree) -> Prepared:
        """Traces `fn` now. Returns it compiled, for any arguments that are like the `example`."""
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)
        jaxpr, constants = compat.without_consts(_with_constants_on_top(program))
        compiled_in: Sequence[Any] = ()
        if _have_conflicting_devices([*constants, *jax.tree.leaves(example)]):
            # `jit` moves a constant to the devices of the computation, but refuses an argument.
            compiled_in, constants = constants, ()

        @jax.jit
        def jhooks_tool(*arrays: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, (), *compiled_in, *arrays)

        @jax.disable_jit(False)
        def run(*args: PyTree) -> PyTree:
            call = functools.partial(jhooks_tool, *constants, *jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(shapes), self._executables.during(call))

        return Prepared(run, has_effects=bool(program.effects))
