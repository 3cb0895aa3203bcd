"""Lets a wrapper, or remat, run a Linen method. Linen expects each call to run it once, as is."""

import functools
from collections.abc import Callable
from typing import Any

import flax
import jax
from flax import linen as nn

from jhooks._core import Match, diagnostics
from jhooks._core.site import Run
from jhooks._jax import HookError, checkpoint, trees
from jhooks._linen import compat
from jhooks._linen.modules import path_of

STANDS_FOR = "jhooks_stands_for"  # On what remat runs: the name and function of the real method.


def wrapped(module: nn.Module, chain: Callable[[Run], Run], body: Run) -> Run:
    """`chain(body)`. The wrappers may create members, and each run of `body` finds its own."""
    if module.scope is None:
        return chain(body)
    compat.WRAPPERS.require()
    state = compat.state(module)

    def reserved() -> Any:  # The names in use. A compact method leaves the module a new scope.
        return module.scope and module.scope.reservations

    is_compact, counts, before = state.in_compact_method, dict(state.autoname_cursor), {*reserved()}
    taken: set[str] = set()  # By the last run of `body`.

    def forward(*args: Any, **kwargs: Any) -> Any:
        for name in taken:
            reserved().pop(name, None)
        others, own_counts = {*reserved()}, state.autoname_cursor
        state.in_compact_method, state.autoname_cursor = is_compact, dict(counts)
        try:
            return body(*args, **kwargs)
        except flax.errors.NameInUseError as error:
            if others != before:
                error.add_note("A wrapper may have taken that name. Give its modules a `name`.")
            raise
        finally:
            taken.update(reserved().keys() - others)
            for prefix, count in own_counts.items():
                state.autoname_cursor[prefix] = max(count, state.autoname_cursor.get(prefix, 0))
            state.in_compact_method = True

    def run(*args: Any, **kwargs: Any) -> Any:
        state.in_compact_method = True
        try:
            return chain(forward)(*args, **kwargs)
        finally:
            if not is_compact:  # Else Linen does this.
                state.in_compact_method, state.autoname_cursor = False, counts
                for name in reserved().keys() - before:
                    del reserved()[name]

    return run


def _state(scope: Any) -> list[Any]:
    return jax.tree.leaves(scope.mutable_variables()) if scope else []


def _sealed(module: nn.Module, fn: Callable[[], Any]) -> Any:
    """Calls `fn` inside a remat, which cannot hand on a change to the state of `module`'s model."""
    root = module.scope and module.scope.root
    before, output = _state(root), fn()
    if not trees.same(_state(root), before):
        raise HookError(
            f"The remat in {path_of(module)!r} has a function, or a closure among its arguments, "
            "that changes Linen variables. Put the remat on the module that holds them."
        )
    return output


def checkpointed(module: nn.Module, body: Run, policy: Any) -> Run:
    """`body`, which `module` calls, under `jax.checkpoint`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        sealed = functools.partial(_sealed, module, lambda: body(*args, **kwargs))
        return checkpoint.through(
            lambda flat: jax.checkpoint(flat, policy=policy)(), sealed, (args, kwargs)
        )

    return run


def setup_again(clone: Any, setup: Callable[[], None], remats: list[Match]) -> None:
    """`nn.remat` runs `setup` on a clone, though the module's own has run already."""
    state, counters = _state(clone.scope), dict(clone.scope.rng_counters)
    setup()
    has_drawn = any(clone.scope.rng_counters[key] != count for key, count in counters.items())
    for match in remats if has_drawn or not trees.same(_state(clone.scope), state) else ():
        diagnostics.warn_once(
            match.hook,
            "setup",
            f"{match} runs `setup` a second time, and that draws random numbers or changes state, "
            "so the results differ. Put the remat on a module around it or inside it.",
        )


def lifted(module: nn.Module, method: str, fn: Run, policy: Any) -> Run:
    """`fn`, which is the module's `method`, under `nn.remat`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        modules, skeleton = trees.split((args, kwargs), lambda x: isinstance(x, nn.Module))

        def body(clone: nn.Module, *clones: nn.Module) -> Any:
            its_args, its_kwargs = skeleton.fill(clones) if clones else (args, kwargs)
            return _sealed(module, lambda: fn(clone, *its_args, **its_kwargs))

        def transform(flat: Run) -> Any:
            vars(flat)[STANDS_FOR] = method, fn
            remat = nn.remat(nn.compact(flat) if hasattr(fn, "compact") else flat, policy=policy)
            return remat(module, *modules)

        return checkpoint.through(transform, body, (args, kwargs))

    return run
