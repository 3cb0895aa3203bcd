"""Traces a site for `eager`: with a pause in each place where its hooks would run."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jhooks._core import Attachment, Hook, Need, Stage
from jhooks._core.gradients.gradient_steps import GradientLayout, GradientStep
from jhooks._core.registration import registry
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.sites import numbering, points
from jhooks._core.sites.site import Call, Pinned, Site
from jhooks._hooks.parameters.parameter_reads import PARAMETRIZATION
from jhooks._hooks.state.positions import StatePlace
from jhooks._jax import Grads, closures, traces, trees
from jhooks._jax.types import Args, Kwargs, PyTree
from jhooks._tools.eager import captures, pauses

ON_CALLS = (Kind.FORWARD_PRE, Kind.FORWARD, Kind.BACKWARD_PRE, Kind.BACKWARD)
ON_POINTS = (points.VALUE, points.TENSOR)
EAGER_KINDS = frozenset([*ON_CALLS, *ON_POINTS])  # These run as Python. Any other is traced.

_WHO = "A backward hook under jhooks.eager"


@dataclasses.dataclass(eq=False)
class PausedSite:
    """What is kept of a site, for the hooks that will be registered after the trace.

    Attributes:
        site: The site, for dispatch.
        pinned: What `Site.pinned` gave during the trace, for it or the bridge around it.
        number: How many calls of its path came before, in the outermost call.
        is_chosen: Whether `at` selects it.
        captures: The hooks of the captures that it lies in.
        traced: The ids of the hooks that could be eager, and are part of the trace there.
        place: Where a hook's state lies, if the trace was made for hooks with state.
        is_out_of_reach: If the site is not in the program, where it is.
    """

    site: Site
    pinned: Mapping[int, Pinned]
    number: int
    is_chosen: bool
    captures: list[Hook]
    traced: frozenset[int]
    place: StatePlace | None = None
    is_out_of_reach: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class PausedModule:
    """A module as it is at one moment of its call. A point has one that makes None.

    Attributes:
        make: Makes what the hooks are given, from an array for each of `types`.
        contents: Gives a pytree of all that a hook could change in that.
    """

    types: Sequence[jax.ShapeDtypeStruct] = ()
    make: Callable[[Sequence[Any]], Any] = lambda arrays: None
    contents: Callable[[Any], PyTree] = lambda module: module

    @classmethod
    def of(cls, call: Call) -> "PausedModule":
        arrays, make, _, contents = call.pack_as_stored()
        module = cls([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays], make, contents)
        # The parameters that were passed in are not those that a parametrized model uses.
        if not registry.view().of_kind(PARAMETRIZATION):
            pauses.note_parameters(module, arrays)
        return module


class Shape(NamedTuple):
    """A pytree whose traced arrays are operands of a pause."""

    skeleton: trees.Skeleton
    blind_spot: str | None


class PausePurpose(NamedTuple):
    """What a pause is for. Its other operands are a ticket, a position, and the arrays of `seen`.

    Attributes:
        kind: The hooks that run there. None if it only tells the gradient of a call's arguments.
        value: What the hooks may replace: a `Shape`, or for gradients a `GradientShape`.
        seen: What else they are given.
    """

    kind: Kind | None
    module: PausedModule
    value: Any
    seen: Any = None


class GradientShape(NamedTuple):
    """Gradients, of which those that are not None are operands of a pause."""

    layout: GradientLayout
    is_present: tuple[bool, ...]

    def fill(self, arrays: Sequence[Any]) -> Grads:
        given = iter(arrays)
        return [next(given) if is_present else None for is_present in self.is_present]


def is_traced(x: object) -> bool:
    """An array that is a constant of the trace stays one, since the model may branch on it."""
    return isinstance(x, jax.core.Tracer) and trees.is_array(x)


def _split(tree: PyTree, what: str) -> tuple[list[Any], trees.Skeleton, Shape]:
    arrays, skeleton = trees.split(tree, is_traced)
    # The note outlives the trace, so a leaf that might hold a tracer is replaced by None.
    kept = skeleton.blank(keep=lambda x: trees.is_array(x) or closures.is_constant(x))
    return arrays, skeleton, Shape(kept, closures.blind_spot(skeleton.rest, what))


class Pauses(Attachment):
    """Binds the pauses of one site, while that is traced.

    `matches` are those of the hooks of `eager` itself. One has every site, and another says which
    sites `at` selects.
    """

    stage = Stage.BEFORE_HOOKS  # The hooks that are registered inside the trace come later.
    editor = _WHO
    refuses_forward_mode = False  # Only a stop can tell whether there is a hook to bypass.

    def __init__(self, site: Site, matches: Sequence[Match]) -> None:
        every = next(match for match in matches if match.hook.target.is_global)
        numbering.keep_counting(every.hook)
        is_chosen = not all(match.hook.target.is_global for match in matches)
        pinned = dict(site.outside_bridges().pinned())
        hooks = registry.shared.view().by_id.values()
        around = captures.among(registry.local().internal.values())
        traced = captures.traced_with_captures(hooks) if around else frozenset()
        self._site = PausedSite(site.for_later(), pinned, every.number, is_chosen, around, traced)
        every.hook.fn(self._site)
        position = every.hook.runner.prepare(every)
        self._site.place = position.place if position else None
        self._position = position.index_in_state if position else pauses.NO_TICKET
        self._module = PausedModule()
        self._before: trees.Refill | None = None
        if isinstance(site, Call):
            self._call = site
            self._arrays_before = site.arrays()
            self._module = PausedModule.of(site)

    @property
    def wants_gradients(self) -> bool:
        return True

    def _pause(
        self,
        kind: Kind | None,
        tree: PyTree,
        what: str,
        seen: Sequence[Any] = (),
        shape: Any = None,
    ) -> tuple[Any, trees.Refill]:
        arrays, skeleton, own_shape = _split(tree, what)
        ticket_of_seen, *seen_arrays = seen or [pauses.NO_TICKET]
        others = [ticket_of_seen, self._position, *seen_arrays]
        ticket, *arrays = pauses.pause(
            self._site, PausePurpose(kind, self._module, own_shape, shape), arrays, others
        )
        return ticket, trees.Refill(tree, skeleton, arrays)

    def at_point(self, value: PyTree) -> PyTree:
        _, refill = self._pause(points.VALUE, value, "its value")
        return refill.tree

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        _, self._before = self._pause(Kind.FORWARD_PRE, (args, kwargs), "its arguments")
        return self._before.tree

    def inside(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """A forward hook may use the arguments. This is where their gradient from that joins."""
        self._ticket, self._inside = self._pause(None, (args, kwargs), "its arguments")
        self._arguments_before, _ = trees.split(self._inside.tree, is_traced)
        return self._inside.tree

    def after(self, args: Args, kwargs: Kwargs, output: PyTree) -> PyTree:
        # The module was given copies of lists and dicts. Its caller must see its changes to them.
        self._inside.write_back()
        if not trees.same(self._call.arrays(), self._arrays_before):
            self._module = PausedModule.of(self._call)
        arguments, _, shape = _split(self._inside.tree, "its arguments")
        is_as_before = trees.same(arguments, self._arguments_before)
        ticket = self._ticket if is_as_before else pauses.NO_TICKET
        _, refill = self._pause(Kind.FORWARD, output, "its output", [ticket, *arguments], shape)
        return refill.tree

    def finish(self, output: PyTree) -> None:
        if self._before:
            self._before.write_back()

    def gradient_steps(
        self, kind: Kind, layouts: Sequence[GradientLayout], residuals: list[Any]
    ) -> list[GradientStep]:
        """The pause of the backward pass, as if it were a hook of that kind."""
        # Programs keep the step, which must not hold `self` and its tracers.
        site = self._site
        module = self._module
        position_at = len(residuals)
        residuals.append(self._position)

        def run(residuals: list[Any], *grads: Grads) -> Grads:
            shapes = [
                GradientShape(layout, tuple(grad is not None for grad in flat))
                for layout, flat in zip(layouts, grads, strict=True)
            ]
            values, *seen = ([grad for grad in flat if grad is not None] for flat in grads)
            others = [pauses.NO_TICKET, residuals[position_at], *jax.tree.leaves(seen)]
            _, *values = pauses.pause(site, PausePurpose(kind, module, *shapes), values, others)
            return shapes[0].fill(values)

        return [GradientStep(_WHO, run, is_hoisted=True)]


def _attach(site: Site, matches: list[Match]) -> list[Pauses]:
    is_reached = any(match.hook.target.is_global for match in matches)
    return [Pauses(site, matches)] if is_reached and not traces.in_trial.value else []


def _hidden(hooks: list[Hook], of_tools: list[Hook]) -> list[Hook]:
    traced = captures.traced_with_captures(hooks) if captures.among(of_tools) else frozenset()
    return [hook for hook in hooks if hook.kind in EAGER_KINDS and hook.id not in traced]


# Its hooks gather the sites. They hide the user's, which will run at the pauses instead.
EAGER = Kind(
    "eager function",
    attach=_attach,
    attaches_to_points=True,
    needs=Need.NO_TRIALS | Need.BEST_EFFORT,
    hides=_hidden,
    is_internal=True,
)
