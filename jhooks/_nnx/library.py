"""NNX's answers to what the rest of jhooks asks of a module library."""

import dataclasses
import traceback
from collections.abc import Sequence
from typing import Any, TypeAlias

from flax import nnx

from jhooks._core import Selector, Target
from jhooks._core.modules.library_protocol import Library
from jhooks._core.modules.mutable_objects import MutableObjects
from jhooks._core.modules.variable_tree import VariableTree
from jhooks._core.registration import targets
from jhooks._jax import HookError
from jhooks._jax.effects import passing
from jhooks._jax.types import Args, Kwargs, PyTree, Run
from jhooks._nnx import calls, classes, construction, copying, graph, marks
from jhooks._nnx.mutation import NnxObjects
from jhooks._nnx.reads import parameter_places, parameters
from jhooks._nnx.target import of_object, selected_modules
from jhooks._nnx.variables import tree_of

Module: TypeAlias = nnx.Module

# It runs the model, and some of its layers again, to learn their shapes.
passing.inspectors.append(nnx.tabulate.__code__)


class Nnx(Library):
    opaque_types = (nnx.Pytree, nnx.Variable)
    call_patches = (calls.patches, copying.patches)
    construction_patches = (construction.patches,)
    parameter_patches = (parameters.patches,)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, nnx.Module)

    def has_method(self, cls: type, name: str) -> bool:
        return classes.has_method(cls, name)

    def named_modules(self, model: Module, args: Args, kwargs: Kwargs) -> list[tuple[str, Module]]:
        return graph.named_modules(model)

    def variables(self, model: Module, variables: PyTree, with_modules: bool) -> VariableTree:
        if variables is not None:
            raise HookError("An NNX model holds its own variables. Leave out `variables`.")
        return VariableTree(tree_of(model))

    def is_bridge(self, cls: type) -> bool:
        return classes.is_bridge(cls)

    def with_hooks(self, fn: Run, args: Args) -> Run:
        return classes.with_wrapper(fn, args)

    def target(self, module: Module, at: Selector, method: str | None) -> Target:
        return of_object(module, at, selected_modules(module, at, method))

    def parameter_target(self, target: Module | type, at: Selector) -> Target:
        if isinstance(target, type):
            found = targets.of_class(target)
        else:
            found = of_object(target, at, parameter_places.owners(target, at))
        return dataclasses.replace(found, patches=(*found.patches, *self.parameter_patches))

    def is_caused_by_pins(self, error: Exception) -> bool:
        # The user's code may have raised an error of its own from JAX's.
        with_causes = "".join(traceback.format_exception(error))
        return marks.FIX_FOR_PINS in with_causes

    def is_variable(self, x: object) -> bool:
        return isinstance(x, nnx.Variable)

    def unwrap(self, variable: Any) -> PyTree:
        return variable.get_raw_value()

    def mutable_objects(self, candidates: Sequence[object]) -> MutableObjects | None:
        objects = NnxObjects(candidates)
        return objects if objects.roots else None


LIBRARY = Nnx()
