"""Keeps a change of hooks from compiling again the programs that it has not changed.

New hooks change JAX's cache key, so every function is traced again, and most come out as they
were. Their executables are found again by the key of JAX's persistent cache, and by their names.

Words:
    identity: All that decides the executable of a lowered program.
    store: Keeps the executables of a tool, whose functions are thrown away after each call.
"""

from jhooks._core import listeners
from jhooks._hooks.reuse.listener import Reuse

listeners.append(Reuse())
