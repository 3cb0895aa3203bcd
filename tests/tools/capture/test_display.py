"""How captured values are shown and logged."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import Net, chain, scale


@pytest.fixture
def capture(library):
    net = Net(library, chain(fc=scale()))
    stack = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=2)[0].sum()  # noqa: E731
    return lambda x, **options: jax.jit(jhooks.capture(jax.grad(stack), **options))(x)[1]


def test_scalars_are_flat_python_floats(capture):
    got = capture(jnp.array([1.0, 3.0]), values=["output", "grad_input"], reduce=jhooks.stats)
    scalars = got.scalars()
    assert len(scalars) == 2 * 2 * 2 * 5
    assert {type(value) for value in scalars.values()} == {float}
    assert scalars["output/fc[1]/mean"] == 18
    assert scalars["grad_input/(root)[0]/0.absmax"] == 9


def test_scalars_feed_tensorboard(capture, optional, tmp_path):
    tensorboard = optional("tensorboardX")
    with tensorboard.SummaryWriter(tmp_path) as writer:
        for tag, value in capture(jnp.ones(2), reduce=jhooks.stats).scalars().items():
            writer.add_scalar(tag, value, 0)
    (events,) = tmp_path.iterdir()
    assert events.read_bytes().count(b"/absmax") == 4


def test_scalars_of_whole_activations_are_refused(capture):
    with pytest.raises(jhooks.HookError, match="reduce=jhooks.stats"):
        capture(jnp.ones(1000)).scalars()


def rows(got):
    return [line.split() for line in str(got).splitlines() if "──" not in line]


def test_a_capture_prints_as_a_table(capture):
    x = jnp.array([1.0, 3.0])
    assert rows(capture(x, at="fc")) == [
        ["kind", "path", "type", "mean", "min", "max"],
        ["output", "fc", "float32[2,", "2]", "12", "3", "27"],
    ]
    assert rows(capture(x, at="fc", reduce=jhooks.stats)["output"]) == [
        ["path", "absmax", "mean", "nonfinite", "std", "zeros"],
        ["fc[0]", "9", "6", "0", "3", "0"],
        ["fc[1]", "27", "18", "0", "9", "0"],
    ]


def test_a_traced_capture_prints_its_types(library):
    net, shown = Net(library, scale()), []
    jax.jit(lambda x: shown.append(rows(jhooks.capture(net)(x)[1])))(jnp.ones(2))
    assert shown == [[["kind", "path", "type"], ["output", "(root)", "float32[2]"]]]


def test_a_capture_renders_in_a_notebook(capture):
    page = capture(jnp.ones(2), at="fc")._repr_html_()
    assert "Values" in page
    assert "&#x27;fc&#x27;" in page
