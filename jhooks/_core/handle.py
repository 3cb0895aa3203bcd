"""What users hold of a registration."""

import dataclasses
from typing import Self

from jhooks._core import registry
from jhooks._core.hook import Hook
from jhooks._jax import callbacks
from jhooks._jax.errors import HookError, describe, warn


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
        self._hook: Hook | None = hook
        self._table = registry.add(hook)
        self._calls_before = registry.calls_seen
        self._had_a_chance = False

    def remove(self) -> None:
        """Removes the hook for good. Removing it again does nothing."""
        self._remove(quietly=False)

    def disable(self) -> None:
        """Switches the hook off, keeping its place in the order and its compiled programs."""
        if self._hook:
            self._note_calls(self._hook)
            self._table.switch(self._hook, False)

    def enable(self) -> None:
        """Switches a disabled hook back on."""
        with registry.lock:
            if not self._hook or self._hook.status.removed:
                raise HookError(
                    "Cannot enable a hook that has been removed. Register it again, and use "
                    "disable() in place of remove() for a hook that will return."
                )
            self._note_calls(self._hook)
            self._table.switch(self._hook, True)

    def _note_calls(self, hook: Hook) -> None:
        self._had_a_chance |= hook.status.enabled and registry.calls_seen != self._calls_before
        self._calls_before = registry.calls_seen

    def _remove(self, quietly: bool) -> None:
        hook, self._hook = self._hook, None
        if hook is None or hook.status.removed:
            return
        self._note_calls(hook)
        self._table.remove(hook)
        if hook.host and self._table is registry.shared:
            callbacks.flush()
        has_missed = self._had_a_chance and hook.expects_calls and not hook.matched
        if has_missed and not (quietly or hook.warned_unmatched):
            warn(
                f"{hook.name} on {_place(hook)} never matched while models ran. "
                f"{hook.target.why_unmatched}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._remove(quietly=error_type is not None)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # There is one registration, however its owner is copied.

    def __repr__(self) -> str:
        live = self._hook and not self._hook.status.removed
        return f"<{_info(self._hook) if self._hook and live else 'removed hook'}>"


def _place(hook: Hook) -> str:
    at = "" if hook.selector.is_default else f" at {hook.selector}"
    return hook.target.label + at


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
        state = ("matched" if self.matched else "not matched yet") + (
            "" if self.enabled else ", disabled"
        )
        return f"{self.kind} {self.function} on {self.target}{at}{method}: {state}"


def _info(hook: Hook) -> HookInfo:
    return HookInfo(
        kind=hook.kind.title,
        target=hook.target.label,
        at=None if hook.selector.is_default else str(hook.selector),
        method=hook.method,
        function=describe(hook.fn),
        enabled=hook.status.enabled,
        matched=hook.matched,
    )


def _registered() -> list[tuple[registry.Table, Hook]]:
    with registry.lock:
        tables = registry.shared, registry.local()
        return [(t, hook) for t in tables for hook in t.hooks.values() if hook.id not in t.lasting]


def list_hooks() -> list[HookInfo]:
    """Describes each live hook, oldest first.

    Each entry has `kind`, `target`, `at`, `method`, `function`, `enabled` and `matched`.

    Example:
        >>> with jhooks.register_forward_hook(nnx.Linear, lambda module, args, out: -out):
        ...     jhooks.list_hooks()
        [forward hook <lambda> (...) on class Linear: not matched yet]
    """
    return [_info(hook) for _, hook in _registered()]


def remove_all_hooks() -> None:
    """Removes every hook, and flushes the host hooks among them."""
    registered = _registered()
    for table, hook in registered:
        table.remove(hook)
    registry.shared.compiles.clear()
    if any(hook.host for _, hook in registered):
        callbacks.flush()
