"""Makes a site of each call of a Linen module."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from jhooks._core import Call, Hook, Kind, Site, call, diagnostics, matching, registry, stack
from jhooks._core.site import Run
from jhooks._jax import Patches, emit, layers, trees
from jhooks._linen import compat, modules, parameters, wrapped_methods
from jhooks._linen.places import CallInModel, Model, Surroundings, lift
from jhooks._linen.wrapped_methods import STANDS_FOR
from jhooks._sites import function_calls

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LinenCall(CallInModel):
    fn: Callable[..., Any]

    @classmethod
    def of(cls, context: Any, model: Model) -> "LinenCall":
        module, fn, at = context.module, context.orig_method.func, model.site(context.module)
        method, fn = getattr(fn, STANDS_FOR, (context.method_name, fn))
        return cls(at.path, at.subject, at.parent, module=module, method=method, fn=fn, model=model)

    def runs(self, method: str | None) -> bool:
        """True for the class's own version of the method, and so not for one of `super()`."""
        cls, name = type(self.subject), method or ""
        if self.fn in layers(getattr(cls, name, None)):
            return True
        # Autoreload, or a wrapper assigned to the class, hides the function that Linen runs.
        versions = (vars(base).get(name) for base in cls.__mro__)
        return self.method == name and not any(self.fn in layers(fn) for fn in versions)

    def is_open_to(self, hook: Hook) -> bool:
        return hook.kind is Kind.WRAPPER or not modules.in_init(self.module)

    def wrapped(self, chain: Callable[[Run], Run], body: Run) -> Run:
        return wrapped_methods.wrapped(self.module, chain, body)

    def rematerialised(self, body: Run, policy: Any, is_method: bool = True) -> Run:
        if is_method and self.module.scope:
            return wrapped_methods.lifted(self.module, self.method, self.fn, policy)
        return wrapped_methods.checkpointed(self.module, body, policy)

    def continues(self, caller: Call) -> bool:
        is_clone = isinstance(self.parent, Surroundings) and isinstance(caller, LinenCall)
        return self.module is caller.module or (is_clone and self.path == caller.path)

    def aside(self, fn: Callable[..., T], *args: Any) -> T:
        return modules.as_parent(None, fn, *args)

    @staticmethod
    def why_hidden(cls: type, hook: Hook) -> str | None:
        if compat.is_intercepted(getattr(cls, hook.method or "", None)):
            return None
        return (
            f"{cls.__name__}.{hook.method} was replaced by a function that Linen does not "
            "intercept. Override it in a subclass."
        )

    def _variables(self) -> Any:
        return self.module.scope.variables() if self.module.scope else {}

    def arrays(self) -> list[Any]:
        rngs = self.module.scope.rngs if self.module.scope else ()
        held = jax.tree.leaves((self._variables(), rngs, modules.fields(self.module)))
        return [x for x in held if trees.is_array(x)]

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        (arrays, skeleton), unbound = trees.split(self._variables()), self.stand_in()
        return arrays, lambda arrays: unbound.bind(skeleton.fill(arrays))

    def stand_in(self) -> Any:
        return modules.stand_in(self.module, self.model.stand_ins)


def _cloned_from(module: Any) -> LinenCall | None:
    """The call in progress, if a lifted transform in it has made `module` of its module."""
    outer = stack.innermost(LinenCall)
    if outer is None or type(outer.module) is not type(module):
        return None
    return outer if modules.path_of(outer.module) == modules.path_of(module) else None


def _intercept(body: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, method = context.module, context.method_name
    is_init = modules.in_init(module)
    view = registry.consult(is_call=method != "setup" and not is_init)
    if method == "setup" or not (view.wrappers if is_init else view.sees_calls):
        run = functools.partial(body, *args, **kwargs)
        if method == "setup" and view.remats and (outer := _cloned_from(module)):
            remats = matching(outer, view.remats)
            run = functools.partial(wrapped_methods.setup_again, module, run, remats)
        return stack.within(Site(""), run) if view.functions else run()  # Not its caller's calls.
    model = Model.current()
    site, is_outermost = LinenCall.of(context, model), not model.called
    model.called.append(model.site(module))
    body = function_calls.scoped(site, body)
    if hasattr(context.orig_method.func, STANDS_FOR):  # Its hooks have run outside the remat.
        return stack.within(site, lambda: body(*args, **kwargs))
    if is_outermost and view.parametrizations and not is_init:
        output = parameters.during(site, lambda: call(site, body, args, kwargs))
    else:
        output = call(site, body, args, kwargs)
    # If the hooks have changed, some saw only part of the model.
    if is_outermost and not is_init and registry.view() is view:
        diagnostics.report_misses(view.expected_in(method), model.called)
        for hook in view.unpinned:
            diagnostics.report_hidden(hook)
    return output


class _Interceptors:
    """Flax's thread-local stack of interceptors, with ours innermost on every thread."""

    def __init__(self, theirs: Any) -> None:
        self._theirs, self.push, self.pop = theirs, theirs.push, theirs.pop

    def __iter__(self) -> Iterator[Any]:
        return iter([_intercept, *self._theirs])

    def __len__(self) -> int:
        return len(self._theirs) + 1


class _ScanTrial:
    """JAX's partial evaluator, as `nn.scan` sees it: what it traces there is thrown away."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._theirs, name)

        def discarded(*args: Any, **kwargs: Any) -> Any:
            with emit.discarding(True):
                return found(*args, **kwargs)

        return discarded if callable(found) and not isinstance(found, type) else found


def _install(patches: Patches) -> None:
    compat.LINEN.require()
    compat.interceptors.patch(patches, _Interceptors)
    compat.scan_partial_eval.patch(patches, _ScanTrial)
    compat.get_module_scopes.patch(patches, lambda theirs: functools.partial(lift, theirs))


patches = Patches(_install)
