"""A parameter's gradient may overflow in the sum of its shares, though none of those does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import Net, Spec, chain, close, mesh, scale

SAFE = np.float32([1, 2, 3, 4])
LARGE = np.full(4, 1e38, np.float32)  # The gradient of `a.w` is their sum.

LOSSES = {
    "unrolled": lambda run, xs: [run(x) for x in xs],
    "scan": lambda run, xs: jax.lax.map(run, xs),
    "remat": lambda run, xs: jax.lax.map(jax.checkpoint(run), xs),
    "jit": lambda run, xs: list(map(jax.jit(run), xs)),
}


@pytest.fixture
def net(library):
    return Net(library, chain(a=scale(1e-3), b=Spec(lambda m, x: x + m.p("w"), w=0.0)))


def gradient(net, form):
    def loss(params, xs):
        return jnp.sum(jnp.asarray(LOSSES[form](lambda x: net.forward(params, x), xs)))

    return jax.jit(jax.grad(loss))


@pytest.mark.parametrize("form", LOSSES)
def test_both_finders_name_the_parameter(net, form):
    step, found = gradient(net, form), []
    assert np.isinf(step(net.params, LARGE)["a"]["w"])
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        close(step(net.params, SAFE), [10, 4])
        step(net.params, LARGE)
    assert [finding.step for finding in found] == [1]
    find = jhooks.find_nonfinite(step, net.model)
    assert find(net.params, SAFE) is None
    for finding in (found[0], find(net.params, LARGE)):
        assert (finding.path, finding.phase, finding.origin) == ("a", "backward", "module")
        assert "in the gradient of 'a.w'" in str(finding)


def test_each_finder_checks_only_its_own_parameters(net):
    step, in_a, in_b, in_all = gradient(net, "scan"), [], [], []
    step(net.params, SAFE)
    for at, found in [("a", in_a), ("b", in_b), ("**", in_all)]:
        jhooks.detect_anomaly(net.model, at=at, on_anomaly=found.append)
    step(net.params, LARGE)
    jhooks.flush()
    assert [[x.path for x in found] for found in (in_a, in_b, in_all)] == [["a"], [], ["a"]]


def test_a_sum_on_one_device_is_found(net):
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P(), "check_vma": False}
    step, found = jax.jit(jax.shard_map(gradient(net, "scan"), mesh=mesh(), **specs)), []
    xs = np.concatenate([*[SAFE] * (mesh().size - 1), LARGE])
    step(net.params, xs)
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        step(net.params, xs)
    assert [(x.path, x.phase) for x in found] == [("a", "backward")]


def test_a_cast_of_the_gradient_may_overflow(net):
    def loss(halves, x):
        return net.forward(jax.tree.map(jnp.float32, halves), x)

    step, halves = jax.jit(jax.grad(loss)), jax.tree.map(jnp.float16, net.params)
    find = jhooks.find_nonfinite(step)
    assert find(halves, np.float32(6e4)) is None
    assert "in the gradient of 'a.w'" in str(find(halves, np.float32(7e4)))


def test_a_nan_from_a_penalty_is_not_the_modules(net):
    def loss(params):
        return net.forward(params, 1.0) + jnp.linalg.norm(params["b"]["w"][None])

    found = jhooks.find_nonfinite(jax.grad(loss))(net.params)
    assert (found.path, found.origin) == (None, "between")
    assert "'b.w'" in str(found)
