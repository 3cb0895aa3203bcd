"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jax
import optax

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _optimizer_hooks(sample: Sample) -> Any:
    optimizer = jhooks.hooked_optimizer(optax.sgd(1.0))
    grads = {"w": sample.gradient(ONE)}
    with jhooks.register_param_grad_hook(optimizer, lambda g: g / 2):
        return jax.jit(optimizer.update)(grads, optimizer.init(grads))[0]["w"]


CHECKS = [Check("optimizer hooks", _optimizer_hooks, -9)]
