"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _sweep(sample: Sample) -> Any:
    sweep = jhooks.sweep(sample.run, sample.model, lambda out, _: out + 1, at="layers")
    return sweep(ONE)["layers"]


CHECKS = [Check("sweep", _sweep, [21, 19])]
