"""Finds the reads of Linen's parameters.

Lifted transforms pass the stored values on, so each layer of a scan is read alone, inside it.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import flax
import jax
from flax import linen as nn

from jhooks._core import Hook, State, diagnostics, matching, registry, stack
from jhooks._core.paths import is_under, join, relative
from jhooks._core.variable_tree import named_leaves
from jhooks._jax import Patches, bracket, frames
from jhooks._linen import compat
from jhooks._linen.modules import in_init
from jhooks._linen.places import CallInModel, Model, Place
from jhooks._sites import parameter_reads
from jhooks._sites.parameter_reads import Parameter

T = TypeVar("T")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.readers: dict[int, nn.Module] = {}  # Those that may hold the result of a read.


_thread = _Thread()


def _below(place: Place, name: str) -> Place:
    """The place of a submodule, which does not exist yet if `nn.compact` has still to build it."""
    child = place.subject and compat.children(place.subject).get(name)
    module = child if isinstance(child, nn.Module) else None
    return Place(join(place.path, str(name)), module, place, base=place.base)


def _place_of(scope: Any) -> Place | None:
    """Finds a scope from the modules that are running. Outside them, nothing is parametrized."""
    for module in filter(None, reversed(compat.module_stack())):
        own = module.scope
        if own and own.root is scope.root and scope.path[: len(own.path)] == own.path:
            place = Model.current().site(module)
            for name in scope.path[len(own.path) :]:
                place = _below(place, name)
            return None if in_init(module) else place
    return None


def _site(place: Place, name: str, value: Any) -> Parameter:
    path = join(place.path, name)
    paths = {
        # What a model passes to a child's own `apply` is not a parameter that the model stores.
        hook.id: [relative(path, r) for r in place.roots(hook.target) if is_under(r, place.base)]
        for hook in registry.view().parametrizations
    }
    return Parameter(path, value, paths=paths)


def _sites(place: Place, name: Any, value: Any) -> list[Parameter]:
    """One for each array in the entry `name` of a module's parameters."""
    if isinstance(value, Mapping):
        below = _below(place, name)
        return [site for key, x in value.items() for site in _sites(below, key, x)]
    return [_site(place, path, leaf) for path, leaf in named_leaves(str(name), value)]


def _read(place: Place, name: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return _level(_below(place, name), value)
    if place.subject:
        _thread.readers[id(place.subject)] = place.subject
    sites = _sites(place, name, value)
    leaves = list(map(parameter_reads.read, sites))
    changed = [site for site, x in zip(sites, leaves, strict=True) if x is not site.subject]
    if changed and frames.is_inside(flax.core.lift.map_variables):
        problem = "gets what nn.map_variables has made of the stored value, as in nn.WeightNorm"
        _warn(changed[0], f"{problem}. Leave it out of `at`, or do that work in the hook.")
    return jax.tree.unflatten(jax.tree.structure(value), leaves)


def _level(place: Place, stored: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if any(isinstance(x, Mapping) for x in stored.values()):
        return _Lazy(place, stored)
    level = {name: _read(place, name, x) for name, x in stored.items()}
    return flax.core.freeze(level) if isinstance(stored, flax.core.FrozenDict) else level


@jax.tree_util.register_pytree_with_keys_class
class _Lazy(dict[Any, Any]):
    """Parameters that are read only when asked for, since some may be a whole stack of layers."""

    def __init__(self, place: Place, stored: Mapping[Any, Any]) -> None:
        super().__init__(stored)
        self._place = place

    def __getitem__(self, name: Any) -> Any:
        return _read(self._place, name, super().__getitem__(name))

    def __iter__(self) -> Iterator[Any]:  # With this, `dict(self)` goes through `__getitem__`.
        return iter(self.keys())

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> dict[Any, Any]:
        return {name: self[name] for name in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Any, values: Any) -> dict[Any, Any]:
        return dict(zip(names, values, strict=True))


def during(outermost: CallInModel, run: Callable[[], T]) -> T:
    """Runs one use of a model."""
    scope, place = outermost.module.scope, outermost.model.site(outermost.module)
    if scope is None:
        return run()
    output = bracket(lambda: _read_again(place), run, end_use)
    stored = scope.variables().get("params", {}).items()
    parameter_reads.report_misses(site for name, x in stored for site in _sites(place, name, x))
    return output


def _read_again(place: Place) -> None:
    """A bound module keeps what `setup` has read, so each use parametrizes its attributes."""
    module, children = place.subject, compat.children(place.subject)
    stored = module.scope.variables().get("params", {})
    own = [name for name in module.scope.reservations if children.get(name) == "params"]
    for site in (s for name in own if name in stored for s in _sites(place, name, stored[name])):
        held = [name for name, x in vars(module).items() if x is site.subject]
        if held:
            vars(module).update(dict.fromkeys(held, parameter_reads.read(site)))
        elif id(module) not in _thread.readers:
            problem = "cannot follow what `setup` has computed from it, which a bound module keeps"
            _warn(site, f"{problem}. Use `apply`, which runs `setup` each time.")
    _thread.readers[id(module)] = module
    for name, child in children.items():
        if isinstance(child, nn.Module) and child.scope and child.parent is module:
            _read_again(_below(place, name))


def _warn(site: Parameter, problem: str) -> None:
    for match in matching(site, parameter_reads.hooks()):
        diagnostics.warn_once(match.hook, "lost", f"{match} {problem}")


def end_use() -> None:
    """Leaves each module with the stored values, in case it is bound and outlives the hooks."""
    stored = parameter_reads.use.stored
    for module in _thread.readers.values():
        vars(module).update({k: stored[id(x)] for k, x in vars(module).items() if id(x) in stored})
    _thread.readers = {}
    if not stack.thread.entries:
        parameter_reads.use.end()


def follow(hook: Hook, state: State) -> None:
    """Ends a use that never got beyond `setup`."""
    if not stack.thread.entries:
        end_use()


def _install(patches: Patches) -> None:
    get_variable, variables = flax.core.Scope.get_variable, vars(nn.Module)["variables"].fget

    def get_parametrized(scope: Any, col: str, name: str, default: Any = None) -> Any:
        value = get_variable(scope, col, name, default)
        place = (
            col == "params"
            and value is not default
            and parameter_reads.hooks()
            and _place_of(scope)
        )
        return _read(place, name, value) if place else value

    def parametrized_variables(module: nn.Module) -> Any:
        stored = variables(module)
        place = "params" in stored and parameter_reads.hooks() and _place_of(module.scope)
        return {**stored, "params": _level(place, stored["params"])} if place else stored

    patches.set(flax.core.Scope, "get_variable", get_parametrized)
    patches.set(nn.Module, "variables", property(parametrized_variables))


patches = Patches(_install)
