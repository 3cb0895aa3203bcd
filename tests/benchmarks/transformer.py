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


def hidden_width(i, wide):
    """That of the MLP in block `i`, if block number `wide` is to be four times as wide.

    Scanned blocks are all like block 1.
    """
    return 16 * WIDTH if i == wide else 4 * WIDTH


def block(m, x):
    q, k, v = jnp.unstack(m.qkv(m.ln1(x)).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
    x = x + m.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    return x + m.down(jax.nn.gelu(m.up(m.ln2(x))))


def transformer(m, tokens, tap):
    x = m.embed(tokens)
    if m.scanned:
        return m.head(m.scan(x))
    for i in range(m.depth):
        x = tap(m, i, getattr(m, f"block{i}")(x))
    return m.head(x)


class LinenBlock(nn.Module):
    hidden: int = 4 * WIDTH

    def setup(self):
        self.ln1, self.ln2 = nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.out = nn.Dense(3 * WIDTH), nn.Dense(WIDTH)
        self.up, self.down = nn.Dense(self.hidden), nn.Dense(WIDTH)

    def __call__(self, x):
        return block(self, x)


class Linen(nn.Module):
    depth: int
    remat: bool = False
    scanned: bool = False
    wide: int | None = None

    def setup(self):
        self.embed, self.head = nn.Embed(VOCABULARY, WIDTH), nn.Dense(VOCABULARY)
        cls = nn.remat(LinenBlock) if self.remat else LinenBlock
        if self.scanned:
            self.blocks = cls(hidden_width(1, self.wide))
            return
        for i in range(self.depth):
            setattr(self, f"block{i}", cls(hidden_width(i, self.wide)))

    @nn.nowrap
    def scan(self, x):
        over_layers = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        layers = nn.scan(lambda block, x, _: (block(x), None), length=self.depth, **over_layers)
        return layers(self.blocks, x, None)[0]

    @nn.compact
    def __call__(self, tokens, tap=untapped):
        return transformer(self, tokens, tap)


class NnxBlock(nnx.Module):
    def __init__(self, rngs, hidden=4 * WIDTH):
        self.ln1, self.ln2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, WIDTH, rngs=rngs)

    def __call__(self, x):
        return block(self, x)


class NnxRematBlock(NnxBlock):
    __call__ = nnx.remat(block)


class Nnx(nnx.Module):
    def __init__(self, depth, remat, rngs, scanned=False, wide=None):
        self.depth, self.scanned = depth, scanned
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)
        cls = NnxRematBlock if remat else NnxBlock
        if scanned:
            self.blocks = nnx.vmap(lambda key: cls(nnx.Rngs(key), hidden_width(1, wide)))(
                jax.random.split(rngs(), depth)
            )
            return
        for i in range(depth):
            setattr(self, f"block{i}", cls(rngs, hidden_width(i, wide)))

    def scan(self, x):
        layers = nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return layers(self.blocks, x)

    def __call__(self, tokens, tap=untapped):
        return transformer(self, tokens, tap)


class Model:
    """`apply(params, tokens)` in either library. In NNX the parameters are the model itself."""

    def __init__(self, library, depth, remat=False, scanned=False, wide=None):
        self.library, self.depth = library, depth
        if library == "linen":
            self.target = Linen(depth, remat, scanned, wide)
            self.params = self.target.init(jax.random.key(0), jnp.zeros((1, 1), int))
            self.apply = self.target.apply
        else:
            self.target = self.params = Nnx(depth, remat, nnx.Rngs(0), scanned, wide)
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
