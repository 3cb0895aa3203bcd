"""Lists the sites that a function reaches, with their shapes, parameters and FLOPs.

It is a capture that is traced and never run, with a named scope around each call. XLA counts a
loop's body once and knows no modules, so the program is walked here, and each operation counts for
the scopes around it (`attribution.py`). `costs.py` adds up their arithmetic, and `residuals.py`
what they keep for a backward pass. An emit at each call's start has the module's parameters, which
`weights.py` follows back to the stored arrays.

Words:
    row: One site in the table. Its path is an `at` that selects that site and no other.
    account: What a scope's costs are booked to. It is one row, unless several calls share a trace.
"""

from jhooks._tools.summary.api import summary as summary
