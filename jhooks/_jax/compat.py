"""Every private JAX name that jhooks uses, and every difference between JAX versions."""

import dataclasses
import functools
import gc
import importlib.metadata
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jhooks._jax.errors import HookError
from jhooks._jax.patches import Patches

# A thread with a frame in one of these modules may be filling a tracing cache.
_TRACING_MODULES = frozenset(
    {
        "jax._src.pjit",
        "jax._src.ad_checkpoint",
        "jax._src.linear_util",
        "jax._src.interpreters.partial_eval",
    }
)

PRIVATE_NAMES = (
    *sorted(_TRACING_MODULES),
    # JAX does not say when a trace ends, or whether it builds a program.
    "jax._src.core:TracingContext.set_trace",
    "jax._src.core:SetCurrentTraceContextManager",
    "jax._src.core:EvalTrace",
    "jax._src.interpreters.partial_eval:DynamicJaxprTrace.parent_trace",
    "jax._src.interpreters.partial_eval:JaxprStackFrame.add_eqn",
    # Public in the newest JAX only.
    "jax._src.interpreters.partial_eval:convert_constvars_jaxpr",
    # Host hooks need a callback that is ordered, and allowed under both remat and sharding.
    # No public callback is all three.
    "jax._src.effects:shardable_ordered_effects",
    "jax._src.callback:_callback_op_sharding",
    "jax._src.callback:emit_python_callback",
)


def private(name: str) -> Any:
    """Looks up `module:attribute`, or says that this JAX or Flax is not supported."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        found = " and ".join(f"{p} {importlib.metadata.version(p)}" for p in ("jax", "flax"))
        raise HookError(
            f"jhooks needs {name.replace(':', '.')}, which is missing from {found}. Install a "
            "tested pair: jax 0.10.2 with flax 0.12.8, or jax 0.12.1 with flax 0.12.12."
        ) from error


def require(names: Sequence[str] = PRIVATE_NAMES) -> None:
    for name in names:
        private(name)


@functools.cache
def _trace_types() -> tuple[type, type]:
    return (
        private("jax._src.core:EvalTrace"),
        private("jax._src.interpreters.partial_eval:DynamicJaxprTrace"),
    )


def traces() -> Iterator[Any]:
    """Yields the transforms that are in progress on this thread, innermost first."""
    eager, _ = _trace_types()
    trace: Any = core.find_top_trace(())
    while trace is not None and not isinstance(trace, eager):
        yield trace
        trace = getattr(trace, "parent_trace", None)


def current_trace() -> Any:
    """The innermost transform in progress, or None."""
    return next(traces(), None)


def staging_traces() -> list[Any]:
    """The transforms in progress that build a program, which JAX may cache."""
    _, staging = _trace_types()
    return [trace for trace in traces() if isinstance(trace, staging)]


def is_live(tracer: Any) -> bool:
    """Whether `tracer` belongs to a transform that is still in progress."""
    owner = tracer._trace
    tag = getattr(owner, "tag", owner)
    return any(trace is owner or getattr(trace, "tag", None) is tag for trace in traces())


def watch_effects() -> Callable[[], bool]:
    """Returns a test of whether an effect has been staged since this call."""
    staging = staging_traces()
    equations = staging[0].frame.tracing_eqns if staging else []
    start = len(equations)
    return lambda: any(getattr(eqn, "effects", None) for eqn in equations[start:])


def _other_threads_frames() -> list[FrameType]:
    # Python 3.11 deadlocks if a collection during this call frees a `threading.local`.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return [f for thread, f in sys._current_frames().items() if thread != threading.get_ident()]
    finally:
        if was_collecting:
            gc.enable()


def another_thread_is_tracing() -> bool:
    frame: FrameType | None
    for frame in _other_threads_frames():
        while frame is not None:
            if frame.f_globals.get("__name__") in _TRACING_MODULES:
                return True
            frame = frame.f_back
    return False


@dataclasses.dataclass(eq=False)
class _Watch:
    depth: int = 0  # A rule may re-enter its trace; only the outermost exit ends it.
    callbacks: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class _Watches(threading.local):
    def __init__(self) -> None:
        self.by_trace: dict[int, _Watch] = {}


def _install_watcher(patches: Patches) -> None:
    context = private("jax._src.core:TracingContext")
    manager = private("jax._src.core:SetCurrentTraceContextManager")
    original, enter, leave = context.set_trace, manager.__enter__, manager.__exit__

    def set_trace(self: Any, trace: Any) -> None:
        watches = _watches.by_trace
        caller = sys._getframe(1).f_code if watches else None
        if caller is enter.__code__ and id(trace) in watches:
            watches[id(trace)].depth += 1
        left = id(self.trace) if caller is leave.__code__ else 0
        original(self, trace)
        if left in watches:
            watches[left].depth -= 1
            if watches[left].depth < 0:
                _watcher.release()
                _run_all(watches.pop(left).callbacks)

    patches.set(context, "set_trace", set_trace)


def _run_all(callbacks: list[Callable[[], None]]) -> None:
    errors = []
    for callback in callbacks:
        try:
            callback()
        except Exception as error:  # A warning may be raised; the clean-ups still have to run.
            errors.append(error)
    if errors:
        raise errors[0]


_watches = _Watches()
_watcher = Patches(_install_watcher)


def on_trace_end(trace: Any, callback: Callable[[], None]) -> None:
    """Calls `callback` when `trace`, which is in progress on this thread, returns or raises."""
    if id(trace) not in _watches.by_trace:
        _watcher.acquire()
        _watches.by_trace[id(trace)] = _Watch()
    _watches.by_trace[id(trace)].callbacks.append(callback)


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations and constants of a jaxpr. Only older JAX keeps the two apart."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def without_consts(closed: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr that takes the constants of `closed` as its first arguments, and those."""
    jaxpr, consts = open_jaxpr(closed)
    return private("jax._src.interpreters.partial_eval:convert_constvars_jaxpr")(jaxpr), consts


@functools.cache
def allow_on_several_devices(effect: type) -> None:
    private("jax._src.effects:shardable_ordered_effects").add_type(effect)


def lower_callback(
    ctx: Any, effect: core.Effect, fn: Callable[..., None], args: Sequence[Any]
) -> None:
    """Lowers a call of `fn` on NumPy views of `args`, ordered by `effect`."""

    def callback(*arrays: Any) -> tuple[()]:
        fn(*arrays)
        return ()

    place = private("jax._src.callback:_callback_op_sharding")
    _, token, _ = private("jax._src.callback:emit_python_callback")(
        ctx,
        callback,
        ctx.tokens_in.get(effect),
        list(args),
        ctx.avals_in,
        [],
        has_side_effect=True,
        sharding=place(ctx.module_context.axis_context, None, []),
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))


def uses_remat3() -> bool:
    """Whether `jax.checkpoint` is the experimental one, which hides the effects inside it."""
    return bool(getattr(jax.config, "jax_remat3", False))


def can_order_in_partial_shard_map() -> bool:
    """On the oldest supported JAX, an ordered effect there aborts the process inside XLA."""
    return jax.__version_info__ >= (0, 12, 1)


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes over which `x` differs from device to device."""
    manual = getattr(jax.typeof(x), "manual_axis_type", None)
    return frozenset() if manual is None else manual.varying


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """Types `x` as differing over the `shard_map` `axes` too."""
    missing = axes and axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x
