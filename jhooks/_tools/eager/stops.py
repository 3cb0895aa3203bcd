"""What happens at the pauses of one call of an eager function: its hooks run."""

import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jhooks._core import Call, Kind, Match, Site
from jhooks._core.call import HookedCall
from jhooks._core.dispatch import candidates, in_order, matching
from jhooks._core.gradients import gradient_steps, taps
from jhooks._core.registration import registry
from jhooks._core.sites import points, stack
from jhooks._hooks.state.positions import Position
from jhooks._jax import HookError, meshes, trees
from jhooks._jax.effects.axes import Loops
from jhooks._tools.eager import pauses, running
from jhooks._tools.eager.edits import UNREACHABLE, Edits, Example, ValueName, is_zero
from jhooks._tools.eager.module_copies import ModuleCopy
from jhooks._tools.eager.pauses import Linear
from jhooks._tools.eager.pausing import (
    EAGER_KINDS,
    ON_CALLS,
    ON_POINTS,
    PausedModule,
    PausedSite,
    PausePurpose,
)
from jhooks._tools.eager.running import Stop, StoppedCall, row
from jhooks._tools.eager.schedules import Plan, StopHandler

_BACKWARD_KINDS = (Kind.BACKWARD_PRE, Kind.BACKWARD, points.TENSOR)


class Hooked:
    """Which of a program's sites have hooks. It follows the hooks as they come and go."""

    def __init__(
        self, sites: Sequence[PausedSite], current_form: Callable[[PausedSite], Site]
    ) -> None:
        self._sites = sites
        self.current_form = functools.cache(current_form)
        self._view: registry.View | None = None
        self._matches: dict[PausedSite, list[Match]] = {}

    def now(self) -> Mapping[PausedSite, list[Match]]:
        view = registry.view()
        if view is not self._view:
            self._view = view
            has_hooks = any(hook.kind in EAGER_KINDS for hook in view.by_id.values())
            found = {site: self._match(site) for site in self._sites} if has_hooks else {}
            self._matches = {site: matches for site, matches in found.items() if matches}
        return self._matches

    def _match(self, paused: PausedSite) -> list[Match]:
        site = self.current_form(paused)
        kinds = ON_CALLS if isinstance(site, Call) else ON_POINTS
        hooks = [hook for hook in candidates(site) if hook.kind in kinds]
        matches = matching(site, [hook for hook in hooks if hook.id not in paused.traced])
        return in_order(site, [match._replace(number=paused.number) for match in matches])

    def due(self, paused: PausedSite, kind: Kind | None) -> list[Match]:
        """The hooks of that kind that are to run now, in order."""
        return [match for match in self.now().get(paused, ()) if match.hook.kind is kind]


