"""Wrappers, `site_key` and `remove_all_hooks(target)`."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Log, Net, Spec, chain, close, plain, scale, warm
from tests.oracles.nested import in_linen, in_nnx
from tests.small_hooks import KEY, draw


def wrap(net, hook, **options):
    return jhooks.register_forward_wrapper(net.model, hook, **options)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_wrapper_runs_its_module_any_number_of_times(library, count):
    net, log = Net(library, chain(a=chain(b=scale(2.0)))), Log()
    step = warm(jax.value_and_grad(net.forward, (0, 1)), net.params, 1.0)

    def repeat(module, forward, args, kwargs):
        (x,) = args
        for _ in range(count):
            x = forward(x)
        return x

    with wrap(net, repeat, at="a"):
        net.on("forward", log.hook("a"), at="a", host=True)
        with net.on("forward", log.hook("b"), at="**.b" if count else "a", host=True):
            close(step(), (2**count, count * 2.0 ** (count - 1), 2**count))
        assert log.read() == (["b"] * count + ["a"] if count else ["a", "b"])
    close(step(), (2, 1, 2))


def test_the_order_in_one_call(library):
    net = Net(library, Spec(lambda m, x, *, digit: 10 * x + digit))
    forward = warm(lambda x: net(x, digit=5), 0)

    def around(before, after):
        def hook(module, forward, args, kwargs):
            assert jhooks.current_path() == ""
            return 10 * forward(10 * args[0] + before, **kwargs) + after

        return hook

    net.on("forward", lambda m, args, out: 10 * out + 9)
    wrap(net, around(3, 7)), wrap(net, around(4, 6)), wrap(net, around(2, 8), prepend=True)
    net.on("forward_pre", lambda m, args: 10 * args[0] + 1)
    assert forward() == 123456789


def test_backward_hooks_enclose_the_wrappers(library):
    net, log = Net(library, scale(2.0)), Log()
    step = warm(jax.grad(net), 1.0)
    wrap(net, lambda m, forward, args, kwargs: 5 * forward(3 * args[0]))
    net.on("full_backward", log.hook(), host=True)
    assert (step(), log.read()) == (30, [((30,), (1,))])


def test_a_wrapper_swaps_a_function_and_keeps_the_hooks_inside(library):
    net = Net(library, Spec(lambda m, x: jax.nn.silu(x) + jax.nn.relu(x)))
    forward = warm(net, -1.0)
    wrap(net, lambda m, forward, args, kwargs: jax.nn.relu(1.0) * forward(*args))
    wrap(net, lambda m, forward, args, kwargs: jnp.sin(*args), at=":relu")
    wrap(net, lambda m, forward, args, kwargs: forward(*args) + forward(*args), at=":silu")
    net.on("forward", lambda m, args, out: 3.0, at=":sigmoid")
    close(forward(), -6 + np.sin(-1))


def test_a_wrapper_that_returns_nothing_is_refused(library):
    net = Net(library, scale())
    with pytest.raises(jhooks.HookError, match="4 arguments"):
        wrap(net, lambda module, args, out: out)
    with wrap(net, lambda m, forward, args, kwargs: forward(*args) and None):
        with pytest.raises(jhooks.HookError, match="returned None"):
            net(1.0)
    assert net(1.0) == 3


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.Dense(2, name="first")(x)) * self.param("w", nn.initializers.ones, ())


class Setup(nn.Module):
    def setup(self):
        self.fc = nn.Dense(2)

    def __call__(self, x):
        return self.fc(x)


@pytest.mark.parametrize("cls", [Compact, Setup])
@pytest.mark.parametrize("with_remat", [False, True])
def test_a_linen_wrapper_creates_members_and_leaves_the_modules_own(cls, with_remat):
    child, x = cls(), jnp.ones(2)
    model = nn.Sequential([child, child])
    before = jax.jit(model.init)(KEY, x)["params"]["layers_0"]

    def adapt(module, forward, args, kwargs):
        extra = nn.Dense(2, name="adapter")(*args) * module.param("k", lambda _: jnp.float32(2))
        return forward(forward(*args)) + extra

    jhooks.register_forward_wrapper(model, adapt, at=cls)
    if with_remat:
        jhooks.remat(model, at=cls)
    variables = jax.jit(model.init)(KEY, x)
    got = jax.jit(model.apply)(variables, x)
    jhooks.remove_all_hooks()
    own = dict(variables["params"]["layers_0"])
    adapter, k = own.pop("adapter"), own.pop("k")
    assert jax.tree.structure(own) == jax.tree.structure(before)
    for _ in range(2):
        twice = child.apply({"params": own}, child.apply({"params": own}, x))
        x = twice + k * nn.Dense(2).apply({"params": adapter}, x)
    close(got, x)


def test_only_wrappers_run_in_init():
    model = nn.Sequential([jnp.abs])
    jhooks.register_forward_hook(model, lambda m, args, out: out + 100, at=["", ":abs"])
    jhooks.register_forward_wrapper(model, lambda m, f, args, kw: 2 * f(*args), at=["", ":abs"])
    assert model.init_with_output(KEY, 1.0)[0] == 4


def test_a_wrapper_cannot_take_the_automatic_name_of_a_submodule():
    with jhooks.register_forward_wrapper(Compact, lambda m, f, args, kw: f(nn.Dense(2)(*args))):
        with pytest.raises(flax.errors.NameInUseError, match="Give its modules a `name`"):
            Compact().init(KEY, jnp.ones(2))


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


def test_removing_the_hooks_of_one_target(library):
    net, other, tx = (
        Net(library, scale()),
        Net(library, scale()),
        jhooks.hooked_optimizer(optax.sgd(1)),
    )
    both = warm(lambda x: (net(x), other(x)), 1.0)
    for target, amount in [(net.model, 1), (other.model, 10), (net.cls, 100)]:
        jhooks.register_forward_hook(target, lambda m, args, out, k=amount: out + k)
    jhooks.register_module_forward_hook(lambda m, args, out: out + 1000)
    jhooks.register_parametrization(net.model, lambda w: 2 * w)
    jhooks.register_step_pre_hook(tx, lambda grads, state, params: grads)
    assert plain(both()) == (1107, 1113)
    jhooks.remove_all_hooks(net.model)
    assert plain(both()) == (1103, 1113)
    jhooks.remove_all_hooks(net.cls), jhooks.remove_all_hooks(tx)
    assert (plain(both()), len(jhooks.list_hooks())) == ((1003, 1013), 2)
    with pytest.raises(jhooks.HookError, match="Expected a Flax module"):
        jhooks.remove_all_hooks(net.params)
    assert len(jhooks.list_hooks()) == 2


def test_each_call_of_a_point_outside_any_module_has_its_own_key():
    thrice = warm(lambda: [jhooks.point(0.0, "p") for _ in range(3)])
    with jhooks.register_value_hook("p", lambda x: draw()):
        assert len(set(plain(thrice()))) == 3
