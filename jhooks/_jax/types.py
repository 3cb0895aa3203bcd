"""Names for the types that would otherwise be a bare `Any`."""

from collections.abc import Callable
from typing import Any, TypeAlias

PyTree: TypeAlias = Any
Program: TypeAlias = Any  # A jaxpr with its constants; its class differs between JAX versions.
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[..., Any]
