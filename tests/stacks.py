"""One stack of three scanned layers, written in each of the ways that users write it."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

from tests.nets import Linen, Net, Nnx, Spec, scale

LAYER = scale()
WEIGHTS = jnp.array([2.0, 3.0, 5.0])


def by_linens_scan(remat):
    def step(module, x, _):
        return module.layer(x), None

    lift = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    run = nn.scan(nn.remat(step) if remat else step, **lift)
    model = Linen(Spec(lambda m, x: run(m, x, None)[0], layer=LAYER))
    return Linen(LAYER), lambda x: model.apply({"params": {"layer": {"w": WEIGHTS}}}, x)


def by_nnxs_scan(remat):
    def call(module, x):
        return module(x)

    model = Nnx(scale(WEIGHTS))
    run = nnx.scan(nnx.remat(call) if remat else call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    return model, lambda x: run(nnx.clone(model), x)


def by_jaxs_scan(library, remat):
    net = Net(library, scale())
    f = jax.checkpoint(net.forward) if remat else net.forward
    return net.model, lambda x: jax.lax.scan(lambda x, w: (f({"w": w}, x), None), x, WEIGHTS)[0]


STACKS = {
    "nn.scan": by_linens_scan,
    "nnx.scan": by_nnxs_scan,
    "lax.scan linen": functools.partial(by_jaxs_scan, "linen"),
    "lax.scan nnx": functools.partial(by_jaxs_scan, "nnx"),
}
# `stack(remat)` gives a target, and a function through three layers that multiply by `WEIGHTS`.
EACH_STACK = pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS.keys())
