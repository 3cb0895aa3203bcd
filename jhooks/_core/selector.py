"""The `at` argument: which paths under a target a hook applies to."""

import dataclasses
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jhooks._jax.errors import HookError, accepts, describe

Predicate = Callable[[str, Any], object]
At = str | type | Predicate | Sequence["At"] | None


def normalise(path: str) -> str:
    """Rewrites `blocks/0/mlp` and `blocks[0].mlp` as `blocks.0.mlp`."""
    return ".".join(filter(None, re.split(r"""[./\[\]'"]""", path)))


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent and name else parent or name


def relative(path: str, root: str) -> str:
    return path[len(root) + 1 :] if root else path


def is_under(path: str, root: str) -> bool:
    return not root or path == root or path.startswith(root + ".")


def natural(path: str) -> list[Any]:
    """A sort key that puts `blocks_2` before `blocks_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def closest(wanted: str, paths: Iterable[str]) -> str:
    near = difflib.get_close_matches(wanted, sorted(set(paths) - {""}), n=5, cutoff=0)
    return f"The closest paths are {', '.join(map(repr, near))}." if near else ""


def _glob(pattern: str) -> Predicate:
    if "*" not in pattern:
        return lambda path, _: path == pattern

    def segment(text: str) -> str:
        if text == "**":
            return r"(?:\.[^.]+)*"
        return r"\." + re.escape(text).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")

    regex = re.compile("".join(map(segment, pattern.split("."))))
    return lambda path, _: regex.fullmatch(path and "." + path)


@dataclasses.dataclass
class _Entry:
    given: Any
    test: Predicate
    hit: bool = False

    def __str__(self) -> str:
        if isinstance(self.given, str):
            return repr(self.given)
        return self.given.__name__ if isinstance(self.given, type) else describe(self.given)


class Selector:
    """A parsed `at`. It remembers which of its parts have matched, to report the others."""

    def __init__(self, at: At, as_class: Callable[[type], type] | None = None) -> None:
        """`as_class` checks and normalises a class; without it, classes are refused."""
        self.is_default = at is None
        self.seen: list[str] = []  # The paths there were to choose from.
        self._entries = list(self._parse("" if at is None else at, as_class))
        if not self._entries:
            raise HookError("`at` is empty, so it selects nothing. Name a path, or leave it out.")

    def _parse(self, at: Any, as_class: Callable[[type], type] | None) -> Iterable[_Entry]:
        if isinstance(at, str):
            yield _Entry(at, _glob(normalise(at)))
        elif isinstance(at, list | tuple | set | frozenset):
            for part in at:
                yield from self._parse(part, as_class)
        elif isinstance(at, type) and as_class:
            cls = as_class(at)
            yield _Entry(cls, lambda _, module: isinstance(module, cls))
        elif callable(at) and not isinstance(at, type) and accepts(at, 2):
            yield _Entry(at, at)
        else:
            classes = "a module class, " if as_class else ""
            raise HookError(
                f"Cannot select by {at!r}. Use a dotted path, a glob, {classes}a predicate "
                "(path, module), or a list of these."
            )

    def __call__(
        self, path: str, module: Any, check: Callable[[Any], bool] | None = None, root: Any = None
    ) -> bool:
        """Whether `module` is selected. The costlier `check(root)` is asked last."""
        hits = [entry for entry in self._entries if entry.test(path, module)]
        return bool(hits) and (check is None or check(root)) and self._count(hits)

    def matches_name(self, name: str) -> bool:
        """Like a call, for something that has a path but is no module."""
        paths = [entry for entry in self._entries if isinstance(entry.given, str)]
        return self._count([entry for entry in paths if entry.test(name, None)])

    def _count(self, hits: list[_Entry]) -> bool:
        for entry in hits:
            entry.hit = True
        return bool(hits)

    @property
    def classes(self) -> list[type]:
        return [entry.given for entry in self._entries if isinstance(entry.given, type)]

    @property
    def only_classes(self) -> bool:
        return len(self.classes) == len(self._entries)

    def misses(self) -> list[_Entry]:
        """Every part if none has matched, and otherwise the paths that have not."""
        missed = [entry for entry in self._entries if not entry.hit]
        if len(missed) == len(self._entries):
            return missed
        return [entry for entry in missed if isinstance(entry.given, str)]

    def explain_miss(self, what: str) -> str:
        miss = (self.misses() or self._entries)[0]  # Another thread may just have matched it.
        hint = closest(normalise(str(miss)), self.seen)
        return f"at={miss} matches no {what}. {hint}".strip()

    def __str__(self) -> str:
        text = ", ".join(map(str, self._entries))
        return text if len(self._entries) == 1 else f"[{text}]"
