"""Hooks on single values, and on their gradients."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, overload

import jax
import jax.numpy as jnp

from jhooks._core.api import protocols
from jhooks._core.api.protocols import GradHook, InitialState, Reduce, S
from jhooks._core.api.registering import with_runner
from jhooks._core.gradients.multi_grad import MultiGrad
from jhooks._core.registration import targets
from jhooks._core.registration.handle import RemovableHandle
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.registration.runners import QUIETLY_TRACED
from jhooks._core.selectors.parts import Syntax
from jhooks._core.selectors.paths import normalise
from jhooks._core.selectors.selector import Selector
from jhooks._core.sites import points
from jhooks._jax import HookError
from jhooks._jax.effects import callbacks
from jhooks._jax.types import PyTree

T = TypeVar("T")


def _on_points(
    kind: Kind,
    names: Sequence[str],
    fn: GradHook,
    state: InitialState = None,
    *,
    prepend: bool = False,
    host: bool | None = None,
    reduce: Reduce = None,
) -> Hook:
    for name in names:
        _check_name(name)
    target = points.TARGET
    if state is not None:  # A point finds its state by the parameters of the module around it.
        target = dataclasses.replace(target, patches=targets.any_model().patches)
    # A multi-grad hook has one gradient for each name, which sums all the visits to that point.
    syntax = Syntax.PATHS if kind is points.MULTI_GRAD else Syntax.POINTS
    selector = Selector.parse(names, syntax=syntax)
    return with_runner(Hook(kind, fn, target, selector, prepend=prepend), host, reduce, state)


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and normalise(name)):
        raise HookError(
            f"Expected the name of a point, but got {name!r}. Name a value with "
            "jhooks.point(x, 'name'), or hook it directly with jhooks.hook_grad(x, hook)."
        )


def hook_grad(x: T, hook: GradHook) -> T:
    """Returns `x`, with `hook` applied to the gradient that flows back through it.

    Keep using the result: `x` itself stays unhooked. Under `jax.jit` the body of `hook` runs while
    tracing, and the array operations it records run every step.

    Args:
        x: Any pytree. Leaves that are not floating-point arrays have None for a gradient.
        hook: Maps the gradient to one like it, or to None to keep it. It may close over tracers.

    Example:
        >>> loss = lambda x: 5 * jhooks.hook_grad(x, lambda g: g.clip(-1, 1))
        >>> float(jax.jit(jax.grad(loss))(2.0))
        1.0
    """
    record = Hook(points.TENSOR, hook, points.TARGET, runner=QUIETLY_TRACED)
    record.check()
    return points.tap(x, [Match(record, "hook_grad", "")], is_fixed=True)


def point(x: T, name: str) -> T:
    """Names a value, so that hooks on it or its gradient, `capture` and `sweep` can reach it.

    Keep using the result. With nothing registered on `name`, it is `x` itself.

    Example:
        >>> def loss(x):
        ...     return jhooks.point(2 * x, "hidden") ** 2
        >>> with jhooks.register_hook("hidden", lambda g: g / 4):
        ...     float(jax.jit(jax.grad(loss))(1.0))
        2.0
    """
    _check_name(name)
    return points.visit(x, name)


@overload
def register_value_hook(
    name: str, hook: protocols.ValueHook, *, prepend: bool = ...,
    host: bool | None = ..., reduce: Reduce = ..., state: None = ...,
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_value_hook(
    name: str, hook: protocols.StatefulValueHook[S], *, prepend: bool = ...,
    host: Literal[False] | None = ..., state: InitialState,
) -> RemovableHandle: ...  # fmt: skip
def register_value_hook(
    name: str,
    hook: Any,
    *,
    prepend: bool = False,
    host: bool | None = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(value)` at each `point` whose name matches. It returns a new value, or None.

    Gradient hooks and `capture` see the value as these hooks leave it. The options are those of
    `register_hook`.

    Example:
        >>> square = jax.jit(lambda x: jhooks.point(2 * x, "hidden") ** 2)
        >>> with jhooks.register_value_hook("hidden", lambda value: value + 1):
        ...     float(square(1.0))
        9.0
    """
    return RemovableHandle(
        _on_points(points.VALUE, [name], hook, state, prepend=prepend, host=host, reduce=reduce)
    )


