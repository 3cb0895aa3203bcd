"""Puts a call under a JAX transform, such as `jax.checkpoint`.

A transform takes a pure function of arrays. A call takes and returns anything, and may update its
module. The module's library sees to the updates, in `Call.lifted`, and uses `through` for the rest.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jhooks._core.attachments import Attachment
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites.site import Call
from jhooks._jax import closures, traces, trees
from jhooks._jax.errors import is_library
from jhooks._jax.types import PyTree, Run


class Lift(Attachment):
    """An attachment that puts a transform around the method, inside all that `wrap` adds.

    Its kind has `Need.LIFTS`. Of two, that of the earlier stage is the outer.
    """

    def __init__(self, match: Match) -> None:
        self.match = match

    def transform(self, fn: Run) -> Run:
        """Like `jax.checkpoint`, takes and returns a function of arrays."""
        raise NotImplementedError


def lifted(site: Call, method: Run, attachments: Sequence[Attachment]) -> Run:
    """`method` under the transforms of `attachments`, with a warning if a tracer escapes.

    A library may run a copy of the method in its place, so it is given them all as one.
    """
    lifts = [attachment for attachment in attachments if isinstance(attachment, Lift)]
    # They concern the backward pass, and outside every transform there is none.
    if not lifts or traces.current() is None:
        return method
    match = lifts[0].match

    def transform(fn: Run) -> Run:
        for lift in reversed(lifts):
            fn = lift.transform(fn)
        return fn

    transformed = site.lifted(method, transform)

    def run(*args: Any, **kwargs: Any) -> PyTree:
        dead_before = _dead_tracers((args, kwargs))
        # The tracers of the result are kept until they are replaced, and are never used again.
        with jax.check_tracer_leaks(False):
            output = transformed(*args, **kwargs)
        if _dead_tracers((args, kwargs, output)) - dead_before:
            diagnostics.warn_once(
                match.hook,
                "leak",
                f"{match} cannot hand on an array that the call has put into a closure, a slot or "
                "a new object that is no pytree, and JAX will refuse to use it. Return it in a "
                "pytree, or narrow `at`.",
            )
        return output

    return run


def _dead_tracers(root: object) -> set[int]:
    held = closures.tracers_in(closures.reachable(root, stop=trees.is_opaque, roughly=True))
    return {key for key, tracer in held.items() if not traces.is_live(tracer)}


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_no_container(x: Any) -> bool:
    """Code, modules and the objects of JAX and Flax are not searched for what `body` stores."""
    if isinstance(x, list | tuple | dict | collections.deque):
        return False
    return callable(x) or trees.is_opaque(x) or is_library(type(x).__module__)


def through(transform: Callable[[Run], Any], body: Run, arguments: PyTree) -> Any:
    """Runs `body` under `transform`, and returns its result.

    A transform traces every argument and can return only arrays. So `body` closes over its
    `arguments`, which keeps the static ones static, and `transform` is given a function that
    returns only the tracers of the result. The rest of the result is put back around them.

    A tracer that `body` stores in a list, dict or plain object among its `arguments` would leak. So
    the contents of those that it changes are returned in the same way.
    """
    reachable = closures.reachable(arguments, stop=_is_no_container)
    containers = [x for x in reachable if isinstance(x, list | dict | collections.deque)]
    snapshots = [(x, trees.contents(x)) for x in containers]
    side_channel: list[Any] = []  # For what `tracers_only` cannot return through `transform`.

    def tracers_only(*args: Any) -> list[Any]:
        output = body(*args)
        changed = [x for x, before in snapshots if not trees.same(trees.contents(x), before)]
        tree = (output, list(map(trees.contents, changed)))
        tracers, skeleton = trees.split(tree, _is_traced)
        side_channel[:] = [tree, skeleton, changed]
        return tracers

    tracers = transform(tracers_only)
    tree, skeleton, changed = side_channel
    output, contents = trees.Refill(tree, skeleton, tracers).tree
    for container, items in zip(changed, contents, strict=True):
        trees.set_contents(container, items)
    return output
