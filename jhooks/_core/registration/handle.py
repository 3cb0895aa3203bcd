"""The handle that controls a registration, and the listing and removal of live hooks."""

import atexit
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from jhooks._core.registration import registry
from jhooks._core.registration.hook import Hook, Status
from jhooks._core.registration.listeners import listeners
from jhooks._core.registration.runners import StateAccess
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._jax import HookError, describe, traces
from jhooks._jax.effects import callbacks, host_errors


class _NoState(HookError, AttributeError):
    """It is an `AttributeError` too, for `hasattr` and for tools that list an object's members."""


class Handle:
    """Switches and removes one registration."""

    def __init__(self, hook: Hook) -> None:
        hook.check()
        self._table = registry.add(hook)
        # A handle may outlive its hook, and must not keep the hook's closure in memory.
        self._ref = weakref.ref(hook)

    def _live(self) -> Hook | None:
        """The hook, unless it has been removed."""
        hook = self._ref()
        if hook and hook.id in self._table.hooks:
            return hook
        return None

    def remove(self) -> None:
        """Removes the hook for good. Removing it again does nothing."""
        self._remove(quietly=False)

    def disable(self) -> None:
        """Switches the hook off, keeping its place in the order and its compiled programs."""
        with registry.lock:
            if hook := self._live():
                self._table.put(hook, Status.DISABLED)

    def enable(self) -> None:
        """Switches a disabled hook back on."""
        with registry.lock:
            hook = self._live()
            if hook is None:
                raise HookError(
                    "Cannot enable a hook that has been removed. Register it again, and use "
                    "disable() in place of remove() for a hook that will return."
                )
            self._table.put(hook, Status.ENABLED)

    def _remove(self, quietly: bool) -> None:
        hook = self._live()
        if hook is None:
            return
        self._table.put(hook, Status.REMOVED)
        # A hook that was registered inside a trace has no calls pending: its program has not run.
        if hook.runner.is_on_host and self._table is registry.shared:
            _flush_removed()
        if not quietly:
            diagnostics.report_unmatched(hook)
            _report_removed([hook])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        # After an error, a warning that the hook never fired would only mislead.
        self._remove(quietly=error_type is not None)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # There is one registration, however its owner is copied.

    def __repr__(self) -> str:
        hook = self._live()
        if hook is None:
            return "<removed hook>"
        return f"<{_info(self._table, hook)}>"


class RemovableHandle(Handle):
    """Controls one registration. As a context manager, it removes the hook on exit.

    Each change takes effect at the next call, even of a function that is already compiled.
    A handle keeps no model alive.

    Example:
        >>> grad = jax.jit(jax.grad(lambda x: jhooks.point(x, "x") ** 2))
        >>> handle = jhooks.register_hook("x", lambda g: -g)
        >>> float(grad(3.0))
        -6.0
        >>> handle.disable()
        >>> float(grad(3.0))
        6.0
        >>> handle.remove()
    """

    def __init__(self, hook: Hook) -> None:
        super().__init__(hook)
        self._states = hook.runner.state_for(self)

    @property
    def state(self) -> dict[str, Any]:
        """For a hook that was given `state=`, a new dict with its state at each path.

        Reading it waits for running steps, and works after removal too. Assigning such a dict sets
        the state, with no trace, also before the first call. A path that it lacks starts afresh.

        Leaves are matched by name, so a checkpoint may have restored named tuples as dicts. A key
        that the hook never reaches gets a warning on removal. The arrays are freed once the hook
        is removed and its handle is gone.

        Example:
            >>> square = jax.jit(lambda x: jhooks.point(x, "x") ** 2)
            >>> add_up = lambda x, total: (None, total + x)
            >>> with jhooks.register_value_hook("x", add_up, state=0.0) as handle:
            ...     handle.state = {"x": 10.0}
            ...     _ = square(1.0), square(2.0)
            >>> float(handle.state["x"])
            13.0
        """
        return self._reachable_states().read()

    @state.setter
    def state(self, states: Mapping[str, Any]) -> None:
        self._reachable_states().assign(states)

    def reset(self) -> None:
        """Gives a hook with `state=` its initial state back, at every path."""
        self._reachable_states().assign({})

    def _reachable_states(self) -> StateAccess:
        if self._states is None:
            raise _NoState("This hook has no state. Register it with an initial `state=`.")
        if traces.current() is not None or callbacks.is_in_callback():
            raise HookError(
                "A handle's state can be read and set only between steps, not inside a transform "
                "such as jit, a host hook or a `log`. A hook gets its own as its last argument."
            )
        return self._states


@dataclasses.dataclass(frozen=True, repr=False)
class HookInfo:
    """One entry of `list_hooks()`."""

    kind: str
    target: str
    at: str | None
    method: str | None
    function: str
    enabled: bool
    matched: bool

    def __repr__(self) -> str:
        at = f" at {self.at}" if self.at else ""
        method = "" if self.method in (None, "__call__") else f", method {self.method}"
        state = "matched" if self.matched else "not matched yet"
        if not self.enabled:
            state += ", disabled"
        return f"{self.kind} {self.function} on {self.target}{at}{method}: {state}"


def _info(table: registry.Table, hook: Hook) -> HookInfo:
    return HookInfo(
        kind=hook.kind.title,
        target=hook.target.label,
        at=None if hook.selector.is_default else str(hook.selector),
        method=", ".join(hook.selector.listed_methods) or hook.method,
        function=describe(hook.fn),
        enabled=hook.id in table.enabled,
        matched=diagnostics[hook.selector].has_matched,
    )


def _registered() -> list[tuple[registry.Table, Hook]]:
    """The user's hooks that this thread can see, each with the table that holds it."""
    with registry.lock:
        tables = [registry.shared, registry.local()]
        return [(table, hook) for table in tables for hook in table.hooks.values()]


def list_hooks() -> list[HookInfo]:
    """Describes each live hook, oldest first.

    Each entry has `kind`, `target`, `at`, `method`, `function`, `enabled` and `matched`.

    Example:
        >>> with jhooks.register_forward_hook(nnx.Linear, lambda module, args, out: -out):
        ...     jhooks.list_hooks()
        [forward hook <lambda> (...) on class Linear: not matched yet]
    """
    return [_info(table, hook) for table, hook in _registered()]


def remove_where(is_meant: Callable[[Hook], bool]) -> None:
    """Removes the hooks that pass `is_meant`, and waits for the host hooks among them."""
    registered = [(table, hook) for table, hook in _registered() if is_meant(hook)]
    for table, hook in registered:
        table.put(hook, Status.REMOVED)
    if any(hook.runner.is_on_host for _, hook in registered):
        _flush_removed()
    _report_removed([hook for _, hook in registered])


def _flush_removed() -> None:
    """Waits for the calls of host hooks that have been removed, and raises or logs their errors."""
    if not any(hook.runner.is_on_host for _, hook in _registered()):
        host_errors.log_others()
    callbacks.flush()


@atexit.register
def _report_never_removed() -> None:
    for _, hook in _registered():
        diagnostics.switched(hook, is_enabled=False)
        diagnostics.report_unmatched(hook)
        hook.runner.report(hook)


def _report_removed(hooks: list[Hook]) -> None:
    for hook in hooks:
        diagnostics.report_hidden(hook)
        hook.runner.report(hook)
    for listener in listeners:
        listener.after_removal(hooks)
