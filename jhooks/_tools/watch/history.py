"""Keeps the last records of a watch."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jhooks._core.selectors.paths import closest
from jhooks._tools.reducers.api import Histogram
from jhooks._tools.watch.assembly import Values


class StepRecord(NamedTuple):
    """One step's values. A dict for each would take many times the memory of the numbers."""

    step: int
    columns: Mapping[str, int]  # The index of each key in `numbers`. Records share this.
    numbers: np.ndarray
    histograms: Mapping[str, Histogram]


class StepRecords:
    """The last `keep` records."""

    def __init__(self, keep: int) -> None:
        self._records = collections.deque[StepRecord](maxlen=keep)
        # Several programs may take turns, and each has keys of its own.
        self._recent_columns = collections.deque[dict[str, int]](maxlen=4)

    def add(self, values: Values, step: int, is_addition: bool) -> None:
        """An addition goes into the latest record of that step, if that is still kept."""
        if not is_addition:
            self._records.append(self._packed(values, step))
            return
        for i in reversed(range(len(self._records))):
            old = self._records[i]
            if old.step == step:
                earlier = dict(zip(old.columns, old.numbers.tolist(), strict=True))
                self._records[i] = self._packed({**earlier, **old.histograms, **values}, step)
                return

    def _packed(self, values: Values, step: int) -> StepRecord:
        columns = {key: i for i, key in enumerate(values)}
        if columns not in self._recent_columns:
            self._recent_columns.append(columns)
        shared = self._recent_columns[self._recent_columns.index(columns)]
        numbers = np.array([x if isinstance(x, float) else np.nan for x in values.values()])
        histograms = {
            key: Histogram(x.counts.copy(), x.edges.copy())  # `log` is free to change its own.
            for key, x in values.items()
            if isinstance(x, Histogram)
        }
        return StepRecord(step, shared, numbers, histograms)

    def now(self) -> list[StepRecord]:
        return list(self._records.copy())  # Unlike iterating, copying is safe while steps run.


class History(Mapping[str, Any]):
    """Maps each key to an array with an entry for each record, which is NaN if that lacks it."""

    def __init__(self, records: Sequence[StepRecord], advice: str) -> None:
        self.advice = advice  # Why there are no records, if that is known.
        self._records = records
        layouts = {id(record.columns): record.columns for record in records}
        self._keys = dict.fromkeys(key for columns in layouts.values() for key in columns)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            hint = self.advice or closest(str(key), self)
            raise KeyError(f"There is no value for {key!r}. {hint}".strip())
        found = next(record for record in self._records if key in record.columns)
        if key in found.histograms:
            return self._histograms(key, like=found.histograms[key])
        numbers = np.full(len(self._records), np.nan)
        for i, record in enumerate(self._records):
            if key in record.columns:
                numbers[i] = record.numbers[record.columns[key]]
        return numbers

    def _histograms(self, key: str, like: Histogram) -> Histogram:
        missing = Histogram(np.zeros_like(like.counts), np.full_like(like.edges, np.nan))
        rows = [record.histograms.get(key, missing) for record in self._records]
        return Histogram(np.stack([x.counts for x in rows]), np.stack([x.edges for x in rows]))

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<history of {len(self._records)} steps: {list(self._keys)}>"
