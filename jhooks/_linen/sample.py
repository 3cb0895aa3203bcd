"""The model on which `python -m jhooks` tries each feature; see `_check/sample.py`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn


class LinenScale(nn.Module):
    factor: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        w = self.param("w", lambda _: jnp.float32(self.factor))
        return jax.nn.relu(w * x)


class LinenSample(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scan = nn.scan(
            lambda layer, x, _: (layer(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        x = LinenScale(2, name="first")(x)
        return scan(LinenScale(3, name="layers"), x, None)[0]


def build() -> tuple[nn.Module, Any, Callable[[jax.Array], Any]]:
    """A model, its variables, and a function that runs it."""
    model = LinenSample()
    variables = model.init(jax.random.key(0), jnp.float32(1))
    return model, variables, lambda x: model.apply(variables, x)
