"""The private names of JAX that state needs."""

from collections.abc import Sequence
from typing import Any

from jhooks._jax.compat import use_mesh
from jhooks._jax.features import Feature

# JAX has no public step between the last transform of a program and its lowering, and no way to
# give an executable arguments that its caller does not know of, other than refs.
STATE = Feature("hooks with state")
discharge_refs = STATE.needs("jax._src.interpreters.pxla:_discharge_refs_jaxpr")
mutation_data = STATE.needs("jax._src.interpreters.pxla:MutationData")
build_call = STATE.needs("jax._src.interpreters.pxla:UnloadedMeshExecutable.build_unsafe_call")
STATE.needs(use_mesh.path)  # An initial state is made outside any mesh.


def refs_of(execute: Any) -> Sequence[Any]:
    """What the call of an executable passes to it as refs, after the caller's arguments."""
    return getattr(getattr(execute, "mut", None), "in_mut", ())


def run_with_refs(execute: Any, refs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Calls an executable with others in place of its `refs_of`."""
    mutation = execute.mut
    try:
        execute.mut = mutation._replace(in_mut=refs)
        return execute(*args)
    finally:
        execute.mut = mutation
