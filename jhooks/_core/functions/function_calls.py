"""Makes a site of each call that a module makes of a hooked function."""

import functools
import sys
from typing import Any

import jax

from jhooks._core.attachments import attached
from jhooks._core.call import call
from jhooks._core.dispatch import candidates, matching
from jhooks._core.functions import function_names, functions
from jhooks._core.functions.function_sites import ANY_HOOK, CallLog, FunctionCall, Scope, own_method
from jhooks._core.functions.functions import Function
from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.matches import Match
from jhooks._core.registration.needs import Need
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.sites import numbering, stack
from jhooks._core.sites.site import Call
from jhooks._jax import HookError, cache_key, frames, trees
from jhooks._jax.types import Args, Kwargs, PyTree, Run


def scoped(site: Call, body: Run) -> Run:
    """Wraps the `body` of a module's call, so that its calls of hooked functions are sites."""
    if not registry.view().functions or site.is_bare_bridge():
        return body
    return functools.partial(_run_module, site, body)


def _run_module(site: Call, body: Run, /, *args: Any, **kwargs: Any) -> Any:
    view = registry.view()
    enclosing = stack.innermost(Scope)
    outer = enclosing if enclosing and _is_helper_method(site, enclosing) else None
    log = outer.log if outer else CallLog(id(sys._getframe()))
    scope = Scope(
        site.path,
        bridge=site.bridge,
        owner=site,
        outer=outer,
        log=log,
        start=log.counter().copy(),
        owners=enclosing.owners if enclosing else [],
    )
    matches = matching(scope, [hook for hook in candidates(scope) if hook.selector.functions])
    _begin(scope, matches)

    if not enclosing and function_names.has_operators(view.functions):
        args, kwargs = _as_jax_arrays((args, kwargs))

    entries = stack.thread.entries
    intercepted = functions.intercepted()
    # `stack.within` would add a Python frame, and JAX records every frame for each operation.
    try:
        functions.intercept_only(view.intercepted if matches else None, _intercept)
        stack.thread.entries = (scope, *entries)
        output = body(*args, **kwargs)
    finally:
        stack.thread.entries = entries
        functions.intercept_only(intercepted, _intercept)
        if not outer:
            log.counts.forget_frames()

    _end(scope)
    is_whole_model = not enclosing and site.runs("__call__")
    # A hook that was added during the call has missed the earlier calls of its function, and must
    # not be told that there were none. So this warns only if the hooks have stayed the same.
    if is_whole_model and registry.view() is view:
        for hook in view.on_functions:
            if diagnostics.has_uncalled(hook) and _has_met_target(hook, scope.owners):
                diagnostics.report_uncalled(hook)
    return output


def _as_jax_arrays(arguments: PyTree) -> PyTree:
    """NumPy would compute `batch / 255` itself, and the later calls would get other numbers."""
    arrays, skeleton = trees.split(arguments, trees.is_numpy_data)
    if not arrays:
        return arguments
    converted = list(map(jax.device_put, arrays))
    return trees.Refill(arguments, skeleton, converted, only_traced=False).tree


def _is_helper_method(site: Call, enclosing: Scope) -> bool:
    """Whether the body of `enclosing` has itself made the call `site`, on its own module."""
    # `site` is on top of the stack. A hook or a wrapper in between would have an entry of its own.
    is_direct = enclosing in stack.thread.entries[:2]
    return is_direct and site.continues(enclosing.owner)


def _has_met_target(hook: Hook, calls: list[Call]) -> bool:
    if hook.methods != {"__call__"}:
        return False
    return any(call.is_open_to(hook) and call.is_target(hook) for call in calls)


