"""Differentiates Python that runs on real arrays.

`jax.vjp` would hand that Python tracers, which it can neither give to NumPy nor keep. So it gets
arrays, and a trace that only evaluates notes each operation on them, going by their identity. The
operations that led to a result can then be run again under `jax.vjp`.
"""

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from jhooks._core.gradients import refs
from jhooks._jax import compat, traces, trees
from jhooks._jax.errors import HookError
from jhooks._jax.programs import jaxprs
from jhooks._tools.eager.compat import alias

T = TypeVar("T")
_new_serial = itertools.count().__next__


@dataclasses.dataclass(frozen=True, eq=False)
class WatchedArray:
    """An array that is watched. `name` is for whoever has it watched."""

    name: Any
    value: Any
    has_gradient: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _TapedOperation:
    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Any]  # A `Node` for each that depends on a source, and otherwise its value.
    serial: int = dataclasses.field(default_factory=_new_serial)


@dataclasses.dataclass(frozen=True)
class _Output:
    operation: _TapedOperation
    index: int
    has_gradient: bool = dataclasses.field(compare=False, default=False)


Node = WatchedArray | _Output


class Tape:
    """Knows how each array that is still alive depends on the watched ones."""

    def __init__(self) -> None:
        self._nodes: dict[int, tuple[weakref.ref[Any], Node]] = {}

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def watch(self, x: jax.Array, name: object, has_gradient: bool) -> jax.Array:
        """Returns `x` as a new object, since other code may hold `x` itself as a constant."""
        return self._note(x, WatchedArray(name, x, has_gradient))

    def node_of(self, x: object) -> Node | None:
        entry = self._nodes.get(id(x))
        return entry[1] if entry else None

    def has_gradient(self, x: object) -> bool:
        node = self.node_of(x)
        return node is not None and node.has_gradient

    def _note(self, x: jax.Array, node: Node) -> jax.Array:
        # An operation may pass on a NumPy operand, as a tap does with its token.
        with traces.evaluating():
            noted = alias(jnp.asarray(x))
        nodes = self._nodes
        key = id(noted)
        nodes[key] = weakref.ref(noted, lambda _: nodes.pop(key, None)), node
        return noted

    def apply(self, run: Callable[..., Sequence[Any]], args: Sequence[Any]) -> list[Any]:
        """Evaluates `run(*args)`, and notes that if it depends on a source."""
        with traces.evaluating():
            outs = list(run(*args))
        if not any(map(self.node_of, args)):
            return outs
        has_gradient = any(map(self.has_gradient, args))
        if has_gradient and refs.any_in([*args, *outs]):
            raise HookError(
                "An eager hook puts a differentiated array into a ref, where `eager` cannot follow "
                "it. Use jax.lax.stop_gradient on it, or do without the ref."
            )
        operation = _TapedOperation(run, [self.node_of(x) or x for x in args])
        return [
            self._note(x, _Output(operation, i, has_gradient)) if trees.is_float(x) else x
            for i, x in enumerate(outs)
        ]

    def recording(self, fn: Callable[[], T]) -> T:
        outer = _thread.tape
        try:
            _thread.tape = self
            with core.set_current_trace(_recorder):
                return traces.with_real_gradients(fn)
        finally:
            _thread.tape = outer

    def clear(self) -> None:
        """From now on, the arrays that a hook has kept hold on to nothing else."""
        self._nodes.clear()


class Replay:
    """Computes some nodes again, from the `sources` that they depend on and that have gradients."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._outputs = outputs
        sources: dict[WatchedArray, None] = {}
        operations = set()
        nodes = list(outputs)
        for node in nodes:  # The list grows as it is read.
            if isinstance(node, WatchedArray):
                sources[node] = None
            elif node.operation not in operations:
                operations.add(node.operation)
                nodes += [x for x in node.operation.inputs if isinstance(x, Node)]
        self.all_sources = list(sources)
        self.sources = [source for source in sources if source.has_gradient]
        self._operations = sorted(operations, key=lambda operation: operation.serial)

    def __call__(self, *values: Any) -> list[Any]:
        known: dict[Node, Any] = {source: source.value for source in self.all_sources}
        known.update(zip(self.sources, values, strict=True))
        for operation in self._operations:
            outs = operation.run(
                *(known[x] if isinstance(x, Node) else x for x in operation.inputs)
            )
            known.update((_Output(operation, i), out) for i, out in enumerate(outs))
        return [known[node] for node in self._outputs]


class _TapeOfThread(threading.local):
    tape: Tape | None = None


_thread = _TapeOfThread()


def _current_tape() -> Tape:
    assert _thread.tape is not None
    return _thread.tape


def _bind(primitive: core.Primitive, params: dict[str, Any], *args: Any) -> Sequence[Any]:
    out = primitive.bind(*args, **params)
    return out if primitive.multiple_results else [out]


def _refuse_to_differentiate(run: Callable[..., Sequence[Any]], name: str, count: int) -> Any:
    """`run` on its first `count` arguments. The rest are hidden in it, beyond JAX's reach."""
    call = jax.custom_jvp(lambda *args: run(*args[:count]))

    @call.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise HookError(
            f"An eager hook calls a {name} function that closes over a differentiated array, so "
            "its edit has no gradient. Pass that array as an argument."
        )

    return call


class _TapingTrace(traces.EvalTrace):
    """Evaluates each operation as JAX does outside any transform, by way of the current tape."""

    def process_primitive(self, primitive: core.Primitive, args: Any, params: Any, /) -> Any:
        tape = _current_tape()
        if primitive.name == "stop_gradient":
            return alias(args[0]) if tape.node_of(args[0]) else args[0]
        run = functools.partial(_bind, primitive, params)
        hidden = [x for x in jaxprs.constants(params) if tape.has_gradient(x)]
        if hidden:
            run = _refuse_to_differentiate(run, primitive.name, len(args))
        outs = tape.apply(run, [*args, *hidden])
        return outs if primitive.multiple_results else outs[0]

    def _process_custom(self, primitive: Any, subfuns: Any, args: Any, params: Any) -> Any:
        """Its functions can be called only once, so they are traced, with the user's rule."""
        tape = _current_tape()
        if not any(map(tape.node_of, args)):
            return self.process_call(primitive, subfuns[0], args, params)
        with traces.evaluating():
            program = jax.make_jaxpr(functools.partial(primitive.bind, subfuns=subfuns, **params))
            jaxpr, consts = compat.without_consts(program(*args))
        return tape.apply(functools.partial(jax.core.eval_jaxpr, jaxpr, ()), [*consts, *args])

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._process_custom(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._process_custom(primitive, (fun, fwd, bwd), args, params)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_shard_map(self, *args: Any, **kwargs: Any) -> Any:
        raise HookError(
            "An eager hook cannot call shard_map directly under vmap, or while a gradient is "
            "taken. Put jax.jit around the shard_map."
        )


# JAX's caches go by the current trace, so one serves every tape.
_recorder = _TapingTrace()
