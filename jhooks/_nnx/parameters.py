"""Finds the reads of NNX's parameters, so that parametrizations can run on them.

A variable does not know where it lies, and a scan hands its body a copy with one layer's value. So
for the length of a call, each parameter carries its paths as metadata, which its copies inherit.
That metadata is the parameter's *labels*, one for each hook that may select it.
"""

import collections
import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from flax import nnx

from jhooks._core import Call, Hook, Selector, Site, diagnostics, matching, registry, stack
from jhooks._core.paths import join, relative
from jhooks._jax import HookError, Patches, bracket, frames, trees
from jhooks._jax.types import PyTree
from jhooks._nnx import compat, graph, marks
from jhooks._nnx.compat import Variable
from jhooks._nnx.marks import Pin, Selected
from jhooks._nnx.survey import LabelledModules
from jhooks._sites import parameter_reads
from jhooks._sites.parameter_reads import Parameter

T = TypeVar("T")
_METADATA_KEY = "jhooks_paths"
# These describe the array's type rather than its contents, so asking for one is not a read.
_TYPE_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "sharding", "aval")


class _Place(NamedTuple):
    """One place in a model where a parameter lies. A tied parameter has several."""

    owner: Site  # The nearest module around the parameter.
    name: str  # The path from that module to the parameter.
    variable: Variable

    @property
    def path(self) -> str:
        return join(self.owner.path, self.name)


class _Label(NamedTuple):
    """The paths by which one hook knows a parameter."""

    hook_id: int
    path: str  # From the outermost module.
    paths: tuple[str, ...]  # From the hook's targets.


_LabelsByPath: TypeAlias = dict[str, frozenset[_Label]]


class _NewLabels(NamedTuple):
    """The labels that one call gives to one parameter."""

    variable: Variable
    labels: set[_Label]


@dataclasses.dataclass
class _Labelled:
    """The labels of a parameter that calls in progress, on any thread, have labelled."""

    inherited: frozenset[_Label]  # Those that it already had, as a copy of another parameter.
    by_call: dict[object, set[_Label]] = dataclasses.field(default_factory=dict)


class _Thread(threading.local):
    is_paused = False


_thread = _Thread()
_labelled: dict[int, _Labelled] = {}  # By the id of the variable.

# A hook that selects a tied parameter by one path must apply wherever that parameter is read. So
# for each hook on an object, this maps each path that it may select to all of that parameter's.
_TiedPaths: TypeAlias = dict[str, tuple[str, ...]]
_tied_paths = weakref.WeakKeyDictionary[Selector, _TiedPaths]()


def _places(module: nnx.Module, path: str = "") -> Iterator[_Place]:
    """Each place of a parameter in `module`, whose own path is `path`."""
    for member_path, member, owner in graph.walk_with_owners(module, path):
        if owner and _is_parameter(member):
            yield _Place(owner, relative(member_path, owner.path), member)


def _is_parameter(x: object) -> bool:
    if graph.is_node(x):
        return nnx.Param in type(x).__mro__
    return isinstance(x, nnx.Param)  # A variable with `hijax=True` only poses as one.


def _parts_that_may_select(selector: Selector, path: str) -> set[int]:
    """The parts of `at` that may select the parameter at `path`.

    A predicate must see one layer's value, which in a scan exists only at a read. So it is not
    asked here, and always counts.
    """
    names = [name for name, _ in parameter_reads.names(path, None)]
    return {
        i
        for i, part in enumerate(selector.parts)
        if not part.is_path or any(part.test(name, None) for name in names)
    }


def _untied_places(model: nnx.Module, selector: Selector) -> list[_Place]:
    """The places of the parameters that plain paths name, if they can be had without a walk.

    To register a hook on each layer in turn would walk the model once for every layer. The walk is
    needed only to find a parameter's other places, and one with a single reference has none.
    """
    found: list[tuple[Site, str]] = []
    for part in selector.parts:
        named = [_named_by(model, path) for path in part.plain_paths or ()]
        if not any(named):
            return []
        found += itertools.chain(*named)
    # Counting adds references of its own, so the count is compared with that of a new object.
    single = _count_references({"": object()}, "")
    if any(_count_references(vars(owner.subject), name) != single for owner, name in found):
        return []
    return [_Place(owner, name, vars(owner.subject)[name]) for owner, name in found]


