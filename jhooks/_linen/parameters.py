"""Finds the reads of Linen's parameters, so that parametrizations can run on them.

Under `nn.scan` a stored parameter is a stack of all layers, but a hook should see one layer's.
So the stored values are never replaced. Lifted transforms pass them on as they are, and the hooks
run when a module reads one, inside the transform.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import flax
import jax
from flax import linen as nn
from flax.core import Scope

from jhooks._core import Hook, Site, Status, diagnostics, matching
from jhooks._core.modules.variable_tree import named_leaves
from jhooks._core.selectors.paths import is_under, join, relative
from jhooks._core.sites import stack
from jhooks._core.sites.site import Packed
from jhooks._hooks.parameters import parameter_reads
from jhooks._hooks.parameters.parameter_reads import Parameter
from jhooks._jax import HookError, Patches, bracket, frames, trees
from jhooks._jax.types import PyTree
from jhooks._linen import compat
from jhooks._linen.modules import in_init
from jhooks._linen.places import CallInModel, CloneAncestors, LinenModel, ModulePlace

T = TypeVar("T")

# On the scope of a backward hook's module, the result of `_unread`.
_UNREAD_FLAG = "jhooks_unread"


class _ReadersOfThread(threading.local):
    def __init__(self) -> None:
        # The modules whose attributes may hold a parametrized value, by id.
        self.readers: dict[int, nn.Module] = {}


_thread = _ReadersOfThread()


def _child_place(place: ModulePlace, name: str) -> ModulePlace:
    """The place of a submodule. Its subject is None if a compact method has yet to build it."""
    child = compat.children(place.subject).get(name) if place.subject is not None else None
    module = child if isinstance(child, nn.Module) else None
    return ModulePlace(
        join(place.path, str(name)), module, place, base=place.base, bridge=place.bridge
    )


def _place_of(scope: Scope) -> ModulePlace | None:
    """The place of `scope`, or None if its parameters are to be read as they are stored.

    A scope does not know its module, so the search starts from the innermost running module that
    contains it. Nothing is parametrized outside such a module, or during `init`.
    """
    for module in reversed(compat.module_stack()):
        if module is None or not _contains(module.scope, scope):
            continue
        place = LinenModel.current().place_of(module)
        for name in scope.path[len(module.scope.path) :]:
            place = _child_place(place, name)
        return None if in_init(module) else place
    return None


def _contains(outer: Scope | None, inner: Scope) -> bool:
    if outer is None or outer.root is not inner.root:
        return False
    return inner.path[: len(outer.path)] == outer.path


def _site(place: ModulePlace, name: str, value: Any, hooks: list[Hook] | None) -> Parameter:
    path = join(place.path, name)
    paths = {}
    for hook in hooks or parameter_reads.candidates(path):
        # When a model calls a child's own `apply`, the variables that it passes are not parameters
        # that the model stores. So targets above that `apply` do not count.
        roots = [root for root in place.roots(hook.target) if is_under(root, place.base)]
        paths[hook.id] = [relative(path, root) for root in roots]
    return Parameter(path, value, place, paths=paths)


def _sites(
    place: ModulePlace, name: str, value: PyTree, hooks: list[Hook] | None = None
) -> list[Parameter]:
    """A site for each array in `value`, which is the entry `name` of a module's parameters.

    The sites have their paths for `hooks`, or by default for those that may select them.
    """
    if isinstance(value, Mapping):
        child = _child_place(place, name)
        return [site for key, entry in value.items() for site in _sites(child, key, entry, hooks)]
    return [_site(place, leaf.path, leaf.value, hooks) for leaf in named_leaves(str(name), value)]


def _strict_hooks(site: Parameter) -> list[Hook]:
    return parameter_reads.strict(parameter_reads.hooks_for(site))


def _read(place: ModulePlace, name: str, value: PyTree) -> PyTree:
    """What the model gets for `value`, which is the entry `name` of a module's parameters."""
    if isinstance(value, Mapping):
        return _read_mapping(_child_place(place, name), value)
    if place.subject is not None:
        _thread.readers[id(place.subject)] = place.subject
    named = named_leaves(str(name), value)
    sites = [_site(place, leaf.path, leaf.value, hooks=None) for leaf in named]
    if any(leaf.is_beside_value for leaf in named):
        _refuse_box(sites)
    for site in sites:
        _check_earlier_reads(site, is_class_known=place.subject is not None)
    leaves = [parameter_reads.read(site) for site in sites]
    changed = [site for site, leaf in zip(sites, leaves, strict=True) if leaf is not site.subject]
    if changed and frames.is_inside(flax.core.lift.map_variables):
        problem = (
            "would get what nn.map_variables has made of the stored value, as in nn.WeightNorm"
        )
        _refuse(changed[0], f"{problem}. Leave it out of `at`, or do that work in the hook.")
    return jax.tree.unflatten(jax.tree.structure(value), leaves)


