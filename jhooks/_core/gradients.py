"""Converts between the gradients that hooks see and flat lists, checking what hooks return."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jhooks._jax import closures, trees
from jhooks._jax.closures import Grads
from jhooks._jax.errors import HookError


def check_array(got: Any, want: Any, who: str) -> Any:
    """Returns `got` as an array of exactly the type `want`, or raises."""
    fix = "Return a gradient like the one received, or None to keep it."
    if not trees.is_array(got):
        raise HookError(f"{who} returned {type(got).__name__}, but expected an array. {fix}")
    if got.shape != want.shape:
        raise HookError(
            f"{who} changed the size of value: got shape {got.shape}, but expected "
            f"{want.shape}. {fix}"
        )
    if jax.typeof(got).dtype != want.dtype:
        raise HookError(
            f"{who} changed the type of value: got {got.dtype}, but expected {want.dtype}. {fix}"
        )
    # A constant lacks the sharding of the gradient that it replaces.
    is_typed = jax.typeof(got).update(weak_type=want.weak_type) == want
    return jnp.asarray(got) if is_typed else trees.zeros(want) + got


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure of a value's gradient: its own, with None for leaves that have no gradient."""

    name: str
    skeleton: trees.Skeleton
    avals: list[Any]
    is_slots: bool  # Whether it is a tuple, one entry for each argument or output.

    @classmethod
    def of(
        cls, name: str, skeleton: trees.Skeleton, arrays: Sequence[Any], slots: bool
    ) -> "Layout":
        return cls(name, skeleton.blank(), [jax.typeof(x) for x in arrays], slots)

    def build(self, grads: Grads) -> Any:
        return self.skeleton.fill(grads)

    def zeros_for_none(self, grads: Grads, where: Sequence[bool] | None = None) -> Grads:
        return [
            trees.zeros(aval) if g is None and wanted else g
            for g, aval, wanted in zip(grads, self.avals, where or [True] * len(grads), strict=True)
        ]

    def parse(self, result: Any, who: str) -> Grads | None:
        """Flattens what a hook returned. None, at any depth, stands for no gradient."""
        if result is None:
            return None
        template = self.build(list(range(len(self.avals))))
        grads: Grads = [None] * len(self.avals)
        pairs = self._slots(result, template, who) if self.is_slots else [(result, template)]
        while pairs:
            got, want = pairs.pop()
            if got is None or want is None:
                continue
            if isinstance(want, int):
                grads[want] = check_array(got, self.avals[want], who)
                continue
            children, structure = trees.children(want)
            try:
                pairs += zip(structure.flatten_up_to(got), children, strict=True)
            except ValueError:
                raise HookError(
                    f"{who} changed the structure of {self.name}: got {jax.tree.structure(got)}, "
                    f"but expected {jax.tree.structure(want)}. Use jax.tree.map to keep it."
                ) from None
        return grads

    def _slots(self, result: Any, template: tuple[Any, ...], who: str) -> list[tuple[Any, Any]]:
        is_sequence = isinstance(result, tuple | list)
        if not is_sequence or len(result) != len(template):
            got = len(result) if is_sequence else "a bare value"
            raise HookError(
                f"{who} returned an invalid number of {self.name}, got {got}, but expected "
                f"{len(template)}. Return a tuple like {self.name}, or None to keep it."
            )
        return list(zip(result, template, strict=True))


@dataclasses.dataclass(frozen=True)
class Step:
    """One hook, ready to run in a backward pass. If hoisted, it takes residuals of its own."""

    who: str
    run: Callable[..., Grads | None]
    is_hoisted: bool


def prepare(
    who: str,
    owner: Any,
    now: Callable[..., Grads | None],
    later: Callable[..., Grads | None],
    *layouts: Layout,
) -> tuple[Step, list[Any]]:
    """Chooses between tracing `now(*grads)` at once and running `later(context, *grads)` then."""
    hoisted = closures.hoist(now, owner, *(layout.avals for layout in layouts))
    if hoisted is None:
        return Step(who, later, is_hoisted=False), []
    return Step(who, hoisted[0], is_hoisted=True), hoisted[1]
