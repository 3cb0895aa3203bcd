"""What each check is given, and what it is.

Each library has a sample model that computes 18 * x for a positive x. Its module `first` is
`relu(2 * x)`, and its module `layers` is a scan over two layers that are each `relu(3 * x)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

ONE = np.float32(1)
Build = Callable[[], tuple[Any, Any, Callable[[Any], Any]]]


class Sample:
    """A library's sample model. Its functions are compiled before any hook is registered."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.model, self.variables, self.run = build()
        self.forward = jax.jit(self.run)
        self.gradient = jax.jit(jax.grad(self.run))
        self.forward(ONE)
        self.gradient(ONE)


class Check(NamedTuple):
    """A small program, with the result that arithmetic gives."""

    feature: str
    run: Callable[[Sample], Any]
    expected: Any