def _named_by(model: nnx.Module, path: str) -> list[tuple[Site, str]]:
    """The owner and name of the parameter at `path`, or of those in the module at `path`."""
    member = graph.find(model, path)
    if graph.is_nnx_module(member):
        return [(place.owner, place.name) for place in _places(member, path)]
    owner_path, _, name = path.rpartition(".")
    owner = graph.find(model, owner_path)
    if _is_parameter(member) and graph.is_nnx_module(owner):
        return [(Site(owner_path, owner), name)]
    return []


def _count_references(attributes: dict[str, Any], name: str) -> int | None:
    return sys.getrefcount(attributes[name]) if name in attributes else None


def owners(model: nnx.Module, selector: Selector) -> list[Selected]:
    """The modules to pin for a hook on the object `model`: those whose parameters it may select."""
    by_variable = collections.defaultdict[int, list[_Place]](list)
    for place in _untied_places(model, selector) or _places(model):
        by_variable[id(place.variable)].append(place)

    notes = diagnostics[selector]
    selected: dict[int, Selected] = {}
    tied_paths: _TiedPaths = {}
    for places in by_variable.values():
        paths = tuple(place.path for place in places)
        hits = {i for path in paths for i in _parts_that_may_select(selector, path)}
        if not hits:
            continue
        notes.hits |= hits
        tied_paths |= dict.fromkeys(paths, paths)
        for place in places:
            module = place.owner.subject
            selected.setdefault(id(module), Selected(module, Pin(place.owner.path, frozenset())))
    _tied_paths[selector] = tied_paths
    if diagnostics.misses(selector):
        notes.choices = [place.path for places in by_variable.values() for place in places]
    return list(selected.values())


def _paths_from_targets(hook: Hook, place: _Place) -> tuple[str, ...]:
    """The paths to a parameter from each of the hook's targets around it."""
    owner = place.owner
    pin = marks.pins_of(owner.subject).get(hook.id)
    if pin:
        return _tied_paths[hook.selector].get(join(pin.path, place.name), ())
    return tuple(join(relative(owner.path, root), place.name) for root in owner.roots(hook.target))


def _refuse_hijax(place: _Place, hooks: list[Hook]) -> None:
    for match in matching(_as_site(place, hooks), hooks):
        raise HookError(
            f"{match} cannot see the reads of a variable with the experimental hijax=True. Make "
            "it a plain variable, or leave it out of `at`."
        )


def _new_labels(places: list[_Place]) -> list[_NewLabels]:
    found: dict[int, _NewLabels] = {}
    for place in places:
        variable = place.variable
        hooks = parameter_reads.candidates(place.path, marks.pins_of(place.owner.subject))
        if not graph.is_node(variable):
            _refuse_hijax(place, hooks)
            continue
        # Labels on a variable that no call has labelled were inherited from the variable that a
        # transform copied. Those have the paths in the whole model, so they stand.
        inherited = frozenset() if id(variable) in _labelled else _labels(variable)
        inherited_hooks = {label.hook_id for label in inherited}
        for hook in hooks:
            if hook.id in inherited_hooks:
                continue
            paths = _paths_from_targets(hook, place)
            if any(_parts_that_may_select(hook.selector, path) for path in paths):
                labels = found.setdefault(id(variable), _NewLabels(variable, set())).labels
                # All the labels of a tied parameter have the path where it was first selected.
                first_path = next((label.path for label in labels), place.path)
                labels.add(_Label(hook.id, first_path, paths))
    return list(found.values())


def with_labels(
    site: Call, labelled_modules: LabelledModules, arguments: PyTree, run: Callable[[], T]
) -> T:
    """Calls `run`, the call at `site`, with labels on the parameters of its module.

    `labelled_modules` has the modules whose parameters the enclosing calls have already labelled.
    """
    view = registry.view()
    if (id(site.module), view) in labelled_modules:
        return run()
    is_outermost = not stack.thread.entries
    places = list(_places(site.module, site.path))
    new_labels = _new_labels(places)
    modules = {(id(inner.subject), view): inner.subject for inner in graph.modules(site.module)}
    new_modules = {key: module for key, module in modules.items() if key not in labelled_modules}

    def enter() -> None:
        labelled_modules.update(new_modules)
        for variable, labels in new_labels:
            _set_labels_of_call(variable, run, labels)

    def leave() -> None:
        for key in new_modules:
            labelled_modules.pop(key, None)
        for variable, _ in new_labels:
            _set_labels_of_call(variable, run, set())
        if is_outermost:
            parameter_reads.use.end()
            _clear_labels_of_copies((site.module, arguments))

    def checked_run() -> T:
        output = run()
        _refuse_replacements(places)
        return output

    output = bracket(enter, checked_run, leave)
    if is_outermost:
        _clear_labels_of_copies(output)
        parameter_reads.report_misses(lambda hooks: [_as_site(p, hooks) for p in places])
    return output


