"""What `python -m jhooks` tries of this feature."""

from typing import Any

import numpy as np

import jhooks
from jhooks._check.sample import Check, Sample


def _find_nonfinite(sample: Sample) -> Any:
    found = jhooks.find_nonfinite(sample.run, sample.model)(np.float32(3e37))
    return found and found.index


CHECKS = [Check("find_nonfinite", _find_nonfinite, 1)]
