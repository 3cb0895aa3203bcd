"""What users hold of a registration."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Self

from jhooks._core import registry, staleness
from jhooks._core.diagnostics import diagnostics
from jhooks._core.hook import Hook, State
from jhooks._jax import HookError, callbacks, describe, programs


class RemovableHandle:
    """Controls one registration. As a context manager, it removes the hook on exit.

    Each change takes effect at the next call, even of a function that is already compiled.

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
        hook.check()
        self._table = registry.add(hook)
        self._ref = weakref.ref(hook)  # Once it is removed, its closure is not ours to keep.

    def _live(self) -> Hook | None:
        hook = self._ref()
        return hook if hook and hook.id in self._table.hooks else None

    def remove(self) -> None:
        """Removes the hook for good. Removing it again does nothing."""
        self._remove(quietly=False)

    def disable(self) -> None:
        """Switches the hook off, keeping its place in the order and its compiled programs."""
        with registry.lock:
            if hook := self._live():
                self._table.put(hook, State.DISABLED)

    def enable(self) -> None:
        """Switches a disabled hook back on."""
        with registry.lock:
            if not (hook := self._live()):
                raise HookError(
                    "Cannot enable a hook that has been removed. Register it again, and use "
                    "disable() in place of remove() for a hook that will return."
                )
            self._table.put(hook, State.ENABLED)

    def _remove(self, quietly: bool) -> None:
        if hook := self._live():
            self._table.put(hook, State.REMOVED)
            if hook.host and self._table is registry.shared:
                callbacks.flush()
            if not quietly:
                diagnostics.report_unmatched(hook)
                _report_removed([hook])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._remove(quietly=error_type is not None)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # There is one registration, however its owner is copied.

    def __repr__(self) -> str:
        return f"<{_info(self._table, hook) if (hook := self._live()) else 'removed hook'}>"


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
        state += "" if self.enabled else ", disabled"
        return f"{self.kind} {self.function} on {self.target}{at}{method}: {state}"


def _info(table: registry.Table, hook: Hook) -> HookInfo:
    at = None if hook.selector.is_default else str(hook.selector)
    state = hook.id in table.enabled, diagnostics[hook.selector].has_matched
    return HookInfo(hook.kind.title, hook.target.label, at, hook.method, describe(hook.fn), *state)


def _registered() -> list[tuple[registry.Table, Hook]]:
    with registry.lock:
        return [(t, hook) for t in (registry.shared, registry.local()) for hook in t.hooks.values()]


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
    """Removes hooks, and flushes the host hooks among them."""
    registered = [(table, hook) for table, hook in _registered() if is_meant(hook)]
    for table, hook in registered:
        table.put(hook, State.REMOVED)
    if any(hook.host for _, hook in registered):
        callbacks.flush()
    _report_removed([hook for _, hook in registered])


def _report_removed(hooks: list[Hook]) -> None:
    for hook in hooks:
        diagnostics.report_hidden(hook)
        staleness.check(hook)
    if any(diagnostics[hook.selector].is_compiled for hook in hooks):
        diagnostics.report_memory(programs.bytes_held(registry.shared.keys.is_retired))
