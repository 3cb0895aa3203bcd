"""Compares the values of two runs, site by site, in the order in which they were computed."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jhooks._core.selectors.paths import closest
from jhooks._jax import HookError
from jhooks._tools.capture.results import display, pairing
from jhooks._tools.capture.results.fillers import Runs
from jhooks._tools.capture.results.pairing import Iteration, Pair, SiteValue

_MAX_LISTED = 20  # The most unmatched paths that are printed for each side.
_MASK = 1e3  # The least magnitude of a masked entry.
_GAP = 100  # A positive one is also this many times as large as any that is not masked.


def _is_masked(x: np.ndarray) -> np.ndarray:
    """Such entries say nothing of the size of the rest. Before a minimum, a mask is positive."""
    is_masked = ~np.isfinite(x) | (x.real <= -_MASK)
    is_large = ~is_masked & (x.real >= _MASK)
    largest_other = np.abs(x[~is_masked & ~is_large]).max(initial=0)
    stand_apart = 0 < _GAP * largest_other <= x.real[is_large].min(initial=math.inf)
    return is_masked | is_large if stand_apart else is_masked


class Tolerance(NamedTuple):
    rtol: float
    atol: float | None

    def around(self, reference: np.ndarray) -> np.ndarray:
        """How far a value may be from each entry of `reference`."""
        atol = self.atol
        if atol is None:
            unmasked = reference[~_is_masked(reference)]
            atol = self.rtol / 10 * _norm(unmasked) / math.sqrt(max(unmasked.size, 1))
        return atol + self.rtol * np.abs(reference)


@dataclasses.dataclass(frozen=True)
class ComparedSite:
    """One site of a comparison, in one iteration. The numbers are over all its arrays.

    Attributes:
        kind: Such as "output".
        path: Its key.
        indices: The iteration of each loop around it, outermost first.
        agrees: Whether it has the same shapes, and numbers within the tolerances.
        error: The largest difference. It is Inf if a shape differs, and the next two are NaN.
        relative_error: The norm of the difference, over that of the other's value.
        cosine: That of the angle between the two values.
    """

    kind: str
    path: str
    indices: tuple[int, ...]
    agrees: bool
    error: float
    relative_error: float
    cosine: float

    @property
    def index(self) -> int | None:
        """The iteration of the innermost loop around it, or None."""
        return self.indices[-1] if self.indices else None


def _norm(x: np.ndarray) -> float:
    """It divides first, since the squares of a float64 could overflow."""
    largest = float(np.abs(x).max(initial=0))
    return largest * float(np.linalg.norm(x / largest)) if 0 < largest < math.inf else largest


def _flat(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64).ravel()


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: Tolerance) -> bool:
    """NaN equals NaN. A float agrees with no integer but the nearest."""
    are_whole = [x.dtype.kind in "biu" or "int" in x.dtype.name for x in (ours, theirs)]
    if all(are_whole):
        return bool((ours == theirs).all())
    x = _flat(ours)
    y = _flat(theirs)
    allowed = tolerance.around(y)
    if any(are_whole):
        allowed = np.minimum(allowed, 0.5)
    is_close = np.isfinite(y) & (np.abs(x - y) <= allowed)
    return bool((is_close | (x == y) | (np.isnan(x) & np.isnan(y))).all())


def _distances(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    """The error, the relative error and the cosine."""
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0.0, 0.0, 1.0
    error = np.abs(ours[differs] - theirs[differs]).max()

    # A mask that both have would make any two arrays look alike.
    counts = ~(_is_masked(ours) & _is_masked(theirs))
    if not differs[counts].any():
        counts |= differs
    ours = ours[counts]
    theirs = theirs[counts]
    relative = np.divide(_norm(ours - theirs), _norm(theirs))
    cosine = np.vdot(ours / _norm(ours), theirs / _norm(theirs)).real
    return float(error), float(relative), float(np.clip(cosine, -1, 1))


def _compared(pair: Pair, tolerance: Tolerance) -> tuple[ComparedSite | None, list[str]]:
    """It is None if the values have no array in common. The words are for the table."""
    ours, theirs = (iteration.arrays for iteration in pair)
    labels = list(dict.fromkeys([*ours, *theirs]))
    remarks = []
    common = []
    for label in labels:
        name = f"[{label}] " if len(labels) > 1 else ""
        if label not in ours or label not in theirs:
            remarks.append(f"{name}only {'here' if label in ours else 'there'}")
            continue
        x = ours[label]
        y = theirs[label]
        common.append((x, y))
        if x.shape != y.shape:
            remarks.append(f"{name}shapes differ: {list(x.shape)} and {list(y.shape)}")
        elif not _agree(x, y, tolerance):
            remarks.append(f"{name}differs")
    if not common:
        return None, remarks

    agrees = len(remarks) == len(labels) - len(common)
    distances = math.inf, math.nan, math.nan
    if all(x.shape == y.shape for x, y in common):
        sides = zip(*common, strict=True)
        distances = _distances(*(np.concatenate(list(map(_flat, side))) for side in sides))
    site, _, indices = pair[0]
    row = ComparedSite(site.kind, site.key, indices, agrees, *distances)
    return row, ["ok", *remarks] if agrees else remarks


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `Captured.compare` returns. It is true if all agrees, and prints as a table.

    Attributes:
        rows: Each site that both sides have, in order of execution.
    """

    rows: tuple[ComparedSite, ...]
    _text: str
    _doubt: str  # Why the first to differ is not known, if it is not.

    def __bool__(self) -> bool:
        return all(row.agrees for row in self.rows)

    def _first_row(self) -> ComparedSite | None:
        if self._doubt:
            raise HookError(self._doubt)
        return next((row for row in self.rows if not row.agrees), None)

    @property
    def first(self) -> str | None:
        """The key of the first site that differs, or None."""
        row = self._first_row()
        return row.path if row else None

    @property
    def index(self) -> int | None:
        """Its iteration in the innermost loop around it, such as its layer, or None."""
        row = self._first_row()
        return row.index if row else None

    def __repr__(self) -> str:
        return self._text


