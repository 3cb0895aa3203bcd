"""Makes a site of each module's turn in a save or a load."""

import collections
from typing import Any

from jhooks._core import Hook, Kind, Site, diagnostics, dispatch, matching, run_plainly
from jhooks._core.modules.library_protocol import Module
from jhooks._core.modules.variable_tree import Node, VariableTree, same_key
from jhooks._core.registration import registry, targets
from jhooks._core.selectors.paths import natural
from jhooks._jax import HookError
from jhooks._jax.types import PyTree

SAVE_PRE = Kind("state-dict pre-hook", ("module", "prefix", "keep_vars"))
SAVE_POST = Kind("state-dict post-hook", ("module", "state_dict", "prefix", "local_metadata"))
LOAD_PRE = Kind(
    "load pre-hook",
    (
        "module",
        "state_dict",
        "prefix",
        "local_metadata",
        "strict",
        "missing_keys",
        "unexpected_keys",
        "error_msgs",
    ),
)
LOAD_POST = Kind("load post-hook", ("module", "incompatible_keys"))


def traverse(model: Module, variables: PyTree, *kinds: Kind) -> VariableTree:
    """The model's tree of modules. Warns of the hooks of those kinds that cannot do their work."""
    hooks = [hook for hook in registry.consult().unpinned if hook.kind in kinds]
    tree = targets.library_of_model(model).variables(model, variables, with_modules=bool(hooks))
    for node in tree.root.walk():
        node.slots = {name: node.slots[name] for name in sorted(node.slots, key=natural)}
        node.children = {name: node.children[name] for name in sorted(node.children, key=natural)}
    for key, count in collections.Counter(tree.root.all_keys()).most_common(1):
        if count > 1:
            raise same_key(key)
    sites = [node.site for node in tree.root.walk()]
    unknown = next((site for site in sites if site.subject is None), None)
    for hook in hooks:
        if unknown and _needs_classes(hook, tree.root.site):
            raise HookError(
                f"{hook.name} selects by class, but the class of {unknown.path!r} is not "
                "known: nn.compact builds it only during a call. Select it by path."
            )
        for site in sites:
            matching(site, [hook])
    diagnostics.report_misses(hooks, sites)
    return tree


def _needs_classes(hook: Hook, model: Site) -> bool:
    """Whether `hook` has to know the class of each module in `model` to do all its work."""
    if model.roots(hook.target):
        return bool(hook.selector.classes)
    library = targets.library_of(model.subject)
    return hook.target.is_class and library.owns(hook.target.cls or object)


def run_hooks(kind: Kind, node: Node, *args: Any) -> None:
    for match in dispatch(node.site, kind):
        if run_plainly(match, node.site.subject, *args) is not None:
            raise HookError(f"{match} must return None. Edit its arguments in place instead.")
