"""Gets activations and gradients out of compiled code."""

import functools
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, ParamSpec, TypeVar

from jhooks._core import At
from jhooks._core.host import check_reduce
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration.targets import Method, checked_method
from jhooks._jax import HookError
from jhooks._tools.capture import site_list
from jhooks._tools.capture.events import FORWARD, GRADIENTS
from jhooks._tools.capture.recording import Recording
from jhooks._tools.capture.results.captured import Captured, gathered

P = ParamSpec("P")
R = TypeVar("R")


def checked_kinds(values: str | Sequence[str], choices: Sequence[str]) -> tuple[str, ...]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    kinds: list[Any] = list(values) if is_list else [values]
    unknown = [kind for kind in kinds if kind not in choices]
    if unknown or not kinds:
        problem = f"has the unknown entry {unknown[0]!r}" if unknown else "is empty"
        raise HookError(f"`values` {problem}. Choose from {list(choices)}.")
    return tuple(dict.fromkeys(kinds))


def capture(
    fn: Callable[P, R],
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    method: Method = "__call__",
    values: str | Sequence[str] = ("output",),
    reduce: Callable[[Any], Any] | None = None,
    grad: bool = False,
    has_aux: bool = False,
    max_iterations: int | None = None,
) -> Callable[P, tuple[R, Captured]]:
    """Returns a function that gives `(fn's result, got)`, where `got[kind][path]` is a value.

    The values are ordinary outputs: there is no callback, they keep their sharding, and they can
    be differentiated. Each enclosing scan or vmap adds a leading axis, outermost first. A module
    called twice gives `"fc#0"` and `"fc#1"`.

    Args:
        fn: The function to run. It is traced, and may take static arguments and mutate NNX objects.
        target: The model. By default, paths start at the outermost module called.
        at: The calls to capture, as for `register_forward_hook`. Paths also select points.
        method: The method whose calls are captured. With a list, keys are like `"table.encode()"`.
        values: Any of "input", "kwargs", "output", "grad_input" and "grad_output". Gradients come
            from the `jax.grad` that `fn` itself runs.
        reduce: Applied to each array where it arises, inside any scan or vmap, so that the array
            need not be kept. It may return a pytree, and call `current_path`.
        grad: Differentiate the scalar that `fn` returns, for the selected sites and nothing else.
            So frozen weights and integer inputs are no obstacle. If `values` has no gradient,
            "grad_output" is added.
        has_aux: With `grad`, `fn` returns a pair `(scalar, aux)`, as for `jax.grad`.
        max_iterations: Give each `while_loop` a leading axis of this size, as a scan has. By
            default only the last iteration is kept.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> step = nnx.grad(lambda model, x: 2 * model(x).sum())
        >>> step = nnx.jit(jhooks.capture(step, model, at="layers.*", values=["grad_output"]))
        >>> grads, got = step(model, jnp.ones(2))
        >>> got["grad_output"]["layers.0"].tolist()
        [2.0, 2.0, 2.0]
    """
    kinds = checked_kinds(values, FORWARD + GRADIENTS)
    check_reduce(reduce)
    is_count = isinstance(max_iterations, Integral) and max_iterations > 0
    if max_iterations is not None and not is_count:
        raise HookError(f"`max_iterations` must be a positive integer, not {max_iterations!r}.")
    if has_aux and not grad:
        raise HookError("has_aux=True goes with grad=True. Without that, `fn` may return anything.")
    if grad and not any(kind in GRADIENTS for kind in kinds):
        kinds += ("grad_output",)
    recording = Recording(
        fn, target, at, checked_method(method), kinds, reduce, grad, has_aux, max_iterations
    )
    needs_gradients = any(kind in GRADIENTS for kind in kinds)

    @functools.wraps(fn, updated=())
    def captured(*args: P.args, **kwargs: P.kwargs) -> tuple[R, Captured]:
        recorded = site_list.run(recording, args, kwargs, needs_gradients)
        return recorded.result, gathered(recorded.events, kinds)

    return captured
