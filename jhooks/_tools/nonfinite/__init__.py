"""Finds where a NaN or Inf first appears: in one checked run, or in a loop that is not edited.

`find_nonfinite` captures a flag for every value (`finding.py`). `detect_anomaly` computes the flags
in the user's own step, whose results bring them to the host (`anomaly.py`).

Words:
    flag: Whether one value has a NaN or Inf.
    finding: The module, the phase and the iteration that are to blame.
"""

from jhooks._tools.nonfinite.anomaly import detect_anomaly as detect_anomaly
from jhooks._tools.nonfinite.finding import find_nonfinite as find_nonfinite