def _refuse_replacements(places: list[_Place]) -> None:
    """Raises if the model has read a parameter and replaced it, and puts the old one back."""
    for owner, name, variable in places:
        current = vars(owner.subject).get(name, variable)
        if current is not variable and _was_read(variable):
            vars(owner.subject)[name] = variable
            raise parameter_reads.write_refusal(join(owner.path, name))


def _was_read(variable: Variable) -> bool:
    """Whether the model has been given a parametrized value for what `variable` holds."""
    if not _labels(variable):
        return False
    return any(map(parameter_reads.has_read, jax.tree.leaves(variable.get_raw_value())))


def labels_in(module: nnx.Module) -> _LabelsByPath:
    """The labels that the parameters in `module` have now."""
    if not registry.view().parametrizations:
        return {}
    found = {place.path: _labels(place.variable) for place in _places(module)}
    return {path: labels for path, labels in found.items() if labels}


def are_enabled(labels: _LabelsByPath) -> bool:
    enabled = registry.view().by_id
    return all(label.hook_id in enabled for own in labels.values() for label in own)


def with_labels_again(module: nnx.Module, labels: _LabelsByPath, run: Callable[[], T]) -> T:
    """Calls `run`, a backward hook, with the `labels` that `module` had during its call."""
    places = [place for place in _places(module) if place.path in labels]

    def enter() -> None:
        for place in places:
            _set_labels_of_call(place.variable, run, set(labels[place.path]))

    def leave() -> None:
        for place in places:
            _set_labels_of_call(place.variable, run, set())

    return bracket(enter, run, leave)


def _as_site(place: _Place, hooks: list[Hook]) -> Parameter:
    paths = {hook.id: _paths_from_targets(hook, place) for hook in hooks}
    return Parameter(place.path, place.variable.get_raw_value(), paths=paths)


def _labels(variable: Variable) -> frozenset[_Label]:
    if not graph.is_node(variable):  # One with `hijax=True` gets no labels.
        return frozenset()
    return compat.metadata(variable).get(_METADATA_KEY, frozenset())


def _set_labels(variable: Variable, labels: frozenset[_Label]) -> None:
    # Copies of the variable may share its dict of metadata, so the dict is replaced, not changed.
    metadata = dict(compat.metadata(variable))
    metadata.pop(_METADATA_KEY, None)
    if labels:
        metadata[_METADATA_KEY] = labels
    compat.set_metadata(variable, metadata)


def _set_labels_of_call(variable: Variable, call: object, labels: set[_Label]) -> None:
    """Sets or clears one call's labels. Calls on other threads may share the variable."""
    with registry.lock:
        state = _labelled.setdefault(id(variable), _Labelled(_labels(variable)))
        state.by_call[call] = labels
        _set_labels(variable, state.inherited.union(*state.by_call.values()))
        if not labels:
            del state.by_call[call]
        if not state.by_call:
            del _labelled[id(variable)]


def _clear_labels_of_copies(tree: PyTree) -> None:
    """Labels hold for one call, but a copy that it has left in `tree` would keep them for good."""
    for member in graph.members_of_nodes_in(tree):
        if isinstance(member, nnx.Variable) and _labels(member) and id(member) not in _labelled:
            _set_labels(member, frozenset())


def _is_parametrized(variable: Variable) -> bool:
    """Whether a read of `variable`, here and now, goes through parametrizations."""
    if not _labels(variable) or _thread.is_paused:
        return False
    # A read outside any call gets the stored value, even while another thread is running the model.
    is_labelled_by_other_thread = id(variable) in _labelled and not stack.thread.entries
    if is_labelled_by_other_thread:
        return False
    return bool(parameter_reads.hooks())


