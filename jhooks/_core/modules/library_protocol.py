"""All that the rest of jhooks knows about a module library, such as Linen or NNX."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

from jhooks._core.registration.hook import Target
from jhooks._core.selectors.selector import Selector
from jhooks._jax import HookError, Patches
from jhooks._jax.types import Args, Kwargs, PyTree, Run

if TYPE_CHECKING:
    from jhooks._core.modules.mutable_objects import MutableObjects
    from jhooks._core.modules.variable_tree import VariableTree

Module: TypeAlias = Any  # An instance of a class that the library owns.


class Library(Protocol):
    """One kind of module. A subclass inherits defaults for all that a simple library lacks.

    Attributes:
        opaque_types: Those whose identity matters, so that jhooks never takes them apart.
        call_patches: While these are held, the library passes each call of a module to `call`.
        construction_patches: While these are held, it reports each member that a module gets.
        parameter_patches: While these are held too, it reports each read of a parameter.
        trial_patches: While these are held, the traces that it makes only in trial leave no mark.
    """

    opaque_types: tuple[type, ...]
    call_patches: tuple[Patches, ...]
    construction_patches: tuple[Patches, ...] = ()
    parameter_patches: tuple[Patches, ...] = ()
    trial_patches: tuple[Patches, ...] = ()

    def owns(self, cls: type) -> bool:
        """Whether `cls` is one of the library's module classes."""

    def has_method(self, cls: type, name: str) -> bool:
        """Whether calls of that method can be hooked."""

    def named_modules(self, model: Module, args: Args, kwargs: Kwargs) -> list[tuple[str, Module]]:
        """Each module with its path. The arguments are examples, for a model that has to run."""

    def variables(self, model: Module, variables: PyTree, with_modules: bool) -> "VariableTree":
        """The model's arrays. `variables` has them if the library keeps them outside the model.

        Without `with_modules` no hook is listening, so a node need not know its module.
        """

    def declared_class(self, cls: type) -> type:
        """The class that the user wrote, if a transform has derived `cls` from that."""
        return cls

    def is_bridge(self, cls: type) -> bool:
        """Whether a module of that class wraps a model of another library; see bridges.py."""
        return False

    def refuse_as_template(self, cls: type, refuse: Callable[..., NoReturn]) -> None:
        """Has the library call `refuse` in place of restoring into a dict of the class `cls`."""
        return

    def with_hooks(self, fn: Run, args: Args) -> Run:
        """`fn`, or if that is a method which was looked up before the patches, its patched form."""
        return fn

    def target(self, module: Module, at: Selector, method: str | None) -> Target:
        """What a hook on `module` is registered on. A hook on a state dict has no `method`."""
        return Target(
            label=type(module).__name__,
            why_unmatched="That object was not called.",
            accepts=lambda subject: subject is module,
            patches=self.call_patches,
            starts_keys=True,
            given=lambda: module,
        )

    def is_target(self, module: Module, target: Target) -> bool:
        """Whether a hook that has this `target` was registered on `module`."""
        return target.given() is module

    def parameter_target(self, target: Module | type, at: Selector) -> Target:
        """What a parametrization of a module, or of a class, is registered on."""
        raise HookError("The parameters of this kind of module cannot be hooked.")

    def is_caused_by_pins(self, error: Exception) -> bool:
        """Whether JAX has refused a module whose structure a hook on that object has changed."""
        return False

    def is_variable(self, x: object) -> bool:
        """Whether `x` wraps the value of a parameter or other variable."""
        return False

    def unwrap(self, variable: Any) -> PyTree:
        """The value in something that `is_variable`."""
        return variable

    def mutable_objects(self, candidates: Sequence[object]) -> "MutableObjects | None":
        """Those of the `candidates` that a function can change in place, if there are any."""
        return None
