"""The model computes with `hook(parameter)`, and the stored parameter never changes."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.models import Training, X, numbers
from tests.nets import (
    BY_INSTANCE_AND_CLASS,
    Net,
    Spec,
    chain,
    close,
    dense,
    in_torch,
    mesh,
    plain,
    scale,
    warm,
)
from tests.oracles.nested import LIFTED, in_linen, in_nnx
from tests.small_hooks import KEY, double

on = jhooks.register_parametrization


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize("at", ["a.w", "a", "**.a.*", lambda path, w: path == "a.w"])
def test_it_comes_and_goes_and_composes_in_order(library, by, at):
    net = Net(library, chain(a=scale(3.0), b=scale(5.0)))
    step = warm(jax.value_and_grad(net.forward), net.params, 1.0)
    with on(by(net.model), jnp.square, at=at), on(by(net.model), lambda w: w + 1, at=at) as second:
        assert plain(step()) == (50, {"a": {"w": 30}, "b": {"w": 10}})
        assert plain(jhooks.state_dict(net.model, **net.saved)) == {"a.w": 3, "b.w": 5}
        second.disable()
        assert (step()[0], net(1.0)) == (45, 45)
    assert step()[0] == 15


def test_gradients_reach_what_the_hook_closes_over(library):
    net = Net(library, chain(a=scale(3.0)))

    def loss(k):
        with on(net.model, lambda w: w * k):
            return net.jitted(net.params, 2.0)

    net.jitted(net.params, 2.0)
    assert plain(jax.jit(jax.value_and_grad(loss))(5.0)) == (30, 6)


@pytest.mark.all_cases
@pytest.mark.parametrize("lifted", LIFTED)
def test_it_applies_once_under_each_lifted_transform(library, lifted):
    lift = in_linen if library == "linen" else in_nnx
    net = Net(library, Spec(lambda m, x: m.a(lift(lifted, m, m.a(x))), a=scale(1.5)))
    forward = jax.jit(net.forward)
    want = forward({"a": {"w": jnp.float32(3)}}, jnp.ones(2))
    with on(net.model, double):
        close(forward(net.params, jnp.ones(2)), want)


class LinenTied(nn.Module):
    def setup(self):
        self.embed, self.head = nn.Embed(3, 2), nn.Dense(3, use_bias=False)

    def __call__(self, tokens):
        table = self.variables["params"]["embed"]["embedding"]
        x = self.embed(tokens) + self.embed.get_variable("params", "embedding")[0]
        return self.embed.attend(x) + self.head.apply({"params": {"kernel": table.T}}, x)


class NnxTied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(3, 2, rngs=nnx.Rngs(0))
        self.table = self.embed.embedding

    def __call__(self, tokens):
        x = self.embed(tokens) + self.embed.embedding[0]
        return self.embed.attend(x) + x @ self.table.T


@pytest.mark.parametrize("at", ["embed.embedding", "**"])
def test_a_tied_parameter_is_changed_once_for_every_reader(library, at):
    tokens, paths = jnp.arange(2), []
    model = LinenTied() if library == "linen" else NnxTied()
    table = jax.random.normal(KEY, (3, 2))
    state = {"params": {"embed": {"embedding": table}}}

    def apply(state):
        if library == "linen":
            return model.apply(state, tokens)
        return nnx.merge(nnx.graphdef(model), state["params"])(tokens)

    def shuffle(w):
        paths.append(jhooks.current_path())
        return w[::-1] + 1

    forward, new = warm(apply, state), table[::-1] + 1
    with on(model, shuffle, at=at):
        close(forward(), 2 * (new[tokens] + new[0]) @ new.T)
    assert paths == ["embed.embedding"]


class LinenGain(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x * self.param("w", nn.initializers.ones, (2,)), None


class LinenGains(nn.Module):
    @nn.compact
    def __call__(self, x):
        scanned = nn.scan(
            LinenGain, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        x, _ = scanned(name="layers")(x * self.param("w", nn.initializers.ones, (2,)), None)
        return x * self.variables["params"]["w"]


class NnxGain(nnx.Module):
    def __init__(self, *shape):
        self.w = nnx.Param(jnp.ones(shape))


class NnxGains(nnx.Module):
    def __init__(self):
        self.layers, self.w = NnxGain(3, 2), nnx.Param(jnp.ones(2))

    def __call__(self, x):
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry, "length": self.layers.w.shape[0]}
        return nnx.scan(lambda x, layer: x * layer.w, **axes)(x * self.w, self.layers) * self.w


@pytest.mark.parametrize("at", ["layers.w", lambda path, w: w.ndim == 1 and path != "w"])
def test_each_layer_of_a_scan_is_seen_alone(library, at):
    x, model = jnp.ones(2), LinenGains() if library == "linen" else NnxGains()
    state = model.init(KEY, x) if library == "linen" else model
    apply = model.apply if library == "linen" else lambda model, x: model(x)
    step = jax.jit(jax.value_and_grad(lambda state: apply(state, x).sum()))
    step(state)
    with on(model, lambda w: w.reshape(2) * (2 + jhooks.scan_index()), at=at):
        value, grads = step(state)
    close((value, grads), (48, np.full((3, 2), 24), np.full(2, 48)))


def test_a_partitioned_parameter_keeps_its_sharding(library):
    x, init, devices = jnp.ones(4), nn.initializers.ones, mesh()
    with jax.set_mesh(devices):
        if library == "linen":
            model = nn.Dense(4, kernel_init=nn.with_partitioning(init, (None, "d")))
            state, apply = jax.jit(model.init)(KEY, x), model.apply
        else:
            init = nnx.with_partitioning(init, (None, "d"))
            state = model = nnx.Linear(4, 4, kernel_init=init, rngs=nnx.Rngs(0))
            apply = lambda model, x: model(x)  # noqa: E731
        step = jax.jit(jax.value_and_grad(lambda state: apply(state, x).sum()))
        _, before = step(state)
        with on(model, double, at="kernel"):
            value, grads = step(state)
            assert jax.tree.structure(grads) == jax.tree.structure(state)
    close((value, grads), (32, np.ones(4), np.full((4, 4), 2)))
    assert jax.tree.leaves(grads)[1].sharding == jax.tree.leaves(before)[1].sharding


def test_training_updates_the_stored_parameters(library):
    def train(at_gradient):
        training = Training(library, optax.sgd(0.1))
        step, state = jax.jit(training.step, static_argnums=2), training.state
        step(state, X, 2)
        with at_gradient(training.model):
            return numbers(step(state, X, 2)[0])

    flip = lambda w: 2 * jax.lax.stop_gradient(w) - w  # noqa: E731
    flipped = train(lambda model: on(model, flip, at="out"))
    hook = lambda m, g: (-g[0],)  # noqa: E731

    def by_hooks(model):
        jhooks.register_full_backward_pre_hook(model, hook, at="out")
        return jhooks.register_full_backward_hook(model, lambda m, gi, go: (-gi[0],), at="out")

    close(flipped, train(by_hooks))


def test_an_optimizer_inside_a_method_sees_what_is_stored():
    class Trainer(nnx.Module):
        def __init__(self):
            self.model = NnxGain()
            self.optimizer = nnx.Optimizer(self.model, optax.sgd(1.0), wrt=nnx.Param)

        def __call__(self):
            grads = nnx.grad(lambda model: 1 * model.w)(self.model)
            self.optimizer.update(self.model, grads)
            return grads

    trainer = Trainer()
    before = jax.tree.structure(trainer())
    with on(NnxGain, lambda w: 3 * w + 10):
        assert jax.tree.structure(trainer()) == before
    assert trainer.model.w[...] == -3


@pytest.mark.parametrize("failing", ["hook", "model"])
def test_an_error_leaves_the_model_as_it_was(library, failing):
    net = Net(library, chain(a=scale(), b=Spec(lambda m, x: 1 / int(x - 6))))
    model = net.model.bind({"params": net.params}) if library == "linen" else net.model
    structure = jax.tree.structure(net.model)
    assert model(2.5) == 1
    with on(net.model, double if failing == "model" else lambda w: 1 / 0):
        with pytest.raises(ZeroDivisionError):
            model(1.0)
    assert (model(2.5), model.a.p("w"), jax.tree.structure(net.model)) == (1, 3, structure)


def test_a_bound_linen_module_follows_the_hook():
    net = Net("linen", chain(a=scale()))
    early, late = (net.model.bind({"params": net.params}) for _ in range(2))
    assert early(1.0) == 3
    with on(net.model, double):
        assert (early(1.0), late(1.0), early(1.0), late(1.0)) == (6, 6, 6, 6)
    assert (early(1.0), late(1.0)) == (3, 3)


def test_a_bound_linen_module_refuses_what_setup_has_computed():
    class Derived(nn.Module):
        def setup(self):
            self.negative = -self.param("w", lambda _: 1.0)

        def __call__(self):
            return self.negative

    bound = Derived().bind(variables := {"params": {"w": jnp.float32(3)}})
    bound()
    with on(Derived, double):
        assert Derived().apply(variables) == -6
        with pytest.raises(jhooks.HookError, match="setup"):
            bound()


def test_threads_share_an_nnx_model():
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    def work(_):
        return {(float(model(jnp.ones(1))[0]), float(model.kernel[0, 0])) for _ in range(50)}

    with on(model, double), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(work, range(4))) == {(2, 1)}


def test_mistakes(library):
    net = Net(library, chain(fc=dense(0)))
    with pytest.raises(jhooks.HookError, match="1 arguments"):
        on(net.model, lambda module, w: w)
    with on(net.model, lambda w: w[0]), pytest.raises(jhooks.HookError, match=r"'fc.w'.*\(3,\)"):
        net(X)
    expected = (
        pytest.warns(jhooks.HookWarning) if library == "linen" else pytest.raises(jhooks.HookError)
    )
    with expected as caught, on(net.model, double, at="fc.weight"):
        net(X)
    assert "closest paths are 'fc.w'" in str(
        caught[0].message if library == "linen" else caught.value
    )
    with pytest.warns(jhooks.HookWarning, match="'fc.w'"), on(net.cls, double, at="fc.weight"):
        net(X)


def compare_with_torch(torch, net, reference, params, wrt):
    want = reference(torch.tensor(X)).square().sum()
    want.backward()
    close(net(params), (want.detach(), *(x.grad for x in wrt)), 1e-4)


def test_pruning_matches_pytorch(library, torch):
    from torch.nn.utils import prune

    spec = chain(a=dense(0), b=dense(1))
    net, reference = Net(library, spec), in_torch(torch, spec)
    prune.l1_unstructured(reference.a, "w", amount=4)
    step = jax.jit(jax.value_and_grad(lambda p: jnp.square(net.forward(p, X)).sum()))
    step(net.params)
    size = abs(net.params["a"]["w"])
    mask = size > jnp.sort(size.ravel())[3]
    with on(net.model, lambda w: mask * w, at="a.w"):
        compare_with_torch(torch, step, reference, net.params, [reference.a.w_orig, reference.b.w])


def test_weight_normalisation_matches_pytorch(library, torch):
    spec = chain(a=dense(0))
    net, reference = Net(library, spec), in_torch(torch, spec)
    torch.nn.utils.parametrizations.weight_norm(reference.a, "w", dim=1)
    originals, gain = reference.a.parametrizations.w, np.float32([[1, 2, 3]])
    originals.original0.data = torch.tensor(gain)

    def loss(learned):
        gain, params = learned
        with on(net.model, lambda v: gain * v / jnp.linalg.norm(v, axis=0), at="a.w"):
            return jnp.square(net.jitted(params, X)).sum()

    net.jitted(net.params, X)
    step, wrt = jax.jit(jax.value_and_grad(loss)), [originals.original0, originals.original1]
    compare_with_torch(torch, step, reference, (gain, net.params), wrt)


def test_a_hook_may_return_an_array_that_exists_already(library):
    net, constant = Net(library, chain(a=scale(2.0), b=scale(5.0))), jnp.float32(7)
    model = net.model.bind({"params": net.params}) if library == "linen" else net.model
    with on(net.model, lambda w: constant):
        assert model(1.0) == 49
    assert model(1.0) == 10
    with on(net.model, lambda w: net.params["b"]["w"], at="a"), on(net.model, double, at="b"):
        assert net(1.0) == 50


@pytest.mark.parametrize("norm", [nnx.WeightNorm, nnx.SpectralNorm])
def test_an_nnx_model_may_not_store_what_the_hook_gave(norm):
    model = norm(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    before = model.layer_instance.kernel[...]
    with on(model, jnp.triu, at="**.kernel"), pytest.raises(jhooks.HookError, match="for good"):
        model(X)
    close(model.layer_instance.kernel[...], before, 0)


def test_linens_mapped_variables_are_refused():
    model = nn.WeightNorm(nn.Dense(3))
    variables = model.init(KEY, X)
    with on(model, jnp.triu, at="**.kernel"), pytest.raises(jhooks.HookError, match="WeightNorm"):
        model.apply(variables, X)
