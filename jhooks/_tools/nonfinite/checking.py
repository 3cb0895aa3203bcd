"""The hooks of both tools, which flag each output, and put probes at the edges of each module."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import At, Call, Hook, Key, Kind, Match, Need, Selector, Site, diagnostics
from jhooks._core.attachments import Attachment, Stage, from_each_hook
from jhooks._core.functions.function_sites import FunctionCall
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._core.registration import targets
from jhooks._core.registration.hook import Target
from jhooks._core.selectors.parts import ANY_METHOD
from jhooks._core.sites import outermost, stack
from jhooks._jax import HookError, closures, traces, trees
from jhooks._jax.types import Args, Kwargs, PyTree
from jhooks._tools.nonfinite import sums
from jhooks._tools.nonfinite.flags import Checked, FlagGauge, is_bad
from jhooks._tools.nonfinite.probes import Probe
from jhooks._tools.steps import marks, tallies
from jhooks._tools.steps.gauges import Origin
from jhooks._tools.steps.meter import Meter
from jhooks._tools.steps.parameters import SelectedModules, hook_on_parameters

ANOMALY = Kind(
    "anomaly detection",
    ("match", "site"),
    attach=from_each_hook,
    needs=marks.NEEDS | Need.OUTERMOST_CALL,
    attaches_to_points=True,
    is_internal=True,
)

tallies.completers.append(sums.with_checks)


def check_inf(inf: object) -> None:
    if not isinstance(inf, bool | np.bool_):
        raise HookError(f"`inf` must be True or False, not {inf!r}.")


def on_every_method(at: At) -> Selector:
    return targets.selector(at).on_methods(("__call__", ANY_METHOD))


def _any(flags: Iterable[Any]) -> Any:
    own = list(flags)
    return functools.reduce(jnp.logical_or, own) if own else np.False_


def _probed(floats: Sequence[Any], probe: Probe) -> dict[int, Any]:
    """By id, so that an array which comes twice is still one: code may test `query is key`."""
    distinct = {id(x): x for x in floats}
    return {key: probe(x) if traces.may_differentiate() else x for key, x in distinct.items()}


def _first_array(arguments: Sequence[PyTree]) -> Any:
    """The array of floats in the first argument, if that has just one."""
    floats, _ = trees.split(arguments[:1], trees.is_float)
    return floats[0] if len(floats) == 1 else None


def _lined_up(x: Any, given: Any) -> tuple[Any, Any] | None:
    """The two in shapes that can be compared, if `x` may be `given` with further axes."""
    if x.size == given.size:
        x = jnp.squeeze(x)
        given = jnp.squeeze(given)
    pairs = zip(given.shape[::-1], x.shape[::-1], strict=False)
    if given.ndim > x.ndim or any(old not in (1, new) for old, new in pairs):
        return None
    ours, theirs = (jax.typeof(array).sharding for array in (x, given))
    is_sharded_alike = ours == theirs or not any(theirs.spec)
    return (x, given) if is_sharded_alike else None


def _is_handed_on(x: Any, given: Any) -> Any:
    """Whether `x` is `given`, but for a cast, a broadcast, or numbers in place of NaN and Inf.

    The last is how a buffer is filled.
    """
    pair = _lined_up(trees.summed(x), trees.summed(given))
    if pair is None or jnp.iscomplexobj(x) != jnp.iscomplexobj(given):
        return np.False_
    x, given = pair
    cast = given.astype(x.dtype)
    # A cast may overflow. And what is all NaN may well have been computed from it.
    is_equal = (x == cast) & (jnp.isinf(cast) == jnp.isinf(given))
    is_nan_in_both = jnp.isnan(x) & jnp.isnan(given) & jnp.isfinite(x).any()
    # One Inf that is broadcast, such as a bound, has room for any number, and must excuse no NaN.
    is_filled = jnp.isfinite(x) & ~jnp.isfinite(given) & (x.size == given.size)
    return (is_equal | is_nan_in_both | is_filled).all()


@dataclasses.dataclass(frozen=True)
class _Reporter:
    """Emits the crossings of one site. Programs keep it, so it holds no tracer."""

    checker: "Checker"
    origin: Origin
    site: Checked
    who: str

    def send(self, arrays: list[Any], **crossing: bool) -> None:
        gauge = FlagGauge(self.origin, self.site, self.checker.inf, **crossing)
        self.checker.sender.send(self.checker.hook, self.who, gauge, arrays)

    def cannot_reach(self, problem: str) -> None:
        diagnostics.cannot_reach(self.checker.hook, "blind spot", f"{self.who} {problem}")

    def show(self, derivative: jax.Array, probe: Probe, is_tangent: bool) -> None:
        # What enters by a parameter is the user's own direction, and nothing has produced it.
        if probe.is_exit or not self.site.parameter:
            self.send(
                [derivative],
                is_exit=probe.is_exit,
                is_backward=probe.is_backward,
                is_gradient=not is_tangent,
                is_tangent=is_tangent,
            )


class _CallCheck(Attachment):
    """Checks one call or point.

    An argument that is not finite is no finding by itself, since it may be a mask. It is sent with
    the output, to tell whether the module has produced what that has.
    """

    stage = Stage.LAST

    def __init__(self, reporter: _Reporter) -> None:
        self._reporter = reporter
        self._inf = reporter.checker.inf
        self._arguments: list[Any] = []
        self._unprobed: dict[int, Any] = {}  # Each argument, by the id of what the module gets.
        self._had_bad_argument: Any = np.False_

    def inside(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        self._arguments, skeleton = trees.split((args, kwargs), trees.is_float)
        probed = _probed(self._arguments, Probe(self._reporter.show, is_exit=False))
        self._unprobed = {id(probed[id(x)]): x for x in self._arguments}
        self._given = trees.Refill(
            (args, kwargs), skeleton, [probed[id(x)] for x in self._arguments]
        )
        first = _first_array([*args, *kwargs.values()])
        flags = [self._is_bad_argument(x, may_be_mask=x is not first) for x in self._arguments]
        self._had_bad_argument = _any(flags)
        return self._given.tree

    def _is_bad_argument(self, x: Any, may_be_mask: bool) -> Any:
        """A mask does not excuse the module."""
        x = jnp.asarray(trees.summed(x))
        if may_be_mask and self._inf and not jnp.iscomplexobj(x):
            x = jnp.where(jnp.isneginf(x), jnp.ones_like(x), x)
        return is_bad(x, self._inf)

    def after(self, args: Args, kwargs: Kwargs, output: PyTree) -> PyTree:
        # The module was given copies of the lists and dicts that hold probed arrays.
        self._given.write_back()
        return self._at_exit(output, is_exit=True)

    def at_point(self, value: PyTree) -> PyTree:
        return self._at_exit(value, is_exit=False)

    def _at_exit(self, value: PyTree, is_exit: bool) -> PyTree:
        floats, skeleton = trees.split(value, trees.is_float)
        if problem := closures.blind_spot(skeleton.rest, "its output"):
            self._reporter.cannot_reach(problem)
        made = [x for x in floats if id(x) not in self._unprobed]
        flags = [self._is_bad_output(x, has_others=len(floats) > 1) for x in made]
        numbers = [x for x in skeleton.rest if type(x) in (float, complex)]
        flags += [np.isnan(x) | (self._inf & np.isinf(x)) for x in numbers]
        self._reporter.send([_any(flags), self._had_bad_argument], is_exit=is_exit)

        # What is handed on goes back as the caller's own array.
        new = self._unprobed | _probed(made, Probe(self._reporter.show, is_exit))
        return trees.Refill(value, skeleton, [new[id(x)] for x in floats]).tree

    def _is_bad_output(self, x: Any, has_others: bool) -> Any:
        """A mask that is handed on beside the output, as in a scan's carry, may be a new array."""
        flag = is_bad(trees.summed(x), self._inf)
        if has_others:
            flag &= ~_any(_is_handed_on(x, given) for given in self._arguments)
        return flag


