"""A model's variables as one tree of modules and named slots, the same for Linen and NNX."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import flax
import jax
from flax import linen as nn, nnx

from jhooks._adapters import nnx_graph, targets
from jhooks._adapters.nnx_marks import mark_of
from jhooks._core import Hook, Site
from jhooks._core.paths import join, relative
from jhooks._core.site import Pinned
from jhooks._jax import HookError, trees

T = TypeVar("T")
_USUAL_COLLECTIONS = frozenset({"params", "batch_stats", "cache", "intermediates", "perturbations"})


@dataclasses.dataclass(eq=False)
class Slot:
    """One array of a model. A tied array has one slot, listed under each of its names."""

    read: Callable[[], Any]  # Of the value that holds it, which may be a box or any other pytree.
    write: Callable[[Any], None]
    index: int
    variable: Any = None  # The NNX variable that holds it, and nothing else.

    def get(self) -> Any:
        return plain_value(jax.tree.leaves(self.read())[self.index])

    def set(self, array: Any) -> None:
        leaves, treedef = jax.tree.flatten(self.read())
        if isinstance(leaves[self.index], jax.Ref):  # Compiled functions hold this very one.
            leaves[self.index][...] = array
        else:
            leaves[self.index] = array
            self.write(jax.tree.unflatten(treedef, leaves))


@dataclasses.dataclass
class Node:
    site: Site  # Its subject is None if `nn.compact` builds it, which happens only during a call.
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    children: dict[str, "Node"] = dataclasses.field(default_factory=dict)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def all_keys(self) -> Iterator[str]:
        yield from self.slots
        for name, child in self.children.items():
            yield from (f"{name}.{key}" for key in child.all_keys())


def _put(members: dict[str, T], name: str, member: T, owner: Node) -> None:
    if members.setdefault(name, member) is not member:
        raise same_key(join(owner.site.path, name))


def same_key(key: str) -> HookError:
    return HookError(
        f"Two of the model's variables would have the key {key!r}, because a name has a dot in it. "
        "Rename that module or variable."
    )


def _slots(name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> dict[str, Slot]:
    unboxed = jax.tree.map(lambda x: x.value if _is_box(x) else x, read(), is_leaf=_is_box)
    return {
        join(name, trees.dotted(keypath)): Slot(read, write, i)
        for i, (keypath, leaf) in enumerate(jax.tree.leaves_with_path(unboxed))
        if trees.is_shaped(leaf) or isinstance(leaf, jax.Ref | int | float | complex)
    }


def _is_box(x: Any) -> bool:
    return isinstance(x, nn.meta.AxisMetadata) and hasattr(x, "value")


def is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable | nn.meta.AxisMetadata)


class _NnxSite(Site):
    def pinned(self) -> dict[int, Pinned]:
        return {hook: Pinned(self.path, *pin) for hook, pin in mark_of(self.subject)[0].items()}


def _nnx_node(model: nnx.Module) -> Node:
    found, owners, shared = nnx_graph.walk(model), dict[int, Node](), dict[Any, dict[str, Slot]]()
    for i, (path, x, above) in enumerate(found):
        node = owners.get(above)  # The nearest module: an RNG stream, for one, is none.
        key = relative(path, node.site.path) if node else ""
        if node is None or nnx_graph.is_nnx_module(x):
            owners[i] = Node(_NnxSite(path, x, node.site if node else None))
            if node:
                _put(node.children, key, owners[i], node)
        elif isinstance(x, nnx.Pytree):
            owners[i] = node
        elif isinstance(x, nnx.Variable):
            own = shared.setdefault(id(x), _slots("", x.get_raw_value, x.set_raw_value))
            for name, slot in own.items():
                slot.variable = None if name else x
                _put(node.slots, join(key, name), slot, node)
        elif trees.is_shaped(x) or isinstance(x, jax.Ref):
            holder, name = found[above][1], relative(path, found[above][0])
            attribute = name if name in vars(holder) else name.partition(".")[0]
            get, put = (functools.partial(f, holder, attribute) for f in (getattr, setattr))
            own = shared.setdefault((id(holder), attribute), _slots(attribute, get, put))
            _put(node.slots, key, own[name], node)
    return owners[0]


def _copy(tree: Any) -> Any:
    return {k: _copy(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree


def _linen_children(module: nn.Module | None) -> dict[str, nn.Module]:
    """The submodules that exist without a call: fields, and what `setup` builds."""
    if module is None:
        return {}
    with contextlib.suppress(flax.errors.FlaxError):  # A scanned stack's shapes do not fit.
        hasattr(module, "an attribute that makes setup run")
    held = jax.tree.leaves([v for v in vars(module).values() if not isinstance(v, type)])
    own = [m for m in held if isinstance(m, nn.Module) and m.parent is module]
    return {m.name: m for m in own if m.name}


def _linen_node(site: Site, levels: dict[str, dict[str, Any]]) -> Node:
    node, modules = Node(site), _linen_children(site.subject)
    below: dict[str, dict[str, Any]] = {name: {} for name in modules}
    for collection in sorted(levels, key=lambda name: (name != "params", name)):
        level = levels[collection]
        for name, value in level.items():
            if isinstance(value, dict):
                below.setdefault(str(name), {})[collection] = value
            else:
                taken = sum(name in other for other in levels.values()) > 1
                key = f"{name}:{collection}" if taken and collection != "params" else str(name)
                get, put = (functools.partial(f, name) for f in (level.get, level.__setitem__))
                for inner, slot in _slots(key, get, put).items():
                    _put(node.slots, inner, slot, node)
    for name, own in below.items():
        node.children[name] = _linen_node(Site(join(site.path, name), modules.get(name), site), own)
    return node


def tree_of(model: Any, variables: Any, with_modules: bool) -> tuple[Node, Callable[[], Any]]:
    """Slots of an NNX model write to the model. Those of a Linen model write to a copy of its
    variables, which the function returned here then gives."""
    if isinstance(model, nnx.Module):
        if variables is not None:
            raise HookError("An NNX model holds its own variables. Leave out `variables`.")
        return _nnx_node(model), lambda: None
    if not isinstance(model, nn.Module):
        raise targets.not_a_module(model)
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
    wrap = flax.core.freeze if isinstance(variables, flax.core.FrozenDict) else _copy
    return _linen_node(Site("", module), copy), lambda: wrap(copy)


def plain_value(x: Any) -> Any:
    """The array in a variable, a box or a ref."""
    x = x.get_raw_value() if isinstance(x, nnx.Variable) else x.value if _is_box(x) else x
    return x[...] if isinstance(x, jax.Ref) else x


def selects_linen_by_class(hook: Hook, model: Site) -> bool:
    """Whether `hook` needs the class of each module in a Linen `model` to do all its work."""
    if model.roots(hook.target):
        return bool(hook.selector.classes)
    return hook.target.is_class and issubclass(hook.target.cls or object, nn.Module)
