"""`stats` and `histogram`, against NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import jhooks
from tests.nets import Net, Spec, close, mesh, plain, statistics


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
    timestamps = np.int32(1_700_000_000 + np.arange(100))
    for x in (np.int32([-(2**31), 2**31 - 1]), timestamps, np.uint32([0, 2**32 - 1])):
        assert jax.jit(jhooks.stats)(x)["std"] == pytest.approx(x.std(), rel=1e-6)
    assert jhooks.stats(jnp.zeros(0))["absmax"] == 0


@pytest.mark.all_cases
@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=["examples", "features"])
def test_stats_of_each_example_of_a_sharded_batch(library, spec):
    net = Net(library, Spec(lambda m, x: jax.nn.relu(x)))
    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    with jax.set_mesh(mesh(explicit=True)):
        read = jax.jit(jhooks.capture(jax.vmap(net), net.model, reduce=jhooks.stats))
        _, got = read(jax.device_put(x, spec))
    want = jax.tree.map(lambda *each: np.stack(each), *map(statistics, np.maximum(x, 0)))
    close(got["output"][""], want)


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


@st.composite
def arrays(draw, dtype):
    """Values of any one size or of many, near a constant, or beside a mask."""
    limits = jnp.finfo(dtype)
    least, largest = max(1e-30, float(limits.tiny)), float(limits.max)
    sizes = st.floats(np.log(least), np.log(largest)).map(np.exp) | st.just(largest)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    shape = draw(st.sampled_from([(1,), (2,), (7, 143)]))
    size = draw(sizes)
    x = draw(
        st.sampled_from(
            [
                rng.normal(size=shape) * size,
                rng.normal(size=shape) * np.geomspace(least, size, shape[-1]),
                np.full(shape, size),
                -size * (1 + 3 * float(limits.eps) * rng.normal(size=shape)),
                np.where(rng.random(shape) < 0.5, -largest, rng.normal(size=shape)),
                np.where(rng.random(shape) < 0.9, 0, size),
            ]
        )
    )
    return np.where(abs(x) < least, 0, x).clip(-largest, largest).astype(dtype)


DTYPES = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
jitted_stats = jax.jit(jhooks.stats)
jitted_histogram = jax.jit(jhooks.histogram, static_argnums=1)


def check_stats(got, x):
    got, want = plain(got), statistics(x)
    # A mean may cancel, so it can be right only to the size of the values.
    size = abs(x.astype(np.float64)).mean()
    assert got.pop("mean") == pytest.approx(want.pop("mean"), rel=0, abs=1e-6 * size)
    assert got.pop("std") == pytest.approx(want.pop("std"), rel=1e-5, abs=1e-9 * size)
    assert got == pytest.approx(want, rel=1e-6, abs=0)


@DTYPES
@SEEDED
@given(data=st.data())
def test_stats_are_those_of_float64(dtype, data):
    x = data.draw(arrays(dtype))
    check_stats(jitted_stats(x), x)


@DTYPES
@SEEDED
@given(data=st.data(), bins=st.sampled_from([1, 3, 64]))
def test_a_histogram_is_that_of_float64(dtype, data, bins):
    x = data.draw(arrays(dtype))
    counts, edges = jitted_histogram(x, bins)
    x, edges = x.astype(np.float64), np.float64(edges)
    assert np.isfinite(edges).all() and (np.diff(edges) > 0).all()
    assert counts.sum() == x.size and counts.tolist() == np.histogram(x, edges)[0].tolist()
    rounding = 2.0**-22 * abs(edges).max()
    np.testing.assert_allclose(edges, np.linspace(edges[0], edges[-1], bins + 1), 0, rounding)
    if np.ptp(x) > 2 * bins * rounding:
        assert (edges[0], edges[-1]) == (x.min(), x.max())


def test_float64_stays_float64():
    with jax.enable_x64():
        x = np.array([1e300, -3e300])
        close(jax.tree.map(lambda x: x / 1e300, jhooks.stats(x)["std"]), 2)
        assert jhooks.histogram(x, 2).edges.tolist() == pytest.approx([-3e300, -1e300, 1e300])


@pytest.mark.parametrize("size", [1e-30, np.finfo(np.float32).max])
def test_a_watch_pools_values_of_any_size(library, size):
    net = Net(library, Spec(lambda m, x: x))
    x = np.float32([[1, 1], [1, 1], [1, 1], [-1, 0.5], [1, 1]]) * np.float32(size)
    with jhooks.watch(net.model, values="output") as run:
        jax.jit(lambda x: jax.lax.map(net, x))(x)
    check_stats({key.split("/")[-1]: rows[0] for key, rows in run.history.items()}, x)


@pytest.mark.all_cases
def test_a_captured_histogram_pickles_by_its_public_name(net):
    _, got = jhooks.capture(net, net.model, at="a", reduce=jhooks.histogram)(jnp.ones(3))
    pickled = pickle.dumps(got)
    assert b"jhooks._" not in pickled and pickle.loads(pickled)["output"]["a"].counts.sum() == 3
