"""Runs the emits that go to the host: once, in program order, with whole arrays."""

import atexit
import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jhooks._jax import cache_key, compat, loops, trees
from jhooks._jax.emit import (
    HostEffect,
    Loops,
    Sink,
    collected,
    emit,
    emit_p,
    host_effect,
    values_and_indices,
)
from jhooks._jax.errors import HookError, warn


class _Thread(threading.local):
    in_callback = False


_NO_MESH = jax.sharding.Mesh(np.empty((), object), ())
_thread = _Thread()
_errors: list[BaseException] = []
_lock = threading.RLock()


def send(
    who: str,
    values: Sequence[Any],
    host: Callable[[list[Any], Loops], None],
    **options: Any,
) -> None:
    """Calls `host(values, loops)` with NumPy arrays whenever this point is executed.

    The arrays are views of buffers that XLA reuses once `host` returns. The `options` are those of
    a `Sink`.
    """
    compat.shardable_effects.get().add_type(HostEffect)
    loops.intercept()
    keys = {i: jax.random.key_impl(x) for i, x in enumerate(values) if trees.is_key(x)}

    def receive(values: list[Any], at: Loops) -> None:
        for i, impl in keys.items():
            values[i] = jax.random.wrap_key_data(values[i].copy(), impl=impl)
        host(values, at)

    plain = [jax.random.key_data(x) if i in keys else x for i, x in enumerate(values)]
    emit(plain, Sink(who, host=receive, **options))


def is_in_callback() -> bool:
    return _thread.in_callback


def wait() -> None:
    if not _thread.in_callback:  # It would wait for itself.
        jax.effects_barrier()


def flush() -> None:
    """Waits for pending `host=True` hooks, and raises the first exception that any raised.

    It waits for the computations that this thread has started. Removing a host hook flushes too,
    and so does the next call of a hooked function once there is an exception to raise.

    Example:
        >>> seen = []
        >>> square = jax.jit(jax.grad(lambda x: jhooks.point(x, "x") ** 2))
        >>> with jhooks.register_hook("x", seen.append, host=True):
        ...     _ = square(3.0)
        ...     jhooks.flush()
        ...     print(seen[0])
        6.0
    """
    wait()
    if _errors and not _thread.in_callback:
        with _lock:
            errors, _errors[:] = _errors[:], []
            cache_key.sound_alarm(False)
        if errors:  # Else another thread has raised it.
            raise errors[0]


def raise_pending() -> None:
    """Raises the exception of a host hook, if one is waiting."""
    if _errors:
        flush()


def _keep(error: BaseException) -> None:
    """No Python runs in a compiled call, so the next must be traced again to raise the error."""
    with _lock:
        if not _errors:
            _errors.append(error)
            cache_key.sound_alarm(True)


@atexit.register
def _report_unflushed() -> None:
    if _errors:
        raise _errors.pop()


@functools.cache
def _cpu() -> Any:
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS has left it out.
        return jax.local_devices(backend="cpu")[0]


def _deliver(sink: Sink, axes: Any, *args: Any) -> None:
    assert sink.host
    outer, _thread.in_callback = _thread.in_callback, True
    try:
        # A hook that computed on the accelerator could wait for the step that is waiting for it.
        with (
            jax.default_device(_cpu()),
            compat.use_mesh.get()(_NO_MESH),
            jax.sharding.use_abstract_mesh(_NO_MESH.abstract_mesh),
        ):
            values, indices = values_and_indices(list(map(np.asarray, args)), axes)
            kinds = [axis.kind for axis in axes if axis.kind != "vmap"]
            if not sink.only_if_any or any(x.any() for x in values):
                sink.host(values, list(zip(kinds, map(int, indices), strict=True)))
    finally:
        _thread.in_callback = outer


def _check_collected(sink: Sink) -> None:
    """A capture removes its emits. One that gets to run was hidden from it, and is lost."""
    if not sink.host and sink not in collected:
        warn(
            f"{sink.who} misses a call that JAX runs apart from the traced function, as under "
            "jax.ensure_compile_time_eval. Put the capture inside that, or narrow `at`."
        )


@emit_p.def_impl
def _emit_eagerly(*args: Any, sink: Sink, axes: Any, **params: Any) -> list[Any]:
    _check_collected(sink)
    if sink.host and not sink.returned:
        wait()
        _deliver(sink, axes, *args)
    return []


def _gather(sink: Sink, axes: Any, params: dict[str, Any], *args: Any) -> list[Any]:
    """Inside `shard_map`, stacks the devices' values and emits them from the first alone."""
    mesh = jax.sharding.get_abstract_mesh()
    values, indices = values_and_indices(args, axes)
    position = sum(axis.kind == "vmap" for axis in axes)
    values = [jax.lax.all_gather(x, mesh.manual_axes, axis=position) for x in values]

    def on_first_device(*args: Any) -> None:
        first = jax.lax.axis_index(mesh.axis_names) == 0
        gathered = dataclasses.replace(sink, is_gathered=True)
        jax.lax.cond(first, lambda: emit_p.bind(*args, sink=gathered, axes=axes, **params), list)

    if others := set(mesh.axis_names) - set(mesh.manual_axes):
        if not compat.CAN_ORDER_IN_PARTIAL_SHARD_MAP:
            raise HookError(
                "A host hook inside a shard_map over only some axes of its mesh needs jax 0.12.1 "
                "or newer. Upgrade, or use jhooks.capture."
            )
        on_first_device = jax.shard_map(
            on_first_device, in_specs=jax.P(), out_specs=None, axis_names=others, check_vma=False
        )
    on_first_device(*values, *indices)
    return []


def _gate(sink: Sink, axes: Any, params: dict[str, Any], *args: Any) -> list[Any]:
    """Only now, because a vmap would have turned the `cond` into a `select`."""
    flags, _ = values_and_indices(args, axes)
    is_set = functools.reduce(operator.or_, [x.any() for x in flags])
    always = dataclasses.replace(sink, only_if_any=False)
    jax.lax.cond(is_set, lambda: emit_p.bind(*args, sink=always, axes=axes, **params), list)
    return []


def _lower(ctx: Any, *args: Any, sink: Sink, axes: Any, **params: Any) -> Any:
    _check_collected(sink)
    if not sink.host or sink.returned:
        ctx.set_tokens_out(ctx.tokens_in)
        return []
    if host_effect not in ctx.tokens_in.effects():
        raise HookError(
            f"{sink.who} has host=True, but is inside a JAX operation that cannot call the host, "
            "such as lax.composite. Leave that operation's modules out of `at`."
        )
    if jax.sharding.get_abstract_mesh().manual_axes and not sink.is_gathered:
        return mlir.lower_fun(functools.partial(_gather, sink, axes, params))(ctx, *args)
    if sink.only_if_any:
        return mlir.lower_fun(functools.partial(_gate, sink, axes, params))(ctx, *args)

    def callback(*arrays: Any) -> tuple[()]:
        try:
            _deliver(sink, axes, *arrays)
        except BaseException as error:  # XLA would turn it into text, and fail the computation.
            _keep(error)
        return ()

    sharding = compat.callback_sharding.get()(ctx.module_context.axis_context, None, [])
    operands: Any = ctx.tokens_in.get(host_effect), list(args), ctx.avals_in, []
    _, token, _ = mlir.emit_python_callback(
        ctx, callback, *operands, has_side_effect=True, sharding=sharding
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({host_effect: token})))
    return []


mlir.register_lowering(emit_p, _lower, cacheable=False)
