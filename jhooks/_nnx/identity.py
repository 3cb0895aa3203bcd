"""Tells NNX models apart.

Each module that is built gets a table of its attributes (see `marks.py`), which is the very same
object in all its copies: those of transforms, of `nnx.clone` and of `nnx.merge`. So two models that
have no table in common were built apart.
"""

import dataclasses
import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from flax import nnx

from jhooks._core.sites.owners import Identity
from jhooks._jax import frames
from jhooks._nnx import graph, marks


@dataclasses.dataclass(frozen=True, eq=False)
class NnxIdentity(Identity):
    """`tables` has those of all the modules by id, since one that gains an attribute gets a new."""

    tables: Mapping[int, weakref.ref[Any]] = dataclasses.field(default_factory=dict)

    def differs_from(self, other: Identity) -> bool:
        if not isinstance(other, NnxIdentity) or self.cls is not other.cls:
            return super().differs_from(other)
        if other is self or any(key in other.tables for key in self._live_tables()):
            return False
        # A model that is gone has been replaced, as when a function builds it anew at each call.
        gc.collect()
        return any(self._live_tables()) and any(other._live_tables())

    def _live_tables(self) -> Iterable[int]:
        return (key for key, ref in self.tables.items() if ref() is not None)


def of(model: nnx.Module) -> Identity:
    if frames.has_code_of(nnx.bridge.ToLinen.__module__):  # That builds its model at each call.
        return Identity(type(model))
    tables = (marks.own_table(site.subject) for site in graph.modules(model))
    refs = {id(table): weakref.ref(table) for table in tables if table is not None}
    return NnxIdentity(type(model), refs)
