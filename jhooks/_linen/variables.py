"""The variables of a Linen model, as a tree whose slots write to a copy of them."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import flax
import jax
from flax import linen as nn

from jhooks._core import Site
from jhooks._core.modules.variable_tree import Node, VariableTree, slots_of
from jhooks._core.selectors.paths import join
from jhooks._jax import HookError
from jhooks._jax.types import PyTree

_USUAL_COLLECTIONS = frozenset({"params", "batch_stats", "cache", "intermediates", "perturbations"})
_Collections = dict[str, dict[str, Any]]  # What one module has in each collection.


def tree_of(model: nn.Module, variables: PyTree, with_modules: bool) -> VariableTree:
    if variables is None and model.scope is not None:
        variables = model.variables
    if not isinstance(variables, Mapping):
        raise HookError("A Linen model holds no arrays. Pass `variables=`, as `init` returns them.")
    copy = _copy(variables)
    are_collections = all(isinstance(level, dict) for level in copy.values())
    if not are_collections or (copy and _USUAL_COLLECTIONS.isdisjoint(copy)):
        raise HookError(
            f"`variables` has the keys {list(copy)}, which are not collections that Flax defines. "
            "Pass `variables={'params': params}`, or if they are your own, add `'params': {}`."
        )
    module = model.bind(copy) if with_modules else None
    like_given = flax.core.freeze if isinstance(variables, flax.core.FrozenDict) else _copy
    return VariableTree(_node(Site("", module), copy), updated=lambda: like_given(copy))


def _copy(tree: PyTree) -> PyTree:
    """Plain new dicts around the same arrays."""
    if isinstance(tree, Mapping):
        return {name: _copy(value) for name, value in tree.items()}
    return tree


def _submodules(module: nn.Module | None) -> dict[str, nn.Module]:
    """The submodules that exist without a call: fields, and what `setup` builds."""
    if module is None:
        return {}
    # Linen runs `setup` when an attribute is missing. In a scanned stack that fails part of the
    # way, because the stacked parameters do not have the shapes of one layer's.
    with contextlib.suppress(flax.errors.FlaxError):
        hasattr(module, "an attribute that makes setup run")
    held = jax.tree.leaves([x for x in vars(module).values() if not isinstance(x, type)])
    own = [x for x in held if isinstance(x, nn.Module) and x.parent is module]
    return {child.name: child for child in own if child.name}


def _node(site: Site, collections: _Collections) -> Node:
    node = Node(site)
    submodules = _submodules(site.subject)
    below: dict[str, _Collections] = {name: {} for name in submodules}
    for collection in sorted(collections, key=lambda name: (name != "params", name)):
        level = collections[collection]
        for name, value in level.items():
            if isinstance(value, dict):
                below.setdefault(str(name), {})[collection] = value
                continue
            # Two collections may use one name. The parameter keeps it, and the other gets a suffix.
            is_shared = sum(name in other for other in collections.values()) > 1
            key = f"{name}:{collection}" if is_shared and collection != "params" else str(name)
            read = functools.partial(level.get, name)
            write = functools.partial(level.__setitem__, name)
            for path, slot in slots_of(key, read, write).items():
                node.add_slot(path, slot)
    for name, own in below.items():
        node.add_child(name, _node(Site(join(site.path, name), submodules.get(name), site), own))
    return node
