"""Every private Flax name that jhooks uses."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from flax import linen as nn
from flax import nnx

from jhooks._jax.compat import private
from jhooks._jax.patches import Patches

PRIVATE_NAMES = (
    # `nn.intercept_methods` reaches one thread, and must be left in the order entered.
    "flax.linen.module:_global_interceptor_stack",
    # `nn.jit` has a cache of its own, which ignores where in the model a module is.
    "flax.linen.transforms:_module_fingerprint",
    # A lifted transform clones its module without a parent.
    "flax.linen.transforms:get_module_scopes",
    # `nn.scan` traces its body once in trial, through this.
    "flax.core.axes_scan:pe",
    # A Linen module built inside a hook would otherwise be adopted by the one being run.
    "flax.linen.module:_context.module_stack",
    # The one attribute that travels with every copy of an NNX module and is not in its state.
    "flax.nnx:Module._pytree__nodes",
    "flax.nnx:Module._pytree__is_pytree",
    "flax.nnx.graphlib:HashableMapping",
    # A transform's write-back can overwrite that attribute; it is mended before the next flatten.
    "flax.nnx.graphlib:_graph_flatten",
    # `capture` traces in place, so NNX must let objects from outside be mutated in its trace.
    "flax.nnx.tracers:TraceState.is_valid",
    "flax.nnx:Variable._trace_state",
    "flax.nnx:Variable._raw_value",
    "flax.nnx.pytreelib:PytreeState._trace_state",
)

NodeTable: Any = type(getattr(nnx.Module, "_pytree__nodes", {}))
NODE_TABLE = "_pytree__nodes"
RAW_VALUE = "_raw_value"


def _wrap(patches: Patches, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function by `wrapper`, which gets the original as its first argument."""
    module, attribute = name.split(":")
    patches.set(private(module), attribute, functools.partial(wrapper, private(name)))


class _Interceptors:
    """Flax's thread-local stack of interceptors, with one more for all threads."""

    def __init__(self, stack: Any, interceptor: Callable[..., Any]) -> None:
        self._stack, self._interceptor = stack, interceptor
        self.push, self.pop = stack.push, stack.pop

    def __iter__(self) -> Iterator[Any]:  # Innermost first.
        return iter([self._interceptor, *self._stack])

    def __len__(self) -> int:
        return len(self._stack) + 1


def intercept_linen(patches: Patches, interceptor: Callable[..., Any]) -> None:
    stack = private("flax.linen.module:_global_interceptor_stack")
    proxy = _Interceptors(stack, interceptor)
    patches.set(private("flax.linen.module"), "_global_interceptor_stack", proxy)


def extend_jit_fingerprint(patches: Patches, extra: Callable[[nn.Module], Any]) -> None:
    name = "flax.linen.transforms:_module_fingerprint"
    _wrap(patches, name, lambda original, module: (original(module), extra(module)))


def before_lifting(patches: Patches, listener: Callable[[nn.Module], None]) -> None:
    def get_module_scopes(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        listener(module)
        return original(module, *args, **kwargs)

    _wrap(patches, "flax.linen.transforms:get_module_scopes", get_module_scopes)


def before_flattening(
    patches: Patches, ids: Container[int], listener: Callable[[Any], None]
) -> None:
    """Calls `listener` on the objects with those `ids`. It is on the path of every `nnx.jit`."""
    original = private("flax.nnx.graphlib:_graph_flatten")

    def flatten(*args: Any) -> Any:
        if id(args[0]) in ids:
            listener(args[0])
        return original(*args)

    patches.set(private("flax.nnx.graphlib"), "_graph_flatten", flatten)


def around_scan_trial(patches: Patches, context: Callable[[], Any]) -> None:
    partial_eval = private("flax.core.axes_scan:pe")

    class Proxy:
        def __getattr__(self, name: str) -> Any:
            found = getattr(partial_eval, name)
            if not name.startswith("trace_to_jaxpr"):
                return found

            def trace(*args: Any, **kwargs: Any) -> Any:
                with context():
                    return found(*args, **kwargs)

            return trace

    patches.set(private("flax.core.axes_scan"), "pe", Proxy())


@functools.cache
def _linen_context() -> Any:
    return private("flax.linen.module:_context")


def as_linen_parent(parent: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` such that the Linen modules it builds are adopted by `parent`, or by none."""
    stack = _linen_context().module_stack
    stack.append(parent)
    try:
        return fn(*args, **kwargs)
    finally:
        stack.pop()


def is_lifted(cls: type) -> bool:
    """Whether `cls` was made by a transform such as `nn.scan`, which calls a clone of its base."""
    return cls.__module__ == "flax.linen.transforms"


def extends_lifted(cls: type, base: type) -> bool:
    """Whether `cls` is a user's subclass of a lifted `base`, whose clones forget the subclass."""
    return (
        cls is not base
        and not is_lifted(cls)
        and issubclass(cls, base)
        and any(map(is_lifted, cls.__mro__))
    )


def is_intercepted(method: Any) -> bool:
    """Whether Linen's interceptors see `method`. They miss `nn.nowrap` and plain mixins."""
    return hasattr(method, "method_handler_wrapped")


def data_attributes(node: nnx.Pytree) -> list[tuple[str, Any]]:
    """The attributes of an NNX object that may hold modules or arrays."""
    attributes = vars(node)
    table = attributes.get(NODE_TABLE)
    if table is not None and node._pytree__is_pytree:
        table = table._mapping
        return [(k, v) for k, v in attributes.items() if table.get(k) and k != "_pytree__state"]
    return [(k, v) for k, v in attributes.items() if not is_internal(k)]


def is_internal(name: str) -> bool:
    return name.startswith(("_pytree", "_graph_node"))


def trace_state(node: Any) -> Any:
    return (node if isinstance(node, nnx.Variable) else node._pytree__state)._trace_state


def set_trace_state(node: Any, state: Any) -> None:
    owner = node if isinstance(node, nnx.Variable) else node._pytree__state
    object.__setattr__(owner, "_trace_state", state)


def current_trace_state() -> Any:
    return private("flax.nnx.tracers:TraceState")()


class _Loans(threading.local):
    open: tuple[tuple[Any, dict[int, Any]], ...] = ()  # Traces, each with the states valid in it.


def _install_loans(patches: Patches) -> None:
    cls = private("flax.nnx.tracers:TraceState")
    original = cls.is_valid

    def is_valid(self: Any) -> bool:
        lent = (original(trace) for trace, states in _loans.open if id(self) in states)
        return original(self) or any(lent)

    patches.set(cls, "is_valid", is_valid)


_loans = _Loans()
_loan_patches = Patches(_install_loans)


@contextlib.contextmanager
def valid_in_this_trace(states: Iterable[Any]) -> Iterator[None]:
    """Lets this thread mutate the owners of those trace states. Other threads see no change."""
    before = _loans.open
    _loan_patches.acquire()
    try:
        _loans.open = (*before, (current_trace_state(), {id(state): state for state in states}))
        yield
    finally:
        _loans.open = before
        _loan_patches.release()


def unwrap_annotation(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The value inside `nnx.data(value)`, and how to annotate another in the same way."""
    metadata = getattr(value, "metadata", None) if isinstance(value, dataclasses.Field) else None
    if metadata and "nnx_value" in metadata:
        return metadata["nnx_value"], nnx.static if metadata["static"] else nnx.data
    return value, lambda value: value
