"""Hooks on the gradients of single values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

from jhooks._core import points, registry
from jhooks._core.handle import RemovableHandle
from jhooks._core.hook import Hook, Kind, Match, Target
from jhooks._core.multi_grad import MultiGrad
from jhooks._core.selector import Selector, normalise
from jhooks._jax import callbacks, compat, trees
from jhooks._jax.errors import HookError

T = TypeVar("T")


class _Points(Target):
    label = "points"
    cls = None
    why_unmatched = "No jhooks.point of that name was reached; register before the forward pass."


def _on_points(kind: Kind, names: Any, fn: Callable[..., Any], **options: Any) -> Hook:
    for name in names:
        _check_name(name)
    return Hook(kind, fn, _Points(), Selector(names), **options)


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and normalise(name)):
        raise HookError(
            f"Expected the name of a point, but got {name!r}. Name a value with "
            "jhooks.point(x, 'name'), or hook it directly with jhooks.hook_grad(x, hook)."
        )


def hook_grad(x: T, hook: Callable[[T], T | None]) -> T:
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
    record = Hook(Kind.TENSOR, hook, _Points(), Selector(None), host=False)
    record.check()
    record.status.enabled = True
    return points.tap(x, [Match(record, "hook_grad", "")])


def point(x: T, name: str) -> T:
    """Names a value, so that `register_hook`, `retain_grad` and `capture` can reach it.

    Keep using the result. With nothing registered on `name`, it is `x` itself.

    Example:
        >>> def loss(x):
        ...     return jhooks.point(2 * x, "hidden") ** 2
        >>> with jhooks.register_hook("hidden", lambda g: g / 4):
        ...     float(jax.jit(jax.grad(loss))(1.0))
        2.0
    """
    _check_name(name)
    view = registry.consult()
    if not view.by_id:
        return x
    name = normalise(name)

    def matching(kind: Kind) -> list[Match]:
        hooks = [hook for hook in view.of_kind(kind) if hook.selector.matches_name(name)]
        for hook in hooks:
            hook.matched = True
        return [Match(hook, name, name) for hook in hooks]

    recorders = [match.hook.fn(match, is_point=True) for match in matching(Kind.CAPTURE)]
    for recorder in recorders:
        recorder.record("output", x)
    if compat.current_trace() is None:
        return x
    multi = matching(Kind.MULTI_GRAD)
    hooks = sorted(matching(Kind.TENSOR) + multi, key=lambda match: match.hook.order)
    hooks += matching(Kind.RETAIN)
    recorders = [recorder for recorder in recorders if recorder.wants_gradients]
    for match in multi:
        match.hook.fn.watch(trees.split(x, trees.is_float)[0])  # type: ignore[attr-defined]
    return points.tap(x, hooks, recorders) if hooks or recorders else x


def register_hook(
    name: str, hook: Callable[[Any], Any], *, prepend: bool = False, host: bool | None = None
) -> RemovableHandle:
    """Calls `hook(grad)` on the gradient at each `point` whose name matches.

    Register before the forward pass. A hook removed between `jax.vjp` and its pullback does not
    fire. See `point` for an example.

    Args:
        name: A name, or a glob such as `"blocks.*.residual"`.
        hook: Returns a gradient like the one it is given, or None to keep it.
        prepend: Run before the hooks already there.
        host: As for `register_forward_hook`.
    """
    return RemovableHandle(_on_points(Kind.TENSOR, [name], hook, prepend=prepend, host=host))


class RetainedGrad(RemovableHandle):
    """The handle that `retain_grad` returns."""

    def __init__(self, name: str) -> None:
        self._total: list[Any] = [None]
        add = functools.partial(_accumulate, name, self._total)
        super().__init__(_on_points(Kind.RETAIN, [name], add, host=True))

    @property
    def grad(self) -> Any:
        """The sum of the gradients so far, or None. Assign None to start again."""
        callbacks.flush()
        return jax.tree.map(jnp.asarray, self._total[0])

    @grad.setter
    def grad(self, value: Any) -> None:
        callbacks.flush()
        self._total[0] = jax.device_get(value)


def _accumulate(name: str, total: list[Any], grad: Any) -> None:
    old, new = (jax.tree.map(jnp.shape, tree) for tree in (total[0], grad))
    if total[0] is not None and old != new:
        raise HookError(
            f"retain_grad({name!r}) cannot add a gradient of shape {new} to one of shape {old}. "
            "Set `.grad = None` between passes, or give the points different names."
        )
    total[0] = grad if total[0] is None else jax.tree.map(lambda a, b: a + b, total[0], grad)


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


class _MultiGradHandle(RemovableHandle):
    def __init__(self, hook: Hook, gatherer: MultiGrad) -> None:
        super().__init__(hook)
        self._gatherer = gatherer

    def _remove(self, quietly: bool) -> None:
        super()._remove(quietly)
        self._gatherer.finish()


def register_multi_grad_hook(
    names: Sequence[str], hook: Callable[[Any], None], *, mode: Literal["all", "any"] = "all"
) -> RemovableHandle:
    """Calls `hook` once in each backward pass that reaches any of the named points.

    It runs on the host with concrete arrays, also under `jit`, and only observes.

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
    record = _on_points(Kind.MULTI_GRAD, names, hook, host=True)
    record.check()
    record.fn = gatherer = MultiGrad([normalise(name) for name in names], hook, mode, record.name)
    return _MultiGradHandle(record, gatherer)
