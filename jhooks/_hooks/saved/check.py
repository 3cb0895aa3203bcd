"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jax
import jax.numpy as jnp

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _saved_tensors(sample: Sample) -> Any:
    """The derivative of 18 * x has no array to keep, so a hook makes the model square its input."""

    def square(module: Any, args: Any) -> Any:
        return jnp.square(*args)

    def double(x: jax.Array) -> jax.Array:
        return 2 * x

    with (
        jhooks.register_forward_pre_hook(sample.model, square, at="first"),
        jhooks.register_saved_tensors_hooks(sample.model, double, double),
    ):
        return sample.forward(ONE), sample.gradient(ONE)


CHECKS = [Check("saved-tensor hooks", _saved_tensors, [18, 144])]
