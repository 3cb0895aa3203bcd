"""Numbers the steps of one tool, and has their readings handed to it in order."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jhooks._core import Hook
from jhooks._core.registration import registry
from jhooks._jax import HookError, traces
from jhooks._jax.effects import callbacks, passing
from jhooks._tools.steps import runs, worker
from jhooks._tools.steps.meter import Meter
from jhooks._tools.steps.outbox import Outbox
from jhooks._tools.steps.parts import OFF, PartPlan, Reading, RunPart
from jhooks._tools.steps.runs import Caller

_MOST_WAITING = 256  # A pullback may never be called. It holds up only this many later steps.


def checked_count(name: str, value: Any, least: int) -> int:
    """An array is taken too, such as the `step` of a restored `TrainState`."""
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None or not least <= count < 2**31:
        raise HookError(f"`{name}` must be an integer from {least} to 2**31 - 1, not {value!r}.")
    return count


class Arrived(NamedTuple):
    """One step, on the host.

    Attributes:
        is_for_this_process: False if several processes have run it, and another is to report it.
    """

    step: int
    readings: Sequence[Reading]
    is_for_this_process: bool


class Receiver(Protocol):
    def receive(self, arrived: Arrived) -> None:
        """Is called on the worker's thread. An exception stops the loop."""


@dataclasses.dataclass(eq=False)
class _Run:
    """The parts of one run.

    Attributes:
        first: The number of its first step. Until it `is_counted`, that is only the next one.
        token: Alive while parts may still come. It is None once it is known that none will.
        awaits_pullback: Whether it holds up the later runs until its gradients have come.
        delivered: How many of its parts the tool has had.
    """

    first: int
    token: weakref.ref[runs.RunToken] | None = None
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    parts: list[RunPart] = dataclasses.field(default_factory=list)
    is_counted: bool = False
    awaits_pullback: bool = False
    delivered: int = 0

    @property
    def has_ended(self) -> bool:
        return self.token is None or self.token() is None

    @property
    def has_gradients(self) -> bool:
        return any(part.plan.has_gradients for part in self.parts)

    def has_call_of(self, plan: PartPlan) -> bool:
        origins = {slot.gauge.origin for slot in plan.slots}
        return any(slot.gauge.origin in origins for x in self.parts for slot in x.plan.slots)


_counters = weakref.WeakSet["StepCounter"]()


