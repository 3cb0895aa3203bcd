"""When each captured value was computed, by which a comparison orders the iterations of a loop."""

from typing import Any, NamedTuple

from jhooks._jax import trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.events import Event


class Scan(NamedTuple):
    """One leading axis of a value that comes from a scan, or from a `while_loop`."""

    axis: int
    length: int
    is_reversed: bool
    start: int  # Where the scan begins among the values of the program.


class Timing(NamedTuple):
    """When a value was computed.

    Attributes:
        scans: Those around it, outermost first.
        position: Its place among the values of the program.
        rank: How many axes its first array had.
    """

    scans: tuple[Scan, ...]
    position: int
    rank: int = 0

    def for_value(self, value: PyTree) -> "Timing":
        """This for the value as it is now. A `vmap` around the capture has put an axis in front."""
        added = rank_of(value) - self.rank
        if added < 0:  # Nothing tells which axes have gone.
            return Timing((), self.position)
        scans = tuple(scan._replace(axis=scan.axis + added) for scan in self.scans)
        return Timing(scans, self.position, self.rank + added)


def rank_of(value: PyTree) -> int:
    arrays, _ = trees.split(value, trees.is_shaped)
    return len(arrays[0].shape) if arrays else 0


def of(event: Event, value: PyTree) -> Timing:
    loops = [(i, axis) for i, axis in enumerate(event.axes) if axis.kind != "vmap"]
    scans = [
        Scan(i, axis.size, axis.reverse, start)
        for (i, axis), start in zip(loops, event.loop_starts, strict=True)
        if isinstance(axis.size, int)  # A length may be symbolic.
    ]
    return Timing(tuple(scans), event.position, rank_of(value))


def to_builtins(timings: dict[str, dict[str, Timing]]) -> dict[str, dict[str, Any]]:
    def convert(timing: Timing) -> tuple[Any, ...]:
        return list(map(tuple, timing.scans)), timing.position, timing.rank

    return {kind: {key: convert(x) for key, x in own.items()} for kind, own in timings.items()}


def from_builtins(pickled: dict[str, dict[str, Any]]) -> dict[str, dict[str, Timing]]:
    def convert(scans: list[Any], position: int, rank: int) -> Timing:
        return Timing(tuple(Scan(*scan) for scan in scans), position, rank)

    return {kind: {key: convert(*x) for key, x in own.items()} for kind, own in pickled.items()}
