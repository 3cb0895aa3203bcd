"""Lets `jax.checkpoint` take a call as Python makes it, with arguments and results of any kind."""

import collections
from collections.abc import Callable
from typing import Any

import jax

from jhooks._core.sites.site import RematOptions
from jhooks._jax import closures, trees
from jhooks._jax.effects import ref_writes
from jhooks._jax.errors import is_library
from jhooks._jax.types import PyTree, Run


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_no_container(x: Any) -> bool:
    """Code, modules and the objects of JAX and Flax are not searched for what `body` stores."""
    if isinstance(x, list | tuple | dict | collections.deque):
        return False
    return callable(x) or trees.is_opaque(x) or is_library(type(x).__module__)


def through(
    transform: Callable[[Run], Any], body: Run, arguments: PyTree, options: RematOptions
) -> Any:
    """Runs `body` under `transform`, and returns its result.

    `jax.checkpoint` traces every argument and can return only arrays. So `body` closes over its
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
        has_written_ref = ref_writes.detector()
        output = body(*args)
        if has_written_ref():
            ref_writes.mark(options.who)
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
