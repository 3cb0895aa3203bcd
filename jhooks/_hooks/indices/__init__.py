"""Tells a hook where it is: in which layer of a stack, at which token, and with which random key.

JAX traces a loop's body once, without its counter. So a hook gets a placeholder, which the loop
fills in as it is bound (`_jax/effects/loops.py`). A host hook is sent its indices with its values.

Words:
    index: The iteration of a `scan` or `while_loop` around a site.
    level: Which of those loops is meant, counted from the innermost.
"""

from jhooks._hooks.indices.api import (
    loop_index as loop_index,
    scan_index as scan_index,
    site_key as site_key,
)
