"""The traced part of a watch: in a step that is due, each site reduces and sends its values.

The reductions and the calls of the host are lowered into a `cond`, so any other step only tests its
number.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._core import Hook, Key, Kind, Match, Need, Site, diagnostics
from jhooks._core.attachments import Recorder, RecordLater, from_each_hook
from jhooks._core.functions.function_sites import FunctionCall
from jhooks._core.gradients import refs
from jhooks._core.host import run_reduce
from jhooks._core.registration import targets
from jhooks._core.sites import outermost, points, stack
from jhooks._core.sites.outermost import Outermost
from jhooks._core.sites.site import match
from jhooks._hooks.state.steps import Steps
from jhooks._jax import HookError, closures, compat, frames, traces, trees
from jhooks._jax.effects import callbacks
from jhooks._jax.effects.axes import Loops, without_vmaps
from jhooks._jax.effects.emit import ToHost
from jhooks._jax.types import PyTree
from jhooks._tools.capture.results import display
from jhooks._tools.capture.results.captured import MAX_SCALARS
from jhooks._tools.reducers.api import Histogram
from jhooks._tools.watch import derivatives
from jhooks._tools.watch.assembly import Assembler, Message, Source

WATCH = Kind(
    "watch",
    ("match", "site"),
    attach=from_each_hook,
    attaches_to_points=True,
    needs=Steps.NEEDS | Need.BEST_EFFORT,
    is_internal=True,
)

_WHO = "The watch"
_OF_PARAMETER = {"output": "param", "grad_output": "param_grad"}


@dataclasses.dataclass
class _TracedStep:
    """What a watch knows of the step that is being traced.

    Attributes:
        paths: Those of the watched modules, as far as they are known yet.
        untapped: The parameters that have been recorded and got no tap, by path and id.
        passed_over: The paths of those that were read and not recorded.
    """

    paths: set[str] = dataclasses.field(default_factory=set)
    untapped: dict[tuple[str, int], Any] = dataclasses.field(default_factory=dict)
    passed_over: set[str] = dataclasses.field(default_factory=set)
    has_begun: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Sender:
    """Sends a step's values and events to the host, if the step is due. Programs keep it."""

    every: int
    reduce: Callable[[Any], PyTree]
    assembler: Assembler

    def signal(self, receive: Callable[[int, Loops], None], number: Any) -> None:
        def on_host(arrays: list[Any], loops: Loops) -> None:
            receive(_one(arrays[0]), without_vmaps(loops))

        is_due = number % self.every == 0
        callbacks.send([is_due, number], ToHost(_WHO, on_host, if_due=lambda x: [x]))

    def send(
        self, found: Match, source: Source, kind: str, number: Any, awaited: Any, value: PyTree
    ) -> None:
        """`awaited` is how many derivatives the host must wait for, before the step is whole."""
        is_due = number % self.every == 0
        if not isinstance(is_due, jax.core.Tracer) and not is_due:
            return
        arrays, skeleton = trees.split(value, lambda x: trees.is_array(x) and not trees.is_key(x))
        arrays = [trees.summed(jnp.asarray(x)) for x in arrays]

        def reduce_all(*arrays: Any) -> dict[str, Any]:
            reduce = functools.partial(self._checked, found)
            results = [run_reduce(found, reduce, x, f"the {kind}") for x in arrays]
            return _by_label(skeleton.blank().fill(results))

        # It is traced here, where its errors belong, and run when the program is lowered.
        program, shapes = jax.make_jaxpr(reduce_all, return_shape=True)(*arrays)
        if refs.any_in(compat.open_jaxpr(program)[1]):
            raise HookError(f"{found} has a `reduce` that uses a ref. Close over a plain array.")

        def if_due(number: Any, awaited: Any, *arrays: Any) -> list[Any]:
            return [number, awaited, *core.jaxpr_as_fun(program)(*arrays)]

        receive = functools.partial(self._receive, source, kind, jax.tree.structure(shapes))
        sink = ToHost(str(found), receive, if_due, skips_idle_vmaps=source.is_parameter)
        callbacks.send([is_due, number, jnp.int32(awaited), *arrays], sink)

    def _checked(self, found: Match, x: jax.Array) -> PyTree:
        """The result of `reduce`, as arrays."""
        result = self.reduce(x)
        for leaf in jax.tree.leaves(result, _is_histogram) or [result]:
            is_real = trees.is_number(leaf) and not jnp.iscomplexobj(leaf)
            if not (_is_histogram(leaf) or (is_real and jnp.size(leaf) <= MAX_SCALARS)):
                got = display.array_type(leaf) if trees.is_array(leaf) else repr(leaf)
                raise HookError(
                    f"{found} got {got} from `reduce`, which cannot be logged. Return a few real "
                    f"numbers, as jhooks.stats does, at most {MAX_SCALARS} in an array, or a "
                    "jhooks.histogram."
                )
        return jax.tree.map(jnp.asarray, result)

    def _receive(
        self, source: Source, kind: str, structure: Any, arrays: list[Any], axes: Loops
    ) -> None:
        numbers, awaited, *values = arrays
        results = jax.tree.unflatten(structure, [x.copy() for x in values])
        message = Message(source, kind, axes, numbers.shape, results)
        self.assembler.add(_one(numbers), message, _one(awaited))


