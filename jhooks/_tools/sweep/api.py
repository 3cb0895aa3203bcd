"""Runs one intervention at each of many sites, with one compile."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import At
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration.targets import Method, checked_method
from jhooks._core.tracing import Inputs
from jhooks._hooks.state import state_passing
from jhooks._jax import HookError, accepts, describe, traces, trees, warn
from jhooks._jax.effects import callbacks, loops
from jhooks._jax.types import PyTree
from jhooks._tools.capture.compiled import Compiler
from jhooks._tools.capture.recording import Recording
from jhooks._tools.capture.results.captured import Values
from jhooks._tools.sweep.growth import growing_vmap
from jhooks._tools.sweep.runs import RunPlan, SweptEdit

_SECONDS_BEFORE_PROGRESS = 1.0


def _items(over: PyTree) -> tuple[PyTree, tuple[int, ...]]:
    """`over` as arrays with a leading axis of items, and the shape of that axis."""
    if over is None:
        return None, ()
    try:
        if isinstance(over, range | list | tuple):
            join = np.stack if traces.current() is None else jnp.stack
            over = jax.tree.map(lambda *leaves: join(leaves), *over)
        (count,) = {x.shape[0] for x in jax.tree.leaves(over)}
    except (AttributeError, IndexError, TypeError, ValueError):
        count = 0  # Whatever was wrong with it, the message below says what is right.
    if not count or not all(map(trees.is_array, jax.tree.leaves(over))):
        raise HookError(
            "`over` must be a non-empty list of numeric items with equal shapes, or arrays whose "
            "first axis counts the items."
        )
    return over, (count,)


def _with_progress(batches: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields each batch, and draws a bar on standard error once the sweep proves long."""
    from rich import console, progress

    start = time.monotonic()
    bar = progress.Progress(console=console.Console(stderr=True))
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
    method: Method = "__call__",
) -> Callable[..., Values]:
    """Returns a function that runs `fn` once per site, with `edit` applied at that site alone.

    A site is a selected module, function call or point, or one layer of it if it is scanned. The
    result maps each path to `fn`'s results, with a leading axis for each enclosing scan and then
    one for the items. The runs are vmapped and compiled once. NNX objects are left as they were.

    Each call traces `fn` again, so it sees the variables as they are then. New arrays of the same
    types compile nothing, unless the program has a callback or `jax.grad` is taken of the sweep.
    The last 64 programs are kept. To skip the trace too, use `jax.jit(sweep(...))`.

    Args:
        fn: The function to run. It returns arrays.
        target: The model, as for `capture`.
        edit: `edit(output, item)` gives the new output, of the same shape and dtype. It is traced,
            and may call `current_path` and `scan_index`. Without `over`, `item` is None. Returning
            None keeps the output.
        at: The sites to edit, as for `capture`.
        over: Items to try at each site: a list or range, or arrays with a leading axis.
        batch_size: The most runs to make at once, which bounds memory. By default, all. Outside
            `jit`, several batches draw a progress bar after a second. Hooks see no loop over them.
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
    method = checked_method(method)
    items, items_shape = _items(over)
    Recording(fn, target, at, method, [value], reduce=None)  # To refuse a mistake now.
    compiler = Compiler()

    def swept(*args: Any, **kwargs: Any) -> Values:
        # A new recording has a cache key of its own, so jitted functions inside `fn` are traced
        # again too, and cannot be stale either.
        recording = Recording(fn, target, at, method, [value], reduce=None)
        inputs = Inputs([fn, edit], target, args, kwargs)
        editing = SweptEdit(edit, value, recording)
        results = _run_all(compiler, inputs, editing, items, items_shape, batch_size)
        if not editing.has_edited:
            warn(
                f"The edit {describe(edit)} returned None at each of {list(results)}, so every "
                f"result is that of the unedited model. Return the new {value}."
            )
        return results

    return swept


def _run_all(
    compiler: Compiler,
    inputs: Inputs,
    editing: SweptEdit,
    items: PyTree,
    items_shape: tuple[int, ...],
    batch_size: int | None,
) -> Values:
    make_plan = functools.partial(RunPlan.of, editing.recording, items_shape)
    trace = jax.make_jaxpr(lambda arrays: inputs.try_out(make_plan, arrays), return_shape=True)
    program, plan = trace(inputs.arrays)
    if who := state_passing.first_user(program):
        raise HookError(
            f"{who} has state, which each of a sweep's edited runs would update. Disable it during "
            "the sweep, or use a hook that closes over the state that it has reached."
        )

    def one_run(arrays: PyTree, items: PyTree, numbers: Sequence[Any]) -> PyTree:
        return inputs.try_out(
            functools.partial(editing.run, plan, items, numbers), arrays, is_vmapped=True
        )

    def some_runs(arrays: PyTree, items: PyTree, numbers: jax.Array) -> PyTree:
        def numbered(number: jax.Array) -> PyTree:
            return one_run(arrays, items, [number] * len(plan.paths))

        return jax.vmap(numbered)(numbers)

    def in_batches(arrays: PyTree, items: PyTree, size: int) -> PyTree:
        run_batch = functools.partial(some_runs, arrays, items)
        numbers = jnp.arange(plan.count)
        whole = plan.count - plan.count % size
        stacked = loops.map_unseen(run_batch, numbers[:whole].reshape(-1, size))
        parts = [jax.tree.map(lambda x: x.reshape(whole, *x.shape[2:]), stacked)]
        if whole < plan.count:
            parts.append(run_batch(numbers[whole:]))
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *parts)

    size = batch_size or plan.count
    is_one_batch = size >= plan.count

    def all_runs(arrays: PyTree, items: PyTree) -> Values:
        if is_one_batch:
            results = growing_vmap(functools.partial(one_run, arrays, items), plan.runs)
        else:
            results = in_batches(arrays, items, size)
        return Values.of(plan.by_path(results))

    if is_one_batch or traces.current() is not None:
        return compiler.prepare(all_runs, inputs.arrays, items).run(inputs.arrays, items)

    # Outside any transform the batches are run from Python, which can show their progress.
    batches = np.split(np.arange(plan.count), range(size, plan.count, size))
    prepared = compiler.prepare(some_runs, inputs.arrays, items, batches[0])
    parts = []
    for numbers in _with_progress(batches):
        callbacks.raise_pending()  # A host hook's exception stops the sweep.
        lacking = size - len(numbers)
        if lacking and prepared.has_effects:  # A host hook would see the runs that pad a batch.
            prepared = compiler.prepare(some_runs, inputs.arrays, items, numbers)
        elif lacking:  # The last run is repeated, so that this batch has the compiled shape.
            numbers = np.pad(numbers, (0, lacking), mode="edge")
        parts.append(jax.device_get(prepared.run(inputs.arrays, items, numbers)))
    results = jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
    return jax.device_put(Values.of(plan.by_path(results)))
