"""Makes a site of each call of a Linen module, by means of a method interceptor."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
from flax import linen as nn, traverse_util

from jhooks._core import Call, Hook, matching
from jhooks._core.interceptor import Located, Locator, intercept
from jhooks._core.registration.needs import Need
from jhooks._core.registration.registry import View
from jhooks._core.selectors import paths
from jhooks._core.sites import outermost, stack
from jhooks._core.sites.owners import Identity
from jhooks._core.sites.site import Packed, Transform
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION
from jhooks._jax import Patches, layers, trees
from jhooks._jax.types import Args, Kwargs, PyTree, Run
from jhooks._linen import compat, identity, modules, parameters, wrapped_methods
from jhooks._linen.places import CallInModel, CloneAncestors, LinenModel, get_scopes_with_origin
from jhooks._linen.wrapped_methods import ORIGINAL_METHOD

if TYPE_CHECKING:  # `flax.linen` does not export it.
    from flax.linen.module import InterceptorContext

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LinenCall(CallInModel):
    """One call of a method of a Linen module."""

    fn: Run  # The function that Linen runs for the method.

    @classmethod
    def of(cls, context: "InterceptorContext", model: LinenModel) -> "LinenCall":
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

    def identity(self) -> Identity:
        return identity.of_call(self.module, self.model)

    def other_methods(self) -> list[str]:
        return [self.method]

    def parts_with_variables(self) -> Iterator[str]:
        for names in traverse_util.flatten_dict(self._variables()):
            # The first name is the collection's, and the last the variable's.
            yield from itertools.accumulate(map(str, names[1:-1]), paths.join)

    def is_bare_bridge(self) -> bool:
        return self.is_bridge and self.fn.__module__.startswith("flax.")

    def is_open_to(self, hook: Hook) -> bool:
        return Need.CALLS_IN_INIT in hook.needs or not modules.in_init(self.module)

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        return wrapped_methods.wrapped(self.module, chain, body)

    def lifted(self, body: Run, transform: Transform, is_method: bool = True) -> Run:
        if is_method and self.module.scope:
            return wrapped_methods.lifted_method(self.module, self.method, self.fn, transform)
        return wrapped_methods.lifted_function(self.module, body, transform)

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

    def stored_parameters(self) -> list[Any]:
        return trees.numbers(self._variables().get("params"))

    def parameter_path(self) -> str:
        return self.model.place_of(self.module).path

    def pack(self) -> Packed:
        return parameters.pack(self, self._variables(), unbound=self.stand_in())

    def pack_as_stored(self) -> Packed:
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

        return Packed(arrays, rebuild, contents=lambda module: module.scope.variables())

    def stand_in(self) -> nn.Module:
        return modules.stand_in(self.module, self.model.stand_ins)


def _function_of(context: "InterceptorContext") -> Run:
    """The function behind the intercepted method, to which Linen has bound the module."""
    return cast("functools.partial[Any]", context.orig_method).func


class _LinenLocator(Locator):
    def is_run(self, context: "InterceptorContext") -> bool:
        return context.method_name != "setup" and not modules.in_init(context.module)

    def locate(
        self, context: "InterceptorContext", args: Args, kwargs: Kwargs, view: View
    ) -> Located:
        module = context.module
        if context.method_name == "setup":
            if Need.LIFTS not in view.needs:
                return Located()
            lifts = [hook for hook in view.by_id.values() if Need.LIFTS in hook.needs]
            return Located(around=functools.partial(_checked_setup, module, lifts))
        is_init = modules.in_init(module)
        if is_init and Need.CALLS_IN_INIT not in view.needs:
            return Located()

        model = LinenModel.current()
        site = LinenCall.of(context, model)
        is_outermost = not model.called
        model.called.append(site)
        if hasattr(_function_of(context), ORIGINAL_METHOD):
            # A hook has lifted the method, which runs on a clone. The hooks of this call run
            # outside that transform, on the original module.
            return Located(site, has_hooks=False)
        if hasattr(site.fn, "compact") and _is_called_again_by_hook(module):
            return Located(site, functools.partial(wrapped_methods.afresh, module))
        if is_init or not is_outermost:
            return Located(site)

        def with_parameters(run: Callable[[], T]) -> T:
            # The parameters that `setup` has kept are read again first, which is part of the call.
            return outermost.run(site, lambda: parameters.during(site, run))

        around = with_parameters if view.of_kind(PARAMETRIZATION) else None
        return Located(site, around, model=lambda: model.called)


def _is_called_again_by_hook(module: nn.Module) -> bool:
    """Whether a call of `module` is in progress, and a hook has begun to run since."""

    def is_own_call(entry: object) -> bool:
        return isinstance(entry, LinenCall) and entry.module is module

    entries = stack.thread.entries
    since = list(itertools.takewhile(lambda entry: not is_own_call(entry), entries))
    return len(since) < len(entries) and any(isinstance(x, stack.Running) for x in since)


# The interceptor to which Linen hands each method call.
_intercept = functools.partial(intercept, _LinenLocator())


def _checked_setup(module: nn.Module, lifts: list[Hook], setup: Callable[[], None]) -> None:
    """Runs `setup`, with checks of what goes wrong when a lifted transform runs it on a clone."""
    calls = [entry for entry in stack.thread.entries if isinstance(entry, LinenCall)]
    around = [match for call in calls for match in matching(call, lifts)]
    if around:
        setup = functools.partial(wrapped_methods.setup_in_own_scope, module, setup, around[0])

    original = stack.innermost(LinenCall)
    if original is None or not _is_clone(module, original.module):
        setup()
    else:
        wrapped_methods.setup_again(module, setup, matching(original, lifts))


def _is_clone(module: nn.Module, original: nn.Module) -> bool:
    # Linen tries the `setup` of a child in a scope of its own, whose path is that of a root.
    is_alike = type(module) is type(original) and module.name == original.name
    return is_alike and modules.path_of(module) == modules.path_of(original)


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
