"""A model's variables as one tree of modules and named slots, the same for Linen and NNX."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax
import jax
from flax import linen as nn
from flax import nnx

from jhooks._core.hook import Hook, Match
from jhooks._core.selector import join, natural
from jhooks._core.view import View
from jhooks._flax import nnx_graph, nnx_marks, targets
from jhooks._jax import trees
from jhooks._jax.errors import HookError

_USUAL_COLLECTIONS = frozenset({"params", "batch_stats", "cache", "intermediates", "perturbations"})


@dataclasses.dataclass(eq=False)
class Slot:
    """One array of a model. A tied array has one slot, listed under each of its names."""

    get: Callable[[], Any]
    set: Callable[[Any], None]


@dataclasses.dataclass
class Node:
    path: str
    module: Any  # None for a module that `nn.compact` builds, which exists only during a call.
    slots: dict[str, Slot] = dataclasses.field(default_factory=dict)
    children: dict[str, "Node"] = dataclasses.field(default_factory=dict)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def marked_hooks(self, view: View) -> list[Match]:
        """The hooks that reach the module through an NNX instance target."""
        marks = nnx_marks.own_hooks(self.module) if isinstance(self.module, nnx.Module) else {}
        return [Match(view.by_id[i], self.path, p) for i, p in marks.items() if i in view.by_id]


@dataclasses.dataclass
class Tree:
    root: Node
    variables: Callable[[], Any]  # For Linen, the variables as the slots now have them.


def _slots(name: str, get: Callable[[], Any], put: Callable[[Any], None]) -> dict[str, Slot]:
    """A slot for each array in a value, which may be a box or any other pytree."""

    def unboxed() -> Any:
        return jax.tree.map(lambda x: x.value if _is_box(x) else x, get(), is_leaf=_is_box)

    def read(i: int) -> Any:
        return jax.tree.leaves(get())[i]

    def write(i: int, value: Any) -> None:
        leaves, treedef = jax.tree.flatten(get())
        put(jax.tree.unflatten(treedef, [*leaves[:i], value, *leaves[i + 1 :]]))

    return {
        join(name, trees.dotted(keypath)): Slot(
            functools.partial(read, i), functools.partial(write, i)
        )
        for i, (keypath, leaf) in enumerate(jax.tree.leaves_with_path(unboxed()))
        if trees.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct | int | float)
    }


def _is_box(x: Any) -> bool:
    return isinstance(x, nn.meta.AxisMetadata) and hasattr(x, "value")


def _nnx_node(module: nnx.Module, path: str, shared: dict[int, Any], above: list[Any]) -> Node:
    node = Node(path, module)

    def visit(owner: nnx.Pytree, prefix: str) -> None:
        for name, member in nnx_graph.members(owner):
            key = join(prefix, name)
            if any(member is m for m in (module, *above)):
                continue
            if isinstance(member, nnx.Module):
                node.children[key] = _nnx_node(member, join(path, key), shared, [module, *above])
            elif isinstance(member, nnx.Pytree):  # An RNG stream, for one.
                visit(member, key)
            elif isinstance(member, nnx.Variable):
                own = _slots("", member.get_raw_value, member.set_raw_value)
                node.slots |= {
                    join(key, k): s for k, s in shared.setdefault(id(member), own).items()
                }
            elif trees.is_array(member) or isinstance(member, jax.ShapeDtypeStruct):
                attribute = name.partition(".")[0]
                get = functools.partial(getattr, owner, attribute)
                own = _slots(attribute, get, functools.partial(setattr, owner, attribute))
                node.slots[key] = shared.setdefault(id(owner), {}).setdefault(name, own[name])

    visit(module, "")
    return node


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


def _linen_node(module: nn.Module | None, path: str, levels: dict[str, dict[str, Any]]) -> Node:
    node, modules = Node(path, module), _linen_children(module)
    below: dict[str, dict[str, Any]] = {name: {} for name in modules}
    for collection in sorted(levels, key=lambda name: (name != "params", name)):
        level = levels[collection]
        for name, value in level.items():
            if isinstance(value, dict):
                below.setdefault(name, {})[collection] = value
            else:
                taken = sum(name in other for other in levels.values()) > 1
                key = f"{name}:{collection}" if taken and collection != "params" else name
                get = functools.partial(level.get, name)
                node.slots |= _slots(key, get, functools.partial(level.__setitem__, name))
    node.children = {n: _linen_node(modules.get(n), join(path, n), v) for n, v in below.items()}
    return node


def tree_of(model: Any, variables: Any, with_modules: bool) -> Tree:
    """Slots of an NNX model write to the model. Those of a Linen model write to a copy."""
    if isinstance(model, nnx.Module):
        if variables is not None:
            raise HookError("An NNX model holds its own variables. Leave out `variables`.")
        tree = Tree(_nnx_node(model, "", {}, []), lambda: None)
    elif isinstance(model, nn.Module):
        tree = _linen_tree(model, variables, with_modules)
    else:
        raise targets.not_a_module(model)
    for node in tree.root.walk():
        node.slots = {name: node.slots[name] for name in sorted(node.slots, key=natural)}
        node.children = {name: node.children[name] for name in sorted(node.children, key=natural)}
    return tree


def _linen_tree(model: nn.Module, variables: Any, with_modules: bool) -> Tree:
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
    return Tree(_linen_node(module, "", copy), lambda: wrap(copy))


def plain_value(x: Any) -> Any:
    """The array in a variable or box that a user has put in a state dict."""
    if isinstance(x, nnx.Variable):
        return x.get_raw_value()
    return x.value if _is_box(x) else x


def selects_linen_by_class(hook: Hook, model: Any) -> bool:
    """Whether `hook` needs the class of each module in the Linen `model` to do all its work."""
    cls = hook.target.cls
    if cls is None or not issubclass(cls, nn.Module):
        return False
    if isinstance(model, cls):
        return bool(hook.selector.classes) and hook.target.accepts(model)
    return isinstance(hook.target, targets.ClassTarget)
