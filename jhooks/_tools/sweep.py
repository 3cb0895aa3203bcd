"""Runs one intervention at each of many sites, with one compile."""

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._adapters.targets import ModuleOrClass
from jhooks._capture.captured import Values
from jhooks._capture.recording import Recording
from jhooks._core import At, Hook, Kind, registry, stack
from jhooks._jax import HookError, accepts, closures, describe, scans, traces, trees, warn
from jhooks._tools.compiled import Arguments, compiled

_SECONDS_BEFORE_PROGRESS = 1.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Plan:
    """The sites of a sweep, numbered path by path and layer by layer."""

    layers: tuple[tuple[str, tuple[int, ...]], ...]  # Each path, and the lengths of its scans.
    by_class: bool  # Whether the target's class had to stand in for it.

    @functools.cached_property
    def starts(self) -> list[int]:
        return np.cumsum([0] + [math.prod(shape) for _, shape in self.layers]).tolist()

    def halves(self) -> list["_Plan"]:
        """The earlier and the later paths. The later runs then share all the work before them."""
        middle = len(self.layers) // 2
        parts = self.layers[:middle], self.layers[middle:]
        return [_Plan(part, self.by_class) for part in parts if part]

    def site_here(self, path: str) -> Any:
        """Inside a hook on `path`, the number of the site being executed, or None."""
        paths = [known for known, _ in self.layers]
        if path not in paths:
            return None
        i = paths.index(path)
        shape = self.layers[i][1][::-1]
        offsets = (scans.scan_index(n) * math.prod(shape[:n]) for n in range(len(shape)))
        return self.starts[i] + sum(offsets)

    def by_path(self, results: Any, items: tuple[int, ...]) -> dict[str, Any]:
        def piece(start: int, stop: int, shape: tuple[int, ...], x: Any) -> Any:
            count = math.prod(items)
            return x[start * count : stop * count].reshape((*shape, *items, *x.shape[1:]))

        bounds = zip(self.layers, self.starts, self.starts[1:], strict=False)
        return {
            path: jax.tree.map(functools.partial(piece, start, stop, shape), results)
            for (path, shape), start, stop in bounds
        }


def _items(over: Any) -> tuple[Any, tuple[int, ...]]:
    """`over` as arrays with a leading axis of items, and the shape of that axis."""
    if over is None:
        return None, ()
    try:
        if isinstance(over, range | list | tuple):
            join = np.stack if traces.current() is None else jnp.stack
            over = jax.tree.map(lambda *leaves: join(leaves), *over)
        (count,) = {x.shape[0] for x in jax.tree.leaves(over)}
    except (AttributeError, IndexError, TypeError, ValueError):
        count = 0
    if not count:
        raise HookError(
            "`over` must be a non-empty list of items with equal shapes, or arrays whose first "
            "axis counts the items."
        )
    return over, (count,)


