"""The sites of a sweep, and one run with an edit at one of them."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._capture.recording import Recording
from jhooks._core import Hook, Kind, Selector, registry, stack
from jhooks._jax import HookError, closures, describe, trees
from jhooks._jax.types import Args, Kwargs, PyTree
from jhooks._sites import points
from jhooks._sites.function_calls import FunctionCall
from jhooks._tools.indices import scan_index


class Path(NamedTuple):
    name: str
    is_point: bool
    layers: tuple[int, ...]  # The lengths of the scans around it.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """The runs of a sweep, numbered path by path, layer by layer and item by item."""

    paths: tuple[Path, ...]
    items: tuple[int, ...]  # The shape of their axis, which there may not be.
    by_class: bool  # Whether the target's class had to stand in for it.

    @classmethod
    def of(cls, recording: Recording, items: tuple[int, ...], args: Any, kwargs: Any) -> "Plan":
        _, events, hook = recording.run(args, kwargs)
        calls = {event.call.label for event in events if event.call.site != "point"}
        paths: dict[str, Path] = {}
        for event in events:
            layers = tuple(axis.size for axis in event.axes if axis.kind == "scan")
            path = Path(event.call.label, event.call.site == "point", layers)
            if path.is_point and path.name in calls:
                continue  # The module of that name has its key.
            if paths.setdefault(path.name, path) != path:
                raise HookError(
                    f"Cannot sweep {path.name!r}: it is called under scans of lengths "
                    f"{paths[path.name].layers} and {layers}. Sweep a function that makes one such "
                    "call."
                )
        if not paths:
            raise HookError(f"at={hook.selector} matches only points, which have no input to edit.")
        return cls(tuple(paths.values()), items, hook.target.is_class)

    @functools.cached_property
    def runs(self) -> list[np.ndarray]:
        """The numbers of each path's runs."""
        ends = np.cumsum([math.prod(path.layers + self.items) for path in self.paths])
        return np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])

    @property
    def count(self) -> int:
        return int(self.runs[-1][-1]) + 1

    def by_path(self, results: Any) -> dict[str, Any]:
        def piece(path: Path, runs: np.ndarray, x: Any) -> Any:
            return x[runs[0] : runs[-1] + 1].reshape((*path.layers, *self.items, *x.shape[1:]))

        return {
            path.name: jax.tree.map(functools.partial(piece, path, runs), results)
            for path, runs in zip(self.paths, self.runs, strict=True)
        }


class Edit:
    """A user's edit, as hooks that apply it in the run whose site is being executed."""

    def __init__(self, fn: Callable[[Any, Any], Any], value: str, recording: Recording) -> None:
        self.fn = fn
        self.value = value
        self.recording = recording
        self.has_edited = False

    def run(
        self, plan: Plan, items: PyTree, run: Sequence[Any], args: Args, kwargs: Kwargs
    ) -> PyTree:
        """Calls the swept function as one run, whose number is given once for each path."""
        recording = self.recording
        places = {(path.name, path.is_point): i for i, path in enumerate(plan.paths)}
        per_site = math.prod(plan.items)

        def at(i: int | None, value: Any) -> Any:
            if i is None:
                return None
            item = jax.tree.map(lambda x: x[run[i] % per_site], items)
            if (new := self.fn(_copy(value), item)) is None:
                return None
            self.has_edited, layers = True, plan.paths[i].layers[::-1]
            layer = sum(scan_index(n) * math.prod(layers[:n]) for n in range(len(layers)))
            return self._choose((run[i] - plan.runs[i][0]) // per_site == layer, new, value)

        def at_call(value: Any) -> Any:
            running, site = stack.thread.entries[:2]
            assert isinstance(running, stack.Running)
            path = recording.path_of(running.match)
            number = site.number(running.match.hook) if isinstance(site, FunctionCall) else None
            return at(places.get((f"{path}#{number}", False), places.get((path, False))), value)

        def before(module: Any, args: Any) -> Any:
            if not args:
                raise HookError(
                    f"Cannot edit the input of {stack.current_path()!r}: it is called without a "
                    "positional argument. Edit the output of what comes before it."
                )
            return None if (new := at_call(args[0])) is None else (new, *args[1:])

        def after(module: Any, args: Any, output: Any) -> Any:
            return at_call(output)

        def at_point(value: Any) -> Any:
            return at(places.get((stack.current_path(), True)), value)

        found = recording.hooks()[-1 if plan.by_class else 0]
        kind, fn = (Kind.FORWARD_PRE, before) if self.value == "input" else (Kind.FORWARD, after)
        selector = dataclasses.replace(found.selector, is_lenient=True)  # The plan has checked it.
        hooks = [Hook(kind, fn, found.target, selector, found.method, host=False)]
        if any(path.is_point for path in plan.paths):
            hooks.append(
                Hook(points.VALUE, at_point, points.TARGET, Selector.parse("**"), host=False)
            )
        return registry.using(hooks, lambda: recording.fn(*args, **kwargs))

    def _choose(self, is_here: Any, new: Any, old: Any) -> Any:
        """`new` in the run whose site this is, and `old` in all the others."""
        who = f"The edit {describe(self.fn)} on {stack.current_path()!r}"
        (news, new_skeleton), (olds, skeleton) = (trees.split(x, _is_number) for x in (new, old))
        if problem := closures.blind_spot(skeleton.rest, f"the {self.value}", constants_too=True):
            raise HookError(f"{who} {problem}")
        got, want = (
            [f"{jax.typeof(x).dtype}{list(jnp.shape(x))}" for x in xs] + list(s.rest)
            for xs, s in ((news, new_skeleton), (olds, skeleton))
        )
        if new_skeleton.treedef != skeleton.treedef:
            raise HookError(
                f"{who} returned {new_skeleton.treedef}, but the {self.value} is "
                f"{skeleton.treedef}. Keep its structure, as jax.tree.map does."
            )
        if got != want or new_skeleton.taken != skeleton.taken:
            raise HookError(
                f"{who} returned {got}, but expected {want}. All sites share one program, so keep "
                "each type, and change only numbers."
            )
        chosen = [
            x if x is y else jnp.where(is_here, x, y) for x, y in zip(news, olds, strict=True)
        ]
        return trees.Refill(old, skeleton, chosen, only_traced=False).tree


def _copy(tree: Any) -> Any:
    """New containers around the same leaves: an edit made in place must not reach every run."""
    return copy.deepcopy(tree, {id(x): x for x in jax.tree.leaves(tree, trees.is_opaque)})


def _is_number(x: Any) -> bool:
    return trees.is_array(x) or isinstance(x, int | float | complex)
