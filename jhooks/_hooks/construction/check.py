"""What `python -m jhooks` tries of this feature."""

from typing import Any

import jhooks
from jhooks._check.sample import ONE, Check, Sample


def _construction_hooks(sample: Sample) -> Any:
    with jhooks.register_module_parameter_registration_hook(lambda m, name, w: 2 * w[...]):
        _, _, run = sample.build()
    return run(ONE)


CHECKS = [Check("construction hooks", _construction_hooks, 8 * 18)]
