"""Runs the emits that go to the host: once, in program order, with whole arrays."""

import atexit
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jhooks._jax import compat, meshes, trees
from jhooks._jax.effects import coming_flags, host_errors, launches, passing
from jhooks._jax.effects.axes import Axis, Loops, count_loops, values_and_indices
from jhooks._jax.effects.effect_types import HostEffect, host_effect
from jhooks._jax.effects.emit import (
    Collected,
    Returned,
    Sink,
    ToHost,
    collected,
    emit,
    emit_p,
    in_coming_scan,
)
from jhooks._jax.errors import HookError


class _CallbackThread(threading.local):
    in_callback = False


_thread = _CallbackThread()
on_flush: list[Callable[[], None]] = []  # Each waits for the Python that a tool has yet to run.


def prepare() -> None:
    """Lets the programs that are traced from now on call the host."""
    compat.shardable_effects.get().add_type(HostEffect)
    launches.patches.install()
    if compat.PASSING.is_available:  # It explains a program that JAX cannot lower.
        passing.intercept()


def send(values: Sequence[Any], sink: ToHost) -> None:
    """Calls `sink.receive(values, loops)` with NumPy arrays whenever this point is executed.

    The arrays are views of buffers that XLA reuses once that returns.
    """
    prepare()

    # NumPy has no dtype for PRNG keys, so they travel as their raw data and are wrapped again.
    key_impls = {i: jax.random.key_impl(x) for i, x in enumerate(values) if trees.is_key(x)}

    def receive(values: list[Any], iterations: Loops) -> None:
        for i, impl in key_impls.items():
            values[i] = jax.random.wrap_key_data(values[i].copy(), impl=impl)
        sink.receive(values, iterations)

    arrays = [jax.random.key_data(x) if i in key_impls else x for i, x in enumerate(values)]
    arrays = list(map(trees.summed, arrays))
    emit(arrays, dataclasses.replace(sink, receive=receive))


def is_in_callback() -> bool:
    return _thread.in_callback


def wait() -> None:
    """Waits for the pending callbacks, unless this is one of them and would wait for itself."""
    if not _thread.in_callback:
        jax.effects_barrier()


def flush() -> None:
    """Waits for host hooks, `watch` and `detect_anomaly`, and raises their first exception.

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
        for wait_for_tool in on_flush:
            wait_for_tool()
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


def _iterations(sink: ToHost, axes: Sequence[Axis], indices: Sequence[Any]) -> Loops:
    remaining = map(int, indices)
    found: Loops = []
    for axis in axes:
        if axis.kind == "vmap":
            found.append((axis.kind, 0))
            continue
        # Under that flag a scan runs as a `while_loop`, so the kind of each loop is not known.
        kind = coming_flags.SCAN if sink in in_coming_scan else axis.kind
        found.append((kind, next(remaining)))
    return [(kind, index) for kind, index in found if kind != "hidden"]


def as_callback(fn: Callable[[], object]) -> None:
    """Calls `fn`, which runs beside the user's loop and must not wait for that."""
    was_in_callback = _thread.in_callback
    _thread.in_callback = True
    try:
        # The accelerator may be waiting for a hook, so one that computed there could deadlock.
        # Its JAX operations run on the CPU instead, outside any mesh.
        with jax.default_device(_cpu()), meshes.no_mesh():
            fn()
    finally:
        _thread.in_callback = was_in_callback


def _deliver(sink: ToHost, axes: Sequence[Axis], *args: Any) -> None:
    """Calls `sink.receive` with the concrete operands of an emit."""
    values, indices = values_and_indices(list(map(np.asarray, args)), axes)
    as_callback(lambda: sink.receive(values, _iterations(sink, axes, indices)))


def _check_collected(sink: Collected) -> None:
    """Raises if an emit that was to become an output runs without its owner having seen it."""
    if sink not in collected and not sink.may_be_lost:
        raise HookError(
            f"{sink.who} would miss a call that JAX runs apart from the traced function, as under "
            "jax.ensure_compile_time_eval. Put the capture inside that, or narrow `at`."
        )


@emit_p.def_impl
def _emit_now(*args: Any, sink: Sink, axes: Sequence[Axis], differentiated: bool) -> list[Any]:
    if isinstance(sink, Collected):
        _check_collected(sink)
    elif isinstance(sink, Returned):
        values, _ = values_and_indices(args, axes)
        sink.run_now(sink.note, values, axes, differentiated)
    else:
        wait()  # Callbacks of compiled calls that were started earlier must come first.
        _deliver(sink, axes, *args)
    return []


# The call of the host itself. It is bound only while an emit is lowered, after all transforms.
_callback_p = core.Primitive("jhooks_callback")
_callback_p.multiple_results = True
_callback_p.def_effectful_abstract_eval(lambda *avals, **params: ([], {host_effect}))


def _call_from_first_device(sink: ToHost, axes: Sequence[Axis], *args: Any) -> list[Any]:
    """Inside `shard_map`, each device would call the host with its own shard.

    This stacks the shards of all devices, and calls the host from the first device alone. It is
    added only as the emit is lowered. A vmap would make a `select` of its `cond`, which runs both
    branches, and would take its collectives for its own if it had the name of a mesh axis.
    """
    mesh = jax.sharding.get_abstract_mesh()
    values, indices = values_and_indices(args, axes)
    num_vmaps = len(axes) - count_loops(axes)  # The axes of the vmaps stay in front.
    values = [jax.lax.all_gather(x, mesh.manual_axes, axis=num_vmaps) for x in values]

    def on_first_device(*args: Any) -> None:
        is_first = jax.lax.axis_index(mesh.axis_names) == 0
        jax.lax.cond(is_first, lambda: _callback_p.bind(*args, sink=sink, axes=axes), lambda: [])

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


def _lower_emit(
    ctx: mlir.LoweringRuleContext, *args: Any, sink: Sink, axes: Sequence[Axis], **params: Any
) -> Any:
    if not isinstance(sink, ToHost):  # It compiles to nothing.
        if isinstance(sink, Collected):
            _check_collected(sink)
        else:
            sink.on_lost()
        ctx.set_tokens_out(ctx.tokens_in)
        return []
    if host_effect not in ctx.tokens_in.effects():
        raise HookError(
            f"{sink.who} has host=True, but is inside a JAX operation that cannot call the host, "
            "such as lax.composite. Leave that operation's modules out of `at`."
        )
    if meshes.is_in_shard_map():
        return mlir.lower_fun(functools.partial(_call_from_first_device, sink, axes))(ctx, *args)
    return _lower_callback(ctx, *args, sink=sink, axes=axes)


def _lower_callback(
    ctx: mlir.LoweringRuleContext, *args: Any, sink: ToHost, axes: Sequence[Axis]
) -> Any:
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


mlir.register_lowering(emit_p, _lower_emit, cacheable=False)
mlir.register_lowering(_callback_p, _lower_callback, cacheable=False)
