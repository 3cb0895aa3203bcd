"""The values that the files in released/ hold."""

import functools

import jax
import jax.numpy as jnp

import jhooks
from tests.models import LinenMlp, NnxMlp, X
from tests.nets import Linen, Net, Spec, chain, scale
from tests.small_hooks import add_up


def captures():
    """Each thing that `capture` and `sweep` return."""
    net = Net("nnx", chain(z=scale(2.0), a=Spec(lambda m, x: 5 * x)))
    odd = Net("linen", Spec(lambda m, d, *, mode: (2 * d["x"], {"n": d["n"]})))
    x, kinds = jnp.arange(1.0, 3.0), ["input", "kwargs", "output", "grad_input", "grad_output"]

    def loss(x):
        x = jax.lax.cond(x[0] > 0, net, jnp.negative, x)
        return odd({"x": x, "n": jnp.int32(7)}, mode="fast")[0].sum()

    whole = jhooks.capture(jax.grad(loss), values=kinds)(x)[1]
    return {
        "whole": whole,
        "reduced": jhooks.capture(net, reduce=jhooks.stats)(x)[1],
        "one kind": whole["output"],
        "sweep": jhooks.sweep(net, net.model, jnp.add, at="*", over=[1.0, 2.0])(x),
    }


def linen(seed):
    return LinenMlp(), {"variables": LinenMlp().init(jax.random.key(seed), X, train=False)}


MODELS = {"linen": linen, "nnx": lambda seed: (NnxMlp(seed=seed), {})}


LAYER = Spec(lambda m, x: jax.nn.relu(jax.nn.relu(m.p("w") * x)), w=2.0)
BODY = chain(fc=LAYER, out=scale(3.0))


def stateful(library, spec, target, at):
    """A handle whose state adds up the outputs, and a step."""
    net = Net(library, spec)
    handle = jhooks.register_forward_hook(target(net.model), add_up, at=at, state=0.0)
    return handle, functools.partial(jax.jit(lambda x: net(x)), 1.0)


# The model, the target in it, and `at`.
STATEFUL = {
    name: functools.partial(stateful, *case)
    for name, case in {
        "model": ("nnx", BODY, lambda model: model, ["**", "fc:relu"]),
        "class": ("linen", chain(body=BODY), type, "fc"),
        "nnx part": ("nnx", chain(body=BODY), lambda model: model.body, ["**", "fc:relu#1"]),
        "part of its own name": ("nnx", chain(fc=BODY), lambda model: model.fc, "**"),
        "linen part": ("linen", chain(body=BODY), lambda _: Linen(BODY), ["", "fc#0"]),
        "equal parts": ("linen", chain(a=BODY, b=BODY), lambda _: Linen(BODY), ["", "fc"]),
    }.items()
}
