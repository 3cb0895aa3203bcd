"""The variables of an NNX model, as a tree whose slots write to the model itself."""

import functools
from collections.abc import Hashable

import jax
from flax import nnx

from jhooks._core import Site
from jhooks._core.modules.variable_tree import Node, Slot, slots_of
from jhooks._core.selectors.paths import join, relative
from jhooks._core.sites.site import Pinned
from jhooks._jax import trees
from jhooks._nnx import graph
from jhooks._nnx.marks import pins_of


class _MarkedSite(Site):
    def pinned(self) -> dict[int, Pinned]:
        pins = pins_of(self.subject)
        return {hook: Pinned(self.path, *pin) for hook, pin in pins.items()}


def tree_of(model: nnx.Module) -> Node:
    members = graph.walk(model)
    root = Node(_MarkedSite("", model))
    # For each member, the nearest module around it. An RNG stream, for one, is not a module.
    owners = {0: root}
    # A tied variable is met once for each of its paths, and must get the same slots each time.
    slots: dict[Hashable, dict[str, Slot]] = {}
    for index, (path, x, parent) in enumerate(members[1:], start=1):
        owner = owners[parent]
        key = relative(path, owner.site.path)
        if graph.is_nnx_module(x):
            owners[index] = Node(_MarkedSite(path, x, owner.site))
            owner.add_child(key, owners[index])
        elif isinstance(x, nnx.Pytree):
            owners[index] = owner
        elif isinstance(x, nnx.Variable):
            own = slots.setdefault(id(x), slots_of("", x.get_raw_value, x.set_raw_value))
            for name, slot in own.items():
                slot.variable = None if name else x
                owner.add_slot(join(key, name), slot)
        elif trees.is_shaped(x) or isinstance(x, jax.Ref):
            # A bare array is written through the attribute that holds it, perhaps in a container.
            holder_path, holder, _ = members[parent]
            name = relative(path, holder_path)
            attribute = name if name in vars(holder) else name.partition(".")[0]
            read = functools.partial(getattr, holder, attribute)
            write = functools.partial(setattr, holder, attribute)
            own = slots.setdefault((id(holder), attribute), slots_of(attribute, read, write))
            owner.add_slot(key, own[name])
    return root
