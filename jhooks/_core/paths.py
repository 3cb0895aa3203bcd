"""Dotted paths."""

import difflib
import re
from collections.abc import Iterable
from typing import Any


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