def _parametrized_value(variable: Variable, stored: PyTree) -> PyTree:
    """Runs the parametrizations on each array of the variable's `stored` value."""
    labels = sorted(_labels(variable))
    paths = collections.defaultdict[int, list[str]](list)
    for label in labels:
        paths[label.hook_id] += label.paths
    leaves, treedef = jax.tree.flatten_with_path(stored)
    results = []
    for keypath, leaf in leaves:
        path = join(labels[0].path, trees.dotted(keypath))
        results.append(parameter_reads.read(Parameter(path, leaf, paths=paths)))
    return jax.tree.unflatten(treedef, results)


def _is_read(variable: Variable, attribute: str) -> bool:
    """Whether that attribute of `variable` depends on the contents of its array."""
    if attribute in _TYPE_ATTRIBUTES or attribute.startswith("_"):
        return False
    return attribute not in compat.metadata(variable)


def _paused(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn` as if no variable had a parametrization."""
    was_paused = _thread.is_paused
    try:
        _thread.is_paused = True
        return fn(*args)
    finally:
        _thread.is_paused = was_paused


def _warn_of_update(variable: Variable) -> None:
    label = min(_labels(variable))
    hook = registry.view().by_id.get(label.hook_id)
    if hook:
        diagnostics.warn_once(
            hook,
            "update",
            f"The model updates the parameter {label.path!r} from a state after reading it. If the "
            f"new value is computed from that read, the result of {hook.name} is stored for good.",
        )


def _install(patches: Patches) -> None:
    compat.PARAMETRIZATIONS.require()
    get_value = nnx.Variable.get_value
    get_attribute = nnx.Variable.__getattr__
    set_value = nnx.Variable.set_value
    set_attribute = nnx.Variable.__setattr__
    update_from_state = nnx.Variable.update_from_state
    get_shape = vars(nnx.Variable)["shape"].fget

    def get_parametrized(variable: Variable, **options: Any) -> Any:
        if not _is_parametrized(variable):
            return get_value(variable, **options)
        # A parametrization must see the whole array, so `variable[index]` is indexed afterwards.
        value = _parametrized_value(variable, get_value(variable))
        index = options.get("index", Ellipsis)
        return value if index is Ellipsis else value[index]

    def get_parametrized_attribute(variable: Variable, name: str) -> Any:
        """NNX takes an attribute such as `kernel.T` from the stored value, without `get_value`."""
        from_stored = get_attribute(variable, name)
        if _is_read(variable, name) and _is_parametrized(variable):
            return getattr(variable.get_value(), name)
        return from_stored

    def refuse_if_read(variable: Variable) -> None:
        if _is_parametrized(variable) and _was_read(variable):
            path = min(_labels(variable)).path
            raise parameter_reads.write_refusal(path, example=", as nnx.WeightNorm does")

    def set_unless_parametrized(variable: Variable, *args: Any, **kwargs: Any) -> None:
        refuse_if_read(variable)
        set_value(variable, *args, **kwargs)

    def assign_unless_parametrized(variable: Variable, name: str, value: Any) -> None:
        """`nnx.update` and the other ways to write go past `set_value`, and all end here."""
        is_write = name == compat.RAW_VALUE and value is not variable.get_raw_value()
        # A transform writes back what is stored, whether or not its function has changed that.
        if is_write and _labels(variable) and not frames.is_called_through(compat.TRANSFORMS):
            refuse_if_read(variable)
        set_attribute(variable, name, value)

    def update_with_warning(variable: Variable, source: Variable) -> None:
        """A `source` with labels is a copy of the parameter. Its value may be the stored one."""
        if not _labels(source):
            return update_from_state(variable, source)
        is_write = source.get_raw_value() is not variable.get_raw_value()
        if is_write and _was_read(variable) and not frames.is_called_through(compat.TRANSFORMS):
            _warn_of_update(variable)
        return _paused(update_from_state, variable, source)

    def stored_shape(variable: Variable) -> tuple[int, ...]:
        """NNX's own `shape` calls `get_value`, which would run the parametrizations."""
        return _paused(get_shape, variable)

    patches.set(nnx.Variable, "update_from_state", update_with_warning)
    patches.set(nnx.Variable, "set_value", set_unless_parametrized)
    patches.set(nnx.Variable, "__setattr__", assign_unless_parametrized)
    patches.set(nnx.Variable, "get_value", get_parametrized)
    patches.set(nnx.Variable, "__getattr__", get_parametrized_attribute)
    patches.set(nnx.Variable, "shape", property(stored_shape))


patches = Patches(_install)