@overload
def register_hook(
    name: str, hook: protocols.GradHook, *, prepend: bool = ...,
    host: bool | None = ..., reduce: Reduce = ..., state: None = ...,
) -> RemovableHandle: ...  # fmt: skip
@overload
def register_hook(
    name: str, hook: protocols.StatefulGradHook[S], *, prepend: bool = ...,
    host: Literal[False] | None = ..., state: InitialState,
) -> RemovableHandle: ...  # fmt: skip
def register_hook(
    name: str,
    hook: Any,
    *,
    prepend: bool = False,
    host: bool | None = None,
    reduce: Reduce = None,
    state: InitialState = None,
) -> RemovableHandle:
    """Calls `hook(grad)` on the gradient at each `point` whose name matches.

    Register before the forward pass. A hook removed between `jax.vjp` and its pullback does not
    fire. See `point` for an example.

    Args:
        name: A name, or a glob such as `"blocks.*.residual"`.
        hook: Returns a gradient like the one it is given, or None to keep it.
        prepend: Run before the hooks already there.
        host: As for `register_forward_hook`, and so are `reduce` and `state`.
    """
    return RemovableHandle(
        _on_points(points.TENSOR, [name], hook, state, prepend=prepend, host=host, reduce=reduce)
    )


class RetainedGrad(RemovableHandle):
    """The handle that `retain_grad` returns."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._total: PyTree = None
        super().__init__(_on_points(points.RETAIN, [name], self._add, host=True))

    @property
    def grad(self) -> PyTree:
        """The sum of the gradients so far, or None. Assign None to start again."""
        callbacks.flush()
        return jax.tree.map(jnp.asarray, self._total)

    @grad.setter
    def grad(self, value: PyTree) -> None:
        callbacks.flush()
        self._total = jax.device_get(value)

    def _add(self, grad: PyTree) -> None:
        old = jax.tree.map(jnp.shape, self._total)
        new = jax.tree.map(jnp.shape, grad)
        if old not in (None, new):
            raise HookError(
                f"retain_grad({self._name!r}) cannot add a gradient of shape {new} to one of shape "
                f"{old}. Set `.grad = None` between passes, or give the points different names."
            )
        self._total = grad if old is None else jax.tree.map(operator.add, self._total, grad)


def retain_grad(name: str) -> RetainedGrad:
    """Returns a handle whose `.grad` is the concrete gradient at a `point`, also under `jit`.

    It is the gradient after all hooks, summed over backward passes.

    Example:
        >>> step = jax.jit(jax.grad(lambda x: 3 * jhooks.point(2 * x, "hidden")))
        >>> with jhooks.retain_grad("hidden") as hidden:
        ...     _ = step(1.0), step(1.0)
        >>> float(hidden.grad)
        6.0
    """
    return RetainedGrad(name)


def register_multi_grad_hook(
    names: Sequence[str], hook: GradHook, *, mode: Literal["all", "any"] = "all"
) -> RemovableHandle:
    """Calls `hook` once in each backward pass that reaches any of the named points.

    It runs on the host with concrete arrays, also under `jit`, and only observes. A point that one
    pass reaches several times is summed, and a `vjp` inside a custom rule is a pass of its own.
    Threads that take gradients at once need points of their own.

    Args:
        names: The names of points, without globs.
        hook: With `mode="all"`, gets a list of the gradients once the last has arrived, with None
            for a point that was not reached. With `mode="any"`, gets the first to arrive.
        mode: "all" or "any".

    Example:
        >>> product = lambda a, b: jhooks.point(a, "a") * jhooks.point(b, "b")
        >>> with jhooks.register_multi_grad_hook(["a", "b"], lambda grads: print(*grads)):
        ...     _ = jax.grad(product, argnums=(0, 1))(2.0, 3.0)
        3.0 2.0
    """
    if mode not in ("all", "any"):
        raise HookError(f"`mode` must be 'all' or 'any', but got {mode!r}.")
    if not isinstance(names, list | tuple) or any("*" in str(name) for name in names):
        raise HookError(f"`names` must be a list of names without globs, but got {names!r}.")
    record = _on_points(points.MULTI_GRAD, names, hook, host=True)
    record.check()
    gatherer = MultiGrad([normalise(name) for name in names], hook, mode, record.name)
    return _MultiGradHandle(record, gatherer)


class _MultiGradHandle(RemovableHandle):
    def __init__(self, hook: Hook, gatherer: MultiGrad) -> None:
        self._gatherer = gatherer
        super().__init__(dataclasses.replace(hook, fn=gatherer))

    def _remove(self, quietly: bool) -> None:
        super()._remove(quietly)
        self._gatherer.finish()
