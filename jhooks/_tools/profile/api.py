"""The public function that measures where a step's time goes."""

import collections
from collections.abc import Callable
from typing import Any

from jhooks._core import At
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._jax import HookError, traces
from jhooks._tools.profile import timeline
from jhooks._tools.profile.instructions import Instructions
from jhooks._tools.profile.running import Runnable
from jhooks._tools.profile.table import Profile, TimedRow
from jhooks._tools.summary.attribution import Account
from jhooks._tools.summary.inventory import Inventory, Request


def profile(
    fn: Callable[..., Any],
    target: ModuleOrClass | None = None,
    *,
    at: At = "**",
    depth: int | None = None,
    runs: int = 5,
) -> Callable[..., Profile]:
    """Returns a function that runs `fn` under JAX's profiler, and gives the time of each module.

    The result is a table like that of `summary`, whose rows also have `.forward_time` and
    `.backward_time`: seconds on the device in one run, with the children and all scanned layers.
    Its `.other_time` lies outside every row, as the loss and the optimizer's update do, and its
    `.plot()` draws it.

    `fn` is compiled as a whole, with nothing added but names. Donated arguments, NNX objects and
    the state of hooks are left as they were.

    Args:
        fn: The function to measure, such as a jitted training step.
        target: The model, as for `capture`.
        at: The modules, function calls and points that get a row, as for `capture`.
        depth: Keeps only the rows inside at most this many modules. 1 gives the model's children.
        runs: How many runs to measure, after one to warm up. Each operation gets its median.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(256, 256, rngs=nnx.Rngs(0)), nnx.relu)
        >>> step = nnx.jit(nnx.grad(lambda model, x: model(x).sum()))
        >>> table = jhooks.profile(step, model)(model, jnp.ones((256, 256)))
        >>> [(row.path, row.saved, row.backward_time > 0) for row in table]
        [('layers.0', 0, True), ('', 327680, True)]
    """
    request = Request(fn, target, at, depth)
    if type(runs) is not int or runs < 1:
        raise HookError(f"`runs` must be a positive integer, not {runs!r}.")

    def measure(*args: Any, **kwargs: Any) -> Profile:
        if traces.current() is not None:
            raise HookError(
                "profile compiles and times its own runs. Call it outside jit and other "
                "transforms, with the transformed function as `fn`."
            )
        inventory = Inventory(request, args, kwargs)
        runnable = Runnable(inventory.listing.program)
        measured = runnable.measure(runs)
        instructions = Instructions(runnable.text, {x.instruction for run in measured for x in run})
        return _table(inventory, instructions, timeline.seconds(measured, instructions.containers))

    return measure


def _table(inventory: Inventory, instructions: Instructions, seconds: dict[str, float]) -> Profile:
    forward = collections.defaultdict[Account, float](float)
    backward = collections.defaultdict[Account, float](float)
    other = 0.0
    shown = set(inventory.shown)
    for name, time in seconds.items():
        where = instructions.whereabouts(name)
        accounts = inventory.attribution.accounts(where)
        for account in accounts:
            (backward if where.is_backward else forward)[account] += time
        if all(map(shown.isdisjoint, accounts)):
            other += time

    forward_times = inventory.attribution.by_site(forward)
    backward_times = inventory.attribution.by_site(backward)
    rows = [
        TimedRow(**vars(row), forward_time=float(first), backward_time=float(second))
        for row, first, second in zip(inventory.rows, forward_times, backward_times, strict=True)
    ]
    return inventory.table(Profile, rows).with_times(other, total=sum(seconds.values()))
