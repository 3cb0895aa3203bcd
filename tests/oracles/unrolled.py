"""The oracle for nested.py: the same program with every transform unrolled, and no jhooks.

It runs eagerly, so each hook is a plain Python call.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.oracles.nested import (
    MODULE_HOOKS,
    POINT_HOOKS,
    SCALES,
    body,
    edit,
    gather,
    gradient,
    hvp,
    recall,
    remember,
    spread,
    stack,
)


def number(x):
    return np.asarray(x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x)


class Memory:
    """One state. It is computed from the values of all calls so far, each time that it is read.

    Under vmap, each call is made for all examples before the next call. Here the examples run one
    after another, so the values of later examples are taken from an earlier run of the program.
    """

    def __init__(self):
        self.calls = {}  # For each call in order, the values of each example.

    def state(self, before=None):
        state = np.zeros(2, np.float32)
        for call, examples in self.calls.items():
            if call == before:
                break
            for example in sorted(examples):
                state = remember(state, examples[example])
        return state


class Unrolled:
    def __init__(self, program):
        self.program = program
        self.seen = collections.defaultdict(list)  # By host hook, and by kind and path captured.
        self._is_kept = True  # Capture keeps only the last iteration of a while_loop.
        self._memories = collections.defaultdict(dict)  # By hook and path, then by layer.
        self._layer = ()  # The index of each scan over layers, and of each ensemble.
        self._example = ()  # The index of each vmap.
        self._counts = collections.Counter()  # The calls of each path, as one example makes them.

    def __call__(self, params, x):
        """Runs the program until the values that its states take from an earlier run settle."""
        nodes = [node.kind for _, node in self.program.model.named()]
        has_examples = "vmap" in [*self.program.outer, *nodes]
        earlier = None
        for _ in range(100):
            result = self._run(params, x)
            states = jax.tree.leaves(self.states())
            if not (states and has_examples):
                return result
            if earlier and all(map(functools.partial(np.allclose, atol=1e-6), states, earlier)):
                return result
            earlier = states
        raise AssertionError("The states do not settle.")

    def states(self):
        found = collections.defaultdict(dict)
        for (i, path), layers in self._memories.items():
            shape = [2] * len(next(iter(layers)))
            rows = [layers[layer].state() for layer in sorted(layers)]
            found[i][path] = np.reshape(rows, (*shape, 2))
        return dict(found)

    def _run(self, params, x):
        self.seen.clear()
        self._counts.clear()
        f = functools.partial(self._module, self.program.model, "")
        for name in reversed(self.program.outer):
            f = functools.partial(self._transformed, name, f)
        return f(params, x)

    def _transformed(self, name, f, params, x):
        if name in ("grad", "hvp"):
            return (gradient if name == "grad" else hvp)(f, params, x)
        if name in ("vmap", "shard_map"):
            counts, outer, ys = self._counts, self._example, []
            for i, row in enumerate(spread(x)):
                self._counts, self._example = counts.copy(), (*outer, i)
                ys.append(f(params, row))
            self._example = outer
            return gather(ys)
        if name in ("layers", "ensemble"):
            outer, ys = self._layer, []
            for i in range(2):
                self._layer = (*outer, i)
                own = jax.tree.map(lambda w, i=i: w[i], stack(params))
                ys.append(f(own, ys[-1] if ys and name == "layers" else x))
            self._layer = outer
            return ys[-1] if name == "layers" else gather(ys)
        if name == "scan":
            return f(params, SCALES[1] * f(params, SCALES[0] * x))
        if name == "while":
            was_kept, self._is_kept = self._is_kept, False
            x = f(params, x)
            self._is_kept = was_kept
        return f(params, x)

    def _at(self, kind, path):
        numbered = [(i, hook) for i, hook in enumerate(self.program.hooks) if hook.kind == kind]
        if kind in POINT_HOOKS:
            return numbered
        if kind in MODULE_HOOKS:
            numbered.sort(key=lambda pair: pair[1].path is not None)  # Global hooks come first.
        return [
            (i, h) for i, h in numbered if h.path == path or (h.path is None and ":" not in path)
        ]

    def _hooks_of_call(self, path):
        """`_hooks` for the call of `path` that begins now, in its forward and backward passes."""
        self._counts[path] += 1
        call, layer, example = self._counts[path], self._layer, self._example
        passes = collections.Counter()  # A second gradient comes to the same call again.

        def swap_state(i, values):
            passes[i] += 1
            memory = self._memories[i, path].setdefault(layer, Memory())
            memory.calls.setdefault((call, passes[i]), {})[example] = jax.tree.map(number, values)
            return memory.state(before=(call, passes[i]))

        return functools.partial(self._hooks, path=path, swap_state=swap_state)

    def _hooks(self, kind, value, arguments, path, swap_state=None):
        """Passes `value` through the hooks, each of which is called with `arguments(value)`."""
        for i, hook in self._at(kind, path):
            if hook.host:
                self.seen[i, path].append(list(map(number, jax.tree.leaves(arguments(value)))))
                continue
            result = edit(kind, *arguments(value))
            if hook.has_state:
                result = recall(result, swap_state(i, arguments(value)))
            (value,) = jax.tree.leaves(result)
        return value

    def _capture(self, kind, path, value):
        if self._is_kept and kind in self.program.captured:
            self.seen[kind, path].append([number(value)])
        return value

    def _tap(self, x, rule):
        """The identity, with `rule` applied to the gradient in every backward pass."""
        tap = jax.custom_vjp(lambda x: x)
        again = (lambda x: x) if "hvp" in self.program.outer else tap
        tap.defvjp(lambda x: (again(x), None), lambda _, g: (rule(g),))
        return tap(x)

    def _point(self, x):
        hooks = self._hooks_of_call("point")

        def rule(g):
            return self._capture("grad_output", "point", hooks("tensor", g, one))

        x = hooks("value", x, one)
        return self._capture("output", "point", self._tap(x, rule))

    def _module(self, node, path, params, x):
        def call(name, params, x):
            child = node.children["ab".index(name)]
            return self._module(child, f"{path}.{name}".strip("."), params[name], x)

        def lifted(x):
            return self._transformed(node.kind, functools.partial(call, "a"), params, x)

        def method(x):
            w = self._hooks("parametrization", params["w"], one, path)
            sine = functools.partial(self._call, f"{path}:sin", jnp.sin)
            return body(
                node, w, x, lambda name, x: call(name, params, x), lifted, self._point, sine
            )

        return self._call(path, method, x)

    def _call(self, path, forward, x):
        hooks = self._hooks_of_call(path)
        grad_outputs = []

        def at_output(g):
            grad_outputs.append(hooks("full_backward_pre", g, lambda g: [(g,)]))
            return self._capture("grad_output", path, grad_outputs[-1])

        def at_input(g):
            grad_output = (grad_outputs.pop(),)
            g = hooks("full_backward", g, lambda g: [(g,), grad_output])
            return self._capture("grad_input", path, g)

        for _ in self._at("wrapper", path):
            forward = functools.partial(lambda inner, x: edit("wrapper", inner, (x,), {}), forward)

        x = self._capture("input", path, hooks("forward_pre", x, lambda x: [(x,)]))
        x = self._tap(x, at_input)
        y = hooks("forward", forward(x), lambda y: [(x,), y])
        return self._capture("output", path, self._tap(y, at_output))


def one(value):
    return [value]
