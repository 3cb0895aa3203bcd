"""Runs parametrizations as NNX's parameters are read, and keeps their results from being stored.

It goes by the labels that `labels.py` puts on the parameters during a call.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from jhooks._core.selectors.paths import join
from jhooks._hooks.parameters import parameter_reads
from jhooks._hooks.parameters.parameter_reads import Parameter
from jhooks._jax import Patches, frames, trees
from jhooks._jax.types import PyTree
from jhooks._nnx import compat
from jhooks._nnx.compat import Variable
from jhooks._nnx.reads.labels import is_of_other_thread, labels_of, was_read

T = TypeVar("T")

# These describe the array's type rather than its contents, so asking for one is not a read.
_TYPE_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "sharding", "aval")


class _ReadingThread(threading.local):
    reads_stored = False


_thread = _ReadingThread()


def _is_parametrized(variable: Variable) -> bool:
    """Whether a read of `variable`, here and now, goes through parametrizations."""
    if not labels_of(variable) or _thread.reads_stored:
        return False
    # A read outside any call gets the stored value, even while another thread is running the model.
    if is_of_other_thread(variable):
        return False
    return bool(parameter_reads.hooks())


def _parametrized_value(variable: Variable, stored: PyTree) -> PyTree:
    """Runs the parametrizations on each array of the variable's `stored` value."""
    labels = sorted(labels_of(variable))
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


def _with_stored_values(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn` as if no variable had a parametrization."""
    before = _thread.reads_stored
    try:
        _thread.reads_stored = True
        return fn(*args)
    finally:
        _thread.reads_stored = before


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
        if _is_parametrized(variable) and was_read(variable):
            path = min(labels_of(variable)).path
            raise parameter_reads.write_refusal(path, example=", as nnx.WeightNorm does")

    def set_unless_parametrized(variable: Variable, *args: Any, **kwargs: Any) -> None:
        refuse_if_read(variable)
        set_value(variable, *args, **kwargs)

    def assign_unless_parametrized(variable: Variable, name: str, value: Any) -> None:
        """`nnx.update` and the other ways to write go past `set_value`, and all end here."""
        is_write = name == compat.RAW_VALUE and value is not variable.get_raw_value()
        # A transform writes back what is stored, whether or not its function has changed that.
        if is_write and labels_of(variable) and not frames.is_called_through(compat.TRANSFORMS):
            refuse_if_read(variable)
        set_attribute(variable, name, value)

    def update_unless_parametrized(variable: Variable, source: Variable) -> None:
        """A `source` with labels is a copy of the parameter. Its value may be the stored one."""
        if not labels_of(source):
            return update_from_state(variable, source)
        is_write = source.get_raw_value() is not variable.get_raw_value()
        if is_write and not frames.is_called_through(compat.TRANSFORMS):
            refuse_if_read(variable)
        return _with_stored_values(update_from_state, variable, source)

    def stored_shape(variable: Variable) -> tuple[int, ...]:
        """NNX's own `shape` calls `get_value`, which would run the parametrizations."""
        return _with_stored_values(get_shape, variable)

    patches.set(nnx.Variable, "update_from_state", update_unless_parametrized)
    patches.set(nnx.Variable, "set_value", set_unless_parametrized)
    patches.set(nnx.Variable, "__setattr__", assign_unless_parametrized)
    patches.set(nnx.Variable, "get_value", get_parametrized)
    patches.set(nnx.Variable, "__getattr__", get_parametrized_attribute)
    patches.set(nnx.Variable, "shape", property(stored_shape))


patches = Patches(_install)
