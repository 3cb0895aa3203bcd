"""The oracle for nested.py: the same program with every transform unrolled, and no jhooks.

It runs eagerly, so each hook is a plain Python call.
"""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from nested import MODULE_HOOKS, POINT_HOOKS, SCALES, body, edit, gather, gradient, hvp, spread


def number(x):
    return np.asarray(x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x)


class Unrolled:
    def __init__(self, program):
        self.program = program
        self.seen = collections.defaultdict(list)  # By host hook, and by kind and path captured.
        self._is_kept = True  # Capture keeps only the last iteration of a while_loop.

    def __call__(self, params, x):
        f = functools.partial(self._module, self.program.model, "")
        for name in reversed(self.program.outer):
            f = functools.partial(self._transformed, name, f)
        return f(params, x)

    def _transformed(self, name, f, params, x):
        if name in ("grad", "hvp"):
            return (gradient if name == "grad" else hvp)(f, params, x)
        if name in ("vmap", "shard_map"):
            return gather([f(params, row) for row in spread(x)])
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

    def _hooks(self, kind, path, value, arguments):
        """Passes `value` through the hooks, each of which is called with `arguments(value)`."""
        for i, hook in self._at(kind, path):
            if hook.host:
                self.seen[i, path].append(list(map(number, jax.tree.leaves(arguments(value)))))
            else:
                (value,) = jax.tree.leaves(edit(kind, *arguments(value)))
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
        def rule(g):
            return self._capture("grad_output", "point", self._hooks("tensor", "point", g, one))

        x = self._hooks("value", "point", x, one)
        return self._capture("output", "point", self._tap(x, rule))

    def _module(self, node, path, params, x):
        def call(name, params, x):
            child = node.children["ab".index(name)]
            return self._module(child, f"{path}.{name}".strip("."), params[name], x)

        def lifted(x):
            return self._transformed(node.kind, functools.partial(call, "a"), params, x)

        def method(x):
            w = self._hooks("parametrization", path, params["w"], one)
            sine = functools.partial(self._call, f"{path}:sin", jnp.sin)
            return body(
                node, w, x, lambda name, x: call(name, params, x), lifted, self._point, sine
            )

        return self._call(path, method, x)

    def _call(self, path, forward, x):
        grad_outputs = []

        def at_output(g):
            grad_outputs.append(self._hooks("full_backward_pre", path, g, lambda g: [(g,)]))
            return self._capture("grad_output", path, grad_outputs[-1])

        def at_input(g):
            grad_output = (grad_outputs.pop(),)
            g = self._hooks("full_backward", path, g, lambda g: [(g,), grad_output])
            return self._capture("grad_input", path, g)

        for _ in self._at("wrapper", path):
            forward = functools.partial(lambda inner, x: edit("wrapper", inner, (x,), {}), forward)

        x = self._capture("input", path, self._hooks("forward_pre", path, x, lambda x: [(x,)]))
        x = self._tap(x, at_input)
        y = self._hooks("forward", path, forward(x), lambda y: [(x,), y])
        return self._capture("output", path, self._tap(y, at_output))


def one(value):
    return [value]
