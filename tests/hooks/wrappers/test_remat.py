"""`remat` changes what is kept for the backward pass, and nothing else."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.models import Training, X, numbers
from tests.nets import BY_INSTANCE_AND_CLASS, Log, Net, Spec, chain, close, dense, scale, warm


def kept(fn, *args):
    """The number of values that the backward pass needs."""
    pullback = jax.eval_shape(lambda: jax.vjp(fn, *args)[1])
    return sum(x.size for x in jax.tree.leaves(pullback))


def wavy():
    return Spec(lambda m, x: jnp.sin(jnp.sin(jnp.sin(m.fc(x)))), fc=dense(0))


@BY_INSTANCE_AND_CLASS
def test_it_keeps_only_the_inputs_while_it_lives(library, by):
    net = Net(library, chain(a=wavy(), b=wavy()))
    forward = jax.jit(lambda x: net(x))
    step, before = warm(jax.grad(lambda p: net.forward(p, X).sum()), net.params), kept(forward, X)
    want = step()
    with jhooks.remat(by(net.model), at="*") as handle, jhooks.remat(by(net.model), at="a"):
        close(step(), want)
        assert kept(forward, X) == 2 * (X.size + 9) < before / 2
        assert repr(handle).startswith("<remat")
    assert kept(forward, X) == before


def test_a_policy_and_a_function(library):
    net = Net(library, Spec(lambda m, x: jax.nn.gelu(m.fc(x)), fc=dense(0)))
    with jhooks.remat(net.model, policy=jax.checkpoint_policies.everything_saveable):
        everything = kept(net, X)
    assert everything // X.size == kept(net, X) // X.size  # But for some scalars.
    with jhooks.remat(net.model, at=":gelu"):
        assert kept(net, X) == X.size + 9 < everything
    with pytest.raises(jhooks.HookError, match="policy"):
        jhooks.remat(net.model, policy="dots")


@pytest.mark.parametrize("at", ["", "*", "**"])
def test_dropout_and_batch_statistics_are_as_without_it(library, at):
    def train(with_remat):
        training = Training(library)
        step, state = jax.jit(training.step, static_argnums=2), training.state
        step(state, X, 2)
        if with_remat:
            jhooks.remat(training.model, at=at)
        for _ in range(3):
            state, loss = step(state, X, 2)
        assert ("optimization_barrier" in step.lower(state, X, 2).as_text()) == with_remat
        return loss, numbers(state)

    close(train(False), train(True))


def test_arguments_and_results_may_be_anything(library):
    def child(m, x, mode, seen, *, mask, repeat):
        seen.append(x)
        x = m.p("w") * x[mask] * repeat if mode == "scale" and mask.any() else x
        return {"z": x, "mode": mode, "count": len(seen)}

    def parent(m, x):
        out = m.a(jnp.sin(x), "scale", seen := [], mask=np.array([True, False]), repeat=2)
        assert (list(out), out["mode"], out["count"]) == (["z", "mode", "count"], "scale", 1)
        return out["z"].sum() + seen[0].sum()

    net = Net(library, Spec(parent, a=Spec(child, w=3.0)))
    step = warm(jax.value_and_grad(net.forward, (0, 1)), net.params, X[0, :2])
    want = step()
    with jhooks.remat(net.model, at="a"):
        close(step(), want)


def test_a_module_may_be_an_argument(library):
    user = Spec(lambda m, x, other: jnp.sin(other(x)))
    net = Net(library, Spec(lambda m, x: m.a(x, other=m.b), a=user, b=scale()))
    with jhooks.remat(net.model, at="a"):
        close(jax.jit(jax.grad(net.forward))(net.params, 1.0), np.cos(3))


def test_hooks_inside_and_on_it_fire_once(library):
    def run(with_remat):
        net, log = Net(library, chain(a=wavy())), Log()
        step = jax.grad(lambda p: net.forward(p, X).sum())
        step = warm(jhooks.capture(step, net.model, at=["**", "a:sin"]), net.params)
        net.on("forward", lambda m, args, out: 2 * out, at=["a", "a.fc", "a:sin#1"])
        net.on("full_backward", lambda m, gi, go: (gi[0] + 1,), at="a:sin#2")
        net.on("forward", log.hook("called"), at="**", host=True)
        jhooks.register_parametrization(net.model, jnp.tanh)
        if with_remat:
            jhooks.remat(net.model, at="**")
        grads, got = step()
        jhooks.remove_all_hooks()
        assert log.read() == ["called"] * 3
        return list(got["output"]), (grads, got)

    (keys, values), (want_keys, want) = run(True), run(False)
    assert keys == want_keys
    close(values, want)


def test_sown_values_come_out():
    model = nn.Sequential([nn.Dense(2)])
    variables = model.init(jax.random.key(0), X)
    run = warm(lambda: model.apply(variables, X, capture_intermediates=True))
    want = run()
    with jhooks.remat(model, at="**"):
        assert jax.tree.structure(run()) == jax.tree.structure(want)
        close(run(), want)


def test_an_error_leaves_an_nnx_model_as_it_was():
    class Failing(nnx.Module):
        def __init__(self):
            self.count = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.count[...] += x
            raise ZeroDivisionError

    def loss(x):
        model = Failing()
        with pytest.raises(ZeroDivisionError):
            model(x)
        return model.count[...] + x

    with jhooks.remat(Failing):
        assert jax.jit(loss)(1.0) == 1


def normalise(norm, x):
    return norm(x, use_running_average=False)


@pytest.mark.parametrize("at", [jhooks.calls(normalise), "runner"], ids=["function", "closure"])
def test_state_that_a_function_changes_comes_out_or_is_refused(at):
    class Runner(nnx.Module):
        def __call__(self, fn, x):
            return fn(x)

    class Model(nnx.Module):
        def __init__(self):
            self.norm, self.runner = nnx.BatchNorm(3, momentum=0, rngs=nnx.Rngs(0)), Runner()

        def __call__(self, x):
            return self.runner(lambda x: normalise(self.norm, x), x)

    with jhooks.remat(model := Model(), at=at):
        nnx.jit(lambda model: model(X))(model)
    close(model.norm.mean[...], X.mean(0))

    class LinenRunner(nn.Module):
        def __call__(self, fn, x):
            return fn(x)

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            norm = nn.BatchNorm()
            return LinenRunner(name="runner")(lambda x: normalise(norm, x), x)

    variables = Linen().init(jax.random.key(0), X)
    with jhooks.remat(Linen, at=at), pytest.raises(jhooks.HookError, match="Linen variables"):
        jax.jit(lambda: Linen().apply(variables, X, mutable="batch_stats"))()


@pytest.mark.parametrize("effect", ["draws", "counts"])
def test_a_linen_setup_that_cannot_run_twice_is_refused(effect):
    class Model(nn.Module):
        def setup(self):
            if effect == "draws":
                self.make_rng("dropout")
            else:
                self.variable("state", "count").value += 1

        def __call__(self, x):
            return x

    options = {"rngs": {"dropout": jax.random.key(0)}, "mutable": "state"}
    with jhooks.remat(Model), pytest.raises(jhooks.HookError, match="second time"):
        jax.jit(lambda n: Model().apply({"state": {"count": n}}, 1.0, **options))(0)


class Cache:
    def __init__(self):
        self.recent = collections.deque()


def test_it_hands_on_what_a_call_puts_into_an_object_among_its_arguments(library):
    def store(m, x, cache):
        cache.square = x**2
        cache.recent.append(x**3)
        return 5 * x

    net = Net(library, Spec(store))

    def loss(x):
        cache = Cache()
        return net(x, cache) + cache.square + cache.recent[0]

    step = warm(jax.grad(loss), 1.0)
    with jhooks.remat(net.model):
        assert step() == 5 + 2 + 3


@pytest.mark.parametrize("how", ["closure", "new object"])
def test_it_warns_of_any_other_tracer_that_escapes(library, how):
    def leak(m, x, keep):
        if how == "closure":
            keep(x**2)
            return x
        return types.SimpleNamespace(square=x**2)

    net = Net(library, Spec(leak))

    def forward(x):
        kept = []
        net(x, lambda value: kept.append(value))

    with pytest.warns(jhooks.HookWarning, match="cannot hand on an array"):
        with jhooks.remat(net.model):
            jax.jit(forward)(1.0)


def test_a_linen_model_that_scans_a_child_of_its_own_class():
    def layers(m, x):
        over_layers = {"variable_axes": {"params": 0}, "length": 2}
        return nn.scan(lambda layer, x, _: (layer(x), None), **over_layers)(m.stack, x, None)[0]

    net = Net("linen", Spec(layers, stack=scale()))
    step = warm(jax.grad(net.forward, 1), {"stack": {"w": jnp.float32([2, 5])}}, 1.0)
    with jhooks.remat(net.model):
        assert step() == 10
