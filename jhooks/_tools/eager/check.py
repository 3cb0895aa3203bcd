"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jax

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _eager(sample: Sample) -> Any:
    def double_if_small(module: Any, args: Any, output: Any) -> Any:
        return 2 * output if output < 10 else None

    run = jhooks.eager(jax.value_and_grad(sample.run))
    with jhooks.register_forward_hook(sample.model, double_if_small, at="layers"):
        return run(ONE)


CHECKS = [Check("eager", _eager, [36, 36])]
