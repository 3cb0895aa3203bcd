"""When each captured value was computed, by which a comparison orders the layers of a scan."""

from typing import Any, NamedTuple

from jhooks._capture.events import Event


class Scan(NamedTuple):
    """One leading axis of a value that comes from a scan."""

    axis: int
    length: int
    is_reversed: bool
    start: int  # Where the scan begins among the values of the program.


class Timing(NamedTuple):
    """When a value was computed: the scans around it, outermost first, and its own position."""

    scans: tuple[Scan, ...]
    position: int


def of(event: Event) -> Timing:
    loops = [(i, axis) for i, axis in enumerate(event.axes) if axis.kind != "vmap"]
    scans = [
        Scan(i, axis.size, axis.reverse, start)
        for (i, axis), start in zip(loops, event.loop_starts, strict=True)
        if axis.kind == "scan" and isinstance(axis.size, int)  # A length may be symbolic.
    ]
    return Timing(tuple(scans), event.position)


def to_builtins(timings: dict[str, dict[str, Timing]]) -> dict[str, dict[str, Any]]:
    return {
        kind: {key: (list(map(tuple, scans)), position) for key, (scans, position) in own.items()}
        for kind, own in timings.items()
    }


def from_builtins(pickled: dict[str, dict[str, Any]]) -> dict[str, dict[str, Timing]]:
    def convert(scans: list[Any], position: int) -> Timing:
        return Timing(tuple(Scan(*scan) for scan in scans), position)

    return {kind: {key: convert(*x) for key, x in own.items()} for kind, own in pickled.items()}
