"""Random models with parameters, random ways of running them, and the same unrolled in NumPy."""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn, nnx

import jhooks
from tests.oracles.random_models import Node

METHODS = ("__call__", "encode")
FUNCTIONS = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "true_divide": lambda x: x / 2}
LAYERS = np.float32([1.0, 0.8])  # Each layer of a stack has its gain scaled by one of these.
OTHER = 1.25  # The second model has every gain scaled by this.
REPEATS = 2  # The length of a loop over data.
# Each gives a counter's first value, its next, and the layer that it stands for.
COUNTERS = {
    "i + 1": (0, lambda i: i + 1, lambda i: i),
    "1 + i": (0, lambda i: 1 + i, lambda i: i),
    "down": (1, lambda i: i - 1, lambda i: 1 - i),
    "float": (0.0, lambda i: i + 1.0, lambda i: i.astype(jnp.int32)),
}


class Program(NamedTuple):
    """A model, and a way of running it.

    Attributes:
        company: What else runs: the model again, a twin, a clone, or the model's child alone.
        has_batches: Whether all that lies in a scan over data.
    """

    node: Node
    company: str | None
    has_batches: bool
    is_numpy: bool
    is_jitted: bool


def draw(seed):
    rng = random.Random(seed)

    def step(children, helpers, may_nest):
        kind = rng.choice(["child"] * 4 + ["function", "helper", "point", "transform"])
        if kind == "child" and children:
            name = rng.choice(list(children))
            if name == "stack":
                return "layers", rng.choice(["flax", "flax", *COUNTERS])
            return "child", name, rng.choice(("__call__", *METHODS))
        if kind == "helper" and helpers:
            return "child", None, rng.choice(helpers)
        if kind == "point":
            return "point", "p"
        if kind == "transform" and may_nest:
            return rng.choice(["scan", "jit", "remat"]), (step(children, helpers, False),)
        return "function", rng.choice(list(FUNCTIONS))

    def node(library, depth, may_bridge):
        children = {}
        if depth:
            is_bridged = may_bridge and rng.random() < 0.3
            other = "nnx" if library == "linen" else "linen"
            inner_depth = depth - 1 if rng.random() < 0.5 else 0
            children["a"] = node(
                other if is_bridged else library, inner_depth, not is_bridged and may_bridge
            )
            if rng.random() < 0.5:
                children["stack"] = node(library, 0, may_bridge=False)
        methods = {}
        for i, method in enumerate(METHODS):
            count = rng.randint(2, 3) if depth == 2 and i == 0 else 1
            steps = [step(children, METHODS[i + 1 :], may_nest=True) for _ in range(count)]
            # The same step twice, of which JAX may reuse the trace.
            methods[method] = tuple(steps + steps[-1:] * (rng.random() < 0.15))
        return Node(library, rng.uniform(0.7, 0.9), children, methods)

    root = node(rng.choice(["linen", "nnx"]), depth=2, may_bridge=True)
    company = rng.choice([None, None, "again", "twin", "clone", "part"])
    return Program(root, company, rng.random() < 0.3, rng.random() < 0.5, rng.random() < 0.6)


def run_steps(module, steps, x):
    is_linen = module.node.library == "linen"
    for kind, *details in steps:
        if kind == "child":
            owner = getattr(module, details[0]) if details[0] else module
            x = owner(x) if details[1] == "__call__" else getattr(owner, details[1])(x)
        elif kind == "function":
            x = jax.nn.sigmoid(x) if details[0] == "sigmoid" else x / 2
        elif kind == "point":
            x = jhooks.point(x, details[0])
        elif kind == "layers":
            x = (linen_layers if is_linen else nnx_layers)(module, details[0], x)
        else:
            x = (linen_transform if is_linen else nnx_transform)(kind, details[0])(module, x)
    return x


def by_counter(style, apply, stack, x):
    first, advance, layer_of = COUNTERS[style]

    def body(carry, _):
        x, i = carry
        layer = jax.tree.map(lambda w: jnp.asarray(w)[layer_of(i)], stack)
        return (apply(layer, x), advance(i)), None

    return jax.lax.scan(body, (x, jnp.asarray(first)), length=len(LAYERS))[0][0]


