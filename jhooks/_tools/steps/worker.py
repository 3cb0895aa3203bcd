"""The thread on which a step's numbers are awaited and logged, so that the loop need not wait.

An executor would not do. A task may be added by a finalizer, for which only a `SimpleQueue` is
safe, and the last tasks are added at exit, when executors have shut down.
"""

import functools
import queue
import threading
from collections.abc import Callable

_tasks = queue.SimpleQueue[Callable[[], None]]()


def _work() -> None:
    while True:
        _tasks.get()()


@functools.cache
def start() -> None:
    threading.Thread(target=_work, name="jhooks", daemon=True).start()


def submit(task: Callable[[], None]) -> None:
    """Has `task`, which must not raise, run after all the earlier ones."""
    _tasks.put(task)
