"""Ties each private name of JAX or Flax to the feature that needs it.

A release may move any private name. Then that feature is lost, with a message that says so, and
the rest of jhooks goes on working.
"""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import jax

from jhooks._jax.errors import HookError
from jhooks._jax.patches import Patches

TESTED_VERSIONS = "jax 0.10.2 with flax 0.12.8, and jax 0.12.1 with flax 0.12.12"
_MISSING = object()


@functools.cache
def look_up(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _MISSING


def installed_versions() -> str:
    return " and ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax"))


class Feature:
    """Something that jhooks can do only if some private names exist.

    A feature that only buys speed, or a warning, asks `is_available` and does without. Any other
    calls `require` before it changes anything.

    Attributes:
        instances: Those of all the packages that have been imported.
        is_extra: Whether no check of `python -m jhooks` would miss it, so that it is listed there.
    """

    instances: ClassVar[list["Feature"]] = []

    def __init__(
        self, title: str, is_extra: bool = False, jax_versions: Collection[object] | None = None
    ) -> None:
        self.instances.append(self)
        self.title = title
        self.is_extra = is_extra
        self._fits_jax = jax_versions is None or jax.__version_info__ in jax_versions
        self.names: list[PrivateName] = []

    def needs(self, path: str) -> "PrivateName":
        """Declares a private name, written as `module:attribute`."""
        name = PrivateName(path, self)
        self.names.append(name)
        return name

    @property
    def is_available(self) -> bool:
        return self._fits_jax and all(look_up(name.path) is not _MISSING for name in self.names)

    def require(self) -> None:
        for name in self.names:
            name.get()


class PrivateName:
    def __init__(self, path: str, feature: Feature) -> None:
        self.path = path
        self.feature = feature

    def get(self) -> Any:
        """What has this name. Raises a `HookError` that names the feature if nothing does."""
        found = look_up(self.path)
        if found is _MISSING:
            raise HookError(
                f"jhooks cannot offer {self.feature.title} on {installed_versions()}: it needs "
                f"{self.path.replace(':', '.')}, which is missing. It is tested on "
                f"{TESTED_VERSIONS}. Run `python -m jhooks` to see which features work here."
            )
        return found

    def patch(self, patches: Patches, replace: Callable[[Any], Any]) -> None:
        """Puts `replace(what has this name now)` in its place, for as long as `patches` last."""
        self.get()
        module, _, dotted = self.path.partition(":")
        parent, _, attribute = dotted.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{parent}")
        patches.set(owner, attribute, replace(getattr(owner, attribute)))
