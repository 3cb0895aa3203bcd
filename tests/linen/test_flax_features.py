"""Hooks beside Linen's own interceptors, `sow` and lifted methods."""

import jax
import pytest
from flax import linen as nn

import jhooks
from tests.nets import Linen, Net, chain, plain, scale
from tests.small_hooks import add_one


@pytest.mark.parametrize("first", ["interceptor", "hook"])
def test_a_users_interceptor_runs_outside_the_hooks_in_any_order_of_entry(first):
    def times_ten(body, args, kwargs, context):
        out = body(*args, **kwargs)
        return 10 * out if context.method_name == "__call__" else out

    net, add_one = Net("linen", scale()), lambda m, args, out: out + 1
    handle = net.on("forward", add_one) if first == "hook" else None
    with nn.intercept_methods(times_ten):
        handle = handle or net.on("forward", add_one)
        assert jax.jit(lambda x: net(x))(1.0) == 40
        handle.remove()
        assert net(1.0) == 30
    assert net(1.0) == 3


def test_linen_sow_and_capture_intermediates():
    net = Net("linen", chain(a=scale()))
    net.on("forward", lambda m, args, out: (m.sow("intermediates", "raw", out), None)[1], at="a")
    net.on("forward", lambda m, args, out: out + 1, at="a")
    step = jhooks.capture(lambda x: net(x, capture_intermediates=True), at="a")
    (_, sown), got = jax.jit(step)(1.0)
    assert plain(sown["intermediates"]["a"]) == {"raw": (3,), "__call__": (4,)}
    assert got["output"]["a"] == 4


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
def test_a_lifted_method_of_an_unbound_module_does_as_it_does_without_hooks(lift):
    class Sampler(nn.Module):
        @lift
        def start(self, x):
            return 2 * x

    def outcome():
        try:
            return float(Sampler().start(1.0))
        except Exception as error:
            return type(error), str(error)

    want = outcome()
    with jhooks.register_forward_hook(Linen, add_one):
        assert outcome() == want
        assert Net("linen", scale())(1.0) == 4
