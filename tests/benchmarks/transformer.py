"""One transformer in Linen, NNX and PyTorch.

`tap(model, i, x)` is called on each block's output. It stands for editing the model by hand.
"""

import jax
import jax.numpy as jnp
import torch
from flax import linen as nn, nnx

WIDTH, HEADS, VOCABULARY = 128, 4, 256


def untapped(model, i, x):
    return x


def block(m, x):
    q, k, v = jnp.unstack(m.qkv(m.ln1(x)).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
    x = x + m.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    return x + m.down(jax.nn.gelu(m.up(m.ln2(x))))


def transformer(m, tokens, tap):
    x = m.embed(tokens)
    for i in range(m.depth):
        x = tap(m, i, getattr(m, f"block{i}")(x))
    return m.head(x)


class LinenBlock(nn.Module):
    def setup(self):
        self.ln1, self.ln2 = nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.out = nn.Dense(3 * WIDTH), nn.Dense(WIDTH)
        self.up, self.down = nn.Dense(4 * WIDTH), nn.Dense(WIDTH)

    def __call__(self, x):
        return block(self, x)


class Linen(nn.Module):
    depth: int
    remat: bool = False

    def setup(self):
        self.embed, self.head = nn.Embed(VOCABULARY, WIDTH), nn.Dense(VOCABULARY)
        for i in range(self.depth):
            setattr(self, f"block{i}", (nn.remat(LinenBlock) if self.remat else LinenBlock)())

    @nn.compact
    def __call__(self, tokens, tap=untapped):
        return transformer(self, tokens, tap)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.ln1, self.ln2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return block(self, x)


class NnxRematBlock(NnxBlock):
    __call__ = nnx.remat(block)


class Nnx(nnx.Module):
    def __init__(self, depth, remat, rngs):
        self.depth = depth
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)
        for i in range(depth):
            setattr(self, f"block{i}", (NnxRematBlock if remat else NnxBlock)(rngs))

    def __call__(self, tokens, tap=untapped):
        return transformer(self, tokens, tap)


class Model:
    """`apply(params, tokens)` in either library. In NNX the parameters are the model itself."""

    def __init__(self, library, depth, remat=False):
        self.library, self.depth = library, depth
        if library == "linen":
            self.target = Linen(depth, remat)
            self.params = self.target.init(jax.random.key(0), jnp.zeros((1, 1), int))
            self.apply = self.target.apply
        else:
            self.target = self.params = Nnx(depth, remat, nnx.Rngs(0))
            self.apply = lambda model, *args: model(*args)


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.ln2 = torch.nn.LayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH)
        self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        functional = torch.nn.functional
        q, k, v = self.qkv(self.ln1(x)).reshape(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.ln2(x)), approximate="tanh"))


def in_torch(depth):
    """A `Sequential`, whose blocks are `model[1:-1]`."""
    blocks = [TorchBlock() for _ in range(depth)]
    embed, head = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)
    return torch.nn.Sequential(embed, *blocks, head)
