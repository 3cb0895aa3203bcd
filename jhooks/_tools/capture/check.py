"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jax

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _capture(sample: Sample) -> Any:
    _, got = jax.jit(jhooks.capture(sample.run, sample.model, at="layers", grad=True))(ONE)
    return got["output"]["layers"], got["grad_output"]["layers"]


CHECKS = [Check("capture", _capture, [[6, 18], [3, 1]])]
