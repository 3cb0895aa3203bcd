"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _parametrizations(sample: Sample) -> Any:
    with jhooks.register_parametrization(sample.model, lambda w: w + 1, at="layers"):
        return sample.forward(ONE)


CHECKS = [Check("parametrizations", _parametrizations, 32)]
