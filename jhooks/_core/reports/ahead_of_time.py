"""Notices the calls of programs that were compiled ahead of time, or exported.

Such a program is never traced again, so no hook can join it or leave it, and no other code of ours
runs. So it is stamped with the hooks of its trace, which are compared with those at each call.
"""

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import jax

from jhooks._core.registration.hook import Hook
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._jax import Patches, warn
from jhooks._jax.effects import callbacks
from jhooks._jax.types import Run


@dataclasses.dataclass(eq=False)
class _Stamp:
    """The hooks of one trace.

    Attributes:
        ids: Those of the hooks that were enabled.
        fixed: By id, the names of those that go on running in the program if they are disabled.
        checked: The ids of the hooks that were enabled at the latest call.
    """

    ids: frozenset[int] = frozenset()
    fixed: Mapping[int, str] = dataclasses.field(default_factory=dict)
    checked: frozenset[int] | None = None


def _joins_programs(hook: Hook) -> bool:
    """False for a hook, such as one on state dicts, beside which it is normal that models run."""
    return hook.target.why_unmatched is not None


class CompiledPrograms:
    """Stamps programs, and checks their calls against the `enabled` hooks.

    Attributes:
        patches: Held while any hook is registered, and while a program that has hooks is alive.
    """

    def __init__(self, enabled: Mapping[int, Hook]) -> None:
        self.patches = Patches(self._install)
        self._enabled = enabled
        self._stamps = weakref.WeakKeyDictionary[object, _Stamp]()

    def _hooks(self) -> list[Hook]:
        return list(filter(_joins_programs, list(self._enabled.values())))

    def _current_stamp(self) -> _Stamp:
        hooks = self._hooks()
        fixed = {hook.id: hook.name for hook in hooks if not hook.runner.stops_when_disabled}
        return _Stamp(frozenset(hook.id for hook in hooks), fixed)

    def _stamp_traced(self, traced: jax.stages.Traced, _: None) -> None:
        self._stamps[traced] = self._current_stamp()

    def _stamp_lowered(self, lowered: jax.stages.Lowered, _: None) -> None:
        """`pmap` makes one of its own, just after its trace. Any other gets that of its trace."""
        self._stamp(lowered, self._current_stamp())

    def _hand_on(self, earlier: object, later: object) -> None:
        self._stamp(later, dataclasses.replace(self._stamps.get(earlier, _Stamp())))

    def _stamp(self, stage: object, stamp: _Stamp) -> None:
        self._stamps[stage] = stamp
        if stamp.fixed:  # It may be called after the last hook has gone.
            holder = object()
            self.patches.hold(holder)
            weakref.finalize(stage, self.patches.release, holder).atexit = False

    def _check(self, compiled: jax.stages.Compiled) -> None:
        stamp = self._stamps.get(compiled)
        if stamp is None:  # It is from before any hook.
            stamp = self._stamps[compiled] = _Stamp()
        enabled = frozenset(self._enabled)
        if enabled == stamp.checked:
            return
        stamp.checked = enabled
        lacked = [hook for hook in self._hooks() if hook.id not in stamp.ids]
        for hook in lacked:  # Its removal would say the same again.
            diagnostics[hook.selector].warned.add("unmatched")
        kept = [name for hook_id, name in stamp.fixed.items() if hook_id not in enabled]
        problems = [f"{hook.name} is not part of this one." for hook in lacked]
        problems += [f"{name} is still part of this one, though not enabled." for name in kept]
        if problems:
            warn(
                "A function that was compiled ahead of time, or exported, keeps the hooks that it "
                f"was traced with. {' '.join(problems)} Lower and compile it again."
            )

    def _install(self, patches: Patches) -> None:
        def after(cls: type, name: str, then: Any) -> None:
            method = getattr(cls, name)

            @functools.wraps(method)
            def wrapper(stage: object, /, *args: Any, **kwargs: Any) -> Any:
                result = method(stage, *args, **kwargs)
                then(stage, result)
                return result

            patches.set(cls, name, wrapper)

        after(jax.stages.Traced, "__init__", self._stamp_traced)
        after(jax.stages.Lowered, "__init__", self._stamp_lowered)
        after(jax.stages.Traced, "lower", self._hand_on)
        after(jax.stages.Lowered, "compile", self._hand_on)
        call_compiled = _noted(jax.stages.Compiled.__call__, self._check)
        patches.set(jax.stages.Compiled, "__call__", call_compiled)
        call_exported = _noted(jax.export.Exported.call, lambda exported: None)
        patches.set(jax.export.Exported, "call", call_exported)


def _noted(call: Run, check: Run) -> Run:
    @functools.wraps(call)
    def noted(program: object, /, *args: Any, **kwargs: Any) -> Any:
        diagnostics.fixed_programs += 1
        callbacks.raise_pending()
        check(program)
        return call(program, *args, **kwargs)

    return noted
