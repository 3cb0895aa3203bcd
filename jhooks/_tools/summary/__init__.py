"""Lists the sites that a function reaches, with their shapes, parameters and FLOPs.

It is a capture that is traced and never run. XLA counts a loop's body once and knows no modules, so
`costs.py` walks the program between an emit at each call's start and that of its output. The
first of those has the module's parameters, which `weights.py` follows back to the stored arrays.

Words:
    row: One site in the table. Its path is an `at` that selects that site and no other.
    span: The operations between those two emits.
"""

from jhooks._tools.summary.api import summary as summary
