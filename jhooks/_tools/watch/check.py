"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _watch(sample: Sample) -> Any:
    with jhooks.watch(type(sample.model), at="layers", reduce=abs, every=2) as run:
        for _ in range(3):
            sample.gradient(ONE)
    return [run.history[f"grad_output/layers[{i}]"] for i in range(2)]


CHECKS = [Check("watch", _watch, [[3, 3], [1, 1]])]
