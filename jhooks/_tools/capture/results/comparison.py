"""Compares the values of two runs, site by site, in the order in which they were computed."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jhooks._core import Key
from jhooks._core.selectors.paths import closest, normalise
from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.results import display
from jhooks._tools.capture.results.timing import Scan, Timing

_MAX_LISTED = 20  # The most unmatched paths that are printed for each side.


@dataclasses.dataclass(frozen=True, eq=False)
class LayerValue:
    """The value at one site, in one layer if that is scanned."""

    kind: str
    key: str
    index: tuple[int, ...]
    value: PyTree
    timing: Timing

    @property
    def time(self) -> list[int]:
        time = []
        for scan, i in zip(self.timing.scans, self.index, strict=True):
            time += [scan.start, -i if scan.is_reversed else i]
        return [*time, self.timing.position]

    @property
    def name(self) -> str:
        return display.indexed(self.key or display.ROOT, self.index)


_Address: TypeAlias = tuple[str, str, tuple[int, ...]]  # A kind, a spelling of a key, and an index.


def entries(
    kind: str, values: Mapping[str, PyTree], timings: Mapping[str, Timing]
) -> list[LayerValue]:
    """An entry for each layer of each value. One without a timing goes by its place in `values`."""
    found = []
    for position, (key, value) in enumerate(values.items()):
        timing = timings.get(key, Timing((), position))
        arrays = _arrays(value)
        if not all(_has_axes(x, timing.scans) for x in arrays.values()):
            timing = Timing((), timing.position)
        for index in np.ndindex(*(scan.length for scan in timing.scans)):
            layer = {label: _layer(x, timing.scans, index) for label, x in arrays.items()}
            found.append(LayerValue(kind, key, index, layer, timing))
    return found


def _has_axes(x: np.ndarray, scans: tuple[Scan, ...]) -> bool:
    return all(scan.axis < x.ndim and x.shape[scan.axis] == scan.length for scan in scans)


def _layer(x: np.ndarray, scans: tuple[Scan, ...], index: tuple[int, ...]) -> np.ndarray:
    by_axis = {scan.axis: i for scan, i in zip(scans, index, strict=True)}
    return x[tuple(by_axis.get(axis, slice(None)) for axis in range(x.ndim))]


def _with_plain_dicts(value: PyTree) -> PyTree:
    """The outputs of Transformers are mappings, which JAX does not look into."""

    def convert(x: object) -> object:
        if isinstance(x, Mapping):
            return {key: _with_plain_dicts(entry) for key, entry in x.items()}
        return x

    return jax.tree.map(convert, value, is_leaf=lambda x: isinstance(x, Mapping))


def _arrays(value: PyTree) -> dict[str, np.ndarray]:
    """The numbers in a value, by their paths in it. A bare array counts as a tuple of one."""
    found = {}
    for keypath, leaf in jax.tree.leaves_with_path(_with_plain_dicts(value)):
        if isinstance(leaf, jax.core.Tracer):
            raise HookError("compare() needs real arrays. Call it outside jit.")
        if trees.is_array(leaf) and trees.is_key(leaf):
            leaf = jax.random.key_data(leaf)
        if hasattr(leaf, "detach"):  # PyTorch's tensor. NumPy takes none of its bfloat16.
            leaf = leaf.detach().cpu()
            leaf = (leaf.double() if leaf.is_floating_point() else leaf).numpy()
        if trees.is_number(leaf):
            found[trees.dotted(keypath) or "0"] = np.asarray(leaf)
    return found


def _names(key: str) -> list[str]:
    """Linen calls `blocks_0` what PyTorch and NNX call `blocks.0`."""
    parsed = Key.parse(normalise(key))
    path = re.sub(r"_(\d+)(?=\.|$)", r".\1", parsed.path)
    return str(dataclasses.replace(parsed, path=path)).split(".")


def _addresses(entry: LayerValue) -> Iterator[_Address]:
    """The exact address of `entry`, and then those that it would have in a scanned model."""
    yield entry.kind, entry.key, entry.index
    # Whatever follows the module's path stays, as in `blocks.3:relu`.
    path = re.split("[:#]", entry.key)[0]
    tail = entry.key.removeprefix(path)
    names = _names(path)
    numbered = [i for i, name in enumerate(names) if name.isdecimal()]
    for count in range(1 if entry.index else len(numbered) + 1):
        for chosen in itertools.combinations(numbered, count):
            rest = [name for i, name in enumerate(names) if i not in chosen]
            index = tuple(int(names[i]) for i in chosen)
            yield entry.kind, ".".join(rest) + tail, entry.index or index


def _pairs(ours: list[LayerValue], theirs: list[LayerValue]) -> dict[LayerValue, LayerValue]:
    """Pairs entries that have one key, and then a scanned layer with its unrolled twin."""
    exact = {next(_addresses(entry)): entry for entry in theirs}
    pairs = {}
    for entry in ours:
        if twin := exact.pop(next(_addresses(entry)), None):
            pairs[entry] = twin

    unpaired = dict.fromkeys(exact.values())
    by_address: dict[_Address, list[LayerValue]] = {}
    for entry in unpaired:
        for address in _addresses(entry):
            by_address.setdefault(address, []).append(entry)
    for entry in ours:
        for address in () if entry in pairs else _addresses(entry):
            _, _, index = address
            for twin in by_address.get(address, ()):
                # Two paths that both have their numbers must have them in the same places.
                is_alike = entry.index or twin.index or not index
                if is_alike and twin in unpaired and entry not in pairs:
                    pairs[entry] = twin
                    del unpaired[twin]
    return pairs


class _ComparedArray(NamedTuple):
    entry: LayerValue
    label: str  # Which array of the value, if that has several.
    error: float | None  # None if the shapes differ.
    result: str


def _compare_arrays(
    ours: np.ndarray, theirs: np.ndarray, rtol: float, atol: float
) -> tuple[float, bool]:
    """The largest difference, and whether all are within the tolerances. NaN equals NaN."""
    dtype = np.complex128 if "c" in (ours.dtype.kind, theirs.dtype.kind) else np.float64
    ours = ours.astype(dtype)
    theirs = theirs.astype(dtype)
    with np.errstate(all="ignore"):
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        error = np.where(is_same, 0, np.abs(ours - theirs)).max(initial=0)
        return float(error), np.allclose(ours, theirs, rtol, atol, equal_nan=True)


def _rows(
    ours: LayerValue, theirs: LayerValue, rtol: float, atol: float
) -> Iterator[_ComparedArray]:
    labels = list(dict.fromkeys([*ours.value, *theirs.value]))
    for label in labels:
        shown = label if len(labels) > 1 else ""
        x = ours.value.get(label)
        y = theirs.value.get(label)
        if x is None or y is None:
            yield _ComparedArray(ours, shown, None, "only there" if x is None else "only here")
        elif x.shape != y.shape:
            yield _ComparedArray(
                ours, shown, None, f"shapes differ: {list(x.shape)} and {list(y.shape)}"
            )
        else:
            error, is_close = _compare_arrays(x, y, rtol, atol)
            yield _ComparedArray(ours, shown, error, "ok" if is_close else "differs")


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `Captured.compare` returns. It prints as a table.

    Attributes:
        first: The key of the first site whose numbers differ, or None.
        index: Its layer in the innermost scan around it, or None.
    """

    first: str | None
    index: int | None
    _text: str

    def __repr__(self) -> str:
        return self._text


