"""Finds the hooks of a site, and runs one: traced into the program, or on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import numbering, stack
from jhooks._core.sites.site import Site, match
from jhooks._hooks.lint import audit, staleness
from jhooks._hooks.state import stateful
from jhooks._hooks.state.positions import Position
from jhooks._jax import HookError, closures, traces, trees
from jhooks._jax.effects import callbacks, ref_writes
from jhooks._jax.effects.axes import Loops, without_vmaps
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.types import Args, PyTree


def matching(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, whether or not they will get to run."""
    matches = []
    for hook in hooks:
        found = match(hook, site)
        if found:
            matches.append(found)
    for found in matches:
        diagnostics[found.hook.selector].hits.update(found.parts)
    return matches


def candidates(site: Site) -> list[Hook]:
    """The enabled hooks, without most of those that cannot apply to `site`."""
    if site.bridge:  # Its names have a beginning that differs from hook to hook.
        return list(registry.view().by_id.values())
    return registry.view().candidates(site.pinned(), site.possible_names())


def dispatch(site: Site, *kinds: Kind) -> list[Match]:
    """The enabled hooks of those kinds that apply to `site`, in the order in which they run."""
    hooks = [hook for hook in candidates(site) if hook.kind in kinds]
    return in_order(site, numbering.numbered(site, matching(site, hooks)))


def run_order(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, whose visits are not counted, in order."""
    return in_order(site, matching(site, hooks))


def in_order(site: Site, matches: Iterable[Match]) -> list[Match]:
    """Those of the numbered `matches` that are to run, in order. Each is noted as having fired."""
    due = by_number(site, matches)
    for found in due:
        diagnostics.matched(found, site)
    return sorted(due, key=lambda found: found.hook.order)


def by_number(site: Site, matches: Iterable[Match]) -> list[Match]:
    """The numbered `matches`, without those that select another call of the module."""
    due = []
    for found in matches:
        if not found.hook.goes_by_number:
            due.append(found)
            continue
        numbering.check_run(found, site)
        parts = found.parts - diagnostics.shadowed(found.hook.selector)
        kept = site.select_by_number(found._replace(parts=parts)) if parts else None
        if kept:
            due.append(kept)
            diagnostics.note_reached(kept)
    return due


def run_plainly(
    found: Match, *args: Any, loops: Loops | None = None, position: Position | None = None
) -> Any:
    """Calls the hook's function at once, with no audit and no transfer to the host.

    `loops` is given only for a call on the host, and says where the enclosing loops stand.
    `position` is given only for a hook with state, by `stateful.locate`.
    """
    hook = found.hook
    fn = functools.partial(stateful.run, found, position) if position else hook.fn
    if hook.host is None:
        staleness.note_run(hook, hook.fn)
    if loops is None:
        staleness.check_refs(hook)
    has_written_ref = ref_writes.watch()
    try:
        with ref_writes.by_hook(True):
            result = stack.within(stack.Running(found, loops), fn, *args)
    except Exception as error:
        if isinstance(error, RecursionError) and stack.is_running(found):
            raise HookError(
                f"{found} calls its own module, which fires the hook again without end. Use the "
                "output that it is given, or have it return early when it is already running."
            ) from None
        _name_hook_in(error, found)
        raise
    if has_written_ref():
        ref_writes.mark(diagnostics.on_repeated_write(found))
    return result


def _name_hook_in(error: Exception, found: Match) -> None:
    # An error that passes through a wrapper may well come from the module inside it.
    how = "was running" if found.hook.kind is Kind.WRAPPER else "raised this"
    _add_note(error, f"{found} {how}.")


def _add_note(error: Exception, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        # An exception that is a frozen dataclass refuses the note.
        with contextlib.suppress(AttributeError):
            error.add_note(note)


def run(
    found: Match,
    *args: Any,
    module: Sequence[Any] = (),
    watched: audit.ListArrays = list,
    position: Position | None = None,
) -> Any:
    """Runs `hook(*module, *args)` as part of the program. A host hook gives None.

    `watched` lists arrays that the hook might replace instead of returning something.
    """
    if found.hook.host:
        _send_to_host(found, module, args)
        return None
    plainly = functools.partial(run_plainly, found, position=position)
    return audit.run_audited(found, plainly, (*module, *args), watched)


def _send_to_host(found: Match, module: Sequence[Any], args: Args) -> None:
    """Adds a callback to the program, which calls the hook each time that it is executed."""
    hook = found.hook
    if hook.reduce:
        staleness.note_run(hook, hook.reduce)
        args = _reduced(found, hook.reduce, args)
    arrays, skeleton = trees.split(args)
    problem = closures.blind_spot(skeleton.rest, "its arguments", constants_too=True)
    diagnostics.report_blind_spot(found, problem)
    # The program keeps the skeleton, so leaves that might hold a tracer are replaced by None.
    skeleton = skeleton.blank(closures.is_constant)

    # A host hook can switch off another, which a running program then skips. PyTorch has two
    # exceptions, and so do we: a module's backward hooks are fixed when it is called, and an eager
    # call runs every hook that was enabled when that phase of the call began.
    is_backward = hook.kind in (Kind.BACKWARD_PRE, Kind.BACKWARD)
    always_runs = is_backward or traces.current() is None

    def receive(arrays: list[Any], loops: Loops) -> None:
        if always_runs or hook not in registry.muted:
            _run_on_host(found, module, skeleton, arrays, without_vmaps(loops))

    callbacks.send(arrays, ToHost(str(found), receive))


def run_reduce(found: Match, reduce: Callable[[jax.Array], PyTree], x: Any, what: str) -> PyTree:
    """Applies a user's `reduce` to an array in `what`, as a hook that may call `current_path`."""
    try:
        return stack.within(stack.Running(found), reduce, x)
    except Exception as error:
        given = jax.typeof(x).str_short()
        _add_note(error, f"{found} gave `reduce` the array {given} of {what}, which raised this.")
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
    found: Match, module: Sequence[Any], skeleton: trees.Skeleton, arrays: list[Any], loops: Loops
) -> None:
    # XLA reuses these buffers once the callback returns, and the hook may keep its arguments.
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]
    args = skeleton.fill(copies)
    leaves_before = jax.tree.leaves(args)
    result = run_plainly(found, *module, *args, loops=loops)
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
