"""Records statistics of activations, parameters and gradients from a loop that is not edited.

`_tools/steps` counts the steps, and brings each one's numbers to the host. The watch says which.

1. Each site emits its values as it would for a capture (`recording.py`), with a gauge that pools
   their statistics, or applies the user's `reduce` (`gauges.py`).
2. On the host, `assembly.py` names the readings of a step by a capture's own rules.

Words:
    record: All the numbers of one step.
"""

from jhooks._tools.watch.api import Watch as Watch, watch as watch
