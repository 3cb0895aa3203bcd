"""Finds the few hooks that may apply to a site, so that a hook on each layer costs linear time."""

import collections
from collections.abc import Iterable

from jhooks._core.registration.hook import Hook


class Index:
    """Hooks, looked up by the names that a site may have. Most selectors are plain paths."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self._by_path = collections.defaultdict[str, list[Hook]](list)
        self._others: list[Hook] = []
        for hook in hooks:
            plain_paths = hook.selector.plain_paths
            if plain_paths is None:
                self._others.append(hook)
            for path in plain_paths or ():
                self._by_path[path].append(hook)

    def candidates(self, names: Iterable[str]) -> list[Hook]:
        """The hooks that may select one of `names`, oldest first. It reads them only if it must."""
        if not self._by_path:
            return self._others
        found = {hook.id: hook for name in names for hook in self._by_path.get(name, ())}
        if not found:
            return self._others
        return sorted([*self._others, *found.values()], key=lambda hook: hook.id)
