"""Changes what happens between a call's input and its output: wrappers, and remat.

Both attach around the body, inside the pre-hooks and the forward hooks. The library sees to it that
the method can run several times, or under a transform (`_core/lifting.py`).

Words:
    wrapper: A hook that is given the method as `forward`, to call never, once or many times.
    remat: `jax.checkpoint` around a call, with arguments and results of any kind.
"""

from jhooks._hooks.wrappers.api import (
    register_forward_wrapper as register_forward_wrapper,
    remat as remat,
)
