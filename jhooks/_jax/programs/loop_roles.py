"""Says what a loop is over, by what it does to the parameters of a module in its body.

It goes by lineages. So it does not matter how a counter is spelt, or through how many calls and
inner loops the parameters are passed.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jhooks._jax import compat
from jhooks._jax.programs import jaxprs
from jhooks._jax.programs.lineage import Flow, Lineage, ParametersOf, bits, of_inputs, union
from jhooks._jax.programs.operations import ScanOp, WhileOp


class LoopOver(enum.Enum):
    LAYERS = enum.auto()  # It slices the parameters.
    STEPS = enum.auto()  # It updates them.
    DATA = enum.auto()  # It leaves them, as one over microbatches, time or tokens does.


def roles(loop: ScanOp | WhileOp, parameters_of: ParametersOf) -> dict[jaxprs.Path, LoopOver]:
    """What `loop` is over, for each equation in its body that stands for a module."""
    body, _ = compat.open_jaxpr(loop.body)
    numbers = list(range(len(body.invars)))
    if isinstance(loop, ScanOp):
        _, carried, scanned = loop.split(numbers)
    else:
        carried = numbers[len(numbers) - len(body.outvars) :]
        scanned = []
    gradient = 1 << len(numbers)
    flow = Flow(parameters_of, gradient)
    outputs = flow.through_program(body, of_inputs(len(numbers)))

    # NNX carries a whole module, though its parameters never change.
    updates = {i: new for i, new in zip(carried, outputs, strict=False) if new.same != i}
    updates |= {i: new for i, new in flow.written.items() if i not in scanned}
    types: dict[int, Any] = {i: body.invars[i].aval for i in updates}
    weights = union(x.values for parameters in flow.found.values() for x in parameters)
    counters = _counters(updates, types, weights & ~bits(updates))
    # A number that is carried may also be a parameter, unless it is a single integer.
    integers = [i for i in counters if _is_integer(types[i]) and not types[i].shape]
    updated = bits(updates.keys() - integers)
    follows_data = bits(updates.keys() - counters)

    def is_slice(x: Lineage, slices: int, updated: int) -> bool:
        is_chosen = x.values & slices or x.indices & (slices | bits(counters))
        return bool(is_chosen) and not (x.values & updated or x.indices & follows_data)

    # The next layer's parameters may be fetched ahead, and carried.
    fetched = bits(i for i, new in updates.items() if is_slice(new, bits(scanned), updated))

    # Where there is a gradient, what is derived from other values without it is not trained. That
    # is so in a spectral norm or a weight norm.
    trained = updated
    if flow.has_gradient:
        from_itself = bits(i for i, new in updates.items() if new.inputs == 1 << i)
        trained &= _reached_by(gradient, updates) | from_itself
    scalars = bits(i for i in updates if not types[i].shape)

    def is_trained(x: Lineage) -> bool:
        """A scalar that only scales some fixed values is a step size, as in a line search."""
        has_fixed_values = x.values & ~bits(updates)
        return bool(x.values & trained & (~scalars if has_fixed_values else trained))

    def role(parameters: Sequence[Lineage]) -> LoopOver:
        if any(is_slice(x, bits(scanned) | fetched, updated & ~fetched) for x in parameters):
            return LoopOver.LAYERS
        return LoopOver.STEPS if any(map(is_trained, parameters)) else LoopOver.DATA

    return {path: role(parameters) for path, parameters in flow.found.items()}


def _reached_by(sources: int, updates: dict[int, Lineage]) -> int:
    """The `sources`, and the inputs that come from those in this iteration or a later one."""
    while True:
        reached = sources | bits(i for i, new in updates.items() if new.inputs & sources)
        if reached == sources:
            return reached
        sources = reached


def _is_integer(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.integer)


def _counters(updates: dict[int, Lineage], types: dict[int, Any], weights: int) -> set[int]:
    """The scalars and integers in the carry that depend neither on its rest nor on `weights`."""
    counters = {i for i, aval in types.items() if _is_integer(aval) or not aval.shape}
    while True:
        others = weights | bits(updates.keys() - counters)
        independent = {i for i in counters if not _sources_of_count(i, updates[i]) & others}
        if independent == counters:
            return counters
        counters = independent


def _sources_of_count(number: int, new: Lineage) -> int:
    """A value that is made from its old one goes on counting, whichever branch of a `cond` runs."""
    return new.values if new.values & (1 << number) else new.inputs