def _one(copies: np.ndarray) -> int:
    """An integer of which each example of a vmap, and each device of a `shard_map`, has a copy."""
    return int(copies.max(initial=0))


def _is_histogram(x: object) -> bool:
    return isinstance(x, Histogram)


def _by_label(results: PyTree) -> dict[str, Any]:
    """The arrays and histograms in a reduced value, by their dotted paths in it."""
    leaves = jax.tree.leaves_with_path(results, _is_histogram)
    return {trees.dotted(keys): x for keys, x in leaves}


@dataclasses.dataclass(eq=False)
class _SiteRecorder(Recorder):
    """The recorder of one call, point or read of a parameter."""

    sender: Sender
    found: Match
    source: Source
    kinds: Collection[str]
    number: Any
    awaited: Any = 0

    @property
    def wants_gradients(self) -> bool:
        return _named(self.source, "grad_output") in self.kinds

    def seed(self, side: str, floats: list[Any]) -> list[Any]:
        # This comes before the output's tap, so a backward pass gets here after the gradient.
        if side == "output":
            report = functools.partial(self.sender.signal, self.sender.assembler.passed)
            self.awaited = derivatives.count(floats, self.number, report)
        return floats

    def record(self, kind: str, value: PyTree) -> None:
        name = _named(self.source, kind)
        if name in self.kinds:
            _, skeleton = trees.split(value)
            problem = closures.blind_spot(skeleton.rest, f"its {kind}", constants_too=True)
            diagnostics.report_blind_spot(self.found, problem)
        elif kind == "output":
            value = None  # The host names and orders the calls by this message, so it is sent.
        else:
            return
        self.sender.send(self.found, self.source, name, self.number, self.awaited, value)

    def for_backward_pass(self, residuals: list[Any]) -> RecordLater:
        index = len(residuals)
        residuals.append(self.number)
        send = functools.partial(self.sender.send, self.found, self.source)
        name = _named(self.source, "grad_output")

        def record(saved: list[Any], kind: str, grads: PyTree) -> None:
            if kind == "grad_output":
                send(name, saved[index], 0, grads)

        return record


def _named(source: Source, kind: str) -> str:
    """The user's word for a kind of value. To a recorder, a parameter is the output of a read."""
    return _OF_PARAMETER[kind] if source.is_parameter else kind


