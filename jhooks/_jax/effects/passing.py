"""Gives a compiled program arguments and results that its caller does not know of.

Just before JAX lowers a program, it turns the refs that the program closes over into arguments and
results. A feature may rewrite the program at the same step, when every transform is done and its
devices are known. What it adds belongs to a *passenger*, which supplies those arguments at each
call, and takes those results.
"""

import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import jax
from jax.extend import core

from jhooks._jax import compat, frames, traces
from jhooks._jax.effects.effect_types import host_effect
from jhooks._jax.effects.emit import emit_p
from jhooks._jax.errors import HookError
from jhooks._jax.patches import LastingPatches, Patches
from jhooks._jax.programs import jaxprs, operations
from jhooks._jax.types import Program, Run

Launch: TypeAlias = Callable[[list[Any]], list[Any]]


class Passenger(Protocol):
    """Owns some last arguments and results of one program.

    Attributes:
        who: Names it in messages.
        argument_specs: How each of its arguments is sharded. It has at least one.
        result_count: How many results it has. They are replicated.
    """

    who: str
    argument_specs: Sequence[jax.sharding.PartitionSpec]
    result_count: int

    def ride(self, launch: Launch) -> None:
        """Calls `launch` once, with its arguments. That runs the program, and gives its results."""


# Takes a program, and the mesh of its devices if that is known. It gives a program with further
# arguments and results, and their passengers in order.
Rewriter: TypeAlias = Callable[[Program, jax.sharding.Mesh | None], tuple[Program, list[Passenger]]]

rewriters: dict[core.Effect, Rewriter] = {}  # Each is for the programs that have its effect.
inspectors: list[types.CodeType] = []  # The code of the functions that run a model to look at it.


def is_inspecting() -> bool:
    """Whether a passenger should forget this call, as it should the one that a table makes."""
    return frames.is_running(inspectors)


def rewritten(
    program: Program, mesh: jax.sharding.Mesh | None, effects: Sequence[core.Effect]
) -> tuple[Program, list[Passenger]]:
    """`program` with passengers in place of those `effects`."""
    passengers: list[Passenger] = []
    for effect in effects:
        if effect in program.effects:
            with jax.disable_jit(False):
                program, added = rewriters[effect](program, mesh)
            passengers += added
    return program, passengers


def carry(passengers: Sequence[Passenger], run: Launch) -> list[Any]:
    """Calls `run` with the arguments of `passengers`, and returns the results that are left."""
    if not passengers:
        return run([])
    first, *others = passengers
    results: list[Any] = []

    def launch(own: list[Any]) -> list[Any]:
        outs = carry(others, lambda later: run([*own, *later]))
        start = len(outs) - first.result_count
        results.extend(outs[:start])
        return outs[start:]

    first.ride(launch)
    return results


def _meshes_in(values: Sequence[Any]) -> Iterator[jax.sharding.Mesh]:
    for value in values:
        mesh = value.mesh if isinstance(value, jax.NamedSharding) else value
        if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty:
            yield mesh
        elif isinstance(value, tuple):
            yield from _meshes_in(value)


def _mesh_of(program: Program, shardings: Sequence[Any]) -> jax.sharding.Mesh | None:
    """A mesh that the arguments, the context or the body names. Each has all the devices."""
    with traces.evaluating():
        context = jax.sharding.get_mesh()
    if found := next(_meshes_in([*shardings, context]), None):
        return found
    parameters = [x for eqn, _ in jaxprs.walk(program.eqns) for x in eqn.params.values()]
    return next(_meshes_in(parameters), None)


