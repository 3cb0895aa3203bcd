"""A wrapper replaces a call, and may make it any number of times."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jhooks
from tests.nets import Log, Net, Spec, chain, close, scale, warm
from tests.small_hooks import KEY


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
