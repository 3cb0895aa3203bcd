"""What `capture` returns."""

import dataclasses
import operator
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import Key
from jhooks._core.selectors.paths import closest, normalise
from jhooks._core.selectors.selector import NAME_ONLY, Selector
from jhooks._jax import HookError, trees
from jhooks._jax.types import PyTree
from jhooks._tools.capture.events import GRADIENTS, Event, check_distinct
from jhooks._tools.capture.results import comparison, display, fillers, pairing, timing
from jhooks._tools.capture.results.comparison import Comparison, Tolerance
from jhooks._tools.capture.results.fillers import Runs
from jhooks._tools.capture.results.timing import Timing

MAX_SCALARS = 1024  # The size of the largest array that `Captured.scalars` takes.

# One value, split into its arrays and the rest, since only arrays can be returned from `jit`.
_Entry: TypeAlias = tuple[list[Any], trees.Skeleton]
# An entry in a pickle of format 2: its arrays, a template, `Skeleton.taken` and `Skeleton.rest`.
_PickledEntry: TypeAlias = tuple[list[Any], PyTree, tuple[bool, ...], tuple[Any, ...]]
_PickledKinds: TypeAlias = dict[str, dict[str, _PickledEntry]]


def _without_call_numbers(key: str) -> set[str]:
    """For `block#1:relu#0`, the keys `block:relu#0`, `block#1:relu` and `block:relu`."""
    parsed = Key.parse(key)
    without_first = dataclasses.replace(parsed, call=None)
    without_last = dataclasses.replace(parsed, function_call=None)
    without_both = dataclasses.replace(without_first, function_call=None)
    return {str(without_first), str(without_last), str(without_both)}


@dataclasses.dataclass(frozen=True)
class _ValuesStructure:
    """The static part of `Values`. Outputs and their gradients have the same.

    Attributes:
        skeletons: Each path, with the skeleton of its value, in the order of the leaves.
        listed: The paths, in the order in which they are iterated.
    """

    skeletons: tuple[tuple[str, trees.Skeleton], ...]
    listed: tuple[str, ...] = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        """JAX quotes this if two structures differ."""
        counts = {name: sum(skeleton.taken) for name, skeleton in self.skeletons}
        return (
            f"<captured values, with this many arrays at each path: {counts}. A site that no "
            "gradient reaches has none, and nor has an integer. Leave those out of `at`>"
        )


@jax.tree_util.register_pytree_with_keys_class
class Values(Mapping[str, Any]):
    """Maps paths to values. Unlike a dict, it keeps its order through `jit`.

    As a pytree, it has its leaves in the order of the outputs, whatever kind they are of.
    """

    # For display, the runs of the calls under `cond` or `while_loop`. `Captured` sets them. The
    # default is on the class, since a pickle of format 1 is loaded without `__init__`.
    _runs: Mapping[str, Runs] = types.MappingProxyType({})

    _leaf_order: tuple[str, ...] = ()  # By default, that of the entries.

    def __init__(self, entries: Mapping[str, _Entry], leaf_order: Iterable[str] = ()) -> None:
        self._entries = dict(entries)
        self._leaf_order = tuple(name for name in leaf_order if name in entries)

    @classmethod
    def of(cls, values: Mapping[str, PyTree]) -> Self:
        return cls({name: trees.split(value) for name, value in values.items()})

    def __getitem__(self, path: str) -> PyTree:
        name = path
        if isinstance(path, str) and path not in self._entries:
            name = normalise(path)
        if name in self._entries:
            arrays, skeleton = self._entries[name]
            return skeleton.fill(arrays)
        calls = [key for key in self if name in _without_call_numbers(key)]
        if calls:
            raise KeyError(f"{path!r} was called more than once. Ask for one of {calls}.")
        raise KeyError(f"There is no value for {path!r}. {closest(str(path), self)}".strip())

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle that named this private class would break if the class moved. So it is pickled
        # as the only kind of a `Captured`, which is public, and unpickled as `holder[""]`.
        holder = Captured([self], runs={}, _kinds=("",), _order=_Order(self._leaf_order))
        return operator.getitem, (holder, "")

    def __repr__(self) -> str:
        return display.table({"": self}, {"": self._runs})

    __treescope_repr__ = display.tree

    def tree_flatten_with_keys(self) -> tuple[list[Any], _ValuesStructure]:
        children = []
        skeletons = []
        for name in self._leaf_order or self._entries:
            arrays, skeleton = self._entries[name]
            children.append((jax.tree_util.DictKey(name), arrays))
            skeletons.append((name, skeleton))
        return children, _ValuesStructure(tuple(skeletons), tuple(self._entries))

    @classmethod
    def tree_unflatten(cls, structure: _ValuesStructure, children: Iterable[list[Any]]) -> Self:
        pairs = zip(structure.skeletons, children, strict=True)
        entries = {name: (arrays, skeleton) for (name, skeleton), arrays in pairs}
        return cls({name: entries[name] for name in structure.listed}, leaf_order=entries)


