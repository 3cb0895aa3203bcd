"""Finds where a NaN or Inf first appears: in one checked run, or in a loop that is not edited.

Both tools have the device reduce each value to a flag (`flags.py`). The flags reach the host as
`_tools/steps` says, where the earliest is given the blame (`blame.py`). `detect_anomaly` does that
in the user's own step (`anomaly.py`), and `find_nonfinite` in a run of its own (`finding.py`).
The flags are made by hooks (`checking.py`), but for those of summed gradients (`sums.py`).

Words:
    flag: Whether one value has a NaN or Inf.
    probe: An identity at the edge of a module, which flags each derivative that passes it.
    crossing: A value's entry into a module, or its exit, in some pass.
    end: An array that the function returns or writes.
    finding: The module, the phase and the iteration that are to blame.
"""

from jhooks._tools.nonfinite.anomaly import detect_anomaly as detect_anomaly
from jhooks._tools.nonfinite.finding import find_nonfinite as find_nonfinite
