"""`jax.jit` for the tools, which compile a function that the user did not write for it."""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jhooks._adapters.nnx_graph import is_node
from jhooks._adapters.nnx_loan import Loan
from jhooks._jax import HookError, callbacks, traces, trees
from jhooks._tools.variables import Variables

T = TypeVar("T")
_new_version = itertools.count(1).__next__


@dataclasses.dataclass(frozen=True)
class _Key:
    """Compared whole but hashed in part, as JAX treats the static fields of a pytree."""

    treedef: Any
    version: int
    statics: Any = dataclasses.field(hash=False)


class _Given(NamedTuple):
    arrays: list[Any]
    skeleton: trees.Skeleton
    target: Any


class _Lent:
    """A loan of some NNX objects, which the next call can use again if they have not changed."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self.loan = roots, Loan(None, roots, may_change=False)
        self.structure = self.loan.structure()
        self._is_intact = self.loan.watch()

    def serves(self, roots: list[Any]) -> bool:
        return traces.current() is None and trees.same(roots, self._roots) and self._is_intact()


class Arguments:
    """The arguments of one call, split into what is traced and what is static.

    Arrays are traced, also those of NNX objects and of variables that the functions only close
    over. So a later call sees their current values, and no call changes them.
    """

    def __init__(self, variables: Variables, version: int, given: _Given, lent: _Lent) -> None:
        (arrays, self._skeleton, target), self._variables = given, variables
        self._loan = lent.loan
        self.arrays = arrays, self._loan.arrays, variables.arrays
        positions = {id(root): i for i, root in enumerate(self._loan.roots)}
        rest = tuple((type(x), positions.get(id(x), x)) for x in self._skeleton.rest)
        where = [positions[id(x)] for x in (target, *variables.objects) if is_node(x)]
        statics = self._skeleton.taken, rest, where, lent.structure
        self.key = _Key(self._skeleton.treedef, version, statics)

    def run(self, body: Callable[[Any, Any], Any], arrays: Any) -> Any:
        """Inside a trace, calls `body(args, kwargs)` with `arrays` in place of the real ones."""
        own, lent, read = arrays
        refs = [(ref, ref[...]) for ref in self._loan.refs()]
        result = self._variables.holding(
            read, lambda: self._loan.lend(lambda: body(*self._skeleton.fill(own)), lent)
        )
        for ref, value in refs:
            ref[...] = value
        return result


class Caller:
    """Makes the `Arguments` of each call of a tool, whose user's functions are `fns`."""

    def __init__(self, fns: Sequence[Any], target: Any) -> None:
        self._fns, self._target = fns, target
        self._last, self._version = Variables([], lifts=True), 0
        self._lent = _Lent([])

    def __call__(self, body: Callable[[Arguments], T], args: Any, kwargs: Any) -> T:
        callbacks.raise_pending()  # Below, it would be taken for a sign that tracing has failed.
        given, last = _Given(*trees.split((args, kwargs)), self._target), self._last
        # Of a model among the arguments, only the class is kept until the next call.
        statics = (type(x) if is_node(x) else x for x in given.skeleton.rest)
        roots = [*self._fns, self._target, *statics]
        variables = last if last.is_current(roots) else Variables(roots, last.lifts)
        try:
            return self._attempt(body, variables, given)
        except Exception as error:
            if isinstance(error, HookError | Warning) or not variables.arrays:
                raise
        # The functions may need the values of some arrays while tracing.
        return self._attempt(body, Variables(roots, lifts=False), given)

    def _attempt(self, body: Callable[[Arguments], T], variables: Variables, given: _Given) -> T:
        version = self._version if variables.is_like(self._last) else _new_version()
        held = list(filter(is_node, [self._target, *variables.objects]))
        roots = [*filter(is_node, given.skeleton.rest), *held]
        lent = self._lent if self._lent.serves(roots) else _Lent(roots)
        result = body(Arguments(variables, version, given, lent))
        # To keep it must keep no tracer, and no other model, alive.
        if traces.current() is None and {*map(id, roots)} <= {*map(id, held)}:
            self._lent = lent
        if variables.was_traced:  # That may itself have bound some, as a count of calls does.
            variables = Variables(variables.roots, variables.lifts)
        self._last, self._version = variables, version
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
