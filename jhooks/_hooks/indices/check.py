"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _scan_index(sample: Sample) -> Any:
    def add_index(module: Any, args: Any, output: Any) -> Any:
        return output + jhooks.scan_index()

    with jhooks.register_forward_hook(sample.model, add_index, at="layers"):
        return sample.forward(ONE)


CHECKS = [Check("the indices of loops", _scan_index, 19)]
