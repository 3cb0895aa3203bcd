"""Pairs the values of two runs. A loop on one side may be unrolled on the other."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jhooks._core import Key
from jhooks._core.selectors.paths import normalise
from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.results import display
from jhooks._tools.capture.results.timing import Scan, Timing

# What the other side has for the index of a loop: an axis too, the number of a call, or a number in
# its path, after that many names.
_Form: TypeAlias = Literal["axis", "call"] | int


@dataclasses.dataclass(frozen=True, eq=False)
class SiteValue:
    """The value at one site of one run, in all iterations. Its arrays are by their paths in it."""

    kind: str
    key: str
    arrays: dict[str, np.ndarray]
    timing: Timing

    def has_axes(self, loops: Sequence[Scan]) -> bool:
        pairs = itertools.product(self.arrays.values(), loops)
        return all(loop.axis < x.ndim and x.shape[loop.axis] == loop.length for x, loop in pairs)


class Iteration(NamedTuple):
    """A site's value at one index of each of `loops`."""

    site: SiteValue
    loops: tuple[Scan, ...] = ()
    indices: tuple[int, ...] = ()

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        by_axis = {loop.axis: i for loop, i in zip(self.loops, self.indices, strict=True)}
        index = tuple(
            by_axis.get(axis, slice(None)) for axis in range(max(by_axis, default=-1) + 1)
        )
        return {label: np.asarray(x[index]) for label, x in self.site.arrays.items()}

    @property
    def time(self) -> list[int]:
        time = []
        for loop, i in zip(self.site.timing.scans, self.indices, strict=False):
            time += [loop.start, -i if loop.is_reversed else i]
        return [*time, self.site.timing.position]

    @property
    def name(self) -> str:
        return display.indexed(self.site.key or display.ROOT, self.indices)


Pair: TypeAlias = tuple[Iteration, Iteration]


def site_values(
    kind: str, values: Mapping[str, PyTree], timings: Mapping[str, Timing]
) -> list[SiteValue]:
    """A value without a timing goes by its place in `values`."""
    found = []
    for position, (key, value) in enumerate(values.items()):
        site = SiteValue(kind, key, _arrays(value), timings.get(key, Timing((), position)))
        if not site.has_axes(site.timing.scans):
            site = dataclasses.replace(site, timing=Timing((), site.timing.position))
        found.append(site)
    return found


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
            leaf = leaf.detach().cpu().resolve_conj().resolve_neg()
            leaf = (leaf.double() if leaf.is_floating_point() else leaf).numpy()
        if trees.is_number(leaf):
            found[trees.dotted(keypath) or "0"] = np.asarray(leaf)
    return found


def _spelling(text: str) -> Key:
    """Linen calls `blocks_0` what PyTorch and NNX call `blocks.0`."""
    key = Key.parse(normalise(text))
    return dataclasses.replace(key, path=re.sub(r"_(\d+)(?=\.|$)", r".\1", key.path))


class _Side:
    """The sites of one run that have no twin yet."""

    def __init__(self, sites: Sequence[SiteValue]) -> None:
        self._by_key = {(site.kind, site.key): site for site in sites}
        self._by_spelling = {(site.kind, _spelling(site.key)): site for site in reversed(sites)}

    def find(self, like: SiteValue, key: Key) -> SiteValue | None:
        if key == _spelling(like.key) and (like.kind, like.key) in self._by_key:
            return self._by_key[like.kind, like.key]
        return self._by_spelling.get((like.kind, key))


def _unrolled_key(key: Key, forms: Sequence[_Form], indices: Sequence[int]) -> Key:
    names = key.path.split(".") if key.path else []
    numbers: list[list[str]] = [[] for _ in range(len(names) + 1)]
    for form, index in zip(forms, indices, strict=True):
        if form == "call":
            key = dataclasses.replace(key, call=index)
        elif form != "axis":
            numbers[form].append(str(index))
    parts = numbers[0]
    for name, after in zip(names, numbers[1:], strict=True):
        parts += [name, *after]
    return dataclasses.replace(key, path=".".join(parts))