@dataclasses.dataclass
class _Known:
    """The selected modules, during one call of the outermost, and their classes by path."""

    modules: SelectedModules
    classes: dict[str, type] = dataclasses.field(default_factory=dict)


class Checker:
    """The two hooks of a tool: one on calls and points, and one on the reads of parameters.

    Args:
        counts_from_target: Whether paths begin at the target, and not at the outermost module.

    Attributes:
        has_met_module: Whether it has checked a call.
        has_met_point: Whether it has checked a point.
    """

    def __init__(
        self,
        kind: Kind,
        meter: Meter,
        target: ModuleOrClass | None,
        where: Target,
        selector: Selector,
        inf: bool,
        counts_from_target: bool,
    ) -> None:
        self.inf = inf
        self.sender = marks.Sender(meter)
        self.has_met_module = False
        self.has_met_point = False
        self._counts_from_target = counts_from_target
        self.hook = Hook(kind, self, where, selector, "__call__", runner=meter)
        on_parameters = hook_on_parameters(self.hook, target, self._at_read, Need.NO_REFUSALS)
        self.hooks = [self.hook, on_parameters]

    def _key(self, found: Match) -> Key:
        return found.own_key if self._counts_from_target else found.key

    def _known(self) -> _Known:
        call = outermost.current()
        assert call is not None
        return call.note(self, lambda site: _Known(SelectedModules(self.hook, site)))

    def __call__(self, found: Match, site: Site) -> Attachment:
        if isinstance(site, Call):
            if _is_helper(found, site):
                return Attachment()
            self.has_met_module = True
            call = outermost.current()
            cls = targets.declared_class(type(site.subject))
            if call:
                self._known().modules.add(found)
                self._known().classes[self._key(found).path] = cls
            checked = Checked(self._key(found), cls, is_outermost=bool(call and call.site is site))
        else:
            self.has_met_point = True
            checked = Checked(self._key(found), None, is_point=True)
        origin = self.sender.origin(found, has_layers=False)
        return _CallCheck(_Reporter(self, origin, checked, str(found)))

    def _at_read(self, value: Any) -> Any:
        """A parametrization that gives the value back, through a probe."""
        has_gradient = isinstance(value, jax.core.Tracer) and trees.is_float(value)
        is_in_call = outermost.current() is not None and not traces.in_trial.value
        if not (has_gradient and is_in_call and traces.may_differentiate()):
            return None
        read = stack.running(self.hook.name).match
        site = stack.innermost(Site)
        assert site is not None
        if not self._known().modules.hold(read, site):
            return None
        path = self._key(read).path
        owner, _, _ = path.rpartition(".")
        cls = self._known().classes.get(owner)
        if site.parent and site.parent.subject is not None:  # It is read before the module's call.
            cls = targets.declared_class(type(site.parent.subject))
        checked = Checked(Key(owner), cls, parameter=path)
        reporter = _Reporter(self, Origin(None), checked, str(read))
        return Probe(reporter.show, is_exit=False, tool_of_parameter=self)(value)


def _is_helper(found: Match, site: Call) -> bool:
    """Whether a module calls another method of its own, which may make a mask or the like.

    That is part of the outer call, unless `at` names it.
    """
    if isinstance(site, FunctionCall) or any(x.method != ANY_METHOD for x in found.selecting):
        return False
    around = [x for x in stack.thread.entries if isinstance(x, Call) and x is not site]
    if not around or site.method == "__call__":
        return False
    path = site.parameter_path()  # A transform may have copied the module.
    return around[0].subject is site.subject or (
        path is not None and path == around[0].parameter_path()
    )
