"""Measures the time that a step spends in each module.

A summary's trace has a named scope around each call, and once its emits are dropped nothing else.
`running.py` compiles that program and runs it under JAX's profiler. `timeline.py` gives each
instruction its time, and `instructions.py` reads its scopes from the compiled text.

Words:
    instruction: One operation of the compiled program, such as a fusion.
    interval: One run of an instruction on a device.
"""

from jhooks._tools.profile.api import profile as profile
