"""Linen's answers to what the rest of jhooks asks of a module library."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from flax import linen as nn, serialization

from jhooks._core import Selector, Target
from jhooks._core.modules.library_protocol import Library
from jhooks._core.modules.variable_tree import VariableTree
from jhooks._core.registration import targets
from jhooks._jax.types import Args, Kwargs, PyTree
from jhooks._linen import calls, compat, construction, listing, modules, parameters, scan_trial
from jhooks._linen.target import of_module, stands_for
from jhooks._linen.variables import tree_of

Module: TypeAlias = nn.Module


class Linen(Library):
    opaque_types = (nn.Module,)
    call_patches = (calls.patches, scan_trial.patches)
    trial_patches = (scan_trial.patches,)
    construction_patches = (construction.patches,)
    parameter_patches = (parameters.patches,)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, nn.Module)

    def has_method(self, cls: type, name: str) -> bool:
        return name != "setup" and compat.is_intercepted(getattr(cls, name, None))

    def refuse_as_template(self, cls: type, refuse: Callable[..., NoReturn]) -> None:
        serialization.register_serialization_state(cls, dict, refuse, override=True)

    def named_modules(self, model: Module, args: Args, kwargs: Kwargs) -> list[tuple[str, Module]]:
        return listing.named_modules(model, args, kwargs)

    def variables(self, model: Module, variables: PyTree, with_modules: bool) -> VariableTree:
        return tree_of(model, variables, with_modules)

    def declared_class(self, cls: type) -> type:
        return modules.unlifted(cls)

    def is_bridge(self, cls: type) -> bool:
        return modules.is_bridge(cls)

    def target(self, module: Module, at: Selector, method: str | None) -> Target:
        return of_module(module)

    def is_target(self, module: Module, target: Target) -> bool:
        return stands_for(target, module)

    def parameter_target(self, target: Module | type, at: Selector) -> Target:
        if isinstance(target, type):
            found = targets.of_class(modules.unlifted(target))
        else:
            found = of_module(target)
        patches = (*found.patches, *self.parameter_patches)
        return dataclasses.replace(
            found, patches=patches, on_status_change=parameters.on_status_change
        )

    def is_variable(self, x: object) -> bool:
        return isinstance(x, nn.meta.AxisMetadata)

    def unwrap(self, variable: Any) -> PyTree:
        # Not `unbox()`, which would also apply a sharding constraint.
        return getattr(variable, "value", variable)


LIBRARY = Linen()
