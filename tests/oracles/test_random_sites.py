"""Each row of a summary, given as `at`, selects that call and no other."""

import random

import jax
import numpy as np
import pytest

import jhooks
from tests.nets import close
from tests.oracles.random_models import Plain, build, draw
from tests.oracles.seeds import REQUESTED, for_each_seed

ROWS = None if REQUESTED else 6  # Each row costs two compiles.
X = np.float32(0.5)


def add_one_at(model, row):
    if row.kind == "point":
        return jhooks.register_value_hook(row.path, lambda x: x + 1)
    return jhooks.register_forward_hook(model, lambda module, args, out: out + 1, at=row.path)


@pytest.mark.all_cases
@pytest.mark.needs("eager")
@for_each_seed(quick=1, full=2)
@pytest.mark.parametrize(
    "bridged", [pytest.param(False, marks=pytest.mark.full), True], ids=["alone", "bridged"]
)
def test_a_row_selects_its_call_alone(library, bridged, seed):
    node = draw(seed, library, bridged)
    model, forward = build(node)
    jitted = jax.jit(forward)
    eager = jhooks.eager(forward, model)
    plain = Plain(node, X)
    close(jitted(X), plain.output)

    rows = jhooks.summary(jitted, model)(X)
    assert len({row.path for row in rows}) == len(rows) == len(plain.values)
    pairs = list(zip(rows, plain.values, strict=True))
    for row, site in random.Random(seed).sample(pairs, min(ROWS or len(pairs), len(pairs))):
        _, got = jax.jit(jhooks.capture(jitted, model, at=row.path))(X)
        assert list(got["output"]) == [row.path]
        close(got["output"][row.path].ravel(), np.array(plain.values[site]))

        want = Plain(node, X, edited=site).output
        with add_one_at(model, row):
            close(jitted(X), want)
            close(eager(X), want)
