"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _states(sample: Sample) -> Any:
    def add_up(module: Any, args: Any, output: Any, total: Any) -> Any:
        return None, total + output

    with jhooks.register_forward_hook(sample.model, add_up, at="layers", state=0.0) as handle:
        sample.forward(ONE)
        sample.gradient(ONE)
    return handle.state["layers"]


CHECKS = [Check("hooks with state", _states, [12, 36])]
