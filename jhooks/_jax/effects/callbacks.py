"""Runs the emits that go to the host: once, in program order, with whole arrays."""

import atexit
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jhooks._jax import compat, meshes, trees
from jhooks._jax.effects import coming_flags, host_errors, launches, loops
from jhooks._jax.effects.emit import (
    Axis,
    HostEffect,
    Loops,
    Sink,
    collected,
    count_loops,
    emit,
    emit_p,
    host_effect,
    values_and_indices,
)
from jhooks._jax.errors import HookError, warn
from jhooks._jax.types import Kwargs


class _Thread(threading.local):
    in_callback = False


_thread = _Thread()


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
    launches.watch()
    # NumPy has no dtype for PRNG keys, so they travel as their raw data and are wrapped again.
    key_impls = {i: jax.random.key_impl(x) for i, x in enumerate(values) if trees.is_key(x)}

    def receive(values: list[Any], iterations: Loops) -> None:
        for i, impl in key_impls.items():
            values[i] = jax.random.wrap_key_data(values[i].copy(), impl=impl)
        host(values, iterations)

    arrays = [jax.random.key_data(x) if i in key_impls else x for i, x in enumerate(values)]
    arrays = list(map(trees.summed, arrays))
    emit(arrays, Sink(who, host=receive, **options))


def is_in_callback() -> bool:
    return _thread.in_callback


def has_failed() -> bool:
    """In a callback, whether an earlier one has left an exception that would hide this one's."""
    return not host_errors.is_first(launches.possible_launchers())


def wait() -> None:
    """Waits for the pending callbacks, unless this is one of them and would wait for itself."""
    if not _thread.in_callback:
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
    if not _thread.in_callback:
        host_errors.raise_own()


def raise_pending() -> None:
    """Raises the exception of a host hook, if one is waiting for this thread."""
    if not host_errors.is_any():  # Every call of a module comes here.
        return
    host_errors.log_orphans()
    if host_errors.is_any_for_this_thread():
        flush()


# JAX waits for the running steps at exit. It was imported first, so that comes after this.
atexit.register(host_errors.log_from_now_on)


