"""`jax.jit` for the tools, which compile a function that the user did not write for it."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jhooks._adapters.nnx_graph import is_nnx_module
from jhooks._adapters.nnx_loan import Loan
from jhooks._jax import trees


@dataclasses.dataclass(frozen=True)
class _Key:
    """Compared whole but hashed in part, as JAX treats the static fields of a pytree."""

    treedef: Any
    statics: Any = dataclasses.field(hash=False)


class Arguments:
    """The arguments of one call, split into what is traced and what is static.

    Arrays are traced, those of NNX objects too, even if the function only closes over them. So a
    later call sees their current values, and no call changes them.
    """

    def __init__(self, fn: Any, target: Any, args: Any, kwargs: Any) -> None:
        self._loan = Loan(fn, (args, kwargs, target))
        arrays, self._skeleton = trees.split((args, kwargs))
        self.arrays = arrays, self._loan.arrays
        positions = {id(root): i for i, root in enumerate(self._loan.roots)}
        rest = tuple((type(x), positions.get(id(x), x)) for x in self._skeleton.rest)
        where = positions[id(target)] if is_nnx_module(target) else None
        statics = self._skeleton.taken, rest, where, self._loan.structure()
        self.key = _Key(self._skeleton.treedef, statics)

    def run(self, body: Callable[[Any, Any], Any], arrays: Any) -> Any:
        """Inside a trace, calls `body(args, kwargs)` with `arrays` in place of the real ones."""
        own, lent = arrays
        refs = [(ref, ref[...]) for ref in self._loan.refs()]
        result = self._loan.lend(lambda: body(*self._skeleton.fill(own)), lent)
        for ref, value in refs:
            ref[...] = value
        return result


def compiled(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `body(run, *extra)` once for each kind of `Arguments`, which `run(fn)` passes on."""
    # They stay out of jit's arguments, where the cache would keep their models alive.
    current = contextvars.ContextVar[Arguments]("arguments")

    @functools.partial(jax.jit, static_argnums=0)
    def jhooks_tool(key: _Key, arrays: Any, *extra: Any) -> Any:
        return body(functools.partial(current.get().run, arrays=arrays), *extra)

    @jax.disable_jit(False)  # Else scans would be unrolled, and their layers be one site.
    def call(arguments: Arguments, *extra: Any, only_types: bool = False) -> Any:
        context = contextvars.copy_context()
        context.run(current.set, arguments)
        fn = jhooks_tool.eval_shape if only_types else jhooks_tool
        return context.run(fn, arguments.key, arguments.arrays, *extra)

    return call
