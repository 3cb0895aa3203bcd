"""Lets a wrapper run a Linen method, and a hook put one under a transform.

Linen expects a call to run its method once, and nothing else. But a wrapper may create members of
its own and run the method several times, and a transform runs it on a clone.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import flax
import jax
from flax import linen as nn
from flax.core import Scope, lift

from jhooks._core import Match, lifting
from jhooks._core.sites.site import Transform
from jhooks._jax import HookError, trees
from jhooks._jax.types import Run
from jhooks._linen import compat
from jhooks._linen.modules import path_of

T = TypeVar("T")

# A lifted transform is given a function of ours, which the interceptor sees as one more method.
# That function has this attribute, with the name and the function of the method that it runs.
ORIGINAL_METHOD = "jhooks_stands_for"


def wrapped(module: nn.Module, chain: Callable[[Run], Run], body: Run) -> Run:
    """Returns `chain(body)`, where `chain` puts the wrappers around the method `body`.

    Linen lets only a compact method create members, so the module is in that mode while the
    wrappers run. A second run of `body` would fail on the names that the first one took, or number
    its submodules `Dense_1` instead of `Dense_0`. So each run starts with those names free and the
    counters rewound, and thereby finds the same variables.
    """
    if module.scope is None:
        return chain(body)
    compat.WRAPPERS.require()
    state = compat.state(module)
    was_compact = state.in_compact_method
    counters_before = dict(state.autoname_cursor)
    names_before = set(_reservations(module))
    body_names: set[str] = set()  # The names that the runs of `body` have taken so far.

    def forward(*args: Any, **kwargs: Any) -> Any:
        for name in body_names:
            _reservations(module).pop(name, None)
        other_names = set(_reservations(module))
        wrapper_counters = state.autoname_cursor
        state.in_compact_method = was_compact
        state.autoname_cursor = dict(counters_before)
        try:
            return body(*args, **kwargs)
        except flax.errors.NameInUseError as error:
            if other_names != names_before:
                error.add_note("A wrapper may have taken that name. Give its modules a `name`.")
            raise
        finally:
            body_names.update(_reservations(module).keys() - other_names)
            # A module that a wrapper builds next is numbered after all that exist by then.
            for prefix, count in wrapper_counters.items():
                state.autoname_cursor[prefix] = max(count, state.autoname_cursor.get(prefix, 0))
            state.in_compact_method = True

    def run(*args: Any, **kwargs: Any) -> Any:
        state.in_compact_method = True
        try:
            return chain(forward)(*args, **kwargs)
        finally:
            if not was_compact:  # After a compact method, Linen resets all this itself.
                state.in_compact_method = False
                state.autoname_cursor = counters_before
                for name in _reservations(module).keys() - names_before:
                    del _reservations(module)[name]

    return run


def afresh(module: nn.Module, run: Callable[[], T]) -> T:
    """Calls `run`, a call of `module` that a hook makes while a compact method of it is running.

    Linen would take that for a part of the first call, whose names are in use.
    """
    state = compat.state(module)
    scope = cast(Scope, module.scope)
    counters = state.autoname_cursor
    try:
        object.__setattr__(module, "scope", scope.rewound())
        state.autoname_cursor = {}
        return run()
    finally:
        state.autoname_cursor = counters
        object.__setattr__(module, "scope", scope)


def _reservations(module: nn.Module) -> dict[str, Any]:
    """The names in use in a bound module.

    Linen gives the module a new scope after each compact method, so the result must not be kept.
    """
    return cast(Scope, module.scope).reservations


def _mutable_leaves(scope: Scope | None) -> list[Any]:
    return jax.tree.leaves(scope.mutable_variables()) if scope else []


def _forbidding_updates(module: nn.Module, fn: Callable[[], Any]) -> Any:
    """Calls `fn` inside a transform, and raises if it changes the variables outside that.

    The new value of such a variable would be a tracer that has leaked out of the transform.
    """
    root = module.scope.root if module.scope else None
    before = _mutable_leaves(root)
    output = fn()
    if not trees.same(_mutable_leaves(root), before):
        raise HookError(
            f"A call in {path_of(module)!r} that a hook has put under a transform, such as remat, "
            "has a function, or a closure among its arguments, that changes Linen variables. "
            "Select the module that holds them."
        )
    return output


def lifted_function(module: nn.Module, body: Run, transform: Transform) -> Run:
    """Returns `body` under `transform`, for a call that has no Linen scope to lift.

    That is a function that `module` calls, or a method of an unbound `module`.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        checked = functools.partial(_forbidding_updates, module, lambda: body(*args, **kwargs))
        return lifting.through(lambda flat: transform(flat)(), checked, (args, kwargs))

    return run


