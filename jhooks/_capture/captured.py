"""What `capture` returns."""

import dataclasses
import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._capture import display
from jhooks._capture.events import GRADIENTS, Event, check_distinct
from jhooks._core.paths import closest, normalise
from jhooks._core.selector import NAME_ONLY, Selector
from jhooks._jax import HookError, trees

_MAX_SCALARS = 1024
_MAPPINGS = "values", "runs", "dropped"


def unnumbered(key: str) -> set[str]:
    """`key` without the number of its module's call, its function's call, or both."""
    return {re.sub(number, "", key) for number in (r"#\d+(?=:)", r"#\d+$", r"#\d+(?=:|$)")}


@jax.tree_util.register_pytree_with_keys_class
class Values(Mapping[str, Any]):
    """Maps paths to values. Unlike a dict, it keeps its order through `jit`."""

    def __init__(self, entries: Mapping[str, tuple[list[Any], trees.Skeleton]]) -> None:
        self._entries = dict(entries)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls({name: trees.split(value) for name, value in values.items()})

    def __getitem__(self, path: str) -> Any:
        name = normalise(path) if isinstance(path, str) and path not in self._entries else path
        if name in self._entries:
            arrays, skeleton = self._entries[name]
            return skeleton.fill(arrays)
        if calls := [key for key in self if name in unnumbered(key)]:
            raise KeyError(f"{path!r} was called more than once. Ask for one of {calls}.")
        raise KeyError(f"There is no value for {path!r}. {closest(str(path), self)}".strip())

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> Any:
        return operator.getitem, (Captured([self], {}, ("",)), "")  # This class has no public name.

    def __repr__(self) -> str:
        return display.table({"": self})

    __treescope_repr__ = display.tree

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.DictKey(k), parts) for k, (parts, _) in self._entries.items()]
        return children, tuple((name, skeleton) for name, (_, skeleton) in self._entries.items())

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        pairs = zip(static, children, strict=True)
        return cls({name: (parts, skeleton) for (name, skeleton), parts in pairs})