@jax.debug_key_reuse(False)  # The program has been checked, and that check cannot follow a ref.
def _discharge_with_passengers(
    discharge_refs: Run,
    program: Program,
    in_shardings: Sequence[Any],
    in_layouts: Sequence[Any],
    donated: Sequence[bool],
    out_shardings: Sequence[Any],
    out_layouts: Sequence[Any],
) -> Any:
    mesh = _mesh_of(program, [*in_shardings, *out_shardings])
    program, passengers = rewritten(program, mesh, list(rewriters))
    if passengers and frames.is_called_through(jax.export.export.__module__):
        raise HookError(
            f"{passengers[0].who} cannot be part of an exported function, which has no place for "
            "what that keeps between steps. Disable it while you export."
        )

    def sharding(spec: jax.sharding.PartitionSpec) -> Any:
        return jax.NamedSharding(mesh, spec) if mesh else operations.unspecified_sharding()

    arguments = [sharding(spec) for x in passengers for spec in x.argument_specs]
    results = [sharding(jax.P())] * sum(x.result_count for x in passengers)
    program, aliases, mutation, *rest = discharge_refs(
        program,
        (*in_shardings, *arguments),
        (*in_layouts, *[None] * len(arguments)),
        (*donated, *[False] * len(arguments)),
        (*out_shardings, *results),
        (*out_layouts, *[None] * len(results)),
    )
    if passengers:
        # JAX keeps a list of the refs that it will pass to the executable, and we add to that.
        refs, written = mutation or ([], [None] * len(program.out_avals))
        mutation = compat.mutation_data.get()([_Aboard(passengers), *refs], written)
    return program, aliases, mutation, *rest


def _refuse_offloading(program: Program, *lists: Sequence[Any]) -> None:
    """JAX miscounts the results of a program that has both an ordered effect and host memory."""
    eqns = [eqn for eqn, _ in jaxprs.walk(program.eqns)]
    spaces = {getattr(var.aval, "memory_space", None) for eqn in eqns for var in eqn.outvars}
    kinds = {getattr(x, "memory_kind", None) for entries in lists for x in entries}
    if jax.memory.Space.Host in spaces or "pinned_host" in kinds:
        sinks = (
            eqn.params["sink"]
            for eqn in eqns
            if host_effect in eqn.effects and eqn.primitive is emit_p
        )
        raise HookError(
            f"{next(sinks).who} calls the host, which JAX cannot lower in a step that offloads to "
            "host memory. Use jhooks.watch, `state=` or jhooks.capture, which need no callback."
        )


class _Aboard:
    """The passengers of a program, as the first entry in JAX's list of its refs."""

    def __init__(self, passengers: Sequence[Passenger]) -> None:
        self.passengers = passengers
        self.argument_count = sum(len(x.argument_specs) for x in passengers)
        self.result_count = sum(x.result_count for x in passengers)

    @classmethod
    def among(cls, refs: Sequence[Any]) -> "_Aboard | None":
        return refs[0] if refs and isinstance(refs[0], cls) else None


def _discharging(discharge_refs: Run) -> Run:
    def discharge(*args: Any, **kwargs: Any) -> Any:
        if any(host_effect in getattr(x, "effects", ()) for x in args):
            _refuse_offloading(*args)
        if any(effect in getattr(x, "effects", ()) for x in args for effect in rewriters):
            return _discharge_with_passengers(discharge_refs, *args, **kwargs)
        return discharge_refs(*args, **kwargs)

    return discharge


def _loading(load: Run) -> Run:
    def load_with_passengers(*args: Any, **kwargs: Any) -> Any:
        executable = load(*args, **kwargs)
        if aboard := _Aboard.among(compat.refs_of(executable)):
            around = functools.partial(carry, aboard.passengers)
            compat.hide_from_caller(executable, aboard.argument_count, aboard.result_count, around)
        return executable

    return load_with_passengers


def _listing_results(out_info: property) -> property:
    def own_results(lowered: Any) -> Any:
        if _Aboard.among(compat.refs_of_lowered(lowered)):
            tree = lowered.out_tree
            lowered = copy.copy(lowered)
            lowered.out_tree = types.SimpleNamespace(
                unflatten=lambda leaves: tree.unflatten(leaves[: tree.num_leaves])
            )
        return out_info.__get__(lowered)

    return property(own_results)


def _install(patches: Patches) -> None:
    compat.discharge_refs.patch(patches, _discharging)
    compat.load_executable.patch(patches, _loading)
    out_info = vars(jax.stages.Lowered)["out_info"]
    patches.set(jax.stages.Lowered, "out_info", _listing_results(out_info))


_patches = LastingPatches(_install)


def intercept() -> None:
    """Has the `rewriters` applied to every later program that is lowered."""
    compat.PASSING.require()
    _patches.install()