def setup_again(clone: nn.Module, setup: Callable[[], None], lifts: list[Match]) -> None:
    """Runs the `setup` of a clone, and raises if that has side effects.

    A lifted transform runs `setup` on its clone although the original's has run already, so any
    side effect happens twice.
    """
    scope = cast(Scope, clone.scope)
    leaves_before = _mutable_leaves(scope)
    counters_before = dict(scope.rng_counters)
    setup()
    scope = cast(Scope, clone.scope)  # `nn.share_scope` may have replaced it.
    has_drawn = any(scope.rng_counters[name] != count for name, count in counters_before.items())
    if not has_drawn and trees.same(_mutable_leaves(scope), leaves_before):
        return
    for match in lifts:
        raise HookError(
            f"{match} runs `setup` a second time, and that draws random numbers or changes state, "
            "so the results would differ. Select a module around it or inside it."
        )


def setup_in_own_scope(module: nn.Module, setup: Callable[[], None], match: Match) -> None:
    """Runs a `setup` inside a transform, and refuses one that moves into the scope of its child.

    Lifting gives each module that is a field a scope of its own. `nn.share_scope` then takes the
    child for a stranger, and moves the parent to the child's variables in place of the reverse.
    """
    scope_before = module.scope
    try:
        setup()
    finally:
        has_moved = module.scope is not scope_before
        if has_moved and module.path[-2:-1] == (module.name,):
            raise HookError(
                f"{match} has {module.name!r} inside it, which shares its scope with a module that "
                "it was given, and Linen's transforms would lose that. Select that module itself."
            )


def _on_scopes(transform: Transform, fn: Run) -> Run:
    """Lifts `transform` to a function of scopes. Their variables and keys become its arguments."""

    def inner(make_scopes: Run, changes_of: Run, variables: Any, rngs: Any, *modules: Any) -> Any:
        def pure(variables: Any, rngs: Any) -> Any:
            scopes = make_scopes(variables, rngs)
            return fn(scopes, *modules), changes_of(scopes)

        return transform(pure)(variables, rngs)

    everything = (True,)
    return lift.pack(inner, everything, everything, everything)


def lifted_method(module: nn.Module, method: str, fn: Run, transform: Transform) -> Run:
    """Returns `fn`, which is the `method` of the bound `module`, under `transform`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        # Modules among the arguments go through the transform, which lifts their variables too.
        # The other arguments are closed over.
        modules, skeleton = trees.split((args, kwargs), lambda x: isinstance(x, nn.Module))

        def body(clone: nn.Module, *cloned_arguments: nn.Module) -> Any:
            if cloned_arguments:
                inner_args, inner_kwargs = skeleton.fill(cloned_arguments)
            else:
                inner_args = args
                inner_kwargs = kwargs
            return _forbidding_updates(module, lambda: fn(clone, *inner_args, **inner_kwargs))

        def on_module(flat: Run) -> Any:
            vars(flat)[ORIGINAL_METHOD] = method, fn
            if hasattr(fn, "compact"):
                flat = nn.compact(flat)
            lifted = nn.transforms.lift_transform(functools.partial(_on_scopes, transform), flat)
            return lifted(module, *modules)

        return lifting.through(on_module, body, (args, kwargs))

    return run
