"""Runs a hook on the host, at each execution of the program: `host=True` and `reduce=`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import running
from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.listeners import listeners
from jhooks._core.registration.matches import Match
from jhooks._core.registration.needs import Need
from jhooks._core.registration.runners import Runner
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import stack
from jhooks._jax import HookError, accepts, closures, compat, traces, trees
from jhooks._jax.effects import callbacks
from jhooks._jax.effects.axes import Loops, without_vmaps
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.types import Args, PyTree


class HostRunner(Runner):
    """Adds a callback to the program, which calls the hook each time that it is executed."""

    needs = Need.NO_TRIALS
    is_on_host = True

    def __init__(self, reduce: Callable[[jax.Array], PyTree] | None = None) -> None:
        super().__init__()
        self._reduce = reduce

    def check(self, hook: Hook, parameters: Sequence[str]) -> None:
        compat.HOST_HOOKS.require()

    def run(self, match: Match, prepared: PyTree, module: Args, args: Args) -> None:
        hook = match.hook
        if self._reduce:
            for listener in listeners:
                listener.before_trace(match, self._reduce)
            args = _reduced(match, self._reduce, args)
        arrays, skeleton = trees.split(args)
        subject = args[-1] if hook.kind is Kind.FORWARD else args
        diagnostics.refuse_blind_spot(match, _blind_spot(subject))
        diagnostics.report_blind_spot(match, _blind_spot(args))
        # The program keeps the skeleton, so leaves that might hold a tracer are replaced by None.
        skeleton = skeleton.blank(closures.is_constant)

        # A host hook can switch off another, which a running program then skips. PyTorch has two
        # exceptions, and so do we: a module's backward hooks are fixed when it is called, and a
        # call outside `jit` runs every hook that was enabled when that phase of the call began.
        is_backward = hook.kind in (Kind.BACKWARD_PRE, Kind.BACKWARD)
        always_runs = is_backward or traces.current() is None

        def receive(arrays: list[Any], loops: Loops) -> None:
            if always_runs or hook not in registry.muted:
                _run_on_host(match, module, skeleton, arrays, without_vmaps(loops))

        callbacks.send(arrays, ToHost(str(match), receive))


def _blind_spot(arguments: PyTree) -> str | None:
    _, skeleton = trees.split(arguments)
    return closures.blind_spot(skeleton.rest, "its arguments", constants_too=True)


def check_reduce(reduce: object) -> None:
    if reduce is not None and not (callable(reduce) and accepts(reduce, 1)):
        raise HookError(f"`reduce` must be a function of one array, but got {reduce!r}.")


def run_reduce(found: Match, reduce: Callable[[jax.Array], PyTree], x: Any, what: str) -> PyTree:
    """Applies a user's `reduce` to an array in `what`, as a hook that may call `current_path`."""
    try:
        return stack.within(stack.Running(found), reduce, x)
    except Exception as error:
        given = jax.typeof(x).str_short()
        note = f"{found} gave `reduce` the array {given} of {what}, which raised this."
        running.add_note(error, note)
        raise


def _reduced(found: Match, reduce: Callable[[jax.Array], PyTree], args: Args) -> Args:
    """`args`, with `reduce` applied to each array that is not a random key."""

    def reduce_array(x: Any) -> PyTree:
        if trees.is_key(x):
            return x
        array = jax.lax.stop_gradient(trees.summed(jnp.asarray(x)))
        return run_reduce(found, reduce, array, "its arguments")

    arrays, skeleton = trees.split(args)
    return skeleton.fill(reduce_array(x) for x in arrays)


def _run_on_host(
    found: Match, module: Args, skeleton: trees.Skeleton, arrays: list[Any], loops: Loops
) -> None:
    # XLA reuses these buffers once the callback returns, and the hook may keep its arguments.
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]
    args = skeleton.fill(copies)
    leaves_before = jax.tree.leaves(args)
    result = running.as_hook(stack.Running(found, loops), found.hook.fn, *module, *args)
    check_observer(str(found), result)

    has_same_leaves = trees.same(leaves_before, jax.tree.leaves(args))
    is_unchanged = has_same_leaves and all(map(_is_intact, copies, arrays))
    if not is_unchanged:
        diagnostics.warn_once(
            found.hook,
            "edit",
            f"{found} changed an argument in place, but on the host that is a copy, so the model "
            "does not see it. To change the value, return it from a hook without host=True.",
        )


def _is_intact(copy: Any, original: Any) -> bool:
    """Whether `copy` still equals `original`. It compares bytes, so that NaN equals itself."""
    if copy is original:
        return True
    return np.array_equal(copy.ravel().view(np.uint8), original.ravel().view(np.uint8))


def check_observer(who: str, result: object) -> None:
    """Refuses a value that a host hook has returned."""
    if result is not None:
        raise HookError(
            f"{who} returned {type(result).__name__}, but it runs on the host, where a hook only "
            "observes. Return None. To change the value, use a hook without host=True."
        )