def linen_layers(module, style, x):
    if style != "flax":
        apply = lambda layer, x: module.stack.apply({"params": layer}, x)  # noqa: E731
        return by_counter(style, apply, module.variables["params"]["stack"], x)
    lift = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": len(LAYERS)}
    return nn.scan(lambda layer, x, _: (layer(x), None), **lift)(module.stack, x, None)[0]


def nnx_layers(module, style, x):
    if style != "flax":
        graphdef, stack = nnx.split(module.stack)
        return by_counter(style, lambda layer, x: nnx.merge(graphdef, layer)(x), stack, x)
    scan = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    return scan(module.stack, x)


@functools.cache
def linen_transform(kind, steps):
    if kind != "scan":
        return getattr(nn, kind)(lambda module, x: run_steps(module, steps, x))
    lift = {"variable_broadcast": "params", "split_rngs": {"params": False}, "length": REPEATS}
    scan = nn.scan(lambda module, x, _: (run_steps(module, steps, x), None), **lift)
    return lambda module, x: scan(module, x, None)[0]


@functools.cache
def nnx_transform(kind, steps):
    if kind != "scan":
        return getattr(nnx, kind)(lambda module, x: run_steps(module, steps, x))

    @nnx.scan(in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=REPEATS)
    def scan(carry):
        module, x = carry
        return module, run_steps(module, steps, x)

    return lambda module, x: scan((module, x))[1]


class Linen(nn.Module):
    node: Node

    def setup(self):
        self.w = self.param("w", lambda _: jnp.float32(self.node.gain))
        for name, child in self.node.children.items():
            if child.library == "linen":
                setattr(self, name, Linen(child))
            else:
                setattr(self, name, nnx.bridge.to_linen(Nnx, child, skip_rng=True))

    def __call__(self, x):
        return self.w * run_steps(self, self.node.methods["__call__"], x)

    def encode(self, x):
        return self.w * run_steps(self, self.node.methods["encode"], x)


class Nnx(nnx.Module):
    def __init__(self, node, scale=1.0):
        self.node = node
        self.w = nnx.Param(jnp.asarray(np.float32(node.gain * scale)))
        for name, child in node.children.items():
            if child.library == "nnx":
                setattr(self, name, Nnx(child, LAYERS if name == "stack" else 1.0))
            else:
                setattr(self, name, bridge_to(child))

    def __call__(self, x):
        return self.w[...] * run_steps(self, self.node.methods["__call__"], x)

    def encode(self, x):
        return self.w[...] * run_steps(self, self.node.methods["encode"], x)


def parameters(node, scale=1.0):
    own = {"w": jnp.asarray(np.float32(node.gain * scale))}
    for name, child in node.children.items():
        own[name] = parameters(child, LAYERS if name == "stack" else 1.0)
    return own


def bridge_to(node):
    """As `lazy_init` leaves it, which would have to call every part."""
    bridge = nnx.bridge.ToNNX(Linen(node))
    for name, value in parameters(node).items():
        setattr(bridge, name, nnx.data(jax.tree.map(nnx.Param, value)))
    return bridge


def build(program):
    """The target, a function that runs the program, and its arguments."""
    node = program.node
    scaled = functools.partial(jax.tree.map, lambda w: np.float32(OTHER) * w)
    if node.library == "linen":
        model = Linen(node, name="student")
        other = Linen(node, name="teacher") if program.company == "twin" else model.copy(name="c")
        weights = {"params": parameters(node)}, {"params": scaled(parameters(node))}

        def callables(own, others):
            return model.bind(own), other.bind(others)
    else:
        model = Nnx(node)
        other = Nnx(node) if program.company == "twin" else nnx.clone(model)
        nnx.update(other, scaled(nnx.state(other)))
        weights = model, other

        def callables(own, others):
            # NNX's transforms write to their arguments, which must be of the current trace.
            is_traced = program.has_batches or program.is_jitted
            return (nnx.clone(own), nnx.clone(others)) if is_traced else (own, others)

    def once(own, others, x):
        first, second = callables(own, others)
        if program.company in ("twin", "clone"):
            return first(x) + second(x)
        if program.company == "part":
            return first(x) + first.a(x)
        return first(first(x)) if program.company == "again" else first(x)

    def fn(own, others, x):
        if not program.has_batches:
            return once(own, others, x)
        return jax.lax.map(lambda x: once(own, others, x), x).sum()

    x = inputs(program)
    x = x if program.is_numpy else jnp.asarray(x)
    return model, jax.jit(fn) if program.is_jitted else fn, (*weights, x)