class Stops(StopHandler):
    """Runs the hooks during one call. `inputs` are the arrays that the program was given."""

    def __init__(self, hooked: Hooked, plan: Plan, inputs: Sequence[Any]) -> None:
        self._hooked = hooked
        self._plan = plan
        self._inputs = inputs
        self._edits = Edits()
        self.have_run_hooks = False
        # The derivative of an edit must be applied even if its hook has been removed since.
        self._differentiated: set[PausedSite] = set()
        # For each call in progress that has a hook with `always_call`, how to run that.
        self._on_error: dict[tuple[PausedSite, Example], Callable[[], object]] = {}

    def during(self, run: Callable[[], list[Any]]) -> list[Any]:
        try:
            outs = run()
            self._edits.check_all_arrived()
            return outs
        except Exception:
            for on_error in reversed(self._on_error.values()):
                on_error()
            raise
        finally:
            self._edits.tape.clear()
            self._on_error.clear()

    def wants(self, sites: Set[Any]) -> bool:
        hooked = self._hooked.now()
        return not (sites.isdisjoint(hooked) and sites.isdisjoint(self._differentiated))

    def refuse(self, sites: Set[Any], where: str) -> NoReturn:
        hooked = self._hooked.now()
        match = next(matches[0] for site, matches in hooked.items() if site in sites)
        raise HookError(
            f"{match} cannot run eagerly, because Python cannot run inside {where}. Leave those "
            "modules out of the hook's `at`, or call the function without `eager`."
        )

    def stop(self, eqn: core.JaxprEqn, operands: list[Any], loops: Loops) -> list[Any]:
        if eqn.primitive is pauses.linear_p:
            return self._at_linear(eqn.params["linear"], operands)
        pause = eqn.params["pause"]
        tickets = np.zeros(pause.batch, np.int32)
        edited = {}
        for example in np.ndindex(pause.batch):
            ticket = self._edits.new_ticket()
            tickets[example] = ticket
            stop = Stop(pause, operands, example, loops, ticket, int(tickets.flat[0]))
            edited[example] = self._at_example(stop)
        if pause.order:
            self._differentiated.add(pause.site)
        return [tickets, *_with_edits(operands[: pause.values], edited, pause.batch)]

    def _at_linear(self, linear: Linear, operands: list[Any]) -> list[Any]:
        tickets, *tangents = operands
        tickets = np.asarray(tickets)
        is_forward_pass = linear.pause.note.kind not in _BACKWARD_KINDS
        if is_forward_pass and linear.pause.order == 1 and not linear.is_transposed:
            self._refuse_forward_mode(linear.pause.site)
        edited = {}
        for example in np.ndindex(linear.batch):
            own = [row(x, example) for x in tangents]
            # Under a second derivative no edit is allowed, so there is nothing to apply.
            if tickets[example] and linear.pause.order == 1:
                new = self._edits.apply(linear, int(tickets[example]), example, own)
                edited[example] = {i: x for i, x in enumerate(new) if x is not own[i]}
        return _with_edits(tangents, edited, linear.batch)

    def _refuse_forward_mode(self, site: PausedSite) -> None:
        matches = [m for m in self._hooked.now().get(site, ()) if m.hook.kind in _BACKWARD_KINDS]
        if who := gradient_steps.first_editing_hook(matches):
            raise TypeError(taps.forward_mode_refusal(who))

    def _at_example(self, stop: Stop) -> dict[int, Any]:
        """Runs the hooks, and returns the values that they have replaced, by their numbers."""
        site = stop.pause.site
        kind = stop.pause.note.kind
        if kind is Kind.FORWARD:
            self._on_error.pop((site, stop.example), None)
        matches = self._hooked.due(site, kind)
        edited = self._run_hooks(stop, matches) if matches else {}
        is_always_called = any(match.hook.always_call for match in self._hooked.now().get(site, ()))
        if kind is Kind.FORWARD_PRE and is_always_called:
            values = [edited.get(i, x) for i, x in enumerate(stop.values)]
            self._on_error[site, stop.example] = functools.partial(self._after_error, stop, values)
        return edited

    def _after_error(self, stop: Stop, values: list[Any]) -> None:
        """A hook inside this call has raised, so the call ends without an output."""
        site = stop.pause.site
        args, kwargs = stop.pause.note.value.skeleton.fill(values)
        call = self._call(stop, self._module(stop.pause.note.module, may_be_differentiated=False))
        hooked_call = HookedCall(call, self._hooked.due(site, Kind.FORWARD), args, kwargs)
        stack.within(call, hooked_call.on_error)

    def _run_hooks(self, stop: Stop, matches: list[Match]) -> dict[int, Any]:
        self.have_run_hooks = True
        pause = stop.pause
        note: PausePurpose = pause.note
        tape = self._edits.tape
        may_be_differentiated = bool(pause.order)
        if note.kind not in _BACKWARD_KINDS:
            # A forward hook may also use a parameter, or a value that an earlier hook has kept.
            may_be_differentiated |= bool(tape) or note.module in self._plan.moving_parameters
        # Under vmap, the tape tells if an edit uses what a hook has kept of another example.
        is_recorded = may_be_differentiated or bool(pause.batch)
        if is_recorded:
            self._watch(stop)
        who = " or ".join(map(str, matches))

        def hooks() -> list[Any]:
            module = self._module(note.module, may_be_differentiated)
            call = self._call(stop, module)
            values = stack.within(call, running.run, call, matches, stop, who)
            module.check_unchanged(who)
            return values

        new_values = tape.recording(hooks) if is_recorded else hooks()
        pairs = enumerate(zip(new_values, stop.values, strict=True))
        edited = {i: new for i, (new, old) in pairs if new is not old}
        if not edited:
            return {}
        if pause.batch:
            self._check_edit_of_example(stop, matches, who, edited)
        if note.kind in _BACKWARD_KINDS:
            edited = self._checked_gradients(who, stop, edited)
        if may_be_differentiated:
            self._edits.note(who, pause, stop.ticket, edited)
        return {i: jnp.asarray(x, stop.values[i].dtype) for i, x in edited.items()}

    def _checked_gradients(self, who: str, stop: Stop, edited: dict[int, Any]) -> dict[int, Any]:
        """A traced hook can stop a gradient altogether. Here the program goes on with zeros."""
        new = [x for x in edited.values() if x is not None]
        if self._edits.has_cut and is_zero(stop.values) and not is_zero(new):
            raise HookError(
                f"{who} makes a gradient from zeros, after a hook has cut a gradient off. Under "
                "jit it might not have run at all. Return None for a gradient of zeros."
            )
        self._edits.has_cut = self._edits.has_cut or len(new) < len(edited)
        return {i: jnp.zeros_like(stop.values[i]) if x is None else x for i, x in edited.items()}

    def _check_edit_of_example(
        self, stop: Stop, matches: list[Match], who: str, edited: dict[int, Any]
    ) -> None:
        if not stop.pause.shared.isdisjoint(edited):
            raise HookError(
                f"{who} changes an integer array that the examples of a vmap share, which `eager` "
                "cannot do for one example at a time. Map that array too."
            )
        if self._edits.mixes_examples(stop.example, stop.first_ticket, edited.values()):
            raise HookError(
                f"{who} edits one example of a vmap with a value that was kept from another. Under "
                "`eager` all examples pass one site before any comes to the next. Keep a list, "
                "with an entry for each."
            )
        for match in matches:
            if match.hook.runner.has_state and stop.shares_state:
                raise HookError(
                    f"{match} has state, and edits a value under vmap. Under jit all examples get "
                    "the same state, but under `eager` each would get what the one before it has "
                    "left. Call the function without `eager`, or use lax.map in place of the vmap."
                )

    def _watch(self, stop: Stop) -> None:
        """Has the tape watch the arrays of `stop` that are differentiated, or of one example."""
        pause = stop.pause

        def watch(x: Any, name: ValueName, operand: int) -> Any:
            is_moving = operand in pause.moving
            if is_moving or (pause.batch and trees.is_float(x)):
                return self._edits.tape.watch(x, name, is_moving)
            return x

        stop.values = [
            watch(x, ValueName(stop.ticket, i, stop.example), i) for i, x in enumerate(stop.values)
        ]
        first_seen = pause.operands - len(stop.seen)
        ticket = stop.ticket_of_seen
        stop.seen = [
            watch(x, ValueName(ticket, i, stop.example), first_seen + i)
            for i, x in enumerate(stop.seen)
        ]

    def _module(self, module: PausedModule, may_be_differentiated: bool) -> ModuleCopy:
        arrays = self._plan.parameters_of(module, self._inputs) or [None] * len(module.types)
        if may_be_differentiated and module in self._plan.moving_parameters:
            watch = functools.partial(self._edits.tape.watch, name=UNREACHABLE, has_gradient=True)
            arrays = [watch(x) if trees.is_float(x) else x for x in arrays]
        return ModuleCopy(module, arrays)

    def _call(self, stop: Stop, module: ModuleCopy) -> StoppedCall:
        paused = stop.pause.site
        site = self._hooked.current_form(paused)
        position = Position(paused.place, stop.position) if paused.place else None
        return StoppedCall(
            site.path, site, module=module.module, method="", loops=stop.loops, position=position
        )


def _with_edits(
    arrays: list[Any], edited: Mapping[Example, Mapping[int, Any]], batch: tuple[int, ...]
) -> list[Any]:
    """`arrays`, which have the leading axes `batch`, with the rows that have been replaced."""
    results = list(arrays)
    for i in {i for rows in edited.values() for i in rows}:
        rows = [
            edited[example][i] if i in edited.get(example, ()) else row(arrays[i], example)
            for example in np.ndindex(batch)
        ]
        results[i] = meshes.typed_like(jnp.stack(rows) if batch else rows[0], arrays[i])
    return results
