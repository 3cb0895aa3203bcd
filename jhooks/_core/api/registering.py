"""What the `register_…` functions share: turning their options into a hook, and checking it."""

import dataclasses
from typing import Any

from jhooks._core.api.protocols import InitialState, Reduce
from jhooks._core.host import HostRunner, check_reduce
from jhooks._core.registration import runners, targets
from jhooks._core.registration.handle import RemovableHandle
from jhooks._core.registration.hook import Hook
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.targets import Method
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.selectors.parts import At, Syntax
from jhooks._jax import HookError


def with_runner(
    hook: Hook, host: bool | None = None, reduce: Reduce = None, state: InitialState = None
) -> Hook:
    """`hook`, with the runner that the user's options ask for."""
    check_reduce(reduce)
    if reduce and not host:
        raise HookError(
            f"{hook.name} has `reduce`, which shrinks what goes to the host. Pass host=True."
        )
    if state is not None and host:
        raise HookError(
            f"{hook.name} has both `state`, which stays on the device, and host=True. On the "
            "host a hook is plain Python, and can remember in a list or an object. Pass one."
        )

    if host:
        return dataclasses.replace(hook, runner=HostRunner(reduce))
    is_quiet = host is False
    if state is not None:
        runner = runners.for_option["state"](state, hook.name, is_quiet)
        return dataclasses.replace(hook, runner=runner)
    return dataclasses.replace(hook, runner=runners.QUIETLY_TRACED) if is_quiet else hook


def register(
    kind: Kind,
    target: Any,
    fn: Any,
    at: At,
    method: Method | None,
    state: InitialState = None,
    host: bool | None = None,
    reduce: Reduce = None,
    **options: Any,
) -> RemovableHandle:
    """Registers a hook on modules. One that is not on their calls has no `method`."""
    if method is None:
        selector = targets.selector(at, Syntax.PATHS)
    else:
        selector, method = targets.with_method(targets.selector(at), method)
    hook = Hook(kind, fn, targets.resolve(target, selector, method), selector, method, **options)
    having = "" if method is None or selector.has_methods else f" that has the method {method!r}"
    return add(with_runner(hook, host, reduce, state), "module", having)


def add(hook: Hook, what: str, having: str = "") -> RemovableHandle:
    check_selector(hook, what, having)
    return RemovableHandle(hook)


def check_selector(hook: Hook, what: str, having: str = "") -> None:
    """Raises if the hook's selector is already known to name no such thing as `what`."""
    selector = hook.selector
    notes = diagnostics[selector]
    # What lies behind a bridge is known only once it runs.
    misses = selector.misses(notes.hits | notes.leading_into_bridges)
    if hook.target.accepts is None and misses:
        among = f"{what} of {hook.target.label}{having}"
        miss = diagnostics.explain_miss(selector, among, miss=misses[0])
        raise HookError(f"{hook.name} cannot be registered: {miss}")
    # Other targets show their modules only as they run, and a module's name may have a colon in
    # it. So of those that name no function, only the obvious mistakes can be refused now.
    for part in diagnostics.misses(selector):
        if part.is_typo:
            raise HookError(f"{hook.name} cannot be registered at {part}. {part.problem}")


def check_selector_of_tool(hook: Hook) -> None:
    """A path may name a point too, but an NNX object can tell at once only of its modules."""
    check_selector(hook, "module", " (to select a point, make the model's class the target)")
