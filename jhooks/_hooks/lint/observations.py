"""What has been seen of each hook, from which the warnings are drawn."""

import dataclasses
import weakref
from typing import Any

from jhooks._core import Hook


@dataclasses.dataclass
class Observations:
    """What is known of one hook.

    Attributes:
        traced_calls: How often it has been called other than on the host.
        has_acted: Whether it has returned a value, changed one, or left an effect in a program.
        read: The variables that it could read when it was last traced; see `staleness`.
    """

    traced_calls: int = 0
    has_acted: bool = False
    read: Any = None


_by_selector = weakref.WeakKeyDictionary[object, Observations]()


def of(hook: Hook) -> Observations:
    """As in the kernel's own notes, a hook is known by its selector."""
    return _by_selector.setdefault(hook.selector, Observations())
