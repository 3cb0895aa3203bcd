"""`stats` and `histogram`, against NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import close, plain


def test_stats_accumulate_in_float32():
    x = np.random.default_rng(0).normal(100, 1, 50_000).astype(jnp.bfloat16)
    x[:500] = 0
    wide = x.astype(np.float64)
    want = {"mean": wide.mean(), "std": wide.std(), "absmax": wide.max(), "zeros": 0.01}
    assert plain(jax.jit(jhooks.stats)(x)) == pytest.approx(want | {"nonfinite": 0}, rel=1e-4)


def test_stats_of_unusual_arrays():
    assert jhooks.stats(jnp.array([1, jnp.nan, -jnp.inf]))["nonfinite"] == 2
    assert jhooks.stats(jnp.array([3 + 4j]))["absmax"] == 5
    assert jhooks.stats(jnp.array([True, False]))["zeros"] == 0.5
    assert jhooks.stats(jnp.zeros(0))["absmax"] == 0


@pytest.mark.parametrize(
    "x",
    [
        np.random.default_rng(0).normal(size=(30, 40)).astype(np.float32),
        np.float32([3, 3, 3]),
        np.float32([]),
        np.float32([0, 1, np.nan, np.inf, -np.inf, 64]),
        np.arange(129),
        np.array([True, False, True]),
        np.float32(2),
    ],
)
def test_histogram_is_numpys_of_the_finite_values(x):
    counts, edges = jax.jit(jhooks.histogram)(x)
    numbers = np.float32(x).ravel()
    want_counts, want_edges = np.histogram(numbers[np.isfinite(numbers)], 64)
    assert counts.tolist() == want_counts.tolist()
    close(edges, want_edges)


@pytest.mark.parametrize("x", [[-3e38, 0, 3e38], [1, 1 + 2e-7], [1e30, 1e30], [0, 1e-38]])
def test_histogram_counts_each_value_once_at_the_ends_of_float32(x):
    counts, edges = jhooks.histogram(jnp.float32(x))
    assert counts.sum() == len(x) and counts.min() >= 0 and (edges[1:] >= edges[:-1]).all()


@pytest.mark.all_cases
def test_a_captured_histogram_pickles_by_its_public_name(net):
    _, got = jhooks.capture(net, net.model, at="a", reduce=jhooks.histogram)(jnp.ones(3))
    pickled = pickle.dumps(got)
    assert b"jhooks._" not in pickled and pickle.loads(pickled)["output"]["a"].counts.sum() == 3