def _refuse_box(sites: list[Parameter]) -> None:
    for site in sites:
        for match in matching(site, _strict_hooks(site)):
            raise HookError(
                f"{match} cannot be given the parameter, whose box computes it from several "
                "arrays. Leave it out of `at`."
            )


def _check_earlier_reads(site: Parameter, is_class_known: bool) -> None:
    """Refuses a hook that has missed a read, because the parameter's module had yet to be built."""
    earlier = LinenModel.current().read_early
    if is_class_known and site.path not in earlier:
        return
    matches = matching(site, _strict_hooks(site))
    if not is_class_known:
        applied = {match.hook.id for match in matches}
        earlier[site.path] = site.paths.keys() - applied
        return
    for match in matches:
        if match.hook.id in earlier[site.path]:
            diagnostics.cannot_reach(
                match.hook,
                "lost",
                f"{match} missed a read by a parent that came before nn.compact had built the "
                "module, when its class was not known. Register on the model, with a path as `at`.",
            )


def _read_mapping(place: ModulePlace, stored: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
    """What the model gets for `stored`, which has all the parameters of the module at `place`."""
    has_submodules = any(isinstance(entry, Mapping) for entry in stored.values())
    if not has_submodules:
        return _read_all(place, stored)
    if _can_read_all(place, stored):
        # A scan that has yet to be built does not show. If a hook raises for its stack, that is an
        # error only if the model goes on to ask for the stack.
        with contextlib.suppress(Exception):
            return _read_all(place, stored)
    return _LazyParameters(place, stored)


def _read_all(place: ModulePlace, stored: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
    entries = {name: _read(place, name, entry) for name, entry in stored.items()}
    return flax.core.freeze(entries) if isinstance(stored, flax.core.FrozenDict) else entries


def _can_read_all(place: ModulePlace, stored: Mapping[str, PyTree]) -> bool:
    """Whether the hooks may run on each parameter of a module, though the model may not use it."""
    calls = LinenModel.current().called
    lifted = {call.path for call in calls if isinstance(call.parent, CloneAncestors)}
    sites = (site for name, entry in stored.items() for site in _sites(place, name, entry))
    for site in sites:
        owner = cast(ModulePlace, site.parent)
        hooks = _strict_hooks(site)
        selecting = [match.hook for match in matching(site, hooks)]
        # Whether a hook selects a parameter may show only once its module is built.
        is_undecided = any(hook.target.is_class or not site.paths[hook.id] for hook in hooks)
        if owner.subject is None and is_undecided and len(selecting) < len(hooks):
            return False
        # A tool would take the read for one of the model's.
        if any(hook.alias for hook in selecting):
            return False
        if selecting and _may_be_stacked(owner, place, lifted):
            return False
    return True


def _may_be_stacked(inner: Site, outer: ModulePlace, lifted: set[str]) -> bool:
    """Whether a transform lies between two places. `lifted` has the paths that one has run."""
    while inner is not outer and inner.parent is not None:
        if inner.path in lifted or compat.is_lifted(type(inner.subject)):
            return True
        inner = inner.parent
    return False


@jax.tree_util.register_pytree_with_keys_class
class _LazyParameters(dict[Any, Any]):
    """A dict of parameters that runs the hooks on an entry only when that entry is asked for.

    A submodule's entry may be the stacked parameters of a scan. Hooks written for one layer should
    not run on the stack merely because the model looks up another entry. To JAX it is
    another type of pytree than a dict, so it is used only where a dict will not do.
    """

    def __init__(self, place: ModulePlace, stored: Mapping[Any, Any]) -> None:
        super().__init__(stored)
        self._place = place
        self._stored = stored

    def __getitem__(self, name: Any) -> Any:
        entry = super().__getitem__(name)
        is_stored = name in self._stored and entry is self._stored[name]  # Or the model has set it.
        return _read(self._place, name, entry) if is_stored else entry

    def __iter__(self) -> Iterator[Any]:
        # Unless `__iter__` is overridden, `dict(self)` copies the entries without `__getitem__`.
        return iter(self.keys())

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: Any, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        entry = self[name]
        del self[name]
        return entry

    def popitem(self) -> tuple[Any, Any]:
        name = next(reversed(self.keys()))
        return name, self.pop(name)

    def setdefault(self, name: Any, default: Any = None) -> Any:
        super().setdefault(name, default)
        return self[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is a plain dict, on which no hook runs again."""
        return dict, (self.copy(),)

    def copy(self) -> dict[Any, Any]:
        return {name: self[name] for name in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        names = tuple(sorted(self))  # As JAX orders any dict.
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> dict[Any, Any]:
        return dict(zip(names, values, strict=True))


def during(outermost: CallInModel, run: Callable[[], T]) -> T:
    """Calls `run`, which is the `outermost` call of a model, as one use of its parameters."""
    scope = outermost.module.scope
    place = outermost.model.place_of(outermost.module)
    if scope is None:
        return run()
    output = bracket(lambda: _parametrize_attributes(place), run, end_use)
    stored = scope.variables().get("params", {})

    def all_sites(hooks: list[Hook]) -> Iterator[Parameter]:
        for name, entry in stored.items():
            yield from _sites(place, name, entry, hooks)

    parameter_reads.report_misses(all_sites, outermost.covers_target)
    return output


def _parametrize_attributes(place: ModulePlace) -> None:
    """Parametrizes the attributes of the module at `place`, and those of its submodules.

    A bound module runs `setup` once and keeps the parameters as attributes, so later calls do not
    read them from the scope. Those attributes are replaced here, and `end_use` restores them.
    """
    module = place.subject
    children = compat.children(module)
    stored = module.scope.variables().get("params", {})
    declared = [name for name in module.scope.reservations if children.get(name) == "params"]
    for name in declared:
        if name in stored:
            for site in _sites(place, name, stored[name]):
                _replace_in_attributes(module, site)
    _thread.readers[id(module)] = module
    for name, child in children.items():
        if isinstance(child, nn.Module) and child.scope and child.parent is module:
            _parametrize_attributes(_child_place(place, name))


def _replace_in_attributes(module: nn.Module, site: Parameter) -> None:
    """Replaces the parameter of `site` in each attribute of `module` that is that parameter."""
    attributes = [name for name, value in vars(module).items() if value is site.subject]
    if attributes:
        vars(module).update(dict.fromkeys(attributes, parameter_reads.read(site)))
    elif id(module) not in _thread.readers:
        # `setup` ran before this use, and kept something other than the parameter itself.
        problem = "cannot follow what `setup` has computed from it, which a bound module keeps"
        _refuse(site, f"{problem}. Use `apply`, which runs `setup` each time.")


def _refuse(site: Parameter, problem: str) -> None:
    for match in matching(site, _strict_hooks(site)):
        diagnostics.cannot_reach(match.hook, "lost", f"{match} {problem}")


def end_use() -> None:
    """Puts the stored values back into attributes, since a bound module may outlive the hooks."""
    stored = parameter_reads.use.stored
    for module in _thread.readers.values():
        attributes = vars(module)
        restored = {name: stored[id(x)] for name, x in attributes.items() if id(x) in stored}
        attributes.update(restored)
    _thread.readers = {}
    if not stack.thread.entries:
        parameter_reads.use.end()


def pack(call: CallInModel, variables: PyTree, unbound: nn.Module) -> Packed:
    """Packs a module for its backward hooks, with the parameters that its forward pass has used."""
    stored, skeleton = trees.split(variables)
    if not parameter_reads.hooks():
        return Packed(stored, lambda arrays: unbound.bind(skeleton.fill(arrays)))
    module_path = call.model.place_of(call.module).path
    paths = [
        join(module_path, trees.dotted(keys[1:])) if keys[0].key == "params" else None
        for keys, leaf in jax.tree.leaves_with_path(variables, trees.is_opaque)
        if trees.is_array(leaf)
    ]
    arrays, changed = parameter_reads.as_read(stored, paths)
    unread = _unread(call, variables.get("params", {}), {paths[i] for i in changed})

    def rebuild(arrays: Sequence[Any]) -> nn.Module:
        module = unbound.bind(skeleton.fill(arrays))
        scope = cast(Scope, module.scope)
        if unread:
            scope.flags = scope.flags.copy({_UNREAD_FLAG: tuple(unread.items())})
        return module

    def around(arrays: Sequence[Any], fn: Callable[[], T]) -> T:
        return parameter_reads.replaying([(arrays[i], arrays[i]) for i in changed], fn)

    return Packed(arrays, rebuild, around)


def _unread(
    call: CallInModel, stored: Mapping[str, PyTree], replaced: set[str | None]
) -> dict[str, str]:
    """By its path in the module, an error for each parameter whose hooked value is not at hand.

    `replaced` has the paths of the arrays whose hooked values are.
    """
    place = call.model.place_of(call.module)
    sites = [site for name, entry in stored.items() for site in _sites(place, name, entry)]
    errors = {}
    for site in sites:
        is_replaced = site.path in replaced or f"{site.path}.value" in replaced  # As in a box.
        if is_replaced or site.path in parameter_reads.use.kept:
            continue
        # The parametrization of a tool changes no value.
        hooks = [hook for hook in parameter_reads.hooks_for(site) if not hook.alias]
        for match in matching(site, hooks):
            errors[relative(site.path, place.path)] = (
                f"{match} cannot be applied for a backward hook that reads the parameter: the "
                "model reads it only inside a transform such as nn.scan or remat, or not at all. "
                "Put the backward hook on a module inside that transform."
            )
    return errors


def _refuse_unread(scope: Scope, *names: str) -> None:
    """Raises if this is the module of a backward hook, and the read covers an unread parameter."""
    for path, message in scope.flags.get(_UNREAD_FLAG, ()):
        if is_under(path, ".".join(map(str, (*scope.path, *names)))):
            raise HookError(message)


def _refuse_if_read(scope: Scope, name: str, stored: PyTree) -> None:
    place = _place_of(scope)
    if place is None:
        return
    path = join(place.path, name)
    if any(parameter_reads.has_read_under(path, leaf) for leaf in jax.tree.leaves(stored)):
        raise parameter_reads.write_refusal(path)


def on_status_change(hook: Hook, status: Status) -> None:
    """Ends any use that is still open when a parametrization is added, switched or removed.

    Looking up an attribute of a bound module runs `setup`, which reads parameters. If no call
    follows, `during` never gets to end that use.
    """
    if not stack.thread.entries:
        end_use()


def _install(patches: Patches) -> None:
    get_variable = Scope.get_variable
    put_variable = Scope.put_variable
    get_variables = vars(nn.Module)["variables"].fget

    def get_parametrized(scope: Scope, col: str, name: str, default: Any = None) -> PyTree:
        value = get_variable(scope, col, name, default)
        is_parameter = col == "params" and value is not default
        if not is_parameter or not parameter_reads.hooks():
            return value
        _refuse_unread(scope, name)
        place = _place_of(scope)
        return _read(place, name, value) if place else value

    def put_unless_parametrized(scope: Scope, col: str, name: str, value: PyTree) -> None:
        # A lifted transform puts back what is stored, whether or not its module has changed that.
        if col == "params" and frames.calling_module() != flax.core.lift.__name__:
            _refuse_if_read(scope, name, stored=get_variable(scope, col, name))
        put_variable(scope, col, name, value)

    def parametrized_variables(module: nn.Module) -> Mapping[str, PyTree]:
        stored = get_variables(module)
        if "params" not in stored or not parameter_reads.hooks():
            return stored
        scope = cast(Scope, module.scope)
        _refuse_unread(scope)
        place = _place_of(scope)
        if place is None:
            return stored
        return {**stored, "params": _read_mapping(place, stored["params"])}

    patches.set(Scope, "get_variable", get_parametrized)
    patches.set(Scope, "put_variable", put_unless_parametrized)
    patches.set(nn.Module, "variables", property(parametrized_variables))


patches = Patches(_install)
