"""Turns a profiler's events into the time of each instruction."""

import collections
import statistics
import warnings
from collections.abc import Hashable, Iterable, Sequence, Set
from typing import Any, NamedTuple


class Interval(NamedTuple):
    """Its times are in nanoseconds.

    Attributes:
        is_queued: Whether the rest of the instruction has been left to other threads. It may then
            be running, or only waiting its turn.
    """

    device: Hashable
    instruction: str
    start: float
    end: float
    is_queued: bool = False


def intervals(planes: Iterable[Any], function: str) -> list[Interval]:
    """Those of the jitted `function`, in the planes of a `jax.profiler.ProfileData`."""
    with warnings.catch_warnings():
        # jaxlib warns as it makes the type of `stats`, and aborts the process if that is an error.
        warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
        events = [
            (plane.name, event, dict(event.stats))
            for plane in planes
            for line in plane.lines
            for event in line.events
        ]
    # A CPU may hand an instruction to other threads. Its own event then ends early, and is the
    # producer ("_p") of another, whose consumer ("_c") marks the real end.
    ends = {stats["_c"]: event.start_ns for _, event, stats in events if "_c" in stats}
    found = []
    for plane, event, stats in events:
        if "hlo_op" in stats and function in stats.get("hlo_module", ""):
            device = plane, stats.get("device_ordinal")
            found.append(Interval(device, stats["hlo_op"], event.start_ns, event.end_ns))
            if (end := ends.get(stats.get("_p"), 0)) > event.end_ns:
                found.append(Interval(device, stats["hlo_op"], event.end_ns, end, is_queued=True))
    return found


def seconds(runs: Sequence[Sequence[Interval]], ignored: Set[str]) -> dict[str, float]:
    """For each instruction, the median over the runs of its mean over the devices."""
    measured = [_of_one_run([x for x in run if x.instruction not in ignored]) for run in runs]
    names = {name for run in measured for name in run}
    return {name: statistics.median(run.get(name, 0.0) for run in measured) for name in names}


def _of_one_run(run: Sequence[Interval]) -> dict[str, float]:
    """Instructions that overlap on a device share that time, so the sum is the time it was busy."""
    by_device = collections.defaultdict[Hashable, list[tuple[float, bool, int]]](list)
    for number, interval in enumerate(run):
        by_device[interval.device] += [
            (interval.start, False, number),
            (interval.end, True, number),
        ]

    totals = collections.defaultdict[str, float](float)
    for edges in by_device.values():
        running: set[int] = set()
        previous = 0.0
        for time, is_end, number in sorted(edges):
            busy = [other for other in running if not run[other].is_queued] or running
            for other in busy:
                share = (time - previous) / len(busy)
                totals[run[other].instruction] += share / 1e9 / len(by_device)
            previous = time
            if is_end:
                running.remove(number)
            else:
                running.add(number)
    return totals
