"""Keeps the exception of a host hook until the thread that launched its program can raise it.

A call of a compiled function runs no Python, so a training loop would never notice the exception.
While one is waiting, each function is therefore made to trace again, and raises it from there.
"""

import logging
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from jhooks._jax import cache_key


class _Waiting(NamedTuple):
    error: BaseException
    threads: frozenset[threading.Thread]  # Those that may raise it. If it is empty, any may.

    @property
    def is_for_this_thread(self) -> bool:
        return not self.threads or threading.current_thread() in self.threads

    @property
    def is_orphaned(self) -> bool:
        return bool(self.threads) and not any(thread.is_alive() for thread in self.threads)


_logger = logging.getLogger("jhooks")
_lock = threading.RLock()
_waiting: list[_Waiting] = []
_is_exiting = False
_failed_at_exit: set[frozenset[threading.Thread]] = set()


def _is_first(threads: frozenset[threading.Thread]) -> bool:
    """Whether `threads` have no exception yet, of which a further one may be a mere consequence."""
    with _lock:
        is_waiting = any(waiting.threads == threads for waiting in _waiting)
        return not is_waiting and threads not in _failed_at_exit


def keep(error: BaseException, threads: frozenset[threading.Thread]) -> None:
    """Keeps `error` for one of `threads`, unless they have an earlier one to raise."""
    with _lock:
        if not _is_first(threads):
            return
        if _is_exiting:
            _failed_at_exit.add(threads)
            _log(error)
        else:
            _waiting.append(_Waiting(error, threads))
            cache_key.force_retracing(True)


def keep_or_log(error: BaseException, threads: frozenset[threading.Thread]) -> None:
    """Like `keep`, for an error that is no consequence of an earlier one."""
    with _lock:
        if _is_first(threads):
            keep(error, threads)
        else:
            _log(error)


def is_any() -> bool:
    return bool(_waiting)


def is_any_for_this_thread() -> bool:
    return any(waiting.is_for_this_thread for waiting in _waiting.copy())


def _take(is_meant: Callable[[_Waiting], bool]) -> list[BaseException]:
    if not _waiting:
        return []
    with _lock:
        taken = [waiting for waiting in _waiting if is_meant(waiting)]
        _waiting[:] = [waiting for waiting in _waiting if waiting not in taken]
        if not _waiting:
            cache_key.force_retracing(False)
    return [waiting.error for waiting in taken]


def raise_own() -> None:
    """Raises the first exception that is waiting for this thread, unless the program is ending."""
    log_orphans()
    errors = _take(lambda waiting: waiting.is_for_this_thread)
    # A launcher goes by the exit status, which another exception would replace.
    is_ending = isinstance(sys.exception(), SystemExit | KeyboardInterrupt)
    for error in errors if is_ending else errors[1:]:
        _log(error)
    if errors and not is_ending:
        raise errors[0]


def log_orphans() -> None:
    """Logs the exceptions of the threads that have ended."""
    for error in _take(lambda waiting: waiting.is_orphaned):
        _log(error)


def log_others() -> None:
    """Logs the exceptions of other threads, when no hook is left that could raise them there."""
    for error in _take(lambda waiting: not waiting.is_for_this_thread):
        _log(error)


def log_from_now_on() -> None:
    """Called at exit, when no thread will raise anything any more."""
    global _is_exiting
    with _lock:
        _is_exiting = True
        _failed_at_exit.update(waiting.threads for waiting in _waiting)
    for error in _take(lambda waiting: True):
        _log(error)


def _log(error: BaseException) -> None:
    message = "An exception on the host cannot be raised in the loop that ran the step."
    _logger.error(message, exc_info=error)
