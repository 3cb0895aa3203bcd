"""Tells NNX models apart.

Each module that is built gets a table of its attributes (see `marks.py`), which is the very same
object in all its copies: those of transforms, of `nnx.clone` and of `nnx.merge`. So two modules
whose tables are equal, and not the same, were built apart.
"""

import dataclasses
import gc
import weakref
from typing import Any, TypeAlias

from flax import nnx

from jhooks._core.sites.owners import Identity
from jhooks._jax import frames
from jhooks._nnx import marks

_WeakTable: TypeAlias = weakref.ref[Any] | None


@dataclasses.dataclass(frozen=True, eq=False)
class NnxIdentity(Identity):
    """`tables` has that of the model, and that of the called module, which models may share."""

    tables: tuple[_WeakTable, _WeakTable] = (None, None)

    def differs_from(self, other: Identity) -> bool:
        if not isinstance(other, NnxIdentity) or self.cls is not other.cls:
            return super().differs_from(other)
        # A model that is gone has been replaced, as when a function builds it anew at each call.
        for generation in range(3):
            if not self._was_built_apart(other):
                return False
            gc.collect(generation)
        return self._was_built_apart(other)

    def _was_built_apart(self, other: "NnxIdentity") -> bool:
        refs = zip(self.tables, other.tables, strict=True)
        pairs = [(ours and ours(), theirs and theirs()) for ours, theirs in refs]
        known = [(ours, theirs) for ours, theirs in pairs if None not in (ours, theirs)]
        if any(ours is theirs for ours, theirs in known):
            return False
        # Unequal tables show nothing, since a module gets a new one with each new attribute.
        return any(ours == theirs for ours, theirs in known)


def of(model: nnx.Module, module: nnx.Module) -> Identity:
    """That of `model`, as seen from a call of its `module`."""
    if frames.has_code_of(nnx.bridge.ToLinen.__module__):  # That builds its model at each call.
        return Identity(type(model))
    return NnxIdentity(type(model), (_weak_table(model), _weak_table(module)))


def _weak_table(module: nnx.Module) -> _WeakTable:
    table = marks.own_table(module)
    return None if table is None else weakref.ref(marks.first_table(table))
