"""Some pairs of `pack` and `unpack`, and ways to see what they do."""

import jax
import jax.numpy as jnp

import jhooks
from tests.nets import Spec, dense


def to_int8(x):
    scale = jnp.abs(x).max() / 127
    return {"values": jnp.round(x / scale).astype(jnp.int8), "scale": scale}


IDENTITY = lambda x: x, lambda x: x
DOUBLING = lambda x: 2 * x, lambda x: x
BFLOAT16 = lambda x: x.astype(jnp.bfloat16), lambda x: x.astype(jnp.float32)
INT8 = to_int8, lambda packed: packed["values"] * packed["scale"]


class Spy:
    """A pair that loses nothing, and notes where it is traced."""

    def __init__(self):
        self.packed, self.unpacked, self.shapes = [], [], []

    def pack(self, x):
        self.packed.append(jhooks.current_path())
        self.shapes.append(x.shape)
        return x.ravel(), x.shape

    def unpack(self, packed):
        self.unpacked.append(jhooks.current_path())
        flat, shape = packed
        return flat.reshape(shape)


def layer(seed):
    return Spec(lambda m, x: jnp.tanh(m.fc(x)), fc=dense(seed))


def kept_bytes(fn, *args):
    pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *args)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))
