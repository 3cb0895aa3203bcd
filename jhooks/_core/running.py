"""Runs one hook, by way of its runner."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from jhooks._core.registration.listeners import listeners
from jhooks._core.registration.matches import Match
from jhooks._core.sites import numbering, stack
from jhooks._jax import HookError
from jhooks._jax.effects import ref_writes
from jhooks._jax.types import Args, PyTree, Run


def run(found: Match, *args: Any, module: Args = (), held: Callable[[], list[Any]] = list) -> Any:
    """Runs `hook(*module, *args)` as part of the program. A host hook gives None.

    `held` lists arrays that the hook might replace instead of returning something.
    """
    return run_prepared(found, found.hook.runner.prepare(found), *args, module=module, held=held)


def run_prepared(
    found: Match,
    prepared: PyTree,
    *args: Any,
    module: Args = (),
    held: Callable[[], list[Any]] = list,
) -> Any:
    """Like `run`, with what the hook's runner has prepared earlier."""
    runner = found.hook.runner
    if runner.is_on_host:
        return runner.run(found, prepared, module, args)
    traced = functools.partial(run_plainly, found, *args, module=module, prepared=prepared)
    for listener in listeners:
        traced = functools.partial(listener.around_run, found, (*module, *args), held, traced)
    return traced()


def run_plainly(found: Match, *args: Any, module: Args = (), prepared: PyTree = None) -> Any:
    """Traces the hook at once. It is for a place where a host hook cannot be."""
    hook = found.hook
    for listener in listeners:
        listener.before_trace(found, hook.fn)
    return as_hook(stack.Running(found), hook.runner.run, found, prepared, module, args)


def as_hook(running: stack.Running, fn: Run, *args: Any) -> Any:
    """Calls `fn` as the code of a hook, which may ask where it is and is named in its errors."""
    found = running.match
    has_written_ref = ref_writes.detector()
    try:
        with ref_writes.by_hook(True):
            result = stack.within(running, fn, *args)
    except Exception as error:
        if isinstance(error, RecursionError) and stack.is_running(found):
            raise HookError(
                f"{found} calls its own module, which fires the hook again without end. Use the "
                "output that it is given, or have it return early when it is already running."
            ) from None
        add_note(error, f"{found} {found.hook.kind.blame}.")
        raise
    if found.hook.kind.is_backward:
        numbering.note_backward_run(found.hook)
    if has_written_ref():
        ref_writes.mark(str(found))
    return result


def add_note(error: Exception, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        # An exception that is a frozen dataclass refuses the note.
        with contextlib.suppress(AttributeError):
            error.add_note(note)
