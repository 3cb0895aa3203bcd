"""Takes back what a trial run of a user's function has changed, so that it counts as one run.

Running the trial on a copy of the function is no alternative. Iterators and much else cannot be
copied, and a copy of an object is no longer the key or the set member that the original was.
"""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any

from jhooks._jax import closures, trees

_CONTAINERS = (dict, list, collections.deque, types.CellType)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, types.CellType):
        return closures.cell_contents(container)
    return trees.contents(container)


def _put_back(container: Any, contents: list[Any]) -> None:
    if not isinstance(container, types.CellType):
        trees.set_contents(container, contents)
    elif contents:
        container.cell_contents = contents[0]
    else:
        del container.cell_contents


def snapshot(objects: Iterable[object]) -> Callable[[], None]:
    """Returns a function that gives the containers among `objects` their present contents back."""
    saved = [(x, _contents(x)) for x in objects if isinstance(x, _CONTAINERS)]

    def undo() -> None:
        for container, contents in saved:
            if not trees.same(_contents(container), contents):
                _put_back(container, contents)

    return undo
