"""Dotted paths."""

import difflib
import re
from collections.abc import Iterable, Iterator


def normalise(path: str) -> str:
    """Rewrites `blocks/0/mlp` and `blocks[0].mlp` as `blocks.0.mlp`."""
    names = re.split(r"""[./\[\]'"]""", path)
    return ".".join(name for name in names if name)


def join(parent: str, name: str) -> str:
    if parent and name:
        return f"{parent}.{name}"
    return parent or name


def relative(path: str, root: str) -> str:
    """What follows `root` in `path`, which must lie under it."""
    return path[len(root) + 1 :] if root else path


def is_under(path: str, root: str) -> bool:
    """Whether `path` is `root` or lies inside it. Every path lies under the empty one."""
    return not root or path == root or path.startswith(root + ".")


def tails(path: str) -> Iterator[str]:
    """`path` from each module above it, and from itself: `a.b`, `b` and the empty path."""
    while path:
        yield path
        _, _, path = path.partition(".")
    yield ""


def stretches(path: str) -> Iterator[str]:
    """The `tails` of `path`, and those of each path above it."""
    while path:
        yield from tails(path)
        path, _, _ = path.rpartition(".")
    yield ""


def natural(path: str) -> list[str | int]:
    """A sort key that puts `blocks_2` before `blocks_10`."""
    pieces = re.split(r"(\d+)", path)  # The runs of digits are at the odd indices.
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def closest(wanted: str, paths: Iterable[str]) -> str:
    """A sentence that suggests the `paths` most like `wanted`, or "" if there are none."""
    candidates = sorted(set(paths) - {""})
    near = difflib.get_close_matches(wanted, candidates, n=5, cutoff=0)
    if not near:
        return ""
    return f"The closest paths are {', '.join(map(repr, near))}."
