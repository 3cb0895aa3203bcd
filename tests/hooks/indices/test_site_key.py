"""`site_key` gives each call of each site a random key of its own."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Net, Spec, close, plain, scale, warm
from tests.oracles.nested import in_linen, in_nnx
from tests.small_hooks import KEY, draw


def noise(module, args, out):
    return 0 * out + draw()


@pytest.mark.parametrize("lifted", ["jit", "remat", "scan", "while", "cond"])
@WITH_AND_WITHOUT_JIT
def test_each_site_has_a_key_of_its_own(library, lifted, transform):
    lift = in_linen if library == "linen" else in_nnx
    if lifted == "jit":  # The same jitted function each time, so that its trace is cached.
        cached = nn.jit(lambda m, x: m.a(x)) if library == "linen" else nnx.jit(lambda m, x: m.a(x))
        lift = lambda _, m, x: cached(m, x)  # noqa: E731
    body = Spec(lambda m, x: m.b(lift(lifted, m, lift(lifted, m, x))), a=scale(), b=scale())
    net, seen = Net(library, body), []
    steps = transform(lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=2)[0])
    steps(jnp.ones(2))

    def observe(module, args, out):
        seen.append(float(out[0]))
        assert seen[-1] == pytest.approx(draw())

    with net.on("forward", noise, at="*"), net.on("forward", observe, at="*", host=True):
        steps(jnp.ones(2)), steps(jnp.ones(2))
    count = 2 * (1 + 2 * (2 if lifted in ("scan", "while") else 1))
    assert (len(seen), len(set(seen)), seen[:count]) == (2 * count, count, seen[count:])


def test_a_key_is_the_same_eagerly_compiled_recomputed_and_going_back(library):
    net = Net(library, Spec(lambda m, x: m.a(m.a(x)), a=scale(1.0)))
    step = warm(jax.value_and_grad(net), 1.0)
    with net.on("forward", lambda m, args, out: out * draw(), at="a"):
        want = net(1.0)
        assert not jax.make_jaxpr(net)(1.0).effects
        close(step(), (want, want))
        with jhooks.remat(net.model):
            close(step(), (want, want))
    with net.on("full_backward_pre", lambda m, g: (g[0] * draw(),), at="a"):
        close(step(), (1, want))


def test_a_key_that_cannot_follow_its_loop_is_refused(library):
    net = Net(library, scale())
    custom = jax.custom_jvp(lambda x: net(x))
    custom.defjvps(lambda t, y, x: t)
    with net.on("forward", noise), pytest.raises(jhooks.HookError, match="iteration"):
        jax.lax.scan(lambda x, _: (custom(x), None), 1.0, length=2)
    with pytest.raises(jhooks.HookError, match="outside a hook"):
        jhooks.site_key(KEY)


def test_each_call_of_a_point_outside_any_module_has_its_own_key():
    thrice = warm(lambda: [jhooks.point(0.0, "p") for _ in range(3)])
    with jhooks.register_value_hook("p", lambda x: draw()):
        assert len(set(plain(thrice()))) == 3
