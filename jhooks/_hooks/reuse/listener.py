"""Has executables reused while any hook is registered, and warns when dead ones pile up."""

from collections.abc import Sequence

from jhooks._core import Hook, Listener
from jhooks._core.registration import registry
from jhooks._hooks.reuse import executables
from jhooks._jax import warn

_BYTES_BEFORE_WARNING = 2**30


class Reuse(Listener):
    patches = (executables.reuse,)

    def __init__(self) -> None:
        self._retired_count = 0
        self._is_over_limit = False

    def after_removal(self, hooks: Sequence[Hook]) -> None:
        """Warns when the bytes held by the programs of removed hooks come to exceed the limit.

        JAX cannot free the programs of one set of hooks without those of all the others, so that
        is left to the user.
        """
        keys = registry.shared.keys
        if keys.retired_count == self._retired_count:  # These hooks were in no program.
            return
        self._retired_count = keys.retired_count

        held = executables.bytes_held(keys.is_retired)
        was_over_limit = self._is_over_limit
        self._is_over_limit = held > _BYTES_BEFORE_WARNING
        if self._is_over_limit and not was_over_limit:
            warn(
                f"The programs compiled for hooks that have been removed hold at least "
                f"{held / 2**30:.1f} GB, mostly in copies of arrays that a jitted function closes "
                "over. Pass weights as arguments instead, and free these with jax.clear_caches()."
            )
