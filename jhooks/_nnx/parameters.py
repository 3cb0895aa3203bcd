"""Finds the reads of NNX's parameters.

A variable does not know where it lies, and a scan hands its body a copy with one layer's value. So
for the length of a call, each parameter carries its paths as metadata, which its copies inherit.
"""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

from jhooks._core import Call, Hook, Selector, Site, diagnostics, registry, stack
from jhooks._core.paths import join, relative
from jhooks._jax import HookError, Patches, bracket, trees
from jhooks._nnx import compat, graph
from jhooks._nnx.marks import Pin, mark_of
from jhooks._sites import parameter_reads
from jhooks._sites.parameter_reads import Parameter

T = TypeVar("T")
_Found = tuple[Site, str, Any]  # The nearest module around a parameter, its name in that, and it.
_KEY = "jhooks_paths"
_OF_THE_TYPE = "shape", "ndim", "size", "dtype", "sharding", "aval"  # To ask for these is no read.


class _Label(NamedTuple):
    """How one hook knows a parameter."""

    hook: int
    path: str  # From the outermost module.
    paths: tuple[str, ...]  # From the hook's targets.


@dataclasses.dataclass
class _Labelled:
    """A parameter that calls in progress, on any thread, have labelled."""

    inherited: frozenset[_Label]
    by_call: dict[object, set[_Label]] = dataclasses.field(default_factory=dict)


_labelled: dict[int, _Labelled] = {}  # By the id of the variable.
# For each hook on an object: all the paths of each parameter that it may select, by any of them.
_aliases = weakref.WeakKeyDictionary[Selector, dict[str, tuple[str, ...]]]()


def _walk(module: nnx.Module, path: str = "") -> Iterator[_Found]:
    owners: dict[int, Any] = {-1: None}
    for i, (below, x, above) in enumerate(graph.walk(module, path)):
        owner = owners[i] = owners[above]
        if graph.is_nnx_module(x):
            owners[i] = Site(below, x, owner)
        elif nnx.Param in type(x).__mro__:
            yield owner, relative(below, owner.path), x


def _may_select(selector: Selector, path: str) -> set[int]:
    """A predicate is asked only at a read, when the value is that of one layer."""
    names = [name for name, _ in parameter_reads.names(path, None)]
    return {
        i
        for i, part in enumerate(selector.parts)
        if not part.is_path or any(part.test(name, None) for name in names)
    }


def owners(model: nnx.Module, selector: Selector) -> list[tuple[Any, Pin]]:
    """The modules that hold what a hook on the object `model` may select."""
    places, notes = collections.defaultdict(list), diagnostics[selector]
    for owner, name, variable in _walk(model):
        places[id(variable)].append((owner, join(owner.path, name)))
    pinned, _aliases[selector] = dict[int, tuple[Any, Pin]](), {}
    for tied in places.values():
        paths = tuple(path for _, path in tied)
        if hits := set[int]().union(*(_may_select(selector, path) for path in paths)):
            notes.hits |= hits
            _aliases[selector] |= dict.fromkeys(paths, paths)
            for owner, _ in tied:
                pinned.setdefault(id(owner.subject), (owner.subject, Pin(owner.path, frozenset())))
    if diagnostics.misses(selector):
        notes.choices = [path for tied in places.values() for _, path in tied]
    return list(pinned.values())


def _paths(hook: Hook, owner: Site, name: str) -> tuple[str, ...]:
    if pin := mark_of(owner.subject)[0].get(hook.id):
        return _aliases[hook.selector].get(join(pin.path, name), ())
    return tuple(join(relative(owner.path, root), name) for root in owner.roots(hook.target))


def _new_labels(found: list[_Found], hooks: list[Hook]) -> list[tuple[Any, set[_Label]]]:
    labels: dict[int, tuple[Any, set[_Label]]] = {}
    for owner, name, variable in found:
        is_copy = id(variable) not in _labelled  # If it has labels, that is.
        known = {label.hook for label in _labels(variable) if is_copy}
        for hook in (hook for hook in hooks if hook.id not in known):
            paths = _paths(hook, owner, name)
            if any(_may_select(hook.selector, path) for path in paths):
                own = labels.setdefault(id(variable), (variable, set()))[1]
                first = next((label.path for label in own), join(owner.path, name))
                own.add(_Label(hook.id, first, paths))
    return list(labels.values())