@np.errstate(all="ignore")  # NaN and Inf are ordinary values here.
def compare(
    ours: Sequence[SiteValue],
    theirs: Sequence[SiteValue],
    tolerance: Tolerance,
    runs: Mapping[str, Mapping[str, Runs]],
) -> Comparison:
    """`runs` are ours, by kind and key."""

    def agree(pair: Pair) -> bool:
        row, _ = _compared(pair, tolerance)
        return row is not None and row.agrees

    pairs = pairing.pair_up(ours, theirs, agree)
    results = [(pair[0], *_compared(pair, tolerance)) for pair in pairs]
    rows = {iteration: row for iteration, row, _ in results if row}
    if not rows:
        raise HookError(
            f"The two runs have nothing to compare. {_why_nothing(ours, theirs, pairs)}"
        )

    has_kinds = len({row.kind for row in rows.values()}) > 1
    lines = [display.grid([_cells(*result, has_kinds) for result in results])]
    lines += _unmatched("Only here", pairing.left_over(ours, [mine for mine, _ in pairs]))
    lines += _unmatched("Only there", pairing.left_over(theirs, [other for _, other in pairs]))

    first = next((iteration for iteration, row in rows.items() if not row.agrees), None)
    doubt = ""
    if first is None:
        lines.append("No array that was compared differs.")
    else:
        doubt = next(_doubts(first, ours, runs), "")
        lines.append(doubt or f"The first to differ is the {first.site.kind} of {first.name}.")
    return Comparison(tuple(rows.values()), "\n".join(lines), doubt)


def _doubts(
    first: Iteration, sites: Sequence[SiteValue], runs: Mapping[str, Mapping[str, Runs]]
) -> Iterator[str]:
    """The difference may have begun in an iteration of a `while_loop` that was not kept."""
    loops_of_first = {loop.start for loop in first.site.timing.scans}
    for site in sites:
        own = runs[site.kind].get(site.key)
        if own is None:
            continue
        if own.dropped is None:  # Only the last is kept.
            has_lost = site is first.site and np.max(own.counts) > 1
        else:
            is_in_other_loop = any(loop.start not in loops_of_first for loop in site.timing.scans)
            is_earlier = is_in_other_loop and site.timing.position < first.site.timing.position
            has_lost = is_earlier and np.any(own.dropped)
        if has_lost:
            yield (
                f"The {first.site.kind} of {first.name} differs, but may not be the first to: "
                f"earlier iterations of {site.key or display.ROOT} were dropped. Capture both runs "
                f"with max_iterations={np.max(own.counts)}."
            )


def _cells(
    iteration: Iteration, row: ComparedSite | None, remarks: list[str], with_kind: bool
) -> dict[str, str]:
    cells = {"kind": iteration.site.kind} if with_kind else {}
    cells["path"] = iteration.name
    cells["max error"] = f"{row.error:.2g}" if row else ""
    cells["relative"] = f"{row.relative_error:.2g}" if row else ""
    cells["cosine"] = f"{row.cosine:.6g}" if row else ""
    cells["result"] = "; ".join(remarks)
    return cells


def _unmatched(title: str, left_over: Iterable[Iteration]) -> list[str]:
    names = list(dict.fromkeys(iteration.name for iteration in left_over))
    if len(names) > _MAX_LISTED:
        names[_MAX_LISTED:] = [f"and {len(names) - _MAX_LISTED} more"]
    return [f"{title}: {', '.join(names)}"] if names else []


def _why_nothing(
    ours: Sequence[SiteValue], theirs: Sequence[SiteValue], pairs: Sequence[Pair]
) -> str:
    if pairs:
        mine, other = pairs[0]
        example = f"{mine.name} has {list(mine.arrays)} here, and {list(other.arrays)} there"
        return f"Where both have a path, its arrays have other names. For example, {example}."
    if not theirs:
        return "The other has no values of the kinds that were captured here."
    hint = closest(theirs[0].key, [site.key for site in ours])
    return f"No path of the other, such as {theirs[0].key!r}, was captured here. {hint}".strip()
