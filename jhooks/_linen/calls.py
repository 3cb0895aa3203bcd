"""Makes a site of each call of a Linen module, by means of a method interceptor."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
from flax import linen as nn

from jhooks._core import Call, Hook, Kind, Site, call, diagnostics, matching
from jhooks._core.functions import function_calls
from jhooks._core.registration import registry
from jhooks._core.sites import bridges, outermost, stack
from jhooks._core.sites.site import EagerPack, Packed
from jhooks._hooks.wrappers import checkpoint
from jhooks._jax import Patches, layers, trees
from jhooks._jax.types import Args, Kwargs, PyTree, Run
from jhooks._linen import compat, modules, parameters, wrapped_methods
from jhooks._linen.places import (
    CallInModel,
    CloneAncestors,
    Model,
    before_transforms,
    get_scopes_with_origin,
)
from jhooks._linen.wrapped_methods import ORIGINAL_METHOD

if TYPE_CHECKING:  # `flax.linen` does not export it.
    from flax.linen.module import InterceptorContext

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LinenCall(CallInModel):
    """One call of a method of a Linen module."""

    fn: Run  # The function that Linen runs for the method.

    @classmethod
    def of(cls, context: "InterceptorContext", model: Model) -> "LinenCall":
        fn = _function_of(context)
        method = context.method_name
        if hasattr(fn, ORIGINAL_METHOD):
            method, fn = getattr(fn, ORIGINAL_METHOD)
        where = model.site_of_call(context.module)
        return cls(
            where.path,
            where.subject,
            where.parent,
            bridge=model.place_of(context.module).bridge,
            is_bridge=modules.is_bridge(type(context.module)),
            module=context.module,
            method=method,
            fn=fn,
            model=model,
        )

    def runs(self, method: str | None) -> bool:
        """Whether this calls the class's own version of `method`, and not that of `super()`."""
        cls = type(self.subject)
        name = method or ""
        if self.fn in layers(getattr(cls, name, None)):
            return True
        if self.method != name:
            return False
        # After an autoreload, or once a wrapper is assigned to the class, the function that Linen
        # runs cannot be found on the class. So the name is trusted, unless the function turns out
        # to be a base class's version.
        versions = (vars(base).get(name) for base in cls.__mro__)
        return not any(self.fn in layers(version) for version in versions)

    def other_methods(self) -> list[str]:
        return [self.method]

    def is_bare_bridge(self) -> bool:
        return self.is_bridge and self.fn.__module__.startswith("flax.")

    def is_open_to(self, hook: Hook) -> bool:
        # Wrappers may create parameters, so they alone also run during `init`.
        return hook.kind is Kind.WRAPPER or not modules.in_init(self.module)

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        return wrapped_methods.wrapped(self.module, chain, body)

    def rematerialised(self, body: Run, options: checkpoint.Options, is_method: bool = True) -> Run:
        if is_method and self.module.scope:
            return wrapped_methods.under_nn_remat(self.module, self.method, self.fn, options)
        return wrapped_methods.under_checkpoint(self.module, body, options)

    def continues(self, caller: Call) -> bool:
        if self.module is caller.module:
            return True
        # A method under a lifted transform runs on a clone, which has the path of its original.
        is_clone = isinstance(self.model.place_of(self.module).parent, CloneAncestors)
        return is_clone and isinstance(caller, LinenCall) and self.path == caller.path

    def without_parent(self, fn: Callable[..., T], *args: Any) -> T:
        return modules.as_parent(None, fn, *args)

    @staticmethod
    def why_hidden(cls: type, method: str) -> str | None:
        if compat.is_intercepted(getattr(cls, method, None)):
            return None
        return (
            f"{cls.__name__}.{method} was replaced by a function that Linen does not "
            "intercept. Override it in a subclass."
        )

    def _variables(self) -> PyTree:
        return self.module.scope.variables() if self.module.scope else {}

    def arrays(self) -> list[Any]:
        rngs = self.module.scope.rngs if self.module.scope else ()
        held = jax.tree.leaves((self._variables(), rngs, modules.fields(self.module)))
        return [x for x in held if trees.is_array(x)]

    def parameters(self) -> list[Any]:
        arrays, _ = trees.split(self._variables().get("params"))
        return arrays

    def parameter_path(self) -> str:
        return self.model.place_of(self.module).path

    def stored_parameters(self, path: str) -> list[Any]:
        module = before_transforms(self.module)
        stored: Any = module.scope.variables().get("params") if module.scope else None
        for name in path.split(".") if path else ():
            stored = stored.get(name) if isinstance(stored, Mapping) else None
        return jax.tree.leaves(stored)

    def pack(self) -> Packed:
        return parameters.pack(self, self._variables(), unbound=self.stand_in())

    def pack_for_eager(self) -> EagerPack:
        """The copy is as mutable as the module, so that a `sow` is noticed and not ignored."""
        arrays, skeleton = trees.split(self._variables())
        unbound = self.stand_in()
        scope = self.module.scope
        mutable = scope.mutable if scope else False
        path = scope.path if scope else ()

        def rebuild(arrays: Sequence[Any]) -> nn.Module:
            module: Any = unbound.bind(skeleton.fill(arrays), mutable=mutable)
            module.scope.path = path
            return module

        return EagerPack(arrays, rebuild, lambda module: module.scope.variables())

    def stand_in(self) -> nn.Module:
        return modules.stand_in(self.module, self.model.stand_ins)