def during(site: Call, walked: dict[Any, Any], run: Callable[[], T]) -> T:
    """Runs a call. `walked` has the modules whose parameters the calls around it have labelled."""
    view, is_outermost = registry.view(), not stack.thread.entries
    if (id(site.module), view) in walked:
        return run()
    hooks, found = view.parametrizations, list(_walk(site.module, site.path))
    labels = _new_labels(found, hooks)
    modules = {(id(s.subject), view): s.subject for s in graph.modules(site.module)}
    new = {key: module for key, module in modules.items() if key not in walked}

    def as_site(owner: Site, name: str, variable: Any) -> Parameter:
        paths = {hook.id: _paths(hook, owner, name) for hook in hooks}
        return Parameter(join(owner.path, name), variable.get_raw_value(), paths=paths)

    def enter() -> None:
        walked.update(new)
        for variable, own in labels:
            _relabel(variable, run, own)

    def leave() -> None:
        for key in new:
            walked.pop(key, None)
        for variable, _ in labels:
            _relabel(variable, run, set())
        if is_outermost:
            parameter_reads.use.end()

    output = bracket(enter, run, leave)
    if is_outermost:
        _unlabel_copies(output)
        parameter_reads.report_misses(itertools.starmap(as_site, found))
    return output


def _labels(variable: Any) -> frozenset[_Label]:
    return compat.metadata(variable).get(_KEY, frozenset())


def _set_labels(variable: Any, labels: frozenset[_Label]) -> None:
    others = {key: x for key, x in compat.metadata(variable).items() if key != _KEY}
    compat.set_metadata(variable, others | {_KEY: labels} if labels else others)


def _relabel(variable: Any, call: object, labels: set[_Label]) -> None:
    with registry.lock:
        state = _labelled.setdefault(id(variable), _Labelled(_labels(variable)))
        state.by_call[call] = labels
        _set_labels(variable, state.inherited.union(*state.by_call.values()))
        if not labels:
            del state.by_call[call]
        if not state.by_call:
            del _labelled[id(variable)]


def _unlabel_copies(tree: Any) -> None:
    for root in filter(graph.is_node, jax.tree.leaves(tree, graph.is_node)):
        for _, x, _ in graph.walk(root):
            if isinstance(x, nnx.Variable) and _labels(x) and id(x) not in _labelled:
                _set_labels(x, frozenset())


def _is_parametrized(variable: Any) -> bool:
    """Another thread may have labelled it, while this one reads it outside any call."""
    if not _labels(variable) or (id(variable) in _labelled and not stack.thread.entries):
        return False
    return bool(parameter_reads.hooks())


def _read(variable: Any, value: Any) -> Any:
    labels, paths = sorted(_labels(variable)), collections.defaultdict[int, list[str]](list)
    for label in labels:
        paths[label.hook] += label.paths
    leaves, treedef = jax.tree.flatten_with_path(value)
    sites = (Parameter(join(labels[0].path, trees.dotted(k)), x, paths=paths) for k, x in leaves)
    return jax.tree.unflatten(treedef, map(parameter_reads.read, sites))


def _install(patches: Patches) -> None:
    compat.PARAMETRIZATIONS.require()
    get_value, get_attribute = nnx.Variable.get_value, nnx.Variable.__getattr__
    set_value = nnx.Variable.set_value

    def get_parametrized(variable: Any, **index: Any) -> Any:
        if not _is_parametrized(variable):
            return get_value(variable, **index)
        value = _read(variable, get_value(variable))
        return value if index.get("index", ...) is ... else value[index["index"]]

    def get_parametrized_attribute(variable: Any, name: str) -> Any:
        """Such as `kernel.T`, which NNX takes from the stored value."""
        found = get_attribute(variable, name)
        is_read = not (name in _OF_THE_TYPE or name[0] == "_" or name in compat.metadata(variable))
        is_read = is_read and _is_parametrized(variable)
        return getattr(variable.get_value(), name) if is_read else found

    def set_unless_parametrized(variable: Any, *args: Any, **kwargs: Any) -> None:
        if _is_parametrized(variable) and parameter_reads.has_read(variable.get_raw_value()):
            raise HookError(
                f"The model writes to the parameter {min(_labels(variable)).path!r} after reading "
                "it, as nnx.WeightNorm does. That would store the parametrization's result for "
                "good. Leave it out of `at`, or do that work in the parametrization."
            )
        set_value(variable, *args, **kwargs)

    patches.set(nnx.Variable, "set_value", set_unless_parametrized)
    patches.set(nnx.Variable, "get_value", get_parametrized)
    patches.set(nnx.Variable, "__getattr__", get_parametrized_attribute)
    patches.set(nnx.Variable, "shape", property(lambda variable: get_value(variable).shape))


patches = Patches(_install)