def compare(
    ours: list[LayerValue], theirs: list[LayerValue], rtol: float, atol: float
) -> Comparison:
    ours = sorted(ours, key=lambda entry: entry.time)
    pairs = _pairs(ours, theirs)
    rows = [row for x in ours if x in pairs for row in _rows(x, pairs[x], rtol, atol)]
    if all(row.error is None for row in rows):
        raise HookError(f"The two runs have nothing to compare. {_why_nothing(ours, theirs, rows)}")

    has_kinds = len({row.entry.kind for row in rows}) > 1
    lines = [display.grid([_cells(row, has_kinds) for row in rows])]
    paired = set(pairs.values())
    lines += _unmatched("Only here", [entry for entry in ours if entry not in pairs])
    lines += _unmatched("Only there", [entry for entry in theirs if entry not in paired])
    if skipped := sum(row.error is None for row in rows):
        lines.append(f"Not compared: {skipped} of the {len(rows)} arrays in the table.")

    first = next((row.entry for row in rows if row.result == "differs"), None)
    if first is None:
        return Comparison(None, None, "\n".join([*lines, "No array that was compared differs."]))
    lines.append(f"The first to differ is the {first.kind} of {first.name}.")
    return Comparison(first.key, first.index[-1] if first.index else None, "\n".join(lines))


def _cells(row: _ComparedArray, with_kind: bool) -> dict[str, str]:
    cells = {"kind": row.entry.kind} if with_kind else {}
    cells["path"] = f"{row.entry.name} [{row.label}]" if row.label else row.entry.name
    cells["max error"] = "" if row.error is None else f"{row.error:.2g}"
    cells["result"] = row.result
    return cells


def _unmatched(title: str, left_over: list[LayerValue]) -> list[str]:
    names = list(dict.fromkeys(entry.name for entry in left_over))
    if len(names) > _MAX_LISTED:
        names[_MAX_LISTED:] = [f"and {len(names) - _MAX_LISTED} more"]
    return [f"{title}: {', '.join(names)}"] if names else []


def _why_nothing(
    ours: list[LayerValue], theirs: list[LayerValue], rows: list[_ComparedArray]
) -> str:
    if rows:
        example = f"{rows[0].entry.name}, {rows[0].result}"
        return f"Where both have a path, its arrays are unlike. For example: {example}."
    if not theirs:
        return "The other has no values of the kinds that were captured here."
    hint = closest(theirs[0].key, [entry.key for entry in ours])
    return f"No path of the other, such as {theirs[0].key!r}, was captured here. {hint}".strip()
