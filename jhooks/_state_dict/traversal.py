"""Makes a site of each module's turn in a save or a load."""

import collections
from collections.abc import Callable
from typing import Any

from jhooks._adapters.variables import Node, same_key, selects_linen_by_class, tree_of
from jhooks._core import Kind, diagnostics, dispatch, registry, run_plainly, select
from jhooks._core.paths import natural
from jhooks._jax import HookError, warn


def traverse(model: Any, variables: Any, *kinds: Kind) -> tuple[Node, Callable[[], Any]]:
    """The model's tree of modules. Warns of the hooks of those kinds that cannot do their work."""
    hooks = [hook for hook in registry.consult().unpinned if hook.kind in kinds]
    root, new_variables = tree_of(model, variables, with_modules=bool(hooks))
    for node in root.walk():
        node.slots = {name: node.slots[name] for name in sorted(node.slots, key=natural)}
        node.children = {name: node.children[name] for name in sorted(node.children, key=natural)}
    for key, count in collections.Counter(root.all_keys()).most_common(1):
        if count > 1:
            raise same_key(key)
    sites = [node.site for node in root.walk()]
    unknown = next((site for site in sites if site.subject is None), None)
    for hook in hooks:
        if unknown and selects_linen_by_class(hook, root.site):
            warn(
                f"{hook.name} selects by class, but the class of {unknown.path!r} is not "
                "known: nn.compact builds it only during a call. Select it by path."
            )
        for site in sites:
            select(site, [hook])
    diagnostics.report_misses(hooks, sites)
    return root, new_variables


def run_hooks(kind: Kind, node: Node, *args: Any) -> None:
    for match in dispatch(node.site, kind):
        if run_plainly(match, node.site.subject, *args) is not None:
            raise HookError(f"{match} must return None. Edit its arguments in place instead.")
