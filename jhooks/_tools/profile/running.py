"""Compiles a listing's program, and runs it under the profiler without changing what it reads."""

import hashlib
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax import HookError, compat
from jhooks._jax.effects import callbacks, passing
from jhooks._jax.effects.emit import note_of
from jhooks._jax.programs import jaxprs, operations, rewrite
from jhooks._jax.types import Program
from jhooks._tools.profile import timeline
from jhooks._tools.profile.timeline import Interval


@jax.tree_util.register_static
class _Unlister(rewrite.Visitor):
    """Drops the emits of a listing. They compile to nothing, but their effect slows each call."""

    def wants(self, eqn: core.JaxprEqn) -> bool:
        if note_of(eqn) is not None:
            return True
        return rewrite.can_enter(eqn) and any(map(self.wants, jaxprs.inside(eqn.params)))

    def visit(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        return []


def _donated(jaxpr: core.Jaxpr) -> list[int]:
    """The numbers of the inputs that the user's jit donates, which one inside another would not."""
    donated = set()
    for eqn in jaxpr.eqns:
        if isinstance(jit := operations.of(eqn), operations.JitOp):
            pairs = zip(eqn.invars, jit.donates, strict=True)
            donated |= {id(atom) for atom, is_donated in pairs if is_donated}
    return [number for number, var in enumerate(jaxpr.invars) if id(var) in donated]


def _name(jaxpr: core.Jaxpr) -> str:
    """JAX's persistent cache ignores scopes, and could give an executable that has other ones.

    It does not ignore the function's name.
    """
    scopes = [str(eqn.source_info.name_stack) for eqn, _ in jaxprs.walk(jaxpr.eqns)]
    return f"jhooks_profile_{hashlib.sha256(repr(scopes).encode()).hexdigest()[:16]}"


class Runnable:
    """A compiled program, with its arguments on their devices.

    Attributes:
        text: Its optimized HLO.
    """

    @jax.disable_jit(False)
    def __init__(self, program: Program) -> None:
        # The function's arguments are constants of its listing, and would be compiled in.
        jaxpr, arrays = compat.without_consts(program)
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise HookError(
                "profile runs the function, so it needs real arrays. For the costs that shapes "
                "alone can give, use jhooks.summary."
            )

        if not jaxpr.outvars:
            raise HookError(
                "The profiled function returns no array, so XLA would drop all its work. Have it "
                "return its results."
            )

        def run(*arrays: Any) -> list[Any]:
            return rewrite.evaluate(jaxpr, _Unlister(), *arrays)

        self._name = run.__name__ = _name(jaxpr)
        self._arrays = arrays
        self._donated = _donated(jaxpr)
        self._jitted = jax.jit(run, donate_argnums=self._donated)
        self.text = self._jitted.lower(*arrays).compile().as_text() or ""

    def _arguments(self) -> list[Any]:
        """With a copy of each that a run would delete or write."""
        arguments = []
        for number, x in enumerate(self._arrays):
            if isinstance(x, jax.Ref):
                x = jax.new_ref(x[...])
            elif number in self._donated:
                x = jax.device_put(x, may_alias=False)
            arguments.append(x)
        return jax.block_until_ready(arguments)

    @jax.disable_jit(False)
    def _run(self, arguments: Sequence[Any]) -> None:
        jax.block_until_ready(self._jitted(*arguments))
        jax.effects_barrier()
        callbacks.raise_pending()  # The exception of a host hook.

    def _profiled_run(self) -> list[Interval]:
        arguments = self._arguments()
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        options.host_tracer_level = 1  # It has a CPU's instructions, and little else.
        options.enable_hlo_proto = False
        with tempfile.TemporaryDirectory() as folder:
            try:
                jax.profiler.start_trace(folder, profiler_options=options)
            except RuntimeError as error:
                raise HookError(
                    f"profile cannot start JAX's profiler: {error} If that is already running, "
                    "call profile outside jax.profiler.trace, or after jax.profiler.stop_trace()."
                ) from error
            try:
                self._run(arguments)
            finally:
                jax.profiler.stop_trace()
            files = pathlib.Path(folder).rglob("*.xplane.pb")
            traces = [jax.profiler.ProfileData.from_file(str(file)) for file in files]
        planes = [plane for trace in traces for plane in trace.planes]
        return timeline.intervals(planes, self._name)

    def measure(self, runs: int) -> list[list[Interval]]:
        """The intervals of each run. No run is a step, or updates a state."""
        self._run(self._arguments())
        measured = [self._profiled_run() for _ in range(runs)]
        if not any(measured):
            raise HookError(
                f"JAX's profiler gave no events for this program on {jax.default_backend()!r}. See "
                "that jax.profiler.trace shows its operations: on a GPU that needs CUPTI, and the "
                "right to use it. jhooks.summary gives FLOPs and memory without a profiler."
            )
        return measured


passing.inspectors.append(Runnable.measure.__code__)
