"""Mechanisms built on JAX alone. Nothing here knows about modules or hooks."""

from jhooks._jax.errors import HookError, accepts, describe, layers, warn
from jhooks._jax.patches import LastingPatches, Patches, bracket, completely
from jhooks._jax.trees import Grads