class Watcher:
    """The two hooks of a watch: one on calls and points, and one on the reads of parameters."""

    hook: Hook  # The first of those.

    def __init__(self, sender: Sender, kinds: Collection[str], has_instance: bool) -> None:
        self._sender = sender
        self._kinds = kinds
        self._has_instance = has_instance
        self._steps = Steps(WATCH, "watch")
        self._first_class: type | None = None  # That of the first model whose run was a step.

    def _step(self, call: Outermost) -> _TracedStep:
        if self not in call.notes:
            known = filter(_is_of_module, call.site.pinned_in_model(self.hook))
            call.notes[self] = _TracedStep(paths={found.own_key.path for found in known})
        return call.notes[self]

    def __call__(self, found: Match, site: Site) -> Recorder:
        call = self._steps.call_in_progress(self.hook)
        if call is None:
            self._report_left_out(found)
            return Recorder()
        key = found.own_key
        self._step(call).paths.add(key.path)
        source = Source(key)
        if isinstance(site, FunctionCall):
            _, scope = site.naming(found)
            key = dataclasses.replace(key, function_call=found.function_call)
            source = Source(key, scope.totals, site.function.serial)
        return self._recorder(call, found, source)

    def _report_left_out(self, found: Match) -> None:
        if traces.in_trial.value:
            return
        where = "in a custom derivative" if outermost.current() else "outside any run of a model"
        diagnostics.warn_once(
            self.hook,
            "outside",
            f"{found} records nothing {where}, since it cannot tell which step that is. Leave it "
            "out of `at`, or use jhooks.capture.",
        )

    def _report_second_model(self, call: Outermost) -> None:
        cls = targets.declared_class(type(call.site.subject))
        first = self._first_class = self._first_class or cls
        if cls is first or (self._has_instance and self._sender.every == 1):
            return
        diagnostics.warn_once(
            self.hook,
            "models",
            f"{_WHO} counts each run of {first.__name__} and of {cls.__name__} as a step. So they "
            "may share keys, and `every` may always pass over one of them. Give each model a watch "
            "of its own, as its target.",
        )

    def _recorder(self, call: Outermost, found: Match, source: Source) -> Recorder:
        number = self._steps.number(call)
        step = self._step(call)
        if not step.has_begun:
            step.has_begun = True
            self._report_second_model(call)
            assembler = self._sender.assembler
            call.at_top(lambda: self._sender.signal(assembler.begin, number))
            call.on_end.append(lambda: self._sender.signal(assembler.end, number))
        kinds = self._kinds
        if not source.is_parameter and set(kinds) <= set(_OF_PARAMETER.values()):
            return Recorder()
        return _SiteRecorder(self._sender, found, source, kinds, number)

    def watch_parameter(self, value: Any) -> Any:
        """A parametrization that gives the value back, with a tap if its gradient is watched."""
        call = self._steps.call_in_progress(self.hook)
        if call is None:
            return None
        step = self._step(call)
        read = stack.running("watch").match
        path = read.own_key.path
        found = read._replace(hook=self.hook)
        if not self._is_in_watched_module(step, path):
            step.passed_over.add(path)
            return None
        if "param_grad" in self._kinds:
            self._check_gradient(found, was_passed_over=path in step.passed_over)
        # A tapped value is given again to each later read, but any other is shown to us each time.
        if (path, id(value)) in step.untapped:
            return None

        source = Source(Key(path), is_parameter=True, model=_model_of(stack.innermost(Site)))
        recorder = self._recorder(call, found, source)
        tapped = points.tap(value, [], [recorder]) if recorder.wants_gradients else value
        recorder.record("output", value)
        if tapped is not value:
            return tapped
        step.untapped[path, id(value)] = value  # Held so that no other array can take its id.
        return None

    def _check_gradient(self, found: Match, was_passed_over: bool) -> None:
        """Raises if the gradient at this read of a parameter is not the one that `grad` gives."""
        if was_passed_over:
            raise HookError(
                f"{found} would get only a share of the gradient, because the model reads that "
                "parameter before it calls its module. Add the module that reads it to `at`."
            )
        if frames.is_in_custom_derivative():
            raise HookError(
                f"{found} cannot see what gradient a custom derivative returns for a parameter "
                "that is read inside it. Use register_param_grad_hook, or leave it out of `at`."
            )

    def _is_in_watched_module(self, step: _TracedStep, path: str) -> bool:
        names = path.split(".")
        if any(".".join(names[:i]) in step.paths for i in range(len(names))):
            return True
        # Linen's `setup` reads a module's parameters before that module is called.
        read = stack.innermost(Site)
        owner = read.parent if read else None
        if owner is None or owner.subject is None:
            return False
        found = match(self.hook, owner)
        return found is not None and _is_of_module(found)


def _model_of(read: Site | None) -> int | None:
    """Tells apart the parameters of two Linen models, if one calls the other's `apply`."""
    place = read.parent if read else None
    while place and place.parent:
        place = place.parent
    return id(place.subject) if place else None


def _is_of_module(found: Match) -> bool:
    """False if only the functions that the module calls are selected."""
    return found.only(lambda part: not part.function) is not None
