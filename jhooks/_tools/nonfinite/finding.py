"""Runs a function once, and says where a NaN or Inf first appears."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jhooks._core import At, diagnostics, tracing
from jhooks._core.modules import mutable_objects
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.tracing import Inputs
from jhooks._jax import HookError, describe, traces, trees
from jhooks._jax.effects import passing
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._tools.capture import site_list
from jhooks._tools.capture.compiled import Compiler
from jhooks._tools.nonfinite import checking, ends
from jhooks._tools.nonfinite.blame import NonFinite, blame, what_is_bad
from jhooks._tools.nonfinite.checking import Checker
from jhooks._tools.nonfinite.flags import is_bad
from jhooks._tools.steps.meter import Meter
from jhooks._tools.steps.parts import PartPlan, Reading, RunPart

_WHO = "find_nonfinite"
_KIND = dataclasses.replace(checking.ANOMALY, title=_WHO, warns_of_misses=False)


class _OneRun(Meter):
    """Keeps the readings of whatever runs, as one step, and at once."""

    def __init__(self) -> None:
        super().__init__(_WHO, every=1, checks_all=True, most_rows=1)
        self._parts: list[RunPart] = []

    def run_part(self, plan: PartPlan, launch: Callable[[int], Any]) -> None:
        self._parts.append(RunPart(plan, launch(0), is_backward=False))

    def readings(self) -> list[Reading]:
        parts = enumerate(self._parts)
        return [x for number, part in parts for x in part.readings(0, number, is_new=True)]


class _CheckedCall:
    """One call of the function that `find_nonfinite` returns.

    Its hooks are new, and so is their cache key. Jitted functions inside `fn` are therefore traced
    again too, and cannot be stale.
    """

    def __init__(self, fn: Run, target: ModuleOrClass | None, at: At, inf: bool) -> None:
        self._fn = fn
        self._target = target
        self._at = at
        self._inf = inf
        self._run = _OneRun()
        self._ends: list[str] = []
        selector = checking.on_every_method(at)
        where = targets.resolve_or_any(target, selector, "__call__")
        self._checkers = [Checker(_KIND, self._run, target, where, selector, inf, True)]
        if where.accepts is None:
            # An NNX model is known by its marks, which an earlier copy lacks. Its class stands in.
            cls: Any = type(target)
            where = targets.of_class(cls, outermost=True)
            selector = dataclasses.replace(selector)
            self._checkers.append(Checker(_KIND, self._run, cls, where, selector, inf, True))

    def _trace(self, inputs: Inputs) -> tuple[tracing.Traced, Checker]:
        first = self._checkers[0]
        last = self._checkers[-1]
        unpinned = last.hooks if last is not first else None
        traced = tracing.trace(self._fn, inputs, _WHO, first.hooks, unpinned)
        if traced.hooks is first.hooks and (first.has_met_module or last is first):
            return traced, first
        if traced.hooks is first.hooks:
            traced = tracing.trace(self._fn, inputs, _WHO, last.hooks, unpinned=None)
        return traced, last

    def _refuse_misses(self, checker: Checker, args: Args, kwargs: Kwargs) -> None:
        if not (checker.has_met_module or checker.has_met_point) and self._at == "**":
            raise HookError(
                f"{_WHO} cannot check {describe(self._fn)}: it calls no module of "
                f"{checker.hook.target.label}. Check the target; in Linen's `init` nothing is seen."
            )
        selector = checker.hook.selector
        misses = diagnostics.misses(selector) or diagnostics.uncalled(selector)
        if misses and self._at != "**":
            sites, _ = site_list.all_sites(self._fn, self._target, args, kwargs)
            keys = [site.event.name for site in sites]
            problem = diagnostics.explain_miss(selector, "module or point", keys, misses[0])
            raise HookError(f"{_WHO} cannot check {describe(self._fn)}: {problem}")

    def flags(self, args: Args, kwargs: Kwargs) -> tuple[list[Any], list[Any]]:
        """Runs the function, and gives a flag for each of its arguments and ends."""
        arguments, _ = trees.split((args, kwargs), trees.is_float)
        objects = mutable_objects.find(self._fn, (args, kwargs, self._target))
        before = objects.read()
        inputs = Inputs(self._fn, self._target, args, kwargs, take=lambda x: False)
        (program, ending, _), checker = self._trace(inputs)
        self._refuse_misses(checker, args, kwargs)
        outputs = core.jaxpr_as_fun(program)()
        result = ending(inputs, outputs)
        found = [
            *ends.of_result(result, program, outputs, self._inf),
            *ends.of_writes(before, objects.read(), self._inf),
        ]
        self._ends = [words for words, _ in found]
        return [is_bad(trees.summed(x), self._inf) for x in arguments], [x for _, x in found]

    def finding(self, run: Run, arrays: list[Any]) -> NonFinite | None:
        """Makes the checked run, which is no step, and updates no hook's state."""
        of_arguments, of_ends = jax.device_get(run(arrays))
        readings = self._run.readings()
        finding = blame(readings, has_clean_input=not any(of_arguments))
        if finding or not any(of_ends):
            return finding
        has_gradients = any(reading.slot.gauge.is_gradient for reading in readings)
        message = (
            f"{what_is_bad(self._inf)} arose between the modules and "
            f"{self._ends[of_ends.index(True)]}: in the loss, its gradient or the update."
        )
        return NonFinite(None, "backward" if has_gradients else "forward", None, "between", message)


