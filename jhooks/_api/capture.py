"""Gets activations and gradients out of compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from jhooks._adapters.targets import ModuleOrClass
from jhooks._capture.captured import Captured, Values
from jhooks._capture.events import FORWARD, GRADIENTS, check_distinct
from jhooks._capture.recording import Recording
from jhooks._core import At
from jhooks._jax import HookError, accepts

P = ParamSpec("P")
R = TypeVar("R")


def capture(
    fn: Callable[P, R],
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    method: str = "__call__",
    values: str | Sequence[str] = ("output",),
    reduce: Callable[[Any], Any] | None = None,
) -> Callable[P, tuple[R, Captured]]:
    """Returns a function that gives `(fn's result, got)`, where `got[kind][path]` is a value.

    The values are ordinary outputs: there is no callback, they keep their sharding, and they can
    be differentiated. Each enclosing scan or vmap adds a leading axis, outermost first. A module
    called twice gives `"fc#0"` and `"fc#1"`.

    Args:
        fn: The function to run. It is traced, and may take static arguments and mutate NNX objects.
        target: The model. By default, paths start at the outermost module called.
        at: The modules to capture, as for `register_forward_hook`. Paths also select points.
        method: The method whose calls are captured.
        values: Any of "input", "kwargs", "output", "grad_input" and "grad_output". Gradients come
            from the `jax.grad` that `fn` itself runs.
        reduce: Applied to each array where it arises, so that it need not be kept.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> step = nnx.grad(lambda model, x: 2 * model(x).sum())
        >>> step = nnx.jit(jhooks.capture(step, model, at="layers.*", values=["grad_output"]))
        >>> grads, got = step(model, jnp.ones(2))
        >>> got["grad_output"]["layers.0"].tolist()
        [2.0, 2.0, 2.0]
    """
    kinds = tuple(dict.fromkeys([values] if isinstance(values, str) else values))
    unknown = [kind for kind in kinds if kind not in FORWARD + GRADIENTS]
    if unknown or not kinds:
        problem = f"has the unknown entry {unknown[0]!r}" if unknown else "is empty"
        raise HookError(f"`values` {problem}. Choose from {list(FORWARD + GRADIENTS)}.")
    if reduce is not None and not (callable(reduce) and accepts(reduce, 1)):
        raise HookError(f"`reduce` must be a function of one array, but got {reduce!r}.")
    recording = Recording(fn, target, at, method, kinds, reduce)
    needs_gradients = any(kind in GRADIENTS for kind in kinds)

    @functools.wraps(fn, updated=())
    def captured(*args: P.args, **kwargs: P.kwargs) -> tuple[R, Captured]:
        result, events, _ = recording.run(args, kwargs, needs_gradients)
        got, runs = [], {}
        for kind in kinds:
            own = [event for event in events if event.kind == kind]
            check_distinct(own)
            got.append(Values({e.name: (e.record.values, e.skeleton) for e in own}))
            counts = {e.name: e.record.runs for e in own if e.record.runs is not None}
            runs[kind] = Values.of(counts)
        return result, Captured(got, runs, kinds)

    return captured
