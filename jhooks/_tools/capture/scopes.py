"""Puts a named scope around each listed call, and reads those scopes back.

JAX gives an operation of the backward pass the scopes of the operation that it comes from, and XLA
keeps them. So they say which call any operation is for, in a jaxpr and in a compiled program.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jhooks._core import Attachment, Stage
from jhooks._jax.types import Args, Kwargs, PyTree

_PREFIX = "jhooks_site_"


class NamedScopes(Attachment):
    """Has the scopes with these numbers open from after the pre-hooks until the call has ended."""

    stage = Stage.AFTER_HOOKS

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = numbers
        self._open = contextlib.ExitStack()

    def before(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        for number in self._numbers:
            self._open.enter_context(jax.named_scope(f"{_PREFIX}{number}"))
        return args, kwargs

    def finish(self, output: PyTree) -> None:
        self._open.close()

    def on_error(self, args: Args, kwargs: Kwargs) -> None:
        self._open.close()


class Whereabouts(NamedTuple):
    """What the name of an operation says, such as `transpose(jvp(jhooks_site_0))/mul`.

    Attributes:
        scopes: The numbers of those around it.
        is_differentiated: Whether a derivative is being taken of it, or by it.
        backward_pass: If it is part of one, how many derivatives are being taken of that pass.
    """

    scopes: frozenset[int]
    is_differentiated: bool
    backward_pass: int | None

    @classmethod
    def of(cls, name: str) -> "Whereabouts":
        scopes = frozenset(map(int, re.findall(rf"{_PREFIX}(\d+)", name)))
        outside, transpose, _ = name.partition("transpose(")
        return cls(scopes, "jvp(" in name, outside.count("jvp(") if transpose else None)

    @property
    def is_backward(self) -> bool:
        return self.backward_pass is not None