class StepCounter(Meter):
    """The meter of a tool that stays on in a loop.

    Attributes:
        step: The number of the next step.
        has_counted: Whether any call has been a step.
        has_left_out: Whether any call has been an evaluation, and no step.
        has_failed: Whether the receiver has raised an error that the loop has not met yet.

    Args:
        needs_gradient: Whether a call that takes none is never a step. If not, such calls count
            until one has taken a gradient.
        checks_all: With this, the first call that takes a gradient is step `start`, whatever has
            been counted before it.
    """

    stops_when_disabled = True

    def __init__(
        self,
        who: str,
        receiver: Receiver,
        start: int,
        every: int = 1,
        *,
        needs_gradient: bool = False,
        checks_all: bool = False,
        most_rows: int = 1000,
    ) -> None:
        super().__init__(who, checked_count("every", every, least=1), checks_all, most_rows)
        self.step = checked_count("start", start, least=0)
        self.has_counted = False
        self.has_left_out = False
        self.has_failed = False
        self._receiver = receiver
        self._needs_gradient = needs_gradient
        self._hook: Callable[[], Hook | None] = lambda: None

        self._lock = threading.RLock()
        self._turn = threading.RLock()  # Held while the number of the next step is unknown.
        self._start = self.step
        self._has_seen_gradient = False
        self._has_spanned_processes = False
        self._open = collections.deque[_Run]()  # Those not yet given to the worker, oldest first.
        self._with_pullbacks = collections.deque[_Run](maxlen=_MOST_WAITING)
        self._outbox = Outbox()

    def check(self, hook: Hook, parameters: Sequence[str]) -> None:
        if traces.current() is not None:
            raise HookError(
                f"{self.who} is registered inside a transform such as jit, and would end with that "
                "trace. Call it outside, around the loop."
            )
        passing.intercept()
        worker.start()
        self._hook = weakref.ref(hook)
        _counters.add(self)

    @property
    def _is_enabled(self) -> bool:
        hook = self._hook()
        return hook is not None and hook.id in registry.shared.enabled

    def run_part(self, plan: PartPlan, launch: Callable[[int], Any]) -> None:
        is_ours = plan.slots and self._is_enabled
        if not is_ours or callbacks.is_in_callback() or passing.is_inspecting():
            launch(OFF)
            return
        caller = Caller() if plan.has_loop_of_steps else runs.caller(plan.is_program)
        # An earlier step's error is raised before this one is launched and takes its arguments.
        if self._outbox.has_error(is_in_lockstep=plan.spans_processes):
            self.wait()
        callbacks.raise_pending()
        with self._turn if plan.step_count is None else contextlib.nullcontext():
            self._launch(plan, launch, caller)

    def _launch(self, plan: PartPlan, launch: Callable[[int], Any], caller: Caller) -> None:
        with self._turn, self._lock:
            run = self._run_for(plan, caller)
            is_counted_now = not run.is_counted and self._count(run, plan, caller)
            if plan.has_gradients:
                run.awaits_pullback = False
                self._has_seen_gradient = self._has_seen_gradient or run.is_counted
        # Until a run has ended, a gradient may yet come and make it a step.
        may_count = caller.token is not None or (self._needs_gradient and plan.is_differentiated)
        first = run.first if run.is_counted or may_count or self.checks_all else OFF

        try:
            part = RunPart(plan, launch(first), caller.is_backward)
            count = plan.step_count
            if count is None and is_counted_now:
                _, count = part.steps()
                self.step += count
        except BaseException:
            if is_counted_now and caller.token is None:
                self._take_back(run, plan)
            raise
        else:
            if not plan.has_due_step(first):
                part.result = None
            run.parts.append(part)
        finally:
            if caller.token is None:
                run.token = None
            self._advance()

    def _run_for(self, plan: PartPlan, caller: Caller) -> _Run:
        """The run that a part belongs to, which is begun if it is new."""
        for run in reversed(self._open):
            if caller.token is not None and run.token and run.token() is caller.token:
                return run
            if run.thread is threading.current_thread():
                run.token = None  # An exception's traceback may be keeping its frame alive.
                break
        is_pullback = plan.is_pullback or caller.is_backward
        run = (self._forward_run_of(plan) if is_pullback else None) or _Run(self.step)
        if run not in self._open:
            self._open.append(run)
        if caller.token is None:
            run.token = weakref.ref(_IN_PROGRESS)
        else:
            run.token = weakref.ref(caller.token, lambda _: worker.submit(self._advance))
        return run

    def _forward_run_of(self, plan: PartPlan) -> _Run | None:
        """The earlier run to which a backward pass belongs."""
        fitting = [run for run in self._with_pullbacks if run.has_call_of(plan)]
        waiting = [run for run in fitting if run.awaits_pullback]
        if fitting and len(waiting) < 2:
            return (waiting or fitting)[-1]
        if not self._needs_gradient:
            return None
        if waiting:
            raise HookError(
                f"{self.who} cannot tell to which of the steps {[run.first for run in waiting]} "
                "this pullback belongs, since they ran the same jitted function. Put jit around "
                "the whole step. If you have dropped a pullback, call jhooks.flush() after that."
            )
        raise HookError(
            f"{self.who} has got a gradient whose forward pass it has not seen among its last "
            f"{_MOST_WAITING} steps. Put jit around the whole step, or disable it meanwhile."
        )

    def _count(self, run: _Run, plan: PartPlan, caller: Caller) -> bool:
        """Gives `run` its numbers, if this part shows it to be a step."""
        takes_gradient = plan.takes_gradient or caller.takes_gradient
        is_forward_only = plan.is_differentiated and not plan.takes_gradient
        has_pullback = caller.has_pullback or (caller.token is None and is_forward_only)
        if has_pullback and run not in self._with_pullbacks:
            self._with_pullbacks.append(run)

        # What one process runs alone must not put its count ahead of the others'.
        if plan.spans_processes and not self._has_spanned_processes:
            self._has_spanned_processes = True
            self._has_seen_gradient = False
            self.step = run.first = self._start
        is_local_aside = self._has_spanned_processes and not plan.spans_processes
        is_evaluation = not takes_gradient and (self._needs_gradient or self._has_seen_gradient)
        if is_local_aside or is_evaluation:
            self.has_left_out = self.has_left_out or is_evaluation
            return False

        if takes_gradient and not self._has_seen_gradient:
            self._has_seen_gradient = True
            if self.checks_all:
                self.step = self._start
        self.has_counted = run.is_counted = True
        run.awaits_pullback = self._needs_gradient and caller.has_pullback
        run.first = self.step
        self.step += plan.step_count or 0
        return True

    def assign(self, step: int) -> None:
        with self._lock:
            self.step = self._start = checked_count("step", step, least=0)

    def _take_back(self, run: _Run, plan: PartPlan) -> None:
        """A call that has failed is no step, unless another thread has counted on since."""
        with self._lock:
            run.is_counted = False
            if self.step == run.first + (plan.step_count or 0):
                self.step = run.first

    def _advance(self, is_flushing: bool = False) -> None:
        """Gives the worker each run that has ended, unless an earlier one holds it up."""
        with self._lock:
            while self._open and self._open[0].has_ended:
                run = self._open[0]
                if run.awaits_pullback and not is_flushing and len(self._open) <= _MOST_WAITING:
                    return
                run.awaits_pullback = False
                parts = list(run.parts)
                has_results = any(part.result is not None for part in parts[run.delivered :])
                if has_results and (run.is_counted or self.checks_all):
                    deliver = functools.partial(self._deliver, run, parts)
                    self._outbox.send(deliver, run.thread, parts[-1].result)
                self._open.popleft()

    def _deliver(self, run: _Run, parts: list[RunPart]) -> None:
        """Runs on the worker's thread. Only a run of one part can have several steps."""
        old_count = run.delivered
        if old_count == len(parts):  # An interrupt has left the run open after it was sent.
            return
        run.delivered = len(parts)
        first = run.first
        try:
            jax.block_until_ready([part.result for part in parts])
        except jax.errors.JaxRuntimeError:  # The user meets that in the step's own results.
            return
        last = parts[-1]
        plan = last.plan
        count = plan.step_count
        if plan.spans_processes or count is None:
            first, count = last.steps()
        steps = range(first, first + plan.rows) if self.checks_all else plan.due_steps(first, count)
        is_for_this_process = plan.first_process in (None, jax.process_index())

        errors = []
        for row, step in enumerate(steps[: plan.rows] if first != OFF else ()):
            if self._hook() in registry.muted:  # The tool's own function has switched it off.
                break
            readings = [
                reading
                for number, part in enumerate(parts)
                for reading in part.readings(row, number, is_new=number >= old_count)
            ]
            if not readings:
                continue
            try:
                self._receiver.receive(Arrived(step, readings, is_for_this_process))
            except Exception as error:
                # The later steps of the call have run too, and are not lost.
                errors.append(error)
                self.has_failed = True
        if len(steps) > plan.rows:
            errors.append(
                HookError(
                    f"{self.who} has room for {plan.rows} records of one while_loop, but that has "
                    f"gone on to step {first + count - 1}. Raise `keep` or `every`, or use scan."
                )
            )
        if errors:
            raise errors[0]

    def wait(self) -> None:
        """Waits until the tool has had every run that has ended, and keeps the first error."""
        self.catch_up()
        self.has_failed = False
        self._outbox.collect_errors()

    def catch_up(self) -> None:
        """Waits as `wait` does, and leaves any error for later."""
        if callbacks.is_in_callback():
            return
        token = runs.caller(is_program=False).token
        with self._lock:
            for run in self._open:
                is_own = run.thread is threading.current_thread() or not self._is_enabled
                if is_own and run.token and run.token() not in (token, _IN_PROGRESS):
                    run.token = None
            self._advance(is_flushing=True)
        self._outbox.wait()


_IN_PROGRESS = runs.RunToken()  # That of each run which is one part, while that is being launched.


# This is imported after `callbacks`, so at exit it runs before that logs the errors that are left.
@atexit.register
def _wait_for_all() -> None:
    for counter in list(_counters):
        counter.wait()


callbacks.on_flush.append(_wait_for_all)
