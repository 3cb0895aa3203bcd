"""Cuts a jaxpr into parts that can be evaluated on their own."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.programs.interpreter import bind, interpret


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """Some equations of a jaxpr, as a function. JAX does not look into one among its parameters."""

    invars: Sequence[core.Var]
    eqns: Sequence[core.JaxprEqn]
    outvars: Sequence[Any]
    constvars: Sequence[core.Var] = ()

    @classmethod
    def of(
        cls, eqns: Sequence[core.JaxprEqn], outvars: Sequence[Any], first: Sequence[core.Var] = ()
    ) -> "Slice":
        """Its inputs are those in `first`, and then whatever else it reads but does not compute."""
        computed = {var for eqn in eqns for var in eqn.outvars}
        read = variables([*(var for eqn in eqns for var in eqn.invars), *outvars])
        inputs = dict.fromkeys([*first, *(var for var in read if var not in computed)])
        return cls(list(inputs), eqns, outvars)

    def __call__(self, *args: Any) -> list[Any]:
        return interpret(self, lambda eqn, operands: bind(eqn, *operands), *args)

    def on(self, values: Mapping[core.Var, Any]) -> list[Any]:
        """Evaluates the slice, with its inputs looked up in `values`."""
        return self(*(values[var] for var in self.invars))


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """Those of the `atoms` that are not literals."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def has_effect(eqn: core.JaxprEqn) -> bool:
    """JAX counts the use of a mesh axis, as by `pmax`, as an effect too. This does not."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    return any(compat.axis_of(effect) not in manual_axes for effect in eqn.effects)


def needed_for(
    eqns: Sequence[core.JaxprEqn], outvars: Iterable[Any], with_effects: bool = False
) -> list[core.JaxprEqn]:
    """The equations that `outvars` depend on. `with_effects` also keeps each that has an effect."""
    wanted = set(variables(outvars))
    kept = []
    for eqn in reversed(eqns):
        if (with_effects and has_effect(eqn)) or not wanted.isdisjoint(eqn.outvars):
            kept.append(eqn)
            wanted.update(variables(eqn.invars))
    return kept[::-1]


def following(eqns: Sequence[core.JaxprEqn], invars: Iterable[core.Var]) -> list[core.JaxprEqn]:
    """The equations that depend on `invars`. An effect depends on every effect before it."""
    reached = set(invars)
    has_reached_effect = False
    found = []
    for eqn in eqns:
        follows_effect = has_reached_effect and has_effect(eqn)
        if follows_effect or not reached.isdisjoint(variables(eqn.invars)):
            found.append(eqn)
            reached.update(eqn.outvars)
            has_reached_effect = has_reached_effect or has_effect(eqn)
    return found
