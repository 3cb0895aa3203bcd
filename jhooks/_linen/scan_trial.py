"""Keeps hooks from leaving a mark in the trace that `nn.scan` makes in trial.

`nn.scan` traces its body an extra time, to find the outputs that are constant. Whatever does not
depend on the scanned inputs is executed then, so a hook would send a value or write a ref twice.
"""

import functools
from types import ModuleType
from typing import Any

from jhooks._jax import Patches
from jhooks._jax.effects import trial_traces
from jhooks._linen import compat


class _PartialEvalInTrial:
    """Replaces JAX's `partial_eval` module where `nn.scan` uses it, for the trial alone."""

    def __init__(self, original: ModuleType) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._original, name)
        if name.startswith("trace_to_jaxpr"):  # The rest of the name differs between versions.
            return functools.partial(trial_traces.run, attribute)
        return attribute


def _install(patches: Patches) -> None:
    # Hooks that are not on Linen modules hold this too, and must work if Linen's names are missing.
    if compat.LINEN.is_available:
        compat.scan_partial_eval.patch(patches, _PartialEvalInTrial)


patches = Patches(_install)