def _begin(scope: Scope, matches: list[Match]) -> None:
    """Notes the module's call, numbers it, and attaches the hooks that need its scope."""
    scope.owners.append(scope.owner)
    scope.matches.extend(matches)
    for found in matches:
        hook = found.hook
        is_for_later_hooks = Need.KEPT_SITES in hook.needs
        methods = [part.method for part in found.selecting]
        if is_for_later_hooks:
            # They may name `__call__` or leave the method out, and the two count differently.
            methods = [own_method(hook), hook.method]
        for method in dict.fromkeys(methods):
            if scope.counting(hook, method) is not scope:
                continue
            named = found._replace(method=method)
            if Need.SCOPES in hook.needs:
                (scope.attachments[hook.id, method],) = attached(scope, [named])
            elif hook.goes_by_number:
                numbering.check_countable(named, scope)
                number = numbering.next_number(named, key=scope.owner.method)
                scope.call_numbers[hook.id, method] = number
            elif is_for_later_hooks:
                numbering.keep_counting(hook)
                number = numbering.next_number(named, key=scope.owner.method)
                scope.call_numbers[ANY_HOOK, method] = number


def _end(scope: Scope) -> None:
    scope.totals.update(scope.log.counter() - scope.start)
    for attachment in scope.attachments.values():
        attachment.finish(())  # A scope has no output of its own.


def _intercept(function: Function, run: Run, args: Args, kwargs: Kwargs) -> Any:
    """Runs one call of a function, with its hooks if a module's own code has made it."""
    scope = stack.innermost(Scope)
    if scope is None:
        return run(*args, **kwargs)
    log = scope.log
    route = frames.route(log.frame)
    if route.is_cached:
        # The call is inside a trace that JAX caches, such as a jitted helper's. The next caller of
        # the helper would get this call's hooks, and would not be counted. So the trace is retired.
        cache_key.renew_inner()

    is_in_module_body = stack.thread.entries[0] is scope and function not in log.running
    is_made_by_jax = not route.is_own and not route.custom
    if not is_in_module_body or is_made_by_jax:
        return run(*args, **kwargs)

    counter = log.counter()
    site = FunctionCall.of(function, scope, position=counter[function.serial])
    if route.custom:
        # In one of JAX's own functions, such as `relu`, the call is a part of that one's rules.
        if not route.is_in_jax:
            _refuse_hidden(site, f"inside {route.custom}, which has a custom derivative")
        return run(*args, **kwargs)
    if route.custom_vmap:
        _refuse_hidden(
            site, f"under vmap, since {route.custom_vmap} has a batching rule of its own"
        )
    counter[function.serial] += 1
    if frames.is_in_python_branch():
        _refuse_uncounted_branches(site)
    _number(site)

    def body(*args: Any, **kwargs: Any) -> Any:
        # With the scope on top again, the hooked functions that this one calls are sites too.
        return stack.within(scope, log.while_running, function, lambda: run(*args, **kwargs))

    return call(site, body, args, kwargs)


def _number(site: FunctionCall) -> None:
    """Counts the call for each hook on its function, so its number is the same whatever `at` is."""
    for found in site.scope.matches:
        if site.function in found.hook.selector.functions:
            site.numbers[found.hook.id] = numbering.next_number(found, key=site.function.serial)


def _refuse_uncounted_branches(site: FunctionCall) -> None:
    """Refuses the hooks that go by number. Under `jit`, the calls of every branch would count."""
    for hook in registry.view().on_functions:
        for found in matching(site.scope, [hook]):
            if found.only(lambda part: part.function is site.function and part.number is not None):
                raise HookError(
                    f"{found} selects a call by number, but under jax.disable_jit() a cond counts "
                    "only the calls of the branch that it takes. Under jit the numbers may differ."
                )


def _refuse_hidden(site: FunctionCall, where: str) -> None:
    """Refuses the hooks that would skip a call in a function that has a rule of its own.

    JAX may trace the rule of such a function after the module has returned, without the hooks.
    """
    for found in matching(site, registry.view().on_functions):
        if not found.hook.selector.is_lenient:
            diagnostics.cannot_reach(
                found.hook,
                "custom",
                f"{found} misses a call {where}. Hook that function itself, by its name or with "
                "jhooks.calls, or narrow `at`.",
            )
