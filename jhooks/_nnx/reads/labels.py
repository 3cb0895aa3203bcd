"""Lets an NNX parameter, and each copy of it, know which parametrizations may select it.

A variable does not know where it lies, and a scan hands its body a copy with one layer's value. So
for the length of a call, each parameter carries its paths as metadata, which its copies inherit.
That metadata is the parameter's *labels*, one for each hook that may select it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
from flax import nnx

from jhooks._core import Call, Hook, matching
from jhooks._core.registration import registry
from jhooks._core.selectors.paths import join
from jhooks._core.sites import stack
from jhooks._hooks.parameters import parameter_reads
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION
from jhooks._jax import HookError, bracket, trees
from jhooks._jax.types import PyTree
from jhooks._nnx import compat, graph, marks
from jhooks._nnx.compat import Variable
from jhooks._nnx.reads.parameter_places import (
    ParameterPlace,
    as_site,
    parts_that_may_select,
    paths_from_targets,
    places_in,
)
from jhooks._nnx.survey import LabelledModules

T = TypeVar("T")

_METADATA_KEY = "jhooks_paths"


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


_labelled: dict[int, _Labelled] = {}  # By the id of the variable.


def _refuse_hijax(place: ParameterPlace, hooks: list[Hook]) -> None:
    for match in matching(as_site(place, hooks), hooks):
        raise HookError(
            f"{match} cannot see the reads of a variable with the experimental hijax=True. Make "
            "it a plain variable, or leave it out of `at`."
        )


def _new_labels(places: list[ParameterPlace]) -> list[_NewLabels]:
    found: dict[int, _NewLabels] = {}
    for place in places:
        variable = place.variable
        hooks = parameter_reads.candidates(place.path, marks.pins_of(place.owner.subject))
        if not graph.is_node(variable):
            _refuse_hijax(place, parameter_reads.strict(hooks))
            continue
        # Labels on a variable that no call has labelled were inherited from the variable that a
        # transform copied. Those have the paths in the whole model, so they stand.
        inherited = frozenset() if id(variable) in _labelled else labels_of(variable)
        inherited_hooks = {label.hook_id for label in inherited}
        for hook in hooks:
            if hook.id in inherited_hooks:
                continue
            paths = paths_from_targets(hook, place)
            if any(parts_that_may_select(hook.selector, path) for path in paths):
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
    places = list(places_in(site.module, site.path))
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
        parameter_reads.report_misses(lambda hooks: [as_site(p, hooks) for p in places])
    return output


def _refuse_replacements(places: list[ParameterPlace]) -> None:
    """Raises if the model has read a parameter and replaced it, and puts the old one back."""
    for owner, name, variable in places:
        current = vars(owner.subject).get(name, variable)
        if current is not variable and was_read(variable):
            vars(owner.subject)[name] = variable
            raise parameter_reads.write_refusal(join(owner.path, name))


def was_read(variable: Variable) -> bool:
    """Whether the model has been given a parametrized value for what `variable` holds."""
    if not labels_of(variable):
        return False
    return any(map(parameter_reads.has_read, jax.tree.leaves(variable.get_raw_value())))


def labels_in(module: nnx.Module) -> _LabelsByPath:
    """The labels that the parameters in `module` have now."""
    if not registry.view().of_kind(PARAMETRIZATION):
        return {}
    found = {place.path: labels_of(place.variable) for place in places_in(module)}
    return {path: labels for path, labels in found.items() if labels}


def paths_of_arrays(state: PyTree) -> list[str | None]:
    """For each array in `state`, the path by which it is read, or None if it has no labels."""
    paths: list[str | None] = []
    for member in jax.tree.leaves(state, graph.is_node):
        own = labels_of(member) if isinstance(member, nnx.Variable) else frozenset()
        for keys, leaf in jax.tree.leaves_with_path(member):
            if trees.is_array(leaf):
                # The first key leads from the variable to its value.
                paths.append(join(min(own).path, trees.dotted(keys[1:])) if own else None)
    return paths


def are_enabled(labels: _LabelsByPath) -> bool:
    enabled = registry.view().by_id
    return all(label.hook_id in enabled for own in labels.values() for label in own)


def with_labels_again(module: nnx.Module, labels: _LabelsByPath, run: Callable[[], T]) -> T:
    """Calls `run`, a backward hook, with the `labels` that `module` had during its call."""
    places = [place for place in places_in(module) if place.path in labels]

    def enter() -> None:
        for place in places:
            _set_labels_of_call(place.variable, run, set(labels[place.path]))

    def leave() -> None:
        for place in places:
            _set_labels_of_call(place.variable, run, set())

    return bracket(enter, run, leave)


def labels_of(variable: Variable) -> frozenset[_Label]:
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
        state = _labelled.setdefault(id(variable), _Labelled(labels_of(variable)))
        state.by_call[call] = labels
        _set_labels(variable, state.inherited.union(*state.by_call.values()))
        if not labels:
            del state.by_call[call]
        if not state.by_call:
            del _labelled[id(variable)]


def _clear_labels_of_copies(tree: PyTree) -> None:
    """Labels hold for one call, but a copy that it has left in `tree` would keep them for good."""
    for member in graph.members_of_nodes_in(tree):
        if isinstance(member, nnx.Variable) and labels_of(member) and id(member) not in _labelled:
            _set_labels(member, frozenset())


def is_of_other_thread(variable: Variable) -> bool:
    """Whether the variable has labels only because another thread is running its model."""
    return id(variable) in _labelled and not stack.thread.entries
