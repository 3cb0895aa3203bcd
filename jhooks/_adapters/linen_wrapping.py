"""Lets a wrapper, or remat, run a Linen method. Linen expects each call to run it once, as is."""

from collections.abc import Callable
from typing import Any

import flax
from flax import linen as nn

from jhooks._adapters import compat
from jhooks._jax import checkpoint, trees

Run = Callable[..., Any]
STANDS_FOR = "jhooks_stands_for"  # On what remat runs: the name and function of the real method.


def wrapped(module: nn.Module, chain: Callable[[Run], Run], body: Run) -> Run:
    """`chain(body)`. The wrappers may create members, and each run of `body` finds its own."""
    if module.scope is None:
        return chain(body)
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


def rematerialised(module: nn.Module, method: str, fn: Run, policy: Any) -> Run:
    """`fn`, which is the module's `method`, under `nn.remat`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        modules, skeleton = trees.split((args, kwargs), lambda x: isinstance(x, nn.Module))

        def body(clone: nn.Module, *clones: nn.Module) -> Any:
            its_args, its_kwargs = skeleton.fill(clones) if clones else (args, kwargs)
            return fn(clone, *its_args, **its_kwargs)

        def transform(flat: Run) -> Any:
            vars(flat)[STANDS_FOR] = method, fn
            lifted = nn.remat(nn.compact(flat) if hasattr(fn, "compact") else flat, policy=policy)
            return lifted(module, *modules)

        return checkpoint.through(transform, body, (args, kwargs))

    return run
