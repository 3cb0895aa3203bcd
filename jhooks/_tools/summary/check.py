"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _summary(sample: Sample) -> Any:
    rows = jhooks.summary(sample.run, sample.model)(ONE)
    return [row.params for row in rows if row.kind == "module"]


CHECKS = [Check("summary", _summary, [1, 2, 3])]
