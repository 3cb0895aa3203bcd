"""Runs one intervention at each of many sites, with one compile."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._adapters.targets import ModuleOrClass
from jhooks._capture.captured import Values
from jhooks._capture.recording import Recording
from jhooks._core import At
from jhooks._jax import HookError, accepts, describe, traces, warn
from jhooks._jax.growth import growing_vmap
from jhooks._tools.compiled import Arguments, Caller, compiled
from jhooks._tools.sweep_sites import Edit, Plan

_SECONDS_BEFORE_PROGRESS = 1.0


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
    value: Literal["output", "input"] = "output",
    method: str = "__call__",
) -> Callable[..., Values]:
    """Returns a function that runs `fn` once per site, with `edit` applied at that site alone.

    A site is a selected module, function call or point, or one layer of it if it is scanned. The
    result maps each path to `fn`'s results, with a leading axis for each enclosing scan and then
    one for the items. The runs are vmapped and compiled once. NNX objects are left as they were.

    Args:
        fn: The function to run. It returns arrays.
        target: The model, as for `capture`.
        edit: `edit(output, item)` gives the new output, of the same shape and dtype. It is traced,
            and may call `current_path` and `scan_index`. Without `over`, `item` is None.
        at: The sites to edit, as for `capture`.
        over: Items to try at each site: a list or range, or arrays with a leading axis.
        batch_size: The most runs to make at once, which bounds memory. By default, all.
        value: With "input", `edit` gets and replaces the first positional argument.
        method: The method whose calls are edited.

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
    if value not in ("output", "input"):
        raise HookError(f"`value` must be 'output' or 'input', but got {value!r}.")
    items, items_shape = _items(over)
    # One for each trace, since a jitted function that `fn` calls may keep the tracers of another.
    recording = functools.partial(Recording, fn, target, at, method, [value], reduce=None)
    recording()  # To refuse a mistake now.
    editing, caller = Edit(edit, value), Caller([fn, edit], target)

    def plan_runs(run: Any) -> Plan:
        return run(functools.partial(Plan.of, recording(), items_shape))

    def run_one(run: Any, plan: Plan, items: Any, number: list[Any]) -> Any:
        def edited(args: Any, kwargs: Any) -> Any:
            return editing.during(lambda: fn(*args, **kwargs), recording(), plan, items, number)

        return run(edited)

    def run_batch(run: Any, plan: Plan, items: Any, runs: Any) -> Any:
        def one(number: Any) -> Any:
            return run_one(run, plan, items, [number] * len(plan.paths))

        return jax.lax.map(one, runs, batch_size=batch_size)

    def is_one_batch(plan: Plan) -> bool:
        return not batch_size or batch_size >= plan.count

    def run_all(run: Any, items: Any) -> Values:
        if is_one_batch(plan := jax.eval_shape(lambda: plan_runs(run))):
            results = growing_vmap(functools.partial(run_one, run, plan, items), plan.runs)
        else:
            results = run_batch(run, plan, items, jnp.arange(plan.count))
        return Values.of(plan.by_path(results))

    planner, whole, batch = compiled(plan_runs), compiled(run_all), compiled(run_batch)

    def swept(*args: Any, **kwargs: Any) -> Values:
        results = caller(run_sweep, args, kwargs)
        if not editing.has_edited:
            warn(
                f"The edit {describe(edit)} returned None at each of {list(results)}, so every "
                f"result is that of the unedited model. Return the new {value}."
            )
        return results

    def run_sweep(call: Arguments) -> Values:
        is_traced = traces.current() is not None
        if not batch_size or is_traced or is_one_batch(plan := planner(call, only_types=True)):
            return whole(call, items)
        # The last batch repeats the last run, so that every batch has the one compiled shape.
        padded = np.arange(math.ceil(plan.count / batch_size) * batch_size).clip(max=plan.count - 1)
        batches = _with_progress(padded.reshape(-1, batch_size))
        parts = [jax.device_get(batch(call, plan, items, runs)) for runs in batches]
        results = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
        return jax.device_put(Values.of(plan.by_path(results)))

    return swept
