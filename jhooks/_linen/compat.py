"""Every private name of Linen that jhooks uses."""

from typing import Any

from flax import linen as nn

from jhooks._jax.features import Feature

LINEN = Feature("hooks on Linen modules")
# `nn.intercept_methods` reaches one thread, and must be left in the order entered.
interceptors = LINEN.needs("flax.linen.module:_global_interceptor_stack")
# A lifted transform clones its module without a parent, so the clone does not know where it lies.
get_module_scopes = LINEN.needs("flax.linen.transforms:get_module_scopes")
# `nn.scan` traces its body once in trial, through this, and that trace must send no values.
scan_partial_eval = LINEN.needs("flax.core.axes_scan:pe")
# A Linen module built inside a hook would otherwise be adopted by the one being run.
LINEN.needs("flax.linen.module:_context.module_stack")
# A child that is run through its own `apply` has forgotten its parent, whose `_state` holds this.
LINEN.needs("flax.linen.module:_uninitialized_module_internal_state.children")
# Set on each method that Linen's interceptors see.
LINEN.needs("flax.linen:Dense.__call__.method_handler_wrapped")

# A wrapper may create members, and each run of the method must find its own again.
WRAPPERS = Feature("wrappers on Linen modules")
WRAPPERS.needs("flax.linen.module:_ModuleInternalState.in_compact_method")
WRAPPERS.needs("flax.linen.module:_uninitialized_module_internal_state.autoname_cursor")


def module_stack() -> list[Any]:
    """The modules that are running on this thread. The last one adopts any that is built."""
    return nn.module._context.module_stack


def is_lifted(cls: type) -> bool:
    """Whether `cls` was made by a transform such as `nn.scan`, which calls a clone of its base."""
    return cls.__module__ == nn.transforms.__name__


def is_intercepted(method: object) -> bool:
    """Whether Linen's interceptors see `method`. They miss `nn.nowrap` and plain mixins."""
    return hasattr(method, "method_handler_wrapped")


def state(module: nn.Module) -> Any:
    """What a module keeps of the call in progress."""
    return module._state


def children(module: nn.Module) -> dict[Any, Any]:
    """By name, a bound module's submodules, and the collection of each of its variables."""
    return module._state.children
