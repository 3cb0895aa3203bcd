"""The effects that our operations have, by which JAX keeps them in a program."""

import jax


class PendingEffect(jax.debug.DebugEffect):
    """The effect of an operation that a later rewrite will replace.

    It keeps JAX from dropping the operation, and remat from repeating it. JAX allows only some
    effects in control flow, remat and custom derivatives, and the debug effect in all of them.
    """


class HostEffect(jax.debug.OrderedDebugEffect):
    """Calls the host in program order."""

    def __repr__(self) -> str:
        # JAX sometimes rejects the effect before we can, and its message then quotes this text.
        return "<a jhooks hook with host=True, which cannot run in operations like lax.composite>"


pending_effect = PendingEffect()
returned_effect = PendingEffect()  # That of an emit which is rewritten as its program is lowered.
host_effect = HostEffect()
