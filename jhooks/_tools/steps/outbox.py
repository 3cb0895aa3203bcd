"""What the worker has yet to hand to one tool, and the errors that this has raised.

A `KeyboardInterrupt` may come between any two calls here, and must not leave a later wait hanging.
So waiting is done on a plain lock: an `Event` is written in Python, and can be left locked.
"""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jhooks._jax.effects import callbacks, host_errors
from jhooks._tools.steps import worker

_MOST_QUEUED = 32  # With this many calls undelivered, the loop waits for the oldest.
_MOST_ENDED = 3  # It does with this many, if the oldest has ended and only the worker is behind.


@dataclasses.dataclass(eq=False)
class _Delivery:
    thread: threading.Thread
    result: Any  # The last of its run.
    is_done: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def has_ended(self) -> bool:
        return self.result is None or isinstance(self.result, np.ndarray) or self.result.is_ready()

    def attempt(self, deliver: Callable[[], None]) -> None:
        try:
            with jax.transfer_guard_device_to_host("allow"):
                callbacks.as_callback(deliver)
        except BaseException as error:
            self.error = error
        finally:
            self.is_done = True
            self._gate.release()

    def wait(self) -> None:
        if not self.is_done:
            with self._gate:
                pass


class Outbox:
    """The deliveries whose outcome the loop has not looked at, oldest first."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._deliveries = collections.deque[_Delivery]()

    def send(self, deliver: Callable[[], None], thread: threading.Thread, result: Any) -> None:
        """Has the worker call `deliver`, which waits for `result`. An error is for `thread`."""
        delivery = _Delivery(thread, result)
        worker.submit(functools.partial(delivery.attempt, deliver))
        with self._lock:
            self._deliveries.append(delivery)

    def has_error(self, is_in_lockstep: bool) -> bool:
        """Waits if the worker is too far behind, and says whether an old delivery has failed.

        Several processes must all raise at the same call, so they look only at what is that old.
        """
        while True:
            with self._lock:
                count = len(self._deliveries)
                if not count:
                    return False
                oldest = self._deliveries[0]
            is_behind = count >= _MOST_ENDED and oldest.has_ended
            can_look = (is_behind or oldest.is_done) and not is_in_lockstep
            if count < _MOST_QUEUED and not can_look:
                return False
            oldest.wait()
            if oldest.error is not None:
                return True
            with self._lock:
                if oldest in self._deliveries:
                    self._deliveries.remove(oldest)

    def wait(self) -> None:
        with self._lock:
            deliveries = list(self._deliveries)
        for delivery in deliveries:
            delivery.wait()

    def collect_errors(self) -> None:
        """Forgets the deliveries that are done, and keeps the first error for the loop to meet."""
        with self._lock:
            done = [delivery for delivery in self._deliveries if delivery.is_done]
            for delivery in done:
                self._deliveries.remove(delivery)
        first_errors: dict[threading.Thread, BaseException] = {}
        for delivery in done:
            if delivery.error is not None:
                first_errors.setdefault(delivery.thread, delivery.error)
        for thread, error in first_errors.items():
            host_errors.keep_or_log(error, frozenset([thread]))
