"""Hooks on saving and loading a state dict."""

from collections.abc import Callable
from typing import Any

from jhooks._api.module_hooks import register
from jhooks._core import invoke, registry
from jhooks._core.call import in_order
from jhooks._core.handle import RemovableHandle
from jhooks._core.hook import Hook, Kind, Match
from jhooks._core.selector import At
from jhooks._flax import state
from jhooks._flax.state import Node
from jhooks._flax.targets import ModuleOrClass
from jhooks._jax.errors import HookError, warn


class Traversal:
    """A model's tree of modules, and the hooks of two kinds that apply to each."""

    def __init__(self, model: Any, variables: Any, *kinds: Kind) -> None:
        view = registry.consult(counts=False)
        hooks = [hook for kind in kinds for hook in view.of_kind(kind)]
        self.tree = state.tree_of(model, variables, with_modules=bool(hooks))
        self._matches: dict[str, list[Match]] = {}
        if not hooks:
            return

        def wanted(hook: Hook) -> bool:
            return hook.kind in kinds

        def find(node: Node, above: list[tuple[str, Any]]) -> None:
            lineage = [*above, (node.path, node.module)]
            marked = [match for match in node.marked_hooks(view) if wanted(match.hook)]
            self._matches[node.path] = view.select(lineage, wanted) + marked
            for child in node.children.values():
                find(child, lineage)

        find(self.tree.root, [])
        modules = [(node.path, node.module) for node in self.tree.root.walk()]
        if unknown := [path for path, module in modules if module is None]:
            for hook in hooks:
                if state.selects_linen_by_class(hook, model):
                    warn(
                        f"{hook.name} selects by class, but the class of {unknown[0]!r} is not "
                        "known: nn.compact builds it only during a call. Select it by path."
                    )
        view.report_misses(modules, wanted)

    def run(self, kind: Kind, node: Node, *args: Any) -> None:
        for match in in_order(self._matches.get(node.path, []), kind):
            if invoke.plainly(match, node.module, *args) is not None:
                raise HookError(f"{match} must return None. Edit its arguments in place instead.")


def _register(kind: Kind, target: Any, hook: Callable[..., None], at: At) -> RemovableHandle:
    return register(kind, target, hook, at, method=None)


def register_state_dict_pre_hook(
    target: ModuleOrClass, hook: Callable[..., None], *, at: At = None
) -> RemovableHandle:
    """Calls `hook(module, prefix, keep_vars)` before `state_dict` saves a selected module.

    `keep_vars` is always False. `target` and `at` are as for `register_forward_hook`.
    """
    return _register(Kind.SAVE_PRE, target, hook, at)


def register_state_dict_post_hook(
    target: ModuleOrClass, hook: Callable[..., None], *, at: At = None
) -> RemovableHandle:
    """Calls `hook(module, state_dict, prefix, local_metadata)` once a module has been saved.

    The dict has every key so far, and the hook may edit it in place.
    """
    return _register(Kind.SAVE_POST, target, hook, at)


def register_load_state_dict_pre_hook(
    target: ModuleOrClass, hook: Callable[..., None], *, at: At = None
) -> RemovableHandle:
    """Calls a hook before `load_state_dict` loads a selected module.

    It is `hook(module, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys,
    error_msgs)`. The dict is a copy with the module's keys, for the hook to edit in place.

    Example:
        >>> def from_torch(module, state, prefix, *_):
        ...     state[prefix + "kernel"] = state.pop(prefix + "weight").T
        >>> layer = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
        >>> with jhooks.register_load_state_dict_pre_hook(nnx.Linear, from_torch):
        ...     _ = jhooks.load_state_dict(layer, {"weight": jnp.ones((1, 3))})
        >>> layer.kernel[...].tolist()
        [[1.0], [1.0], [1.0]]
    """
    return _register(Kind.LOAD_PRE, target, hook, at)


def register_load_state_dict_post_hook(
    target: ModuleOrClass, hook: Callable[..., None], *, at: At = None
) -> RemovableHandle:
    """Calls `hook(module, incompatible_keys)` once a module and its children have been loaded.

    The hook may edit the lists `missing_keys` and `unexpected_keys` of its second argument in
    place, which a strict load honours.
    """
    return _register(Kind.LOAD_POST, target, hook, at)