@functools.cache
def _cpu() -> Any:
    """The first CPU device, or None if JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def _is_any_flag_set(values: Sequence[Any]) -> Any:
    flags = [x.any() for x in values if x.dtype == bool]
    return functools.reduce(operator.or_, flags)


def _iterations(sink: Sink, axes: Sequence[Axis], indices: Sequence[Any]) -> Loops:
    remaining = map(int, indices)
    found: Loops = []
    for axis in axes:
        if axis.kind == "vmap":
            if sink.lists_vmaps:
                found.append((axis.kind, 0))
            continue
        # Under that flag a scan runs as a `while_loop`, so the kind of each loop is not known.
        kind = coming_flags.SCAN if coming_flags.SCAN in sink.flags else axis.kind
        found.append((kind, next(remaining)))
    return [(kind, index) for kind, index in found if kind != "batches"]


def _deliver(sink: Sink, axes: Sequence[Axis], *args: Any) -> None:
    """Calls `sink.host` with the concrete operands of an emit."""
    assert sink.host
    was_in_callback = _thread.in_callback
    _thread.in_callback = True
    try:
        # The accelerator is waiting for this hook, so a hook that computed there could deadlock.
        # Its JAX operations run on the CPU instead, outside any mesh.
        with jax.default_device(_cpu()), meshes.no_mesh():
            values, indices = values_and_indices(list(map(np.asarray, args)), axes)
            if sink.only_if_any and not _is_any_flag_set(values):
                return
            sink.host(values, _iterations(sink, axes, indices))
    finally:
        _thread.in_callback = was_in_callback


def _warn_if_uncollected(sink: Sink) -> None:
    """Warns if an emit that is meant for a capture runs without the capture having seen it."""
    if not sink.host and sink not in collected:
        warn(
            f"{sink.who} misses a call that JAX runs apart from the traced function, as under "
            "jax.ensure_compile_time_eval. Put the capture inside that, or narrow `at`."
        )


@emit_p.def_impl
def _emit_eagerly(*args: Any, sink: Sink, axes: Sequence[Axis], **params: Any) -> list[Any]:
    _warn_if_uncollected(sink)
    if sink.if_due:
        if args[0].any():
            _emit_reduced(sink, axes, params, args)
    elif sink.host and not sink.returned:
        wait()  # Callbacks of compiled calls that were started earlier must come first.
        _deliver(sink, axes, *args)
    return []


def _emit_if(
    condition: jax.Array, args: Sequence[Any], sink: Sink, axes: Sequence[Axis], params: Kwargs
) -> None:
    jax.lax.cond(condition, lambda: emit_p.bind(*args, sink=sink, axes=axes, **params), lambda: [])


def _gather(sink: Sink, axes: Sequence[Axis], params: Kwargs, *args: Any) -> list[Any]:
    """Inside `shard_map`, each device would call the host with its own shard.

    This stacks the shards of all devices, and emits them from the first device alone.
    """
    mesh = jax.sharding.get_abstract_mesh()
    values, indices = values_and_indices(args, axes)
    num_vmaps = len(axes) - count_loops(axes)  # The axes of the vmaps stay in front.
    values = [jax.lax.all_gather(x, mesh.manual_axes, axis=num_vmaps) for x in values]

    def on_first_device(*args: Any) -> None:
        is_first = jax.lax.axis_index(mesh.axis_names) == 0
        gathered = dataclasses.replace(sink, is_gathered=True)
        _emit_if(is_first, args, gathered, axes, params)

    # `axis_index` works only on manual axes, so an inner `shard_map` makes the others manual too.
    other_axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if other_axes:
        if not compat.CAN_ORDER_IN_PARTIAL_SHARD_MAP:
            raise HookError(
                "A host hook inside a shard_map over only some axes of its mesh needs jax 0.12.1 "
                "or newer. Upgrade, or use jhooks.capture."
            )
        on_first_device = jax.shard_map(
            on_first_device,
            in_specs=jax.P(),
            out_specs=None,
            axis_names=other_axes,
            check_vma=False,
        )
    on_first_device(*values, *indices)
    return []


def _emit_if_any(sink: Sink, axes: Sequence[Axis], params: Kwargs, *args: Any) -> list[Any]:
    """Calls the host only if a flag is set.

    A vmap would turn the `cond` into a `select`, which runs both branches. So the `cond` is added
    during lowering, after all transforms.
    """
    values, _ = values_and_indices(args, axes)
    unconditional = dataclasses.replace(sink, only_if_any=False)
    _emit_if(_is_any_flag_set(values), args, unconditional, axes, params)
    return []


def _emit_reduced(sink: Sink, axes: Sequence[Axis], params: Kwargs, args: Sequence[Any]) -> None:
    (_, *values), indices = values_and_indices(args, axes)
    reduce = sink.if_due
    assert reduce
    for _ in range(len(axes) - count_loops(axes)):
        reduce = jax.vmap(reduce)
    plain = dataclasses.replace(sink, if_due=None)
    emit_p.bind(*reduce(*values), *indices, sink=plain, axes=axes, **params)


def _emit_if_due(sink: Sink, axes: Sequence[Axis], params: Kwargs, *args: Any) -> list[Any]:
    """This `cond` is added late too. A scan's `grad` would drop it, since it has no results."""
    jax.lax.cond(args[0].any(), lambda: _emit_reduced(sink, axes, params, args), lambda: None)
    return []


def _lower(
    ctx: mlir.LoweringRuleContext, *args: Any, sink: Sink, axes: Sequence[Axis], **params: Any
) -> Any:
    _warn_if_uncollected(sink)
    if not sink.host or sink.returned:  # A capture's emit, or a marker, compiles to nothing.
        ctx.set_tokens_out(ctx.tokens_in)
        return []
    if host_effect not in ctx.tokens_in.effects():
        raise HookError(
            f"{sink.who} has host=True, but is inside a JAX operation that cannot call the host, "
            "such as lax.composite. Leave that operation's modules out of `at`."
        )
    if sink.if_due:
        return mlir.lower_fun(functools.partial(_emit_if_due, sink, axes, params))(ctx, *args)
    is_in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if is_in_shard_map and not sink.is_gathered:
        return mlir.lower_fun(functools.partial(_gather, sink, axes, params))(ctx, *args)
    if sink.only_if_any:
        return mlir.lower_fun(functools.partial(_emit_if_any, sink, axes, params))(ctx, *args)

    def callback(*arrays: Any) -> tuple[()]:
        try:
            _deliver(sink, axes, *arrays)
        except BaseException as error:  # XLA would turn it into text, and fail the computation.
            host_errors.keep(error, launches.possible_launchers())
        return ()

    sharding = compat.callback_sharding.get()(ctx.module_context.axis_context, None, [])
    # Each callback takes the token of the one before it, which keeps them in program order.
    _, token, _ = mlir.emit_python_callback(
        ctx,
        callback,
        ctx.tokens_in.get(host_effect),
        list(args),
        ctx.avals_in,  # type: ignore[arg-type]
        [],
        has_side_effect=True,
        sharding=sharding,
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({host_effect: token})))
    return []


mlir.register_lowering(emit_p, _lower, cacheable=False)