def _with_progress(batches: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each batch, and draws a bar on standard error once the sweep proves long."""
    from rich import console, progress

    start, bar = time.monotonic(), progress.Progress(console=console.Console(stderr=True))
    task = bar.add_task("sweep", total=len(batches))
    with contextlib.ExitStack() as shown:
        for batch in batches:
            if not bar.live.is_started and time.monotonic() - start > _SECONDS_BEFORE_PROGRESS:
                shown.enter_context(bar)
            yield batch
            bar.advance(task)


def sweep(
    fn: Callable[..., Any],
    target: ModuleOrClass | None,
    edit: Callable[[Any, Any], Any],
    *,
    at: At,
    over: Any = None,
    batch_size: int | None = None,
) -> Callable[..., Values]:
    """Returns a function that runs `fn` once per site, with `edit` applied at that site alone.

    A site is a selected module, or one layer of it if it is scanned. The result maps each path to
    `fn`'s results, with a leading axis for each enclosing scan and then one for the items. The
    runs are vmapped and compiled once. NNX objects are left as they were.

    Args:
        fn: The function to run. It returns arrays.
        target: The model, as for `capture`.
        edit: `edit(output, item)` gives the new output, of the same shape and dtype. It is traced,
            and may call `current_path` and `scan_index`. Without `over`, `item` is None.
        at: The modules to edit, as for `register_forward_hook`.
        over: Items to try at each site: a list or range, or arrays with a leading axis.
        batch_size: The most runs to make at once, which bounds memory. By default, all.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.square), nnx.Sequential(jnp.square))
        >>> add = lambda out, item: out + item
        >>> results = jhooks.sweep(model, model, add, at="layers.*", over=[1.0, 2.0])(jnp.ones(()))
        >>> {path: value.tolist() for path, value in results.items()}
        {'layers.0': [4.0, 9.0], 'layers.1': [2.0, 3.0]}
    """
    if not (callable(edit) and accepts(edit, 2)):
        raise HookError(f"`edit` must be a function of (output, item), but got {describe(edit)}.")
    if batch_size is not None and not (isinstance(batch_size, int | np.integer) and batch_size > 0):
        raise HookError(f"`batch_size` must be a positive integer or None, not {batch_size!r}.")
    items, items_shape = _items(over)
    per_site = math.prod(items_shape)
    recording = Recording(fn, target, at, "__call__", ["output"], reduce=None)

    has_edited = False

    def find_sites(args: Any, kwargs: Any) -> _Plan:
        _, events, hook = recording.run(args, kwargs)
        layers: dict[str, tuple[int, ...]] = {}
        for event in events:
            shape = tuple(axis.size for axis in event.axes if axis.kind == "scan")
            if not event.is_point and layers.setdefault(event.path, shape) != shape:
                raise HookError(
                    f"Cannot sweep {event.path!r}: it is called under scans of lengths "
                    f"{layers[event.path]} and {shape}. Sweep a function that makes one such call."
                )
        if not layers:
            raise HookError(f"at={hook.selector} matches only points, and sweep edits modules.")
        return _Plan(tuple(layers.items()), hook.target.is_class)

    def edited(plan: _Plan, site: Any, item: Any, args: Any, kwargs: Any) -> Any:
        def hook(module: Any, _: Any, output: Any) -> Any:
            nonlocal has_edited
            here = plan.site_here(recording.path_of(stack.running("sweep").match))
            if here is None or (new := edit(_copy(output), item)) is None:
                return None
            has_edited = True
            return _choose(here == site, new, output, edit)

        found = recording.hooks()[-1 if plan.by_class else 0]
        editing = Hook(Kind.FORWARD, hook, found.target, found.selector, found.method, host=False)
        return registry.using([editing], lambda: fn(*args, **kwargs))

    def run_one(run: Any, plan: _Plan, items: Any, number: Any) -> Any:
        item = jax.tree.map(lambda x: x[number % per_site], items)
        return run(functools.partial(edited, plan, number // per_site, item))

    def is_one_batch(plan: _Plan) -> bool:
        return not batch_size or batch_size >= plan.starts[-1] * per_site

    def run_all(run: Any, items: Any) -> Values:
        plan, results = jax.eval_shape(lambda: run(find_sites)), dict[str, Any]()
        for part in plan.halves() if is_one_batch(plan) else [plan]:
            runs = jnp.arange(part.starts[-1] * per_site)
            one = functools.partial(run_one, run, part, items)
            size = None if is_one_batch(part) else batch_size
            ys = jax.lax.map(one, runs, batch_size=size) if size else jax.vmap(one)(runs)
            results |= part.by_path(ys, items_shape)
        return Values.of(results)

    def run_batch(run: Any, plan: _Plan, items: Any, runs: Any) -> Any:
        return jax.vmap(functools.partial(run_one, run, plan, items))(runs)

    planner = compiled(lambda run: run(find_sites))
    whole, batch = compiled(run_all), compiled(run_batch)

    def swept(*args: Any, **kwargs: Any) -> Values:
        results = run_sweep(Arguments(fn, target, args, kwargs))
        if not has_edited:
            warn(
                f"The edit {describe(edit)} returned None at each of {list(results)}, so every "
                "result is that of the unedited model. Return the new output."
            )
        return results

    def run_sweep(call: Arguments) -> Values:
        is_traced = traces.current() is not None
        if not batch_size or is_traced or is_one_batch(plan := planner(call, only_types=True)):
            return whole(call, items)
        count = plan.starts[-1] * per_site
        # The last batch repeats the last run, so that every batch has the one compiled shape.
        padded = np.arange(math.ceil(count / batch_size) * batch_size).clip(max=count - 1)
        batches = _with_progress(padded.reshape(-1, batch_size))
        parts = [jax.device_get(batch(call, plan, items, runs)) for runs in batches]
        results = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        return jax.device_put(Values.of(plan.by_path(results, items_shape)))

    return swept


def _copy(tree: Any) -> Any:
    """New containers around the same leaves: an edit made in place must not reach every run."""
    return copy.deepcopy(tree, {id(x): x for x in jax.tree.leaves(tree, trees.is_opaque)})


def _is_number(x: Any) -> bool:
    return trees.is_array(x) or isinstance(x, int | float | complex)


def _choose(here: Any, new: Any, old: Any, edit: Any) -> Any:
    """`new` in the run whose site this is, and `old` in all the others."""
    who = f"The edit {describe(edit)} on {stack.current_path()!r}"
    (news, new_skeleton), (olds, skeleton) = (trees.split(x, _is_number) for x in (new, old))
    if problem := closures.blind_spot(skeleton.rest, "the output", constants_too=True):
        raise HookError(f"{who} {problem}")
    got, want = (
        [f"{jax.typeof(x).dtype}{list(jnp.shape(x))}" for x in xs] + list(s.rest)
        for xs, s in ((news, new_skeleton), (olds, skeleton))
    )
    if new_skeleton.treedef != skeleton.treedef:
        raise HookError(
            f"{who} returned {new_skeleton.treedef}, but the output is {skeleton.treedef}. Keep "
            "its structure, as jax.tree.map does."
        )
    if got != want or new_skeleton.taken != skeleton.taken:
        raise HookError(
            f"{who} returned {got}, but expected {want}. All sites share one program, so keep each "
            "type, and change only numbers."
        )
    chosen = [x if x is y else jnp.where(here, x, y) for x, y in zip(news, olds, strict=True)]
    return trees.Refill(old, skeleton, chosen, only_traced=False).tree
