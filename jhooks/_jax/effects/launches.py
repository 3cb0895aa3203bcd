"""Tells a host callback which thread launched the program that it is running in.

XLA may run a callback on a thread of its own, and tells it nothing of the launch. But a program
with host hooks takes a token from the launching thread, and gives one back that is ready once the
program has ended. So the two methods that pass those tokens are patched.
"""

import threading
import weakref
from typing import Any

from jhooks._jax import compat
from jhooks._jax.effects.effect_types import host_effect
from jhooks._jax.patches import LastingPatches, Patches

# The token of each thread's latest launch, which is None until the launch has returned.
_tokens = weakref.WeakKeyDictionary[threading.Thread, Any]()


def _install(patches: Patches) -> None:
    if not compat.LAUNCHING_THREAD.is_available:
        return
    token_set = compat.token_set.get()
    take_token = token_set.get_token_input
    give_token = token_set.set_token_result

    def before_launch(*args: Any, **kwargs: Any) -> Any:
        if any(x is host_effect for x in args):
            _tokens[threading.current_thread()] = None
        return take_token(*args, **kwargs)

    def after_launch(*args: Any, **kwargs: Any) -> Any:
        if any(x is host_effect for x in args):
            _tokens[threading.current_thread()] = args[-1]
        return give_token(*args, **kwargs)

    patches.set(token_set, "get_token_input", before_launch)
    patches.set(token_set, "set_token_result", after_launch)


patches = LastingPatches(_install)


def possible_launchers() -> frozenset[threading.Thread]:
    """The threads that may have launched the program of this callback. It is empty if unknown.

    There are several only if XLA runs the callback itself while several have a program running.
    """
    running = [thread for thread, token in _tokens.copy().items() if _is_running(token)]
    on_this_thread = [thread for thread in running if thread.ident == threading.get_ident()]
    return frozenset(on_this_thread or running)


def _is_running(token: Any) -> bool:
    return token is None or not compat.is_ready(token)
