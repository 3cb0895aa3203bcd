"""Counts calls as the program makes them, however often JAX runs the Python that makes them.

The body of a loop is one place in a program, but its Python may run several times. JAX traces it
again if the carry changes type, `nn.scan` tries it out first, and under `jax.disable_jit` it runs
once for each iteration. Only the first real run counts. The others get that run's numbers again.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable

from jhooks._jax.frames import BodyRun


@dataclasses.dataclass
class _Body:
    """The latest run of a loop's body, the counts before its first, and where this one counts."""

    run: BodyRun
    at_start: collections.Counter[Hashable]
    counts: collections.Counter[Hashable]


class Counts:
    """How often each key has come up so far."""

    def __init__(self) -> None:
        self._totals = collections.Counter[Hashable]()  # Without the runs that repeat another.
        self._bodies: dict[Hashable, _Body] = {}

    def inside(self, runs: Iterable[BodyRun]) -> collections.Counter[Hashable]:
        """The counter to read and increment for a call inside `runs`, given outermost first."""
        counts = self._totals
        for run in runs:
            body = self._bodies.get(run.body)
            if body is None:
                own = counts.copy() if run.is_trial else counts
                body = _Body(run, counts.copy(), own)
            elif body.run != run:
                body = _Body(run, body.at_start, body.at_start.copy())
            self._bodies[run.body] = body
            counts = body.counts
        return counts

    def forget_frames(self) -> None:
        """Called when the counting ends, since an unrolled run is known by its frame."""
        self._bodies.clear()
