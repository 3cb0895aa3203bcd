"""The sites of a sweep, and one run with an edit at one of them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import Hook, Key, Kind, Target
from jhooks._core.modules import libraries
from jhooks._core.registration import registry
from jhooks._core.registration.runners import QUIETLY_TRACED
from jhooks._core.sites import numbering, points, stack
from jhooks._core.sites.owners import Owner
from jhooks._hooks.indices.api import scan_index
from jhooks._jax import HookError, closures, describe, trees
from jhooks._jax.types import Args, Kwargs, PyTree, Run
from jhooks._tools.capture import site_list
from jhooks._tools.capture.events import Event
from jhooks._tools.capture.recording import Recording


class Path(NamedTuple):
    key: Key
    is_point: bool
    layers: tuple[int, ...]  # The lengths of the scans around it.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RunPlan:
    """The runs of a sweep, numbered path by path, layer by layer and item by item."""

    paths: tuple[Path, ...]
    items: tuple[int, ...]  # The shape of the items' axis: their count, or nothing without `over`.
    by_class: bool  # Whether the target's class had to stand in for it.

    @classmethod
    def of(
        cls, recording: Recording, items: tuple[int, ...], args: Args, kwargs: Kwargs
    ) -> "RunPlan":
        _, events, hook, _ = site_list.run(recording, args, kwargs)
        calls = {_key_of(event) for event in events if event.call.site != "point"}
        paths: dict[Key, Path] = {}
        owners: dict[Key, Owner] = {}
        for event in events:
            layers = tuple(axis.size for axis in event.axes if axis.kind == "scan")
            path = Path(_key_of(event), event.call.site == "point", layers)
            if path.is_point and path.key in calls:
                continue  # The module of that name has its key.
            owner = event.call.owner
            if owner.differs_from(owners.setdefault(path.key, owner)):
                raise HookError(
                    f"Cannot sweep {str(path.key)!r}: both {owners[path.key]} and {owner} have "
                    "that site, and would be edited together. Make one model the target, or "
                    f"select a call by its number, as in at={event.name!r}."
                )
            if paths.setdefault(path.key, path) != path:
                raise HookError(
                    f"Cannot sweep {str(path.key)!r}: it is called under scans of lengths "
                    f"{paths[path.key].layers} and {layers}. Sweep a function that makes one such "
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

    def by_path(self, results: PyTree) -> dict[str, PyTree]:
        """Cuts the stacked results of all runs into an array for each path."""

        def piece(path: Path, runs: np.ndarray, x: Any) -> Any:
            return x[runs[0] : runs[-1] + 1].reshape((*path.layers, *self.items, *x.shape[1:]))

        return {
            str(path.key): jax.tree.map(functools.partial(piece, path, runs), results)
            for path, runs in zip(self.paths, self.runs, strict=True)
        }


def _key_of(event: Event) -> Key:
    """The calls of a module are one site, unless `at` selects them by number."""
    call = event.call
    if None in call.wanted_calls.values():
        return call.label
    return dataclasses.replace(call.label, call=event.call_number)


class SweptEdit:
    """A user's edit, as hooks that apply it only in the run whose site is being executed."""

    def __init__(self, fn: Callable[[Any, Any], Any], value: str, recording: Recording) -> None:
        self.fn = fn
        self.value = value
        self.recording = recording
        self.has_edited = False

    def run(
        self, plan: RunPlan, items: PyTree, numbers: Sequence[Any], args: Args, kwargs: Kwargs
    ) -> PyTree:
        """Calls the swept function as one run.

        The run's number is given once for each path, so that `growing_vmap` can tell from the
        program where each path's runs begin to differ.
        """
        index_of = {(path.key, path.is_point): i for i, path in enumerate(plan.paths)}

        def at_path(index: int | None, value: PyTree) -> PyTree:
            if index is None:
                return None
            return self._apply(plan, index, numbers[index], items, value)

        def at_call(value: PyTree) -> PyTree:
            match = stack.running("sweep").match
            key = dataclasses.replace(match.own_key, function_call=match.function_call)
            if (key, False) not in index_of:
                # The plan numbers the calls of a function only if its module makes several.
                key = dataclasses.replace(key, function_call=None)
            return at_path(index_of.get((key, False)), value)

        def before(module: object, args: Args) -> Args | None:
            if not args:
                raise HookError(
                    f"Cannot edit the input of {stack.current_path()!r}: it is called without a "
                    "positional argument. Edit the output of what comes before it."
                )
            new = at_call(args[0])
            return None if new is None else (new, *args[1:])

        def after(module: object, args: Args, output: PyTree) -> PyTree:
            return at_call(output)

        def at_point(value: PyTree) -> PyTree:
            key = stack.running("sweep").match.key
            return at_path(index_of.get((key, True)), value)

        candidates = self.recording.hooks()
        met = candidates[-1] if plan.by_class else candidates[0]
        counter = numbering.FunctionCounter()

        def hook(kind: Kind, fn: Run, target: Target, method: str | None) -> Hook:
            # The plan has checked the selector.
            selector = dataclasses.replace(met.selector, is_lenient=True)
            own_counter = counter if selector.has_call_numbers else None
            return Hook(
                kind,
                fn,
                target,
                selector,
                method,
                runner=QUIETLY_TRACED,
                alias=f"The edit {describe(self.fn)}",
                counter=own_counter,
            )

        if self.value == "input":
            hooks = [hook(Kind.FORWARD_PRE, before, met.target, met.method)]
        else:
            hooks = [hook(Kind.FORWARD, after, met.target, met.method)]
        if any(path.is_point for path in plan.paths):
            hooks.append(hook(points.VALUE, at_point, points.TARGET, method=None))

        run = functools.partial(libraries.run, self.recording.fn, args, kwargs)
        if met.selector.has_call_numbers:
            run = functools.partial(counter.during, run)
        return registry.using(hooks, run)

    def _apply(
        self, plan: RunPlan, index: int, number: Any, items: PyTree, value: PyTree
    ) -> PyTree:
        """The value at the path with that `index`, in the run with that `number`."""
        runs_per_layer = math.prod(plan.items)
        item = jax.tree.map(lambda x: x[number % runs_per_layer], items)
        # It gets new containers, since an edit that is made in place must not reach every run.
        new = self.fn(trees.with_leaves(value), item)
        if new is None:
            return None
        self.has_edited = True
        # The layers of nested scans are counted like the digits of one number.
        lengths = plan.paths[index].layers[::-1]
        layer = sum(scan_index(level) * math.prod(lengths[:level]) for level in range(len(lengths)))
        # For a run of another path this is out of range, and so equals no layer.
        layer_to_edit = (number - plan.runs[index][0]) // runs_per_layer
        return self._choose(layer_to_edit == layer, new, value)

    def _choose(self, is_here: Any, new: PyTree, old: PyTree) -> PyTree:
        """`new` in the run whose site this is, and `old` in all the others."""
        who = f"The edit {describe(self.fn)} on {stack.current_path()!r}"
        news, new_skeleton = trees.split(new, trees.is_number)
        olds, skeleton = trees.split(old, trees.is_number)
        problem = closures.blind_spot(skeleton.rest, f"the {self.value}", constants_too=True)
        if problem:
            raise HookError(f"{who} {problem}")
        if new_skeleton.treedef != skeleton.treedef:
            raise HookError(
                f"{who} returned {new_skeleton.treedef}, but the {self.value} is "
                f"{skeleton.treedef}. Keep its structure, as jax.tree.map does."
            )
        got = _types(news, new_skeleton)
        want = _types(olds, skeleton)
        if got != want or new_skeleton.taken != skeleton.taken:
            raise HookError(
                f"{who} returned {got}, but expected {want}. All sites share one program, so keep "
                "each type, and change only numbers."
            )
        pairs = zip(news, olds, strict=True)
        chosen = [x if x is y else jnp.where(is_here, x, y) for x, y in pairs]
        return trees.Refill(old, skeleton, chosen, only_traced=False).tree


def _types(numbers: list[Any], skeleton: trees.Skeleton) -> list[object]:
    """The type of each number in a value, and then its other leaves as they are."""
    types = [f"{jax.typeof(x).dtype}{list(jnp.shape(x))}" for x in numbers]
    return [*types, *skeleton.rest]
