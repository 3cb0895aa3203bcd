"""Tells Linen modules, and models, apart.

Linen runs clones. One that a parent is given as a field is even renamed after that field. So each
clone is told which object it stems from, and what name that had.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from jhooks._core.sites.owners import UNKNOWN, Identity
from jhooks._jax import Patches, frames
from jhooks._linen import modules
from jhooks._linen.places import LinenModel, before_transforms

_SOURCE = "_jhooks_source"


class CloneSource(NamedTuple):
    """The object that a module is a clone of, or else that module itself."""

    id: int
    name: str | None


def source_of(module: nn.Module) -> CloneSource:
    module = before_transforms(module)
    return CloneSource(*vars(module).get(_SOURCE, (id(module), module.name)))


def _install(patches: Patches) -> None:
    clone = nn.Module.clone

    def clone_with_source(module: nn.Module, **options: Any) -> nn.Module:
        copy = clone(module, **options)
        # A user's own clone or `copy` is a new module. Linen's are the same one, on its way.
        is_by_linen = frames.calling_module().startswith(nn.__name__)
        is_copy = {"name", "_deep_clone"} <= options.keys()
        if is_by_linen and not is_copy:
            # It is a plain tuple, so that a pickle of the clone does not need jhooks.
            object.__setattr__(copy, _SOURCE, tuple(source_of(module)))
        return copy

    patches.set(nn.Module, "clone", clone_with_source)


patches = Patches(_install)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LinenIdentity(Identity):
    """That of a Linen model.

    Attributes:
        name: That of the outermost module.
        fields: Its fields, as text.
        shapes: The path and shape of each of its parameters.
        sources: By its path, the id of the source of each module around the call.
    """

    name: str | None
    fields: str
    shapes: list[tuple[Any, tuple[int, ...]]]
    sources: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def differs_from(self, other: Identity) -> bool:
        if not isinstance(other, LinenIdentity) or self.cls is not other.cls:
            return super().differs_from(other)
        # A field may be a mere switch, such as `train`. And a method may be given only the
        # parameters that it needs. So neither shows another model without the other.
        has_other_size = self.fields != other.fields and self.shapes != other.shapes
        return self.name != other.name or has_other_size

    def has_copy_of(self, module: Any, path: str) -> bool:
        return isinstance(module, nn.Module) and self.sources.get(path) == source_of(module).id

    def __str__(self) -> str:
        text = super().__str__()
        return f"{text}(name={self.name!r})" if self.name else text


def of_call(module: nn.Module, model: LinenModel) -> Identity:
    """The identity of the model around `module`, which is being called."""
    around = [before_transforms(module)]
    while isinstance(around[-1].parent, nn.Module):
        around.append(before_transforms(around[-1].parent))
    root = around[-1]
    if model.place_of(root).path:  # A transform or an inner `apply` has cut it off.
        return UNKNOWN
    if id(root) not in model.identities:
        model.identities[id(root)] = _of_root(root, model)
    sources = {modules.path_of(x): source_of(x).id for x in around}
    return dataclasses.replace(model.identities[id(root)], sources=sources)


def _of_root(root: nn.Module, model: LinenModel) -> LinenIdentity:
    parameters = root.scope.variables().get("params") if root.scope else None
    leaves = jax.tree.leaves_with_path(parameters)
    return LinenIdentity(
        modules.unlifted(type(root)),
        name=root.name,
        fields=repr(modules.fields(modules.stand_in(root, model.stand_ins))),
        shapes=[(path, jnp.shape(x)) for path, x in leaves],
    )
