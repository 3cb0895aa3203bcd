"""Finds the hooks of a site, and runs one: traced into the program, or on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import audit, registry, stack, staleness
from jhooks._core.diagnostics import diagnostics
from jhooks._core.hook import Hook
from jhooks._core.kinds import Kind
from jhooks._core.site import Match, Site, match
from jhooks._jax import HookError, callbacks, closures, traces, trees
from jhooks._jax.emit import Loops


def matching(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, whether or not they will get to run."""
    matches = [found for hook in hooks if (found := match(hook, site))]
    for found in matches:
        diagnostics[found.hook.selector].hits.update(found.parts)
    return matches


def dispatch(site: Site, *kinds: Kind) -> list[Match]:
    """The enabled hooks of those kinds that apply to `site`, in the order in which they run."""
    view, pinned = registry.view(), site.pinned()
    hooks = [view.by_id[i] for i in pinned if i in view.by_id]
    hooks += [hook for hook in view.unpinned if hook.id not in pinned]
    matches = run_order(site, [hook for hook in hooks if hook.kind in kinds])
    return list(map(stack.numbered, matches))


def run_order(site: Site, hooks: Iterable[Hook]) -> list[Match]:
    """Those of `hooks` that apply to `site`, in the order in which they are now to run."""
    matches = matching(site, hooks)
    for found in matches:
        diagnostics.matched(found, site)
    return sorted(matches, key=lambda found: found.hook.order)


def run_plainly(found: Match, *args: Any, loops: Loops | None = None) -> Any:
    """Calls the hook here and now."""
    hook = found.hook
    if hook.host is None:
        staleness.note_run(hook, hook.fn)
    if loops is None:
        staleness.check_refs(hook)
    try:
        return stack.within(stack.Running(found, loops), found.hook.fn, *args)
    except Exception as error:
        if isinstance(error, RecursionError) and stack.is_running(found):
            raise HookError(
                f"{found} calls its own module, which fires the hook again without end. Use the "
                "output that it is given, or have it return early when it is already running."
            ) from None
        how = "was running" if found.hook.kind is Kind.WRAPPER else "raised this"
        if (note := f"{found} {how}.") not in getattr(error, "__notes__", ()):
            with contextlib.suppress(AttributeError):  # It is frozen.
                error.add_note(note)
        raise


def run(found: Match, *args: Any, module: Sequence[Any] = (), state: audit.Arrays = list) -> Any:
    """Runs `hook(*module, *args)` as part of the program. A host hook gives None.

    `state` lists arrays that the hook might replace instead of returning something.
    """
    if not found.hook.host:
        return audit.traced(found, functools.partial(run_plainly, found), (*module, *args), state)
    if found.hook.reduce:
        staleness.note_run(found.hook, found.hook.reduce)
        args = stack.within(stack.Running(found), _reduced, found.hook.reduce, args)
    arrays, skeleton = trees.split(args)
    problem = closures.blind_spot(skeleton.rest, "its arguments", constants_too=True)
    diagnostics.report_blind_spot(found, problem)
    skeleton = skeleton.blank(closures.is_constant)
    # As in PyTorch, a module's backward hooks are fixed by its call, and a phase by its start.
    is_fixed = found.hook.kind in (Kind.BACKWARD_PRE, Kind.BACKWARD) or traces.current() is None

    def receive(arrays: list[Any], loops: Loops) -> None:
        if is_fixed or found.hook not in registry.muted:
            _observe(found, module, skeleton, arrays, loops)

    return callbacks.send(str(found), arrays, receive)


def _reduced(reduce: Callable[[Any], Any], args: Any) -> Any:
    arrays, skeleton = trees.split(args)
    return skeleton.fill(
        x if trees.is_key(x) else reduce(jax.lax.stop_gradient(jnp.asarray(x))) for x in arrays
    )


def _observe(
    found: Match, module: Sequence[Any], skeleton: trees.Skeleton, arrays: list[Any], at: Loops
) -> None:
    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]
    args = skeleton.fill(copies)
    leaves = jax.tree.leaves(args)
    check_observer(str(found), run_plainly(found, *module, *args, loops=at))
    if not (trees.same(leaves, jax.tree.leaves(args)) and all(map(_is_intact, copies, arrays))):
        diagnostics.warn_once(
            found.hook,
            "edit",
            f"{found} changed an argument in place, but on the host that is a copy, so the model "
            "does not see it. To change the value, return it from a hook without host=True.",
        )


def _is_intact(copy: Any, original: Any) -> bool:
    """Compares bytes, so that NaN equals itself."""
    return copy is original or np.array_equal(*(x.ravel().view(np.uint8) for x in (copy, original)))


def check_observer(who: str, result: Any) -> None:
    if result is not None:
        raise HookError(
            f"{who} returned {type(result).__name__}, but it runs on the host, where a hook only "
            "observes. Return None. To change the value, use a hook without host=True."
        )
