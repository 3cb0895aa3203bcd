"""Lets `jax.checkpoint` take a call as Python makes it, with arguments and results of any kind."""

from collections.abc import Callable
from typing import Any

import jax

from jhooks._jax import closures, trees


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def through(
    transform: Callable[[Callable[..., Any]], Any], body: Callable[..., Any], arguments: Any
) -> Any:
    """The result of `body`, which `transform` is given as a function that returns only tracers.

    `body` closes over its `arguments`, so those that are not traced stay static. What it puts into
    a list or dict among them comes out with its result.
    """
    held = closures.reachable(arguments, stop=lambda x: not isinstance(x, list | tuple | dict))
    before = [(x, trees.contents(x)) for x in held if isinstance(x, list | dict)]
    inside: list[Any] = []

    def flat(*args: Any) -> list[Any]:
        output = body(*args)
        changed = [x for x, old in before if not trees.same(trees.contents(x), old)]
        tree = output, list(map(trees.contents, changed))
        tracers, skeleton = trees.split(tree, _is_traced)
        inside[:] = tree, skeleton, changed
        return tracers

    tracers = transform(flat)
    tree, skeleton, changed = inside
    output, contents = trees.Refill(tree, skeleton, tracers).tree
    for container, items in zip(changed, contents, strict=True):
        trees.set_contents(container, items)
    return output
