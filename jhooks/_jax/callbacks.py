"""Runs the emits that go to the host: once, in program order, with whole arrays."""

import atexit
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jhooks._jax import compat, scans, trees
from jhooks._jax.emit import HostEffect, Sink, emit, emit_p, host_effect, values_and_indices
from jhooks._jax.errors import HookError


class _Thread(threading.local):
    in_callback = False


_thread = _Thread()
_errors: list[BaseException] = []


def send(
    values: Sequence[Any],
    host: Callable[[list[Any], list[Any]], None],
    returned: Sink | None = None,
) -> None:
    """Calls `host(values, scan indices)` with NumPy arrays whenever this point is executed."""
    compat.private("shardable_effects").add_type(HostEffect)
    scans.intercept()
    keys = {i: jax.random.key_impl(x) for i, x in enumerate(values) if trees.is_key(x)}

    def receive(values: list[Any], indices: list[Any]) -> None:
        for i, impl in keys.items():
            values[i] = jax.random.wrap_key_data(values[i], impl=impl)
        host(values, indices)

    plain = [jax.random.key_data(x) if i in keys else x for i, x in enumerate(values)]
    emit(plain, Sink(host=receive, returned=returned))


def wait() -> None:
    if not _thread.in_callback:  # It would wait for itself.
        jax.effects_barrier()


def flush() -> None:
    """Waits for pending `host=True` hooks, and raises the first exception that any raised.

    It waits for the computations that this thread has started. Removing a host hook flushes too.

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
        raise _errors.pop()


@atexit.register
def _report_unflushed() -> None:
    if _errors:
        raise _errors.pop()


def _deliver(sink: Sink, axes: Any, *args: Any) -> None:
    assert sink.host
    outer, _thread.in_callback = _thread.in_callback, True
    try:
        # Copies: XLA reuses these buffers once the callback returns.
        sink.host(*values_and_indices([np.array(x) for x in args], axes))
    finally:
        _thread.in_callback = outer


@emit_p.def_impl
def _emit_eagerly(*args: Any, sink: Sink, axes: Any, **params: Any) -> list[Any]:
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


def _lower(ctx: Any, *args: Any, sink: Sink, axes: Any, **params: Any) -> Any:
    if not sink.host or sink.returned:
        ctx.set_tokens_out(ctx.tokens_in)
        return []
    if jax.sharding.get_abstract_mesh().manual_axes and not sink.is_gathered:
        return mlir.lower_fun(functools.partial(_gather, sink, axes, params))(ctx, *args)

    def callback(*arrays: Any) -> tuple[()]:
        try:
            _deliver(sink, axes, *arrays)
        except BaseException as error:  # XLA would turn it into text, and fail the computation.
            _errors[:] = _errors or [error]
        return ()

    sharding = compat.private("callback_sharding")(ctx.module_context.axis_context, None, [])
    operands: Any = ctx.tokens_in.get(host_effect), list(args), ctx.avals_in, []
    lower = compat.private("emit_callback")
    _, token, _ = lower(ctx, callback, *operands, has_side_effect=True, sharding=sharding)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({host_effect: token})))
    return []


mlir.register_lowering(emit_p, _lower, cacheable=False)
