"""A hook that reads a ref sees each new value, with no new trace."""

import jax
import jax.extend.backend
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import Net, chain, close, scale, warm
from tests.oracles.nested import X, transformed


def times(k, kind="forward"):
    """A hook that multiplies by `k()`.

    It must be in this file: jhooks looks for variables only in helpers from the hook's own.
    """
    return lambda module, *values: jax.tree.map(
        lambda x: k() * x, values[-1 if kind == "forward" else 0]
    )


@pytest.mark.parametrize("kind", ["forward", "full_backward_pre", "full_backward"])
@pytest.mark.parametrize(
    "name", ["jit", "remat", "scan", "vmap", "cond", "custom_vjp", "grad", "hvp"]
)
def test_a_new_value_in_a_ref_needs_no_trace(library, kind, name):
    net, traces, ref = Net(library, chain(a=scale(0.5))), [], jax.new_ref(jnp.float32(1))

    def loss(x):
        traces.append(1)
        return jnp.sin(transformed(name, net.forward, net.params, x)).sum()

    step = warm(jax.value_and_grad(loss), X)
    with net.on(kind, times(lambda: 3, kind), at="a"):
        want = step()
    before = step()
    with net.on(kind, times(lambda: ref[...], kind), at="a"):
        close(step(), before)
        ref[...] = jnp.float32(3)
        traces.clear()
        close(step(), want)
    assert traces == []


def test_a_ref_in_a_while_loop_under_capture(library):
    net, ref = Net(library, scale(1.0)), jax.new_ref(jnp.float32(2))
    loop = lambda x: jax.lax.while_loop(lambda x: x < 8, net, x)  # noqa: E731
    run = jax.jit(jhooks.capture(loop, net.model))
    with net.on("forward", times(lambda: ref[...])):
        assert run(1.0)[1]["output"][""] == 8
        ref[...] = jnp.float32(3)
        assert run(1.0)[1]["output"][""] == 9


def test_a_ref_in_shard_map_is_named_before_jax_refuses_it(library):
    net, ref = Net(library, scale()), jax.new_ref(jnp.float32(2))
    with net.on("forward", times(lambda: ref[...])):
        with pytest.raises(jhooks.HookWarning, match="ref.*shard_map"):
            transformed("shard_map", net.forward, net.params, X)