@dataclasses.dataclass(frozen=True)
class _Order:
    """The keys in the order of the forward pass. An old pickle has none, yet has the same type."""

    keys: tuple[str, ...] = dataclasses.field(default=(), compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Captured(Mapping[str, Values]):
    """Captured values: `got[kind][path]`. It is a pytree, and prints as a table.

    Attributes:
        runs: `got.runs[kind][path]` counts how often a module under `cond` or `while_loop` ran.
            Where it is 0, the value is a filler.
    """

    __module__ = "jhooks"

    _values: list[Values]
    runs: dict[str, Values]
    _kinds: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    _dropped: dict[str, Values] = dataclasses.field(default_factory=dict)  # By `max_iterations`.
    _order: _Order = dataclasses.field(default=_Order(), metadata={"static": True})

    def __getitem__(self, kind: str) -> Values:
        if kind not in self._kinds:
            raise KeyError(f"{kind!r} is not among the `values` captured: {list(self._kinds)}.")
        return self._values[self._kinds.index(kind)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def stack(self, kind: str, at: str | Sequence[str] = "**") -> Any:
        """The values of the keys that `at` selects, stacked along a new first axis.

        They are in the order of the forward pass, for gradients too, which `got[kind]` lists in
        reverse. `at` is a key, a path or a glob, or a list of these.
        """
        guess = list(self[kind])[:: -1 if kind in GRADIENTS else 1]
        order = self._order.keys or [*self.get("output", ()), *guess]
        forward = self.get(kind.removeprefix("grad_"), ())
        keys = _selected([k for k in dict.fromkeys(order) if k in self[kind] or k in forward], at)
        if missing := [key for key in keys if key not in self[kind]]:
            raise HookError(
                f"Cannot stack {kind}: no gradient reaches {missing[0]!r}, so its rows would not "
                "pair with those of the forward values. Narrow `at`."
            )
        values = [self[kind][key] for key in keys]
        (_, skeleton), types = trees.split(values[0]), [jax.tree.map(_shape, x) for x in values]
        if other := next((i for i, x in enumerate(types) if x != types[0]), None):
            raise HookError(
                f"Cannot stack the {kind} of {keys[0]!r}, which has the shape {types[0]}, with "
                f"that of {keys[other]!r}, which has {types[other]}. Narrow `at`."
            )
        return skeleton.fill(map(jnp.stack, zip(*(trees.split(x)[0] for x in values), strict=True)))

    def scalars(self) -> dict[str, float]:
        """Flattens reduced values into `{"output/blocks.0/mean": 0.12, ...}`, for any logger.

        A leading axis, such as that of a scanned stack, gives `"output/blocks[0]/mean"`.
        """
        flat = {}
        for kind, values in jax.device_get(self).items():
            for name, value in values.items():
                for label, array in display.arrays(value):
                    if array.size > _MAX_SCALARS:
                        raise HookError(
                            f"The {kind} of {name!r} has shape {array.shape}, which is too much to "
                            "log as scalars. Capture with `reduce`, such as reduce=jhooks.stats."
                        )
                    for index, number in np.ndenumerate(array):
                        place = (name or display.ROOT) + "".join(f"[{i}]" for i in index)
                        flat["/".join(filter(None, (kind, place, label)))] = float(number)
        return flat

    def __getstate__(self) -> dict[str, Any]:
        """Pickle format 2, of built-in containers."""
        plain = map(_to_plain, (self, self.runs, self._dropped))
        return {"format": 2, "order": self._order.keys, **dict(zip(_MAPPINGS, plain, strict=True))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" in state:  # Format 1 is the fields themselves.
            if state["format"] != 2:
                raise HookError("This pickle of captured values is from a newer jhooks. Upgrade.")
            values, runs, dropped = (_from_plain(state.get(k, {})) for k in _MAPPINGS)
            order = _Order(state.get("order", ()))
            state = vars(Captured(list(values.values()), runs, tuple(values), dropped, order))
        vars(self).update({"_dropped": {}, "_order": _Order()} | state)

    def __repr__(self) -> str:
        return "\n".join([display.table(self), *display.dropped(self.runs, self._dropped)])

    def _repr_html_(self) -> str:
        return display.html(self, display.dropped(self.runs, self._dropped))

    __treescope_repr__ = display.tree


def gathered(events: list[Event], kinds: tuple[str, ...]) -> Captured:
    def total(event: Event, counts: Any) -> Any:
        loops = [i for i, axis in enumerate(event.axes) if axis.kind == "while"]
        return counts.sum(loops, counts.dtype) if loops else counts

    values, runs, dropped = [], dict[str, Values](), dict[str, Values]()
    for kind in kinds:
        check_distinct(own := [event for event in events if event.kind == kind])
        values.append(Values({e.name: (e.record.values, e.skeleton) for e in own}))
        for counts, field in ((runs, "runs"), (dropped, "dropped")):
            pairs = [(event, getattr(event.record, field)) for event in own]
            counts[kind] = Values.of({e.name: total(e, x) for e, x in pairs if x is not None})
    order = dict.fromkeys(e.name for e in sorted(events, key=lambda e: e.call_position))
    dropped = {kind: counts for kind, counts in dropped.items() if counts}
    return Captured(values, runs, kinds, dropped, _Order(tuple(order)))


def _shape(x: Any) -> Any:
    return x.shape if trees.is_array(x) else None


def _selected(keys: list[str], at: Any) -> list[str]:
    """A pattern without a colon selects no function's call, unless there is nothing else."""
    patterns = list(at) if isinstance(at, list | tuple) else [at]
    if not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
        raise HookError(f"`at` must be a path, a glob or a list of these, but got {at!r}.")
    chosen = set()
    for pattern in patterns:
        test = functools.partial(Selector.parse(pattern).hits, module=NAME_ONLY)
        found = [key for key in keys if any(map(test, {key, *unnumbered(key)}))]
        if not found:
            raise HookError(f"at={pattern!r} matches no key. {closest(pattern, keys)}".strip())
        chosen.update([key for key in found if ":" in pattern or ":" not in key] or found)
    return [key for key in keys if key in chosen]


def _to_plain(kinds: Mapping[str, Values]) -> dict[str, Any]:
    """For each path: its arrays, its structure around zeros, which leaves are arrays, the rest."""

    def entry(arrays: list[Any], s: trees.Skeleton) -> tuple[Any, ...]:
        return arrays, s.treedef.unflatten([0] * len(s.taken)), s.taken, s.rest

    return {k: {name: entry(*e) for name, e in v._entries.items()} for k, v in kinds.items()}


def _from_plain(kinds: dict[str, Any]) -> dict[str, Values]:
    def entry(arrays: list[Any], template: Any, *leaves: Any) -> tuple[list[Any], trees.Skeleton]:
        return arrays, trees.Skeleton(jax.tree.structure(template), *leaves)

    return {k: Values({name: entry(*e) for name, e in v.items()}) for k, v in kinds.items()}