@dataclasses.dataclass(frozen=True)
class _Order:
    """The keys in the order of the forward pass, and by kind when each value was computed.

    Some pickles lack the order, yet what they hold must have the same pytree structure as a fresh
    capture. JAX compares static fields with `==`, so all instances of this class are equal.
    """

    keys: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    timings: dict[str, dict[str, Timing]] = dataclasses.field(default_factory=dict, compare=False)


@dataclasses.dataclass(frozen=True)
class _Leading:
    """With `max_iterations`, the leading axes of each kind and key. It is equal as `_Order` is."""

    shapes: dict[tuple[str, str], tuple[int, ...]] = dataclasses.field(
        default_factory=dict, compare=False
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Captured(Mapping[str, Values]):
    """Captured values: `got[kind][path]`. It is a pytree, and prints as a table.

    Attributes:
        runs: `got.runs[kind][path]` counts how often a module under `cond` or `while_loop` ran.
            Where it is 0, the value is a filler.
    """

    __module__ = "jhooks"  # Pickles then name the public path, so this file is free to move.

    _values: list[Values]  # One for each of `_kinds`. As a dict, JAX would sort them.
    runs: dict[str, Values]
    _kinds: tuple[str, ...] = trees.static()
    # Like `runs`, but it counts the iterations that `max_iterations` left out.
    _dropped: dict[str, Values] = dataclasses.field(default_factory=dict)
    _order: _Order = trees.static(default=_Order())
    _leading: _Leading = trees.static(default=_Leading())

    def __getitem__(self, kind: str) -> Values:
        if kind not in self._kinds:
            raise KeyError(f"{kind!r} is not among the `values` captured: {list(self._kinds)}.")
        values = self._values[self._kinds.index(kind)]
        if self.runs.get(kind) and not values._runs:
            values._runs = {key: self._runs_of(kind, key) for key in self.runs[kind]}
        return values

    def _runs_of(self, kind: str, key: str) -> Runs:
        dropped = self._dropped[kind].get(key) if kind in self._dropped else None
        return Runs(self.runs[kind][key], dropped, self._leading.shapes.get((kind, key)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def stack(self, kind: str, at: str | Sequence[str] | None = None) -> PyTree:
        """The values of the keys that `at` selects, stacked along a new first axis.

        They are in the order of the forward pass, for gradients too, which `got[kind]` lists in
        reverse. `at` is a key, a path or a glob, or a list of these. The default is every module
        and point, and is refused if that would leave out the calls of functions.
        """
        values = self[kind]
        candidates = self._keys_in_forward_order(kind)
        keys = _select_keys(candidates, "**" if at is None else at)
        if at is None and len(keys) < len(candidates):
            left_out = next(key for key in candidates if key not in keys)
            raise HookError(
                f"stack({kind!r}) would leave out the calls of functions, such as {left_out!r}. "
                "Say what to stack: at='**' for modules and points, or a path or glob with a colon."
            )
        missing = [key for key in keys if key not in values]
        if missing:
            raise HookError(
                f"Cannot stack {kind}: no gradient reaches {missing[0]!r}, so its rows would not "
                "pair with those of the forward values. Narrow `at`."
            )

        rows = [values[key] for key in keys]
        shapes = [jax.tree.map(_shape, row) for row in rows]
        for key, shape in zip(keys, shapes, strict=True):
            if shape != shapes[0]:
                raise HookError(
                    f"Cannot stack the {kind} of {keys[0]!r}, which has the shape {shapes[0]}, "
                    f"with that of {key!r}, which has {shape}. Narrow `at`."
                )
        return _stack_arrays(rows)

    def _keys_in_forward_order(self, kind: str) -> list[str]:
        """The keys of `kind`, and for a gradient also those of its forward value.

        A key that has only the forward value is included so that `stack` can report the gap.
        """
        values = self[kind]
        order: Sequence[str] = self._order.keys
        if not order:
            # Some pickles lack the order. Outputs are listed in it, and gradients in its reverse.
            own_keys = list(values)
            if kind in GRADIENTS:
                own_keys.reverse()
            order = [*self.get("output", ()), *own_keys]
        forward_values = self.get(kind.removeprefix("grad_"), ())
        return [key for key in dict.fromkeys(order) if key in values or key in forward_values]

    def scalars(self) -> dict[str, float]:
        """Flattens reduced values into `{"output/blocks.0/mean": 0.12, ...}`, for any logger.

        A leading axis, such as that of a scanned stack, gives `"output/blocks[0]/mean"`. A call
        that did not run has no key.
        """
        flat = {}
        for kind, values in jax.device_get(self).items():
            for name, value in values.items():
                arrays = dict(display.arrays(value))
                is_real = None
                if arrays and name in values._runs:
                    is_real = fillers.real_entries(values._runs[name], list(arrays.values()))
                for label, array in arrays.items():
                    if array.size > MAX_SCALARS:
                        raise HookError(
                            f"The {kind} of {name!r} has shape {array.shape}, which is too much to "
                            "log as scalars. Capture with `reduce`, such as reduce=jhooks.stats."
                        )
                    for index, number in np.ndenumerate(array):
                        if is_real is None or is_real[index[: is_real.ndim]]:
                            flat[display.scalar_key(kind, name, index, label)] = float(number)
        return flat

    def compare(
        self, other: Mapping[str, Any], *, rtol: float = 1e-4, atol: float | None = None
    ) -> Comparison:
        """Compares each site with its twin in another run, and finds the first that differs.

        The result is true if all agrees. Its `.first` is the first key that differs, or None, and
        `.index` is the layer or iteration of that. Its `.rows` give each site's `.path`, `.index`,
        `.error`, `.relative_error` and `.cosine`, and it prints them in order of execution. Another
        shape is a difference. Paths that only one side has are listed, and not compared.

        A row also has `.kind`, `.indices` and `.agrees`. Its error is the largest, and its relative
        error a ratio of norms. That and the cosine leave out a mask that both sides have. `.first`
        and `.index` raise if the first difference may lie in an iteration of a `while_loop` that
        `max_iterations` has not kept.

        Args:
            other: Another `Captured`, or a dict from path to output, such as PyTorch's hooks fill.
                Layer 3 of a scanned `"h.mlp"` is paired with `"h.3.mlp"`, and `"h_3"` with `"h.3"`.
            rtol: With `atol`, the tolerance for floats, as for `numpy.allclose`. Integers and
                booleans must be equal.
            atol: By default, a tenth of `rtol` times the root mean square of the other's array.
                That leaves out masked entries: those of -1,000 or less, and those of 1,000 or more
                if they are 100 times all the others.

        Example:
            >>> model = nnx.Sequential(nnx.Sequential(jnp.square), nnx.Sequential(jnp.negative))
            >>> _, got = jhooks.capture(model, model)(jnp.float32(3))
            >>> got.compare({"layers.0": 9.0, "layers.1": 9.0}).first
            'layers.1'
        """
        if not (isinstance(other, Mapping) and all(isinstance(key, str) for key in other)):
            raise HookError(
                "compare() takes another capture's values, or a dict from path to array, but got "
                f"{type(other).__name__}."
            )
        for name, tolerance in {"rtol": rtol, "atol": 0 if atol is None else atol}.items():
            if not (isinstance(tolerance, Real) and float(tolerance) >= 0):
                raise HookError(f"`{name}` must be a number that is not negative: {tolerance!r}.")
        if isinstance(other, Captured):
            by_kind: Mapping[str, Any] = {kind: other[kind] for kind in self if kind in other}
            their_timings = other._timings()
        else:
            by_kind = {self._kind_of_plain_values(): other}
            their_timings = {}
        our_timings = self._timings()
        ours = []
        theirs = []
        for kind, values in by_kind.items():
            # An old pickle does not know its loops, and takes those of the other side.
            timings = our_timings.get(kind, their_timings.get(kind, {}))
            ours += pairing.site_values(kind, self[kind], timings)
            theirs += pairing.site_values(kind, values, their_timings.get(kind, {}))
        runs = {kind: self[kind]._runs for kind in by_kind}
        return comparison.compare(ours, theirs, Tolerance(rtol, atol), runs)

    def _timings(self) -> dict[str, dict[str, Timing]]:
        return {
            kind: {key: own[key].for_value(value) for key, value in self[kind].items()}
            for kind, own in self._order.timings.items()
        }

    def _kind_of_plain_values(self) -> str:
        if "output" in self._kinds:
            return "output"
        if len(self._kinds) > 1:
            raise HookError(
                f"A dict is compared with the outputs, or with the only kind that was captured, "
                f"but there are {list(self._kinds)}. Capture one of them."
            )
        return self._kinds[0]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle format 2. It uses built-in containers, so that it names no private class."""
        return {
            "format": 2,
            "order": self._order.keys,
            "timings": timing.to_builtins(self._order.timings),
            "values": _to_builtins(self),
            "runs": _to_builtins(self.runs),
            "dropped": _to_builtins(self._dropped),
            "leading": self._leading.shapes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" not in state:
            # Format 1 is the dict of the fields, and may lack the last three.
            fields = {"_dropped": {}, "_order": _Order(), "_leading": _Leading()} | state
        elif state["format"] == 2:
            values = _from_builtins(state.get("values", {}))
            fields = {
                "_values": list(values.values()),
                "runs": _from_builtins(state.get("runs", {})),
                "_kinds": tuple(values),
                "_dropped": _from_builtins(state.get("dropped", {})),
                "_order": _Order(
                    state.get("order", ()), timing.from_builtins(state.get("timings", {}))
                ),
                "_leading": _Leading(state.get("leading", {})),
            }
        else:
            raise HookError("This pickle of captured values is from a newer jhooks. Upgrade.")
        vars(self).update(fields)  # The dataclass is frozen, so assignment would raise.
        for kind, own in zip(self._kinds, self._values, strict=True):
            own._leaf_order = tuple(key for key in self._keys_in_forward_order(kind) if key in own)

    def __repr__(self) -> str:
        table = display.table(self, {kind: self[kind]._runs for kind in self})
        notes = display.dropped_notes(self.runs, self._dropped)
        return "\n".join([table, *notes])

    def _repr_html_(self) -> str:
        return display.html(self, display.dropped_notes(self.runs, self._dropped))

    __treescope_repr__ = display.tree


def gathered(events: list[Event], kinds: tuple[str, ...]) -> Captured:
    """Groups the events of a recording by kind and name."""
    in_forward_order = sorted(events, key=lambda event: event.call_position)
    names = dict.fromkeys(event.name for event in in_forward_order)
    values = []
    runs = {}
    dropped = {}
    leading = {}
    timings = {}
    for kind in kinds:
        of_kind = [event for event in events if event.kind == kind]
        check_distinct(of_kind)
        entries = {}
        run_counts = {}
        drop_counts = {}
        for event in of_kind:
            record = event.record
            entries[event.name] = (record.values, event.skeleton)
            if record.runs is not None:
                run_counts[event.name] = _sum_over_while_loops(record.runs, event)
            if record.dropped is not None:
                drop_counts[event.name] = _sum_over_while_loops(record.dropped, event)
                leading[kind, event.name] = record.dropped.shape
        values.append(Values(entries, leaf_order=names))
        timings[kind] = {event.name: timing.of(event, values[-1][event.name]) for event in of_kind}
        runs[kind] = Values.of(run_counts)
        if drop_counts:
            dropped[kind] = Values.of(drop_counts)

    order = _Order(tuple(names), timings)
    return Captured(values, runs, kinds, dropped, order, _Leading(leading))


def _sum_over_while_loops(counts: jax.Array, event: Event) -> jax.Array:
    """With `max_iterations`, counts have an axis for each `while_loop`. Users get the total."""
    while_axes = [i for i, axis in enumerate(event.axes) if axis.kind == "while"]
    if not while_axes:
        return counts
    return counts.sum(while_axes, dtype=counts.dtype)


def _shape(leaf: Any) -> tuple[int, ...] | None:
    return leaf.shape if trees.is_array(leaf) else None


def _stack_arrays(rows: list[PyTree]) -> PyTree:
    """Stacks the arrays of like pytrees. The leaves that are not arrays come from the first."""
    _, skeleton = trees.split(rows[0])
    arrays_by_row = [arrays for arrays, _ in map(trees.split, rows)]
    columns = zip(*arrays_by_row, strict=True)
    return skeleton.fill(jnp.stack(column) for column in columns)


def _select_keys(keys: list[str], at: str | Sequence[str]) -> list[str]:
    """The `keys` that one of the patterns in `at` selects, in their order."""
    patterns: list[Any] = list(at) if isinstance(at, list | tuple) else [at]
    are_strings = all(isinstance(pattern, str) for pattern in patterns)
    if not patterns or not are_strings:
        raise HookError(f"`at` must be a path, a glob or a list of these, but got {at!r}.")
    selected = set()
    for pattern in patterns:
        selected.update(_matching_keys(keys, pattern))
    return [key for key in keys if key in selected]


def _matching_keys(keys: list[str], pattern: str) -> list[str]:
    selector = Selector.parse(pattern)

    def matches(key: str) -> bool:
        spellings = {key, *_without_call_numbers(key)}
        return any(selector.hits(spelling, module=NAME_ONLY) for spelling in spellings)

    found = [key for key in keys if matches(key)]
    if not found:
        raise HookError(f"at={pattern!r} matches no key. {closest(pattern, keys)}".strip())
    if ":" in pattern:
        return found
    # The glob `blocks.*` also matches a function's call, such as `blocks.0:relu`. A pattern without
    # a colon is taken to mean modules and points, unless it matches nothing but function calls.
    not_functions = [key for key in found if ":" not in key]
    return not_functions or found


def _to_builtins(kinds: Mapping[str, Values]) -> _PickledKinds:
    def convert(entry: _Entry) -> _PickledEntry:
        arrays, skeleton = entry
        # A pickled treedef would depend on JAX's internals. In its place goes a template: the same
        # containers, with 0 for every leaf.
        template = skeleton.treedef.unflatten([0] * len(skeleton.taken))
        return arrays, template, skeleton.taken, skeleton.rest

    pickled = {}
    for kind, values in kinds.items():
        pickled[kind] = {name: convert(entry) for name, entry in values._entries.items()}
    return pickled


def _from_builtins(pickled: _PickledKinds) -> dict[str, Values]:
    def convert(entry: _PickledEntry) -> _Entry:
        arrays, template, taken, rest = entry
        return arrays, trees.Skeleton(jax.tree.structure(template), taken, rest)

    kinds = {}
    for kind, entries in pickled.items():
        kinds[kind] = Values({name: convert(entry) for name, entry in entries.items()})
    return kinds