def inputs(program):
    return np.array([0.5, -0.7] if program.has_batches else 0.5, np.float32)


class Visit(NamedTuple):
    """One execution of a site. `loops` has each loop's iteration, and whether it is over layers."""

    loops: tuple[tuple[int, bool], ...]
    value: float


class Unrolled:
    """Runs a program in NumPy. `edit(site, loops)` is added to each output of the target's.

    A site is known by the steps that lead to it, and by its module's path and its own name.

    Attributes:
        visits: Those of each site, in the order in which the sites finish.
    """

    def __init__(self, program, edit=lambda site, loops: 0):
        self.visits = {}
        self.edit = edit
        self.loops = ()
        self.is_target = True
        self.output = 0
        for i, x in enumerate(np.atleast_1d(inputs(program))):
            self.loops = ((i, False),) if program.has_batches else ()
            self.output += self.once(program, x)

    def once(self, program, x):
        node = program.node
        output = self.call(node, "", "__call__", ("first",), x)
        if program.company == "again":
            return self.call(node, "", "__call__", ("second",), output)
        if program.company == "part":
            return output + self.call(node.children["a"], "a", "__call__", ("part",), x)
        if program.company:
            self.is_target = False
            output += self.call(node, "", "__call__", ("second",), x)
            self.is_target = True
        return output

    def visit(self, steps, path, name, x):
        if not (self.is_target or name == "point"):  # A point belongs to no model.
            return x
        site = steps, path, name
        x = x + self.edit(site, self.loops)
        self.visits.setdefault(site, []).append(Visit(self.loops, x))
        return x

    def call(self, node, path, method, steps, x, scale=1.0, is_bridged=False):
        scale = scale if self.is_target else scale * OTHER
        x = node.gain * scale * self.steps(node, path, node.methods[method], steps, x, scale)
        if is_bridged and method != "__call__":  # The bridge's own call passes it on.
            return self.visit(steps, path, "__call__", self.visit(steps, path, method, x))
        return self.visit(steps, path, method, x)

    def steps(self, node, path, all_steps, outer_steps, x, scale):
        own_scale = scale if self.is_target else scale / OTHER
        for i, (kind, *details) in enumerate(all_steps):
            steps = (*outer_steps, i)
            if kind == "child" and details[0] is None:
                x = self.call(node, path, details[1], steps, x, own_scale)
            elif kind == "child":
                child = node.children["a"]
                is_bridged = child.library != node.library
                x = self.call(child, join(path, "a"), details[1], steps, x, 1.0, is_bridged)
            elif kind == "function":
                x = self.visit(steps, path, details[0], FUNCTIONS[details[0]](x))
            elif kind == "point":
                x = self.visit(steps, details[0], "point", x)
            elif kind == "layers":
                for layer in self.loop(len(LAYERS), is_over_layers=True):
                    stack = node.children["stack"]
                    x = self.call(stack, join(path, "stack"), "__call__", steps, x, LAYERS[layer])
            elif kind == "scan":
                for _ in self.loop(REPEATS, is_over_layers=False):
                    x = self.steps(node, path, details[0], steps, x, scale)
            else:
                x = self.steps(node, path, details[0], steps, x, scale)
        return x

    def loop(self, length, is_over_layers):
        outer = self.loops
        for i in range(length):
            self.loops = (*outer, (i, is_over_layers))
            yield i
        self.loops = outer


def join(path, name):
    return f"{path}.{name}" if path else name
