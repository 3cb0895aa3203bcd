"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _profile(sample: Sample) -> Any:
    table = jhooks.profile(sample.gradient, sample.model)(ONE)
    return len(table), table[-1].forward_time + table[-1].backward_time > 0


CHECKS = [Check("profile", _profile, [3, True])]
