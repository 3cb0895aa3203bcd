"""How the cost in Python grows with the model. Ten times the modules should cost ten times more."""

import functools
import sys

import jax
import jax.numpy as jnp
from flax import linen as nn, nnx
from timing import Race

import jhooks

X = jnp.ones(2)


def wide(library, count):
    if library == "linen":
        model = nn.Sequential([nn.Dense(2) for _ in range(count)])
        return model, jax.eval_shape(model.init, jax.random.key(0), X), model.apply
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(count)))
    return model, model, lambda model, x: model(x)


def deep(library, depth):
    if library == "linen":
        model = functools.reduce(lambda m, _: nn.Sequential([m]), range(depth), jnp.sin)
        return model, {}, model.apply
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for _ in range(depth):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), model)
    return model, model, lambda model, x: model(x)


def trace_capture(model, params, apply):
    return lambda: jax.jit(jhooks.capture(apply, model)).trace(params, X) and None


def register_each(model, params, apply):
    paths = [path for path, _ in jhooks.named_modules(model, X) if path.startswith("layers")][1:]

    def register():
        for path in paths:
            jhooks.register_forward_hook(model, lambda m, args, out: out, at=path)
        jhooks.remove_all_hooks()

    return register


def with_activations(library, count):
    """Like `wide`, with layers that each call `relu` and have a child."""
    if library == "linen":
        model = nn.Sequential([nn.Sequential([nn.Dense(2), nn.relu]) for _ in range(count)])
        return model, jax.eval_shape(model.init, jax.random.key(0), X), model.apply
    layers = [nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.relu) for _ in range(count)]
    model = nnx.Sequential(*layers)
    return model, model, lambda model, x: model(x)


def forward_hook(model, path):
    jhooks.register_forward_hook(model, lambda m, args, out: -out, at=path)


def function_hook(model, path):
    jhooks.register_forward_hook(model, lambda m, args, out: -out, at=f"{path}:relu")


def parametrization(model, path):
    child = "layers_0" if isinstance(model, nn.Module) else "layers.0"
    jhooks.register_parametrization(model, lambda w: -w, at=f"{path}.{child}.kernel")


def register_and_trace(register, model, params, apply):
    separator = "_" if isinstance(model, nn.Module) else "."

    def work():
        for i in range(len(model.layers)):
            register(model, f"layers{separator}{i}")
        jax.jit(lambda params, x: apply(params, x)).trace(params, X)
        jhooks.remove_all_hooks()

    return work


def trace_host_hook(model, params, apply):
    def trace():
        with jhooks.register_forward_hook(model, lambda *_: None, at="**", host=True):
            jax.jit(lambda params, x: apply(params, x)).trace(params, X)
        jhooks.remove_all_hooks()

    return trace


def lower_hook_with_state(model, params, apply):
    """The states are passed in as the program is lowered, so that is counted too."""

    def largest(module, args, out, old):
        return None, jnp.maximum(old, out.max())

    def lower():
        with jhooks.register_forward_hook(model, largest, at="**", state=0.0):
            jax.jit(lambda params, x: apply(params, x)).lower(params, X)
        jhooks.remove_all_hooks()

    return lower


@functools.cache
def measure(library):
    sys.setrecursionlimit(20_000)

    def growth(work, build, size):
        small, large = (work(*build(library, n)) for n in (size, 10 * size))
        return Race(5, small=small, large=large).ratio("large", "small")

    on_each_layer = {
        f"A {name} on each layer, registered and traced, 1,000 layers / 100": growth(
            functools.partial(register_and_trace, register), with_activations, 100
        )
        for name, register in [
            ("forward hook", forward_hook),
            ("function hook", function_hook),
            ("parametrization", parametrization),
        ]
    }
    return {
        **on_each_layer,
        "Tracing a capture, 1,000 modules / 100": growth(trace_capture, wide, 100),
        "Tracing and lowering with state on `**`, 1,000 modules / 100": growth(
            lower_hook_with_state, wide, 100
        ),
        "Registering a hook for each path, 1,000 modules / 100": growth(register_each, wide, 100),
        "Tracing with a host hook on `**`, depth 200 / 20": growth(trace_host_hook, deep, 20),
    }


def run(model, rounds):
    return measure(model.library)  # It builds its own models, whatever the depth.
