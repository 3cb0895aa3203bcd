"""Random nestings of transforms, and what each means as plain loops.

A program is a model, with Flax's lifted transforms between its modules, inside a stack of JAX's
own transforms. Every function here maps a vector of two numbers to another.
"""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn, nnx

import jhooks
from tests.nets import Spec

X = np.float32([0.5, -0.8])
SCALES = np.float32([1.0, -0.6])  # One for each iteration, example or device.
LIFTED = ["jit", "remat", "scan", "vmap", "cond", "while", "custom_vjp"]
OUTER = [*LIFTED, "shard_map", "grad", "grad", "grad", "hvp"]
# A state has an axis for each of the last two, and is refused in `shard_map`.
OUTER_WITH_STATE = [name for name in OUTER if name != "shard_map"] + ["layers", "ensemble"]
MODULE_HOOKS = ["forward_pre", "forward", "full_backward_pre", "full_backward"]
EDITS = ["wrapper", "remat", "parametrization"]
POINT_HOOKS = ["tensor", "value"]


def bend(x):
    return x / (1 + x * x) + x / 4


def spread(x):
    return SCALES[:, None] * x


def stack(params):
    """Parameters for two layers, or for two members of an ensemble."""
    return jax.tree.map(lambda w: w * SCALES, params)


def gather(ys):
    return ys[0] + ys[1] / 2


@dataclasses.dataclass(frozen=True)
class Node:
    kind: str  # "leaf", "pair" or one of LIFTED.
    w: float
    children: tuple = ()

    def named(self, path=""):
        yield path, self
        for name, child in zip("ab", self.children, strict=False):
            yield from child.named(f"{path}.{name}".strip("."))


@dataclasses.dataclass(frozen=True)
class Hook:
    kind: str  # One of MODULE_HOOKS, EDITS or POINT_HOOKS, which are on the point in every leaf.
    path: str | None  # None for a global hook, or for one on every module. With ":sin", a call.
    by_class: bool
    host: bool
    has_state: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    model: Node
    outer: tuple  # Outermost first.
    hooks: tuple
    captured: tuple

    @classmethod
    def random(cls, seed, with_state=False):
        rng = random.Random(seed)
        outer = []
        for _ in range(rng.randint(1, 4)):
            order = outer.count("grad") + 2 * outer.count("hvp")
            refused = {
                "grad": order > 1,
                "hvp": order > 0,
                "while": order > 0,  # JAX cannot differentiate it in reverse.
                "shard_map": "shard_map" in outer,
            }
            names = OUTER_WITH_STATE if with_state else OUTER
            outer.append(rng.choice([name for name in names if not refused.get(name)]))
        is_differentiated = "grad" in outer or "hvp" in outer
        kinds = ["pair", *(k for k in LIFTED if not (k == "while" and is_differentiated))]

        if {"layers", "ensemble"} <= set(outer):  # A state in a custom_vjp there is refused.
            outer = [name for name in outer if name != "custom_vjp"]
            kinds.remove("custom_vjp")

        def node(depth):
            kind = rng.choice(kinds) if depth else "leaf"
            count = {"leaf": 0, "pair": 2}.get(kind, 1)
            children = tuple(node(rng.randint(max(depth - 2, 0), depth - 1)) for _ in range(count))
            return Node(kind, rng.choice([-1.2, 0.7, 1.1]), children)

        model = node(rng.randint(0, 3))
        paths = [None, *(path for path, _ in model.named())]
        calls = [f"{path}:sin" for path, node in model.named() if node.kind == "leaf"]

        def hook(kind):
            is_on_call = kind != "parametrization" and rng.random() < 0.3
            path, by_class = rng.choice(calls if is_on_call else paths), rng.random() < 0.3
            return Hook(kind, path, by_class, kind not in EDITS and rng.random() < 0.4)

        all_kinds = 2 * MODULE_HOOKS + EDITS + POINT_HOOKS
        hooks = tuple(map(hook, rng.choices(all_kinds, k=rng.randint(1, 6))))
        if with_state:
            forward = rng.choice(["forward_pre", "forward", "forward", "value"])
            backward = rng.choice(["full_backward_pre", "full_backward", "full_backward", "tensor"])
            remembering = [
                dataclasses.replace(hook(kind), host=False, has_state=True)
                for kind in (forward, backward)
            ]
            mixed = [*hooks[:3], *remembering]
            hooks = tuple(rng.sample(mixed, len(mixed)))
        values = ["input", "output"] + ["grad_input", "grad_output"] * is_differentiated
        return cls(model, tuple(outer), hooks, tuple(rng.sample(values, rng.randint(0, 2))))

    def with_saved_tensor_hooks(self, seed):
        """With one or two pairs that lose nothing, and so must change no value."""
        rng = random.Random(seed)
        paths = [None, "", *(path for path, _ in self.model.named())]
        chosen = rng.choices(paths, k=rng.randint(1, 2))
        pairs = [Hook("saved", path, rng.random() < 0.3, host=False) for path in chosen]
        return dataclasses.replace(self, hooks=(*self.hooks, *pairs))