passing.inspectors.append(_CheckedCall.finding.__code__)


def find_nonfinite(
    fn: Callable[..., Any], target: ModuleOrClass | None = None, *, at: At = "**", inf: bool = True
) -> Callable[..., NonFinite | None]:
    """Returns a function that runs `fn` and says where a NaN or Inf first appears, or gives None.

    It is one compiled run. It checks the outputs of every method of every module, the derivatives
    that enter and leave those, and what `fn` returns or writes to NNX objects. So `fn` may be a
    whole training step; the objects, and the state of hooks, are left as they were. Each call
    traces `fn` again, and new arrays compile nothing.

    A method that a module calls on itself is part of that call, unless it is `__call__` or `at`
    names it. An Inf that was there before, as in an optimizer's state, is no finding. A finding has
    these fields:

    - `path` is the module that produced the value or, if none did, the first to receive it. It is
      None if only what `fn` returns or writes has the value. `type` is that module's class.
    - `phase` is "forward", which includes tangents, or "backward".
    - `origin` is "module", or "input" if the model was given the value, or "between" if it arose
      between two modules, in the loss or in the update.
    - `index` is the iteration of the innermost scan, or None. `indices` has that of every loop
      around the module, outermost first.

    Args:
        fn: The function to run.
        target: The model, as for `capture`.
        at: The modules, function calls and points to check, as for `capture`.
        inf: Whether Inf counts. If not, only NaN does.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(jnp.negative), nnx.Sequential(jnp.log))
        >>> print(jhooks.find_nonfinite(model)(jnp.ones(2)))
        'layers.1' produced NaN or Inf in the forward pass.
    """
    tracing.require_traceable(fn)
    checking.check_inf(inf)
    _CheckedCall(fn, target, at, inf)  # To refuse a mistake now.
    compiler = Compiler()

    def find(*args: Any, **kwargs: Any) -> NonFinite | None:
        if traces.current() is not None:
            raise HookError(
                "find_nonfinite compiles its own run and returns a Python object. Call it outside "
                "jit and other transforms, with the transformed function as `fn`."
            )
        passing.intercept()
        call = _CheckedCall(fn, target, at, inf)
        inputs = Inputs(fn, target, args, kwargs)
        run, _ = compiler.prepare(functools.partial(inputs.try_out, call.flags), inputs.arrays)
        return call.finding(run, inputs.arrays)

    return find
