"""Call numbers follow the program that runs, however often JAX runs its Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import Net, Spec, close, plain, warm
from tests.small_hooks import draw


def scan(body, x):
    return jax.lax.scan(lambda x, _: (body(x), None), x, length=2)[0]


def while_loop(body, x):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, body(c[1])), (0, x))[1]


@pytest.mark.parametrize("loop", [scan, while_loop])
def test_site_key_does_not_count_a_body_that_is_traced_again(library, loop):
    # A carry that starts as an integer is traced again as a float.
    child = Spec(lambda m, x: jnp.float32(x))
    net = Net(library, Spec(lambda m, x: (loop(m.a, x), m.a(1.0)), a=child))
    once, twice = warm(net, np.float32(1)), warm(net, 1)
    with net.on("forward", draw, at="a"):
        assert plain(twice()) == plain(once())


@pytest.mark.parametrize("loop", [scan, while_loop])
@pytest.mark.parametrize(("number", "want"), [(0, 1 + 2 * 10), (1, 1 + 2 * 10), (2, 1 + 10)])
@pytest.mark.parametrize("is_disabled", [False, True], ids=["jit", "disable_jit"])
def test_a_call_in_a_loop_has_one_number(library, loop, number, want, is_disabled):
    relu = jax.nn.relu
    net = Net(library, Spec(lambda m, x: relu(loop(lambda x: relu(relu(x)), x))))
    forward = warm(net, np.float32(1))
    with net.on("forward", lambda m, args, out: out + 10, at=f":relu#{number}"):
        with jax.disable_jit(is_disabled):
            assert forward() == want


def test_a_number_in_a_cond_under_disable_jit_is_refused(library):
    net = Net(library, Spec(lambda m, x: jax.lax.cond(x > 0, jax.nn.relu, jax.nn.relu, x)))
    with pytest.raises(jhooks.HookError, match="only the calls of the branch"):
        with net.on("forward", lambda m, args, out: -out, at=":relu#0"), jax.disable_jit():
            net(1.0)


class Cell(nn.Module):
    def __call__(self, x, _):
        x = jax.nn.relu(jhooks.point(x, "carry")) + jhooks.point(jnp.ones(()), "constant")
        return x, x


def cells(has_trial=True):
    return nn.scan(Cell, length=2, check_constancy_invariants=has_trial)()


@pytest.mark.parametrize("site", ["module", "point"])
def test_site_key_does_not_count_the_trial_of_linens_scan(site):
    models = [nn.Sequential([cells(has_trial)]) for has_trial in (True, False)]
    steps = [warm(model.apply, {}, 1.0, None) for model in models]
    if site == "module":
        jhooks.register_forward_hook(Cell, lambda m, args, out: (out[0], draw()))
    else:
        jhooks.register_value_hook("constant", draw)
    assert plain(steps[0]()) == plain(steps[1]())


@pytest.mark.parametrize(("name", "want"), [("carry", [1, 2]), ("constant", [1, 1])])
def test_a_host_hook_on_a_point_misses_the_trial_of_linens_scan(name, want):
    forward, seen = warm(cells().apply, {}, 1.0, None), []
    with jhooks.register_value_hook(name, seen.append, host=True):
        forward()
    assert plain(seen) == want


def test_a_function_in_a_linen_scan_behind_a_bridge():
    model = nnx.bridge.ToNNX(cells())
    forward = warm(lambda x: model(x, None)[0], 1.0)
    assert plain(dict(jhooks.capture(forward, model, at=":relu")()[1]["output"])) == {
        ":relu": [1, 2]
    }
    assert [row.path for row in jhooks.summary(forward, model)()].count(":relu") == 1
    with jhooks.register_forward_hook(model, lambda m, args, out: 10 * out, at=":relu#0"):
        assert forward() == 111


@pytest.mark.parametrize("share", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize(
    "outer", [jax.jit, lambda f: lambda x: jax.vjp(f, x)[0]], ids=["jit", "vjp"]
)
def test_site_key_counts_each_use_of_a_shared_trace_outside_any_module(share, outer):
    def noise(x):
        return jhooks.point(x, "noise")

    def thrice(f):
        return outer(lambda x: (f(x), f(x), f(x)))(1.0)

    shared = share(noise)
    with jhooks.register_value_hook("noise", draw):
        alone = shared(1.0)  # JAX now has its trace in a cache.
        want = plain(thrice(noise))
        assert len(set(want)) == 3
        close([thrice(shared), thrice(shared)], [want, want])
        assert shared(1.0) == alone


def test_a_step_that_draws_at_a_point_is_traced_once():
    traces = []
    step = jax.jit(lambda x: traces.append(1) or jax.jit(lambda x: jhooks.point(x, "noise"))(x))
    set_trace = type(jax._src.core.trace_ctx).set_trace
    with jhooks.register_value_hook("noise", draw):
        assert step(1.0) == step(1.0) == step(1.0)
    assert len(traces) == 1
    assert type(jax._src.core.trace_ctx).set_trace is set_trace
