"""The public function for parametrizations."""

from typing import TypeVar, overload

from jhooks._core import At, Hook, RemovableHandle, Selector
from jhooks._core.api.protocols import InitialState, StatefulValueHook, ValueHook
from jhooks._core.api.registering import add, with_runner
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION
from jhooks._jax.types import Run

S = TypeVar("S")


@overload
def register_parametrization(
    target: ModuleOrClass, hook: ValueHook, *, at: At = "**", state: None = None
) -> RemovableHandle: ...


@overload
def register_parametrization(
    target: ModuleOrClass, hook: StatefulValueHook[S], *, at: At = "**", state: InitialState
) -> RemovableHandle: ...


def register_parametrization(
    target: ModuleOrClass, hook: Run, *, at: At = "**", state: InitialState = None
) -> RemovableHandle:
    """Has the model compute with `hook(value)` in place of each selected parameter.

    The stored parameter never changes, and its gradient flows through the hook. Several hooks on
    one parameter compose in order. Each layer of a scanned stack is seen alone.

    Args:
        target: As for `register_forward_hook`.
        hook: Returns an array of the same shape, or None to keep the value.
        at: A path or glob of parameters (`"fc.kernel"`) or of modules above them (`"fc"`), a
            predicate `(path, value)`, or a list of these.
        state: As for `register_forward_hook`. Each parameter, and each scanned layer, has one.

    Example:
        >>> model = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> mask = jnp.array([[1.0], [0.0]])
        >>> with jhooks.register_parametrization(model, lambda w: mask * w, at="kernel"):
        ...     model(jnp.array([3.0, 4.0])).tolist()
        [3.0]
    """
    selector = Selector.parse("**" if at is None else at)
    where = targets.library_of(target).parameter_target(target, selector)
    return add(with_runner(Hook(PARAMETRIZATION, hook, where, selector), state=state), "parameter")
