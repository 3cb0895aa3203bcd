"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jax

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _wrappers(sample: Sample) -> Any:
    def twice(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        return forward(forward(*args))

    with jhooks.register_forward_wrapper(sample.model, twice, at="first"):
        return sample.forward(ONE)


def _remat(sample: Sample) -> Any:
    with jhooks.remat(sample.model, at="first"):
        program = jax.make_jaxpr(sample.forward)(ONE)
        return sample.gradient(ONE), "remat" in str(program).lower()


CHECKS = [Check("wrappers", _wrappers, 36), Check("remat", _remat, [18, True])]
