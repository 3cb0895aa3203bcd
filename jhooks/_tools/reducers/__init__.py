"""Makes a few numbers of an array, on the device, so that the array need not be kept or sent.

Words:
    reducer: A function to pass as `reduce`, to a capture, a watch or a host hook.
"""

from jhooks._tools.reducers.api import (
    Histogram as Histogram,
    histogram as histogram,
    stats as stats,
)
