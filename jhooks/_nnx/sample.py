"""The model on which `python -m jhooks` tries each feature; see `_check/sample.py`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx


class NnxScale(nnx.Module):
    def __init__(self, factor: float | list[float]) -> None:
        self.w = nnx.Param(jnp.array(factor, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(self.w[...] * x)


class NnxSample(nnx.Module):
    def __init__(self) -> None:
        self.first = NnxScale(2)
        self.layers = NnxScale([3, 3])

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, layer: (layer(x), None), self.first(x), self.layers)[0]


def build() -> tuple[nnx.Module, None, Callable[[jax.Array], jax.Array]]:
    """A model, its separate variables (it has none), and a function that runs it."""
    model = NnxSample()
    return model, None, lambda x: model(x)