def body(node, w, x, call, lifted, point, sine=jnp.sin):
    """A module's own code. `call(name, x)` calls a child, and `lifted(x)` transforms the first."""
    if node.kind == "leaf":
        return bend(point(sine(w * x)))
    if node.kind == "pair":
        return bend(call("b", call("a", w * x)) + x)
    return bend(lifted(w * x))


def edit(kind, *values):
    """What a traced hook does. It is not linear, so a gradient summed early or late shows."""
    match kind, values:
        case "forward_pre", [args]:
            return (bend(args[0]) + 0.1,)
        case "forward", [args, output]:
            return bend(output) + args[0] / 4
        case "wrapper", [forward, args, _]:
            return bend(forward(args[0] / 2 + 0.1)) + args[0] / 4
        case "full_backward_pre", [grad_output]:
            return (bend(grad_output[0]) + 0.1,)
        case "full_backward", [grad_input, grad_output]:
            return (bend(grad_input[0]) + grad_output[0] / 4,)
    return bend(values[0]) - 0.1


def recall(result, state):
    """What a hook with state returns in place of `result`."""
    return jax.tree.map(lambda x: x + state / 8, result)


def remember(state, values):
    """The new state of such a hook. It depends on the order of the calls."""
    return 0.7 * state + bend(jax.tree.leaves(values)[-1])


def gradient(f, params, x):
    """The gradient for `x`, with that for the parameters mixed in."""
    dp, dx = jax.grad(lambda p, x: jnp.sin(f(p, x)).sum(), (0, 1))(params, x)
    return bend(dx + sum(jax.tree.leaves(dp)) / 4)


def hvp(f, params, x):
    return sum(jax.jvp(functools.partial(gradient, f, params), (x,), (jnp.cos(x),)))


def transformed(name, f, params, x):
    """`f(params, x)` under one of JAX's transforms."""
    g = functools.partial(f, params)
    match name:
        case "jit":
            return jax.jit(f)(params, x)
        case "remat":
            return jax.checkpoint(f)(params, x)
        case "scan":
            return jax.lax.scan(lambda x, k: (g(k * x), None), x, SCALES)[0]
        case "vmap":
            return gather(jax.vmap(g)(spread(x)))
        case "layers":
            return jax.lax.scan(lambda x, layer: (f(layer, x), None), x, stack(params))[0]
        case "ensemble":
            return gather(jax.vmap(f, (0, None))(stack(params), x))
        case "cond":
            return jax.lax.cond(True, f, lambda params, x: x, params, x)
        case "while":
            return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, g(c[1])), (0, x))[1]
        case "custom_vjp":
            custom = jax.custom_vjp(f)
            custom.defvjp(lambda *args: jax.vjp(f, *args), lambda pullback, g: pullback(g))
            return custom(params, x)
        case "shard_map":
            devices = jax.devices("cpu")[:2]
            mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=devices)

            def shard(params, xs):
                return f(jax.lax.pcast(params, "d", to="varying"), xs[0])[None]

            specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
            return gather(jax.shard_map(shard, mesh=mesh, **specs)(params, spread(x)))
    return {"grad": gradient, "hvp": hvp}[name](f, params, x)


def in_linen(name, module, x):
    def f(m, x):
        return m.a(x)

    match name:
        case "jit":
            return nn.jit(f)(module, x)
        case "remat":
            return nn.remat(f)(module, x)
        case "scan":
            step = nn.scan(lambda m, x, k: (f(m, k * x), None), variable_broadcast="params")
            return step(module, x, SCALES)[0]
        case "vmap":
            return gather(nn.vmap(f, variable_axes={"params": None})(module, spread(x)))
        case "cond":
            return nn.cond(True, f, lambda m, x: x, module, x)
        case "while":
            step = lambda m, c: (c[0] + 1, f(m, c[1]))  # noqa: E731
            return nn.while_loop(lambda m, c: c[0] < 2, step, module, (0, x))[1]
    return nn.custom_vjp(f, lambda m, x: nn.vjp(f, m, x), lambda back, g: back(g))(module, x)


def in_nnx(name, module, x):
    def f(m, x):
        return m(x)

    child = module.a
    match name:
        case "jit":
            return nnx.jit(f)(child, x)
        case "remat":
            return nnx.remat(f)(child, x)
        case "scan":
            axes = {"in_axes": (None, nnx.Carry, 0), "out_axes": nnx.Carry}
            return nnx.scan(lambda m, x, k: m(k * x), **axes)(child, x, SCALES)
        case "vmap":
            return gather(nnx.vmap(f, in_axes=(None, 0))(child, spread(x)))
        case "cond":
            return nnx.cond(True, f, lambda m, x: x, child, x)
        case "while":
            step = lambda c: (c[0], c[1] + 1, f(c[0], c[2]))  # noqa: E731
            return nnx.while_loop(lambda c: c[1] < 2, step, (child, 0, x))[2]
    return transformed(name, f, child, x)


def spec(node, library):
    lift = in_linen if library == "linen" else in_nnx

    def run(m, x):
        call, lifted = lambda name, x: getattr(m, name)(x), lambda x: lift(node.kind, m, x)
        return body(node, m.p("w"), x, call, lifted, lambda x: jhooks.point(x, "point"))

    children = {name: spec(c, library) for name, c in zip("ab", node.children, strict=False)}
    return Spec(run, w=node.w, **children)
