"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import Check, Sample


def _state_dicts(sample: Sample) -> Any:
    return jhooks.state_dict(sample.model, variables=sample.variables)["layers.w"]


CHECKS = [Check("state dicts", _state_dicts, [3, 3])]