def _function_of(context: "InterceptorContext") -> Run:
    """The function behind the intercepted method, to which Linen has bound the module."""
    return cast("functools.partial[Any]", context.orig_method).func


def _intercept(body: Run, args: Args, kwargs: Kwargs, context: "InterceptorContext") -> Any:
    """The interceptor to which Linen hands each method call. It runs `body` with its hooks.

    JAX records every Python frame for each operation, so helpers return before `body` runs.
    """
    module = context.module
    is_setup = context.method_name == "setup"
    is_init = modules.in_init(module)
    view = registry.consult(is_call=not is_setup and not is_init)
    may_have_hooks = bool(view.wrappers) if is_init else view.sees_calls

    if is_setup or not may_have_hooks:
        run = functools.partial(body, *args, **kwargs)
        if is_setup and view.remats:
            run = _checked_if_repeated(run, module, view.remats)
        if view.functions:
            # The functions called in here must not count as calls of the module that called this
            # one. An empty site on top of the stack hides that module.
            return stack.within(Site(""), run)
        return run()

    model = Model.current()
    site = LinenCall.of(context, model)
    is_outermost = not model.called
    model.called.append(site)
    body = function_calls.scoped(site, body)
    if site.is_bridge:
        bridges.open_for_hooks(site)

    if hasattr(_function_of(context), ORIGINAL_METHOD):
        # A remat hook is running the method on a clone. The hooks of this call run outside the
        # remat, on the original module.
        return stack.within(site, lambda: body(*args, **kwargs))

    is_whole_apply = is_outermost and not is_init
    if is_whole_apply and view.parametrizations:
        # The parameters that `setup` has kept are read again first, which is part of the call.
        run = functools.partial(call, site, body, args, kwargs)
        output = outermost.run(site, lambda: parameters.during(site, run))
    else:
        output = call(site, body, args, kwargs)

    # A hook that was added during the call has seen only part of the model, and may seem to match
    # nothing. So misses are reported only if the hooks have stayed the same.
    if is_whole_apply and registry.view() is view:
        expected = [
            hook for hook in view.expected_in(context.method_name) if site.covers_target(hook)
        ]
        if site.bridge:
            bridges.note_sites(site.bridge, model.called)
        diagnostics.report_misses(expected, model.called)
        for hook in view.unpinned:
            diagnostics.report_hidden(hook)
    return output


def _checked_if_repeated(
    setup: "functools.partial[Any]", module: nn.Module, remats: list[Hook]
) -> "functools.partial[Any]":
    """`setup`, with checks of what goes wrong when `nn.remat` runs it on a clone."""
    calls = [entry for entry in stack.thread.entries if isinstance(entry, LinenCall)]
    around = [match for call in calls for match in matching(call, remats)]
    if around:
        setup = functools.partial(wrapped_methods.setup_in_own_scope, module, setup, around[0])
    original = stack.innermost(LinenCall)
    if original is None or not _is_clone(module, original.module):
        return setup
    matches = matching(original, remats)
    return functools.partial(wrapped_methods.setup_again, module, setup, matches)


def _is_clone(module: nn.Module, original: nn.Module) -> bool:
    is_same_class = type(module) is type(original)
    return is_same_class and modules.path_of(module) == modules.path_of(original)


class _Interceptors:
    """Replaces Flax's thread-local stack of interceptors, to add ours innermost on every thread."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.push = original.push
        self.pop = original.pop

    def __iter__(self) -> Iterator[Run]:
        return iter([_intercept, *self._original])

    def __len__(self) -> int:
        return len(self._original) + 1


def _install(patches: Patches) -> None:
    compat.LINEN.require()
    compat.interceptors.patch(patches, _Interceptors)
    compat.get_module_scopes.patch(
        patches, lambda original: functools.partial(get_scopes_with_origin, original)
    )


patches = Patches(_install)
