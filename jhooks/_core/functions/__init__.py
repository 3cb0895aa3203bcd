"""Makes a site of each call that a module makes of a function, as `at="attn:softmax"` selects.

Models take their references early, so the function's code is replaced in place (`functions.py`).
JAX's rules call the same functions, so Python's stack tells whose call it is (`_jax/frames.py`). A
cached inner trace would skip the call next time, so its cache key is changed (`_jax/cache_key.py`).

Words:
    entry: The plain Python function in which a call ends up, and whose code is replaced.
    scope: A module's own code while it runs. The function calls on top of it are sites.
"""
