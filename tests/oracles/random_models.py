"""Random models that reuse modules, methods and functions, and the same models in plain NumPy."""

import dataclasses
import functools
import random

import jax
import numpy as np
from flax import linen as nn, nnx

import jhooks

METHODS = ("__call__", "encode", "decode")
FUNCTIONS = {"tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
ITERATIONS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A module. Each method is a tuple of steps, and ends by scaling with `gain`."""

    library: str
    gain: float
    children: dict
    methods: dict


def draw(seed, library, with_bridges):
    rng = random.Random(seed)

    def step(children, helpers, may_nest):
        kind = rng.choice(["child"] * 4 + ["function"] * 2 + ["helper", "point", "transform"])
        if kind == "child" and children:
            return "child", rng.choice(list(children)), rng.choice(("__call__", *METHODS))
        if kind == "helper" and helpers:
            return "helper", rng.choice(helpers)
        if kind == "point":
            return "point", rng.choice("pq")
        if kind == "transform" and may_nest:
            inner = step(children, helpers, may_nest=False)
            return rng.choice(["scan", "jit", "remat"]), (inner,)
        return "function", rng.choice(list(FUNCTIONS))

    def node(library, depth):
        children = {}
        for name in "ab"[: rng.randint(1, 2)] if depth else "":
            is_bridged = with_bridges and rng.random() < 0.6
            other = "nnx" if library == "linen" else "linen"
            children[name] = node(other if is_bridged else library, depth - 1)
        methods = {}
        for i, method in enumerate(METHODS):
            count = rng.randint(2, 3) if depth == 2 and i == 0 else rng.randint(1, 2)
            steps = [step(children, METHODS[i + 1 :], may_nest=True) for _ in range(count)]
            # The same transform twice, of which JAX would reuse the trace.
            methods[method] = tuple(steps + steps[-1:] * (rng.random() < 0.2))
        return Node(library, rng.uniform(0.7, 0.9), children, methods)

    return node(library, depth=2)


def run_steps(module, steps, x):
    for kind, *details in steps:
        if kind == "child":
            child = getattr(module, details[0])
            x = child(x) if details[1] == "__call__" else getattr(child, details[1])(x)
        elif kind == "helper":
            x = getattr(module, details[0])(x)
        elif kind == "function":
            x = x + getattr(jax.nn, details[0])(x)
        elif kind == "point":
            x = jhooks.point(x, details[0])
        else:
            x = TRANSFORMS[module.node.library](kind, details[0])(module, x)
    return x


@functools.cache
def linen_transform(kind, steps):
    if kind != "scan":
        return getattr(nn, kind)(lambda module, x: run_steps(module, steps, x))
    scan = nn.scan(lambda module, x, _: (run_steps(module, steps, x), None), length=ITERATIONS)
    return lambda module, x: scan(module, x, None)[0]


@functools.cache
def nnx_transform(kind, steps):
    if kind != "scan":
        return getattr(nnx, kind)(lambda module, x: run_steps(module, steps, x))
    return lambda module, x: jax.lax.fori_loop(
        0, ITERATIONS, lambda _, x: run_steps(module, steps, x), x
    )


TRANSFORMS = {"linen": linen_transform, "nnx": nnx_transform}


def run_method(module, method, x):
    return module.node.gain * run_steps(module, module.node.methods[method], x)


class Linen(nn.Module):
    node: Node

    def setup(self):
        for name, child in self.node.children.items():
            if child.library == "linen":
                setattr(self, name, Linen(child))
            else:
                setattr(self, name, nnx.bridge.to_linen(Nnx, child, skip_rng=True))

    def __call__(self, x):
        return run_method(self, "__call__", x)

    def encode(self, x):
        return run_method(self, "encode", x)

    def decode(self, x):
        return run_method(self, "decode", x)


class Nnx(nnx.Module):
    def __init__(self, node):
        self.node = node
        for name, child in node.children.items():
            is_own = child.library == "nnx"
            setattr(self, name, Nnx(child) if is_own else nnx.bridge.ToNNX(Linen(child)))

    def __call__(self, x):
        return run_method(self, "__call__", x)

    def encode(self, x):
        return run_method(self, "encode", x)

    def decode(self, x):
        return run_method(self, "decode", x)


def build(node):
    """The model, and a function that runs it."""
    if node.library == "linen":
        model = Linen(node)
        return model, lambda x: model.apply({}, x)
    model = Nnx(node)
    return model, lambda x: model(x)


class Plain:
    """Runs a model in NumPy, and adds 1 at the site `edited`.

    A site is known by the steps that lead to it. `values` has each site's outputs, one for each
    iteration of the loops around it, in the order in which the sites finish.
    """

    def __init__(self, node, x, edited=None):
        self.values = {}
        self.edited = edited
        self.output = self.visit((), self.method(node, "__call__", (), x))

    def visit(self, site, x):
        x = x + 1 if site == self.edited else x
        self.values.setdefault(site, []).append(x)
        return x

    def method(self, node, method, site, x):
        return node.gain * self.steps(node, node.methods[method], site, x)

    def steps(self, node, steps, outer_site, x):
        for i, (kind, *details) in enumerate(steps):
            site = (*outer_site, i)
            if kind == "child":
                child = node.children[details[0]]
                x = self.method(child, details[1], site, x)
                if child.library != node.library and details[1] != "__call__":
                    x = self.visit((*site, "method behind the bridge"), x)
                x = self.visit(site, x)
            elif kind == "helper":
                x = self.visit(site, self.method(node, details[0], site, x))
            elif kind == "function":
                x = x + self.visit(site, FUNCTIONS[details[0]](x))
            elif kind == "point":
                x = self.visit(site, x)
            else:
                for _ in range(ITERATIONS if kind == "scan" else 1):
                    x = self.steps(node, details[0], site, x)
        return x
