"""Of the gradient of a `reduced` array, each device has one term of a sum."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import Log, Net, Spec, mesh, plain, warm


@pytest.fixture
def case(library):
    """A model that is given a reduced weight, and the gradient for it, which is 10."""
    with jax.set_mesh(mesh(explicit=True)):
        w = jax.device_put(jnp.ones((1, 1)), jax.P(None, None, reduced={"d"}))
        batch = jax.device_put(jnp.arange(1.0, 5.0)[:, None], jax.P("d", None))
        net = Net(library, Spec(lambda m, w, batch: batch @ jhooks.point(w, "w")))
        grad = jax.grad(lambda w, batch: net(w, batch).sum())
        yield net, warm(lambda w, batch: jax.reshard(grad(w, batch), jax.P()).sum(), w, batch)


def test_a_hook_edits_it(case):
    net, step = case
    with jhooks.register_hook("w", lambda g: g + g):
        assert step() == 20
    with net.on("full_backward", lambda m, gi, go: (gi[0] + gi[0], gi[1])):
        assert step() == 20
    with net.on("full_backward", lambda m, gi, go: (None, gi[1])):
        assert step() == 0


@pytest.mark.parametrize(("reduce", "want"), [(None, [[10]]), (jnp.max, 10)])
def test_a_host_hook_gets_the_sum(case, reduce, want):
    (net, step), log = case, Log()
    jhooks.register_hook("w", log.append, host=True, reduce=reduce)
    net.on("full_backward", lambda m, gi, go: log.append(gi[0]), host=True, reduce=reduce)
    assert step() == 10
    assert plain(log.read()) == [want, want]


def test_the_tools_reduce_the_sum(case):
    net, step = case
    _, got = jhooks.capture(step, net.model, at="w", values="grad_output", reduce=jhooks.stats)()
    assert got["grad_output"]["w"]["mean"] == 10
    assert jhooks.find_nonfinite(step, net.model)() is None
    with jhooks.detect_anomaly(net.model):
        assert step() == 10
