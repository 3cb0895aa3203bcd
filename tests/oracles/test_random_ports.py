"""One bug is planted in a port of a random model, and `compare` must name it.

The original runs in NumPy, unrolled. The port may scan its layers, and runs in some loop.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn, nnx

import jhooks
from tests.oracles.seeds import for_each_seed

BUGS = {
    "transposed": lambda w: w.T,
    "negated": np.negative,
    "off by a hundredth": lambda w: 1.01 * w,
    "shuffled": lambda w: w[::-1],
}


class LinenPart(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.param("w", nn.initializers.zeros, (4, 4))


class LinenBlock(nn.Module):
    parts: tuple

    @nn.compact
    def __call__(self, x, _=None):
        for name in self.parts:
            x = x + LinenPart(name=name)(x)
        return x, None


class LinenPort(nn.Module):
    parts: tuple
    depth: int
    is_scanned: bool

    @nn.compact
    def __call__(self, x):
        if self.is_scanned:
            scanned = nn.scan(LinenBlock, variable_axes={"params": 0}, length=self.depth)
            return scanned(self.parts, name="h")(x, None)[0]
        for layer in range(self.depth):
            x, _ = LinenBlock(self.parts, name=f"h_{layer}")(x)
        return x


class NnxPart(nnx.Module):
    def __init__(self, params):
        self.w = nnx.Param(params["w"])

    def __call__(self, x):
        return x @ self.w[...]


class NnxBlock(nnx.Module):
    def __init__(self, params):
        self.parts = tuple(params)
        for name, own in params.items():
            setattr(self, name, NnxPart(own))

    def __call__(self, x):
        for name in self.parts:
            x = x + getattr(self, name)(x)
        return x


class NnxPort(nnx.Module):
    def __init__(self, params):
        self.blocks = tuple(params)
        for name, own in params.items():
            setattr(self, name, NnxBlock(own))

    def __call__(self, x):
        if self.blocks == ("h",):
            return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.h)
        for name in self.blocks:
            x = getattr(self, name)(x)
        return x


def captured(library, weights, parts, x, is_scanned, loop, steps):
    """`weights` has an axis for the layers, and one for the parts."""

    def block(weights):
        return {name: {"w": jnp.asarray(weights[..., i, :, :])} for i, name in enumerate(parts)}

    params = {f"h_{layer}": block(own) for layer, own in enumerate(weights)}
    if is_scanned:
        params = {"h": block(weights)}
    model = LinenPort(parts, len(weights), is_scanned) if library == "linen" else NnxPort(params)

    def forward(x):
        return model.apply({"params": params}, x) if library == "linen" else nnx.clone(model)(x)

    def run(x):
        if loop == "scan":
            return jax.lax.scan(lambda x, _: (forward(x), None), x, length=steps)[0]
        if loop == "while":
            return jax.lax.fori_loop(0, jnp.asarray(steps) + 0, lambda _, x: forward(x), x)
        for _ in range(steps):
            x = forward(x)
        return x

    read = jhooks.capture(run, type(model), at="h*.*", max_iterations=steps)
    return jax.jit(read)(x)[1]


def original(weights, parts, x, steps):
    """What PyTorch's hooks would collect, with a key for each call."""
    outputs = {}
    x = np.float64(x)
    for step in range(steps):
        for layer, own in enumerate(weights):
            for name, w in zip(parts, own, strict=True):
                call = f"#{step}" if steps > 1 else ""
                outputs[f"h.{layer}.{name}{call}"] = x @ w
                x = x + x @ w
    return outputs


@for_each_seed(quick=6, full=60)
def test_compare_names_the_planted_bug(library, seed):
    rng = random.Random(seed)
    numbers = np.random.default_rng(seed)
    parts = rng.choice([("attn", "mlp"), ("0", "1"), ("0", "1", "2")])
    depth = rng.choice([2, 3])
    is_scanned = rng.random() < 0.6
    loop = rng.choice(["python", "scan", "while"])
    steps = rng.choice([1, 2] if loop == "python" else [2, 3])
    weights = np.float32(numbers.normal(size=(depth, len(parts), 4, 4)) / 4)
    x = np.float32(numbers.normal(size=(rng.choice([2, 3]), 4)) * rng.choice([1e-9, 1, 1e6]))

    layer, part = rng.randrange(depth), rng.randrange(len(parts))
    buggy = weights.copy()
    buggy[layer, part] = BUGS[rng.choice(list(BUGS))](weights[layer, part])
    right, wrong = (
        captured(library, w, parts, x, is_scanned, loop, steps) for w in (weights, buggy)
    )
    key = f"h.{parts[part]}" if is_scanned else f"h_{layer}.{parts[part]}"
    key += "#0" if loop == "python" and steps > 1 else ""
    indices = (0,) * (loop != "python") + (layer,) * is_scanned

    unrolled = captured(library, weights, parts, x, False, loop, steps)
    for theirs in (original(weights, parts, x, steps), right, unrolled):
        result = right.compare(theirs)
        assert result and len(result.rows) == steps * depth * len(parts), result
        result = wrong.compare(theirs)
        first = next(row for row in result.rows if not row.agrees)
        assert not result and (result.first, first.indices) == (key, indices), result
    assert unrolled.compare(wrong).first.startswith(f"h_{layer}.{parts[part]}")
