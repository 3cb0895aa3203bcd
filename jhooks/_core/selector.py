"""The `at` argument: which paths under a target a hook applies to."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from jhooks._core.paths import normalise
from jhooks._jax import HookError, accepts, describe

Predicate = Callable[[str, Any], object]
At = str | type | Predicate | Sequence["At"] | None
NAME_ONLY = object()  # In place of a module: only a path or glob can select this.


def _glob(pattern: str) -> Predicate:
    if "*" not in pattern:
        return lambda path, _: path == pattern
    if pattern == "**":
        return lambda path, _: True

    def segment(text: str) -> str:
        if text == "**":
            return r"(?:\.[^.]+)*"
        return r"\." + re.escape(text).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")

    regex = re.compile("".join(map(segment, pattern.split("."))))
    return lambda path, _: regex.fullmatch(path and "." + path)


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One entry of `at`."""

    given: Any
    test: Predicate
    spellings: tuple[str, ...] = ()  # Of a path. A module's own name may have a slash in it.

    @property
    def is_path(self) -> bool:
        return bool(self.spellings)

    def __str__(self) -> str:
        return repr(self.given) if self.is_path else describe(self.given)


def _parts(at: Any, as_class: Callable[[type], type] | None) -> Iterator[Part]:
    if isinstance(at, str):
        spellings = tuple(dict.fromkeys([normalise(at), at]))
        globs = list(map(_glob, spellings))
        yield Part(at, lambda path, _: any(glob(path, _) for glob in globs), spellings)
    elif isinstance(at, list | tuple | set | frozenset):
        for entry in at:
            yield from _parts(entry, as_class)
    elif isinstance(at, type) and as_class:
        cls = as_class(at)
        yield Part(cls, lambda _, module: isinstance(module, cls))
    elif callable(at) and not isinstance(at, type) and accepts(at, 2):
        yield Part(at, at)
    else:
        classes = "a module class, " if as_class else ""
        raise HookError(
            f"Cannot select by {at!r}. Use a dotted path, a glob, {classes}a predicate "
            "(path, module), or a list of these."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    """A parsed `at`."""

    parts: tuple[Part, ...]
    is_default: bool

    @classmethod
    def parse(cls, at: At = None, as_class: Callable[[type], type] | None = None) -> Self:
        """`as_class` checks and normalises a class; without it, classes are refused."""
        parts = tuple(_parts("" if at is None else at, as_class))
        if not parts:
            raise HookError("`at` is empty, so it selects nothing. Name a path, or leave it out.")
        return cls(parts, at is None)

    def hits(self, path: str, module: Any) -> set[Part]:
        """The parts that select `module` at `path`."""
        parts = (part for part in self.parts if part.is_path or module is not NAME_ONLY)
        return {part for part in parts if part.test(path, module)}

    @property
    def classes(self) -> list[type]:
        return [part.given for part in self.parts if isinstance(part.given, type)]

    def __str__(self) -> str:
        text = ", ".join(map(str, self.parts))
        return text if len(self.parts) == 1 else f"[{text}]"
