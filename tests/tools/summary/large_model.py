"""Summarises an unrolled model of Llama 3 70B's shape, and prints what that took.

Run it as `python tests/tools/summary/large_model.py linen`, or `nnx`.
"""

import resource
import sys
import time

import jax
import jax.numpy as jnp
from flax import linen as nn, nnx

import jhooks

VOCABULARY, WIDTH, HIDDEN, HEAD, DEPTH = 128256, 8192, 28672, 128, 80
SHAPES = {
    "q": (WIDTH, WIDTH),
    "k": (WIDTH, 8 * HEAD),
    "v": (WIDTH, 8 * HEAD),
    "o": (WIDTH, WIDTH),
    "gate": (WIDTH, HIDDEN),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
}


def run_block(m, x):
    h = m.norm_1(x)
    q, k, v = (fc(h).reshape(len(x), -1, HEAD) for fc in (m.q, m.k, m.v))
    x = x + m.o(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    h = m.norm_2(x)
    return x + m.down(jax.nn.silu(m.gate(h)) * m.up(h))


def run_model(m, tokens):
    x = m.embed(tokens)
    for block in m.blocks:
        x = block(x)
    return m.head(m.norm(x))


class LinenBlock(nn.Module):
    def setup(self):
        self.norm_1, self.norm_2 = nn.RMSNorm(), nn.RMSNorm()
        for name, (_, size) in SHAPES.items():
            setattr(self, name, nn.Dense(size, use_bias=False))

    def __call__(self, x):
        return run_block(self, x)


class LinenModel(nn.Module):
    def setup(self):
        self.embed = nn.Embed(VOCABULARY, WIDTH)
        self.blocks = [LinenBlock() for _ in range(DEPTH)]
        self.norm = nn.RMSNorm()
        self.head = nn.Dense(VOCABULARY, use_bias=False)

    def __call__(self, tokens):
        return run_model(self, tokens)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm_1, self.norm_2 = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
        for name, shape in SHAPES.items():
            setattr(self, name, nnx.Linear(*shape, use_bias=False, rngs=rngs))

    def __call__(self, x):
        return run_block(self, x)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List(NnxBlock(rngs) for _ in range(DEPTH))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        return run_model(self, tokens)


def summarise(library):
    tokens = jax.ShapeDtypeStruct((4096,), jnp.int32)
    if library == "linen":
        model = LinenModel()
        shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
        return jhooks.summary(model.apply, model)(shapes, tokens)
    model = nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0)))
    return jhooks.summary(model, model)(tokens)


if __name__ == "__main__":
    rows = summarise(sys.argv[1])
    print(str(rows).splitlines()[-1])
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(rows)} rows, {time.process_time():.0f} s of CPU time, {megabytes:.0f} MB")
