"""The values that the files in released/ hold."""

import jax
import jax.numpy as jnp

import jhooks
from tests.models import LinenMlp, NnxMlp, X
from tests.nets import Net, Spec, chain, scale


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
