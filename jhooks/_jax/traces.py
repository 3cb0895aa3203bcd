"""Which transforms are in progress, and when they end."""

import collections
import contextlib
import dataclasses
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.patches import Patches, completely


def _current_trace_type() -> type:
    return type(core.find_top_trace(()))


def _staging_trace_type() -> type:
    found = []
    jax.make_jaxpr(lambda: found.append(_current_trace_type()))()
    return found[0]


# JAX exports neither class, so each is taken from an instance.
with jax.core.eval_context():
    _EvalTrace = _current_trace_type()
    _StagingTrace = _staging_trace_type()


def in_progress() -> Iterator[Any]:
    """Yields this thread's transforms, innermost first."""
    trace: Any = core.find_top_trace(())
    while trace is not None and not isinstance(trace, _EvalTrace):
        yield trace
        trace = getattr(trace, "parent_trace", None)


def current() -> Any:
    """The innermost transform in progress, or None."""
    return next(in_progress(), None)


def staging() -> list[Any]:
    """The transforms in progress that build a program, which JAX may cache."""
    return [trace for trace in in_progress() if isinstance(trace, _StagingTrace)]


def is_live(tracer: Any) -> bool:
    """Whether `tracer` belongs to a transform that is still in progress."""
    owner = compat.trace_of(tracer)
    tag = getattr(owner, "tag", owner)
    return any(trace is owner or getattr(trace, "tag", None) is tag for trace in in_progress())


def watch_effects() -> Callable[[], bool]:
    """Returns a test of whether an effect has been staged since this call."""
    equations: Sequence[Any] = next(map(compat.staged_equations, staging()), [])
    start = len(equations)
    return lambda: any(getattr(eqn, "effects", None) for eqn in equations[start:])


@functools.cache
def counter() -> collections.Counter[str]:
    """From its first call on, counts each time that JAX traces or compiles."""
    events = collections.Counter[str]()
    count: Any = lambda event, *_, **__: events.update([event])  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(count)
    return events


def another_thread_is_tracing() -> bool:
    # Python 3.11 deadlocks if a collection during `_current_frames` frees a `threading.local`.
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        frames = [f for i, f in sys._current_frames().items() if i != threading.get_ident()]
    finally:
        if was_collecting:
            gc.enable()
    names = (f.f_globals.get("__name__") for top in frames for f, _ in traceback.walk_stack(top))
    return any(name in compat.TRACING_MODULES for name in names)


@dataclasses.dataclass(eq=False)
class _Watch:
    depth: int = 0  # A rule may re-enter its trace; only the outermost exit ends it.
    on_end: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


_watches: dict[int, _Watch] = {}  # By the id of the trace.


def _watching(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    setter = core.set_current_trace

    def set_trace(self: Any, trace: Any) -> None:
        caller, left = sys._getframe(1).f_code, id(self.trace)
        original(self, trace)
        if caller is setter.__enter__.__code__ and id(trace) in _watches:
            _watches[id(trace)].depth += 1
        elif caller is setter.__exit__.__code__ and left in _watches:
            _watches[left].depth -= 1
            if _watches[left].depth < 0:
                _watches.pop(left).on_end.close()

    return set_trace


_watcher = Patches(lambda patches: compat.set_trace.patch(patches, _watching))


def on_end(trace: Any, callback: Callable[[], object]) -> None:
    """Calls `callback` when `trace`, which is in progress on this thread, returns or raises."""
    compat.LOCAL_HOOKS.require()
    watch = _watches.get(id(trace)) or _Watch()

    def start() -> None:
        _watcher.hold(watch)
        watch.on_end.callback(completely, lambda: _watcher.release(watch))
        _watches[id(trace)] = watch

    if id(trace) not in _watches:
        completely(start)
    watch.on_end.callback(callback)
