"""Which transforms are in progress, and when they end."""

import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.patches import Patches, completely

T = TypeVar("T")


def _current_trace_type() -> type:
    return type(core.find_top_trace(()))


def _staging_trace_type() -> type:
    found = []
    jax.make_jaxpr(lambda: found.append(_current_trace_type()))()
    return found[0]


# JAX exports neither class, so each is taken from an instance.
with jax.core.eval_context():
    _evaluation = core.find_top_trace(())
    EvalTrace = _current_trace_type()
    _StagingTrace = _staging_trace_type()


# True during a trial: a trace whose program is thrown away, in which hooks must leave no mark. A
# user context is part of JAX's cache key, so such a trace is never reused for a real call.
in_trial = jax.make_user_context(False)


def evaluating() -> contextlib.AbstractContextManager[Any]:
    """A context in which operations are evaluated, as they are outside every transform."""
    return core.set_current_trace(_evaluation)


def in_progress() -> Iterator[Any]:
    """Yields this thread's transforms, innermost first."""
    trace: Any = core.find_top_trace(())
    while trace is not None and not isinstance(trace, EvalTrace):
        yield trace
        trace = getattr(trace, "parent_trace", None)


def current() -> Any:
    """The innermost transform in progress, or None."""
    return next(in_progress(), None)


class _Differentiating(threading.local):
    has_real_arrays = False


_differentiating = _Differentiating()


def has_real_gradients() -> bool:
    """Whether real arrays may be differentiated here, and not only tracers."""
    return _differentiating.has_real_arrays


def with_real_gradients(fn: Callable[[], T]) -> T:
    """Calls `fn`, whose operations on real arrays the caller notes and may differentiate."""
    before = _differentiating.has_real_arrays
    try:
        _differentiating.has_real_arrays = True
        return fn()
    finally:
        _differentiating.has_real_arrays = before


def may_differentiate() -> bool:
    """False if no gradient can come back to what is computed here."""
    return current() is not None or has_real_gradients()


def outermost() -> Any:
    """The outermost transform in progress, or None."""
    transforms = list(in_progress())
    return transforms[-1] if transforms else None


def staging() -> list[Any]:
    """The transforms in progress that build a program, which JAX may cache."""
    return [trace for trace in in_progress() if isinstance(trace, _StagingTrace)]


def is_live(tracer: Any) -> bool:
    """Whether `tracer` belongs to a transform that is still in progress."""
    owner = compat.trace_of(tracer)
    # JAX may make several trace objects for one `grad` or `vmap`, and those share a tag.
    tag = getattr(owner, "tag", owner)
    return any(trace is owner or getattr(trace, "tag", None) is tag for trace in in_progress())


@functools.cache
def _reverse_mode_trace_type() -> type:
    found = []

    def note(x: jax.Array) -> jax.Array:
        found.append(_current_trace_type())
        return x

    jax.eval_shape(jax.grad(note), 0.0)
    return found[0]


def outlives_backward_pass(tracer: Any) -> bool:
    """Whether `tracer` is of an outermost `jit` that takes a gradient of what is computed here.

    With another program in between, such as a scan, JAX may cache the backward pass of that one.
    """
    *inner, outermost = in_progress()
    if compat.trace_of(tracer) is not outermost or staging() != [outermost]:
        return False
    return any(isinstance(trace, _reverse_mode_trace_type()) for trace in inner)


def equations_from_here() -> Callable[[], Sequence[Any]]:
    """Returns a function that lists the equations which have been staged since this call.

    It lists none on a version of JAX that does not show them.
    """
    staging_traces = staging()
    equations: Sequence[Any] = []
    if staging_traces and compat.HOOK_EFFECTS.is_available:
        equations = compat.staged_equations(staging_traces[0])
    start = len(equations)
    return lambda: equations[start:]


@functools.cache
def counter() -> collections.Counter[str]:
    """From its first call on, counts each time that JAX traces or compiles."""
    events = collections.Counter[str]()

    def count(event: str, *args: Any, **kwargs: Any) -> None:
        events[event] += 1

    jax.monitoring.register_event_duration_secs_listener(count)
    return events


def another_thread_is_tracing() -> bool:
    """Whether another thread may be filling a tracing cache, as far as its stack shows."""
    this_thread = threading.get_ident()
    # Python 3.11 deadlocks if a garbage collection inside `_current_frames` frees a
    # `threading.local`, so the collector is paused.
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        tops = [top for thread, top in sys._current_frames().items() if thread != this_thread]
    finally:
        if was_collecting:
            gc.enable()
    for top in tops:
        for frame, _ in traceback.walk_stack(top):
            if frame.f_globals.get("__name__") in compat.TRACING_MODULES:
                return True
    return False


@dataclasses.dataclass(eq=False)
class _Awaited:
    """A trace whose end is awaited.

    A rule may enter its trace again and leave it, which does not end the trace. `depth` counts
    those entries, so the exit that takes it below zero is the real one.
    """

    depth: int = 0
    on_end: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


_awaited: dict[int, _Awaited] = {}  # By the id of the trace.
_on_outermost: dict[Hashable, Callable[[], None]] = {}


def _wrap_set_trace(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """JAX does not say when a trace ends, so this wraps the method by which it switches traces.

    JAX also switches traces for each primitive that it binds. Only the calls that come from the
    `set_current_trace` context manager count as entering or leaving one.
    """
    manager = core.set_current_trace

    def set_trace(self: Any, trace: Any) -> None:
        caller = sys._getframe(1).f_code
        previous_id = id(self.trace)
        original(self, trace)
        if caller is manager.__enter__.__code__ and id(trace) in _awaited:
            _awaited[id(trace)].depth += 1
        elif caller is manager.__enter__.__code__ and _on_outermost and trace is outermost():
            for callback in list(_on_outermost.values()):
                callback()
        elif caller is manager.__exit__.__code__ and previous_id in _awaited:
            _awaited[previous_id].depth -= 1
            if _awaited[previous_id].depth < 0:
                _awaited.pop(previous_id).on_end.close()

    return set_trace


_patches = Patches(lambda patches: compat.set_trace.patch(patches, _wrap_set_trace))


def on_end(trace: Any, callback: Callable[[], object]) -> None:
    """Calls `callback` when `trace`, which is in progress on this thread, returns or raises."""
    compat.LOCAL_HOOKS.require()
    awaited = _awaited.get(id(trace))
    if awaited is None:
        awaited = _Awaited()

    def start() -> None:
        _patches.hold(awaited)
        awaited.on_end.callback(completely, lambda: _patches.release(awaited))
        _awaited[id(trace)] = awaited

    if id(trace) not in _awaited:
        completely(start)
    awaited.on_end.callback(callback)


def on_each_outermost(owner: Hashable, callback: Callable[[], None]) -> None:
    """From now on, calls `callback` on any thread that has just begun an outermost transform."""
    compat.LOCAL_HOOKS.require()
    _on_outermost[owner] = callback
    _patches.hold(owner)


def forget_outermost(owner: Hashable) -> None:
    """Undoes `on_each_outermost`, if that was called."""
    if owner in _on_outermost:
        _patches.release(owner)
        _on_outermost.pop(owner, None)