def _pairs_in_form(site: SiteValue, forms: Sequence[_Form], others: _Side) -> Iterator[Pair]:
    loops = site.timing.scans
    kept = [i for i, form in enumerate(forms) if form == "axis"]
    gone = [loop.axis for i, loop in enumerate(loops) if i not in kept]
    like_ours = tuple(
        loops[i]._replace(axis=loops[i].axis - sum(axis < loops[i].axis for axis in gone))
        for i in kept
    )
    lengths = [loop.length for loop in like_ours]
    key = _spelling(site.key)
    for indices in np.ndindex(*(loop.length for loop in loops)):
        twin = others.find(site, _unrolled_key(key, forms, indices))
        if twin is None or len(twin.timing.scans) > len(kept):
            continue
        # A capture knows its own axes, which a vmap on one side alone may have moved.
        knows_axes = [loop.length for loop in twin.timing.scans] == lengths
        their_loops = twin.timing.scans if knows_axes else like_ours
        if twin.has_axes(their_loops):
            their_indices = tuple(indices[i] for i in kept)
            yield Iteration(site, loops, indices), Iteration(twin, their_loops, their_indices)


def _pairs_of(site: SiteValue, others: _Side, agree: Callable[[Pair], bool]) -> list[Pair]:
    """Those of a site in loops, in the form in which the other side has the most iterations.

    Paths alone may leave it open: layer 1 of `h.0` is `h.1.0` if `h` is scanned, and `h.0.1` if
    `h.0` is. Then only the right form has values that agree.
    """
    key = _spelling(site.key)
    choices: list[_Form] = ["axis", *range(len(key.path.split(".")) + bool(key.path)), "call"]
    most_calls = 1 if key.call is None else 0
    best: list[list[Pair]] = [[]]
    for forms in itertools.product(choices, repeat=len(site.timing.scans)):
        if forms.count("call") > most_calls:
            continue
        pairs = list(_pairs_in_form(site, forms, others))
        if len(pairs) > len(best[0]):
            best = [pairs]
        elif pairs and len(pairs) == len(best[0]):
            best.append(pairs)
    return best[0] if len(best) == 1 else max(best, key=lambda pairs: sum(map(agree, pairs)))


def _unpaired(sites: Sequence[SiteValue], pairs: Sequence[Pair]) -> list[SiteValue]:
    paired = {iteration.site for pair in pairs for iteration in pair}
    return [site for site in sites if site not in paired]


def pair_up(
    ours: Sequence[SiteValue], theirs: Sequence[SiteValue], agree: Callable[[Pair], bool]
) -> list[Pair]:
    """Ours comes first in each pair. They are in the order in which ours were computed."""
    pairs: list[Pair] = []
    others = _Side(theirs)
    for site in ours:
        if site.timing.scans:
            pairs += _pairs_of(site, others, agree)

    others = _Side(_unpaired(ours, pairs))
    for site in _unpaired(theirs, pairs):
        if site.timing.scans:
            pairs += [(mine, other) for other, mine in _pairs_of(site, others, agree)]

    # What is left is compared whole. So loops of different lengths show as different shapes.
    others = _Side(_unpaired(theirs, pairs))
    for site in _unpaired(ours, pairs):
        if twin := others.find(site, _spelling(site.key)):
            pairs.append((Iteration(site), Iteration(twin)))
    return sorted(pairs, key=lambda pair: pair[0].time)


def left_over(sites: Sequence[SiteValue], paired: Sequence[Iteration]) -> Iterator[Iteration]:
    """The sites that have no twin, and the iterations that have none."""
    loops = {iteration.site: iteration.loops for iteration in paired}
    done = {(iteration.site, iteration.indices) for iteration in paired}
    for site in sites:
        own = loops.get(site, ())
        for indices in np.ndindex(*(loop.length for loop in own)):
            if (site, indices) not in done:
                yield Iteration(site, own, indices)
