"""`watch` under each transform, against `capture` and plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import ONE, Net, Spec, chain, close, dense, mesh, scale, warm

KINDS = ("input", "output", "grad_output")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.relu(nn.Dense(3, name="fc")(x)), None


class LinenRegressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        rngs = {"params": True}
        stack = nn.scan(nn.remat(LinenBlock), {"params": 1}, split_rngs=rngs, length=4)
        x, _ = stack(name="layers")(x, None)
        return nn.Dense(1, name="head")(x)


class NnxBlock(nnx.Module):
    def __init__(self, key):
        self.fc = nnx.Linear(3, 3, rngs=nnx.Rngs(key))

    def __call__(self, x, _):
        return x + nnx.relu(self.fc(x)), None


class NnxRegressor(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(NnxBlock, out_axes=1)(jax.random.split(jax.random.key(0), 4))
        self.head = nnx.Linear(3, 1, rngs=nnx.Rngs(1))

    def __call__(self, x):
        layer = nnx.remat(lambda x, block: block(x, None)[0])
        return self.head(
            nnx.scan(layer, in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)(x, self.layers)
        )


class Stack:
    """Scanned and rematerialised layers. As in MaxText, their parameters are stacked on axis 1."""

    def __init__(self, library):
        if library == "linen":
            self.block, self.linear = LinenBlock, nn.Dense
            self.params = LinenRegressor().init(jax.random.key(0), X)["params"]
            self.forward = lambda params, x: LinenRegressor().apply({"params": params}, x)
        else:
            self.block, self.linear = NnxBlock, nnx.Linear
            graphdef, state = nnx.split(NnxRegressor())
            self.params = nnx.to_pure_dict(state)
            self.forward = lambda params, x: nnx.merge(graphdef, params)(x)

    def loss(self, params, x):
        return (self.forward(params, x) ** 2).mean()

    def step(self, params, x):
        loss, grads = jax.value_and_grad(self.loss)(params, x)
        return optax.apply_updates(params, jax.tree.map(lambda g: -0.01 * g, grads)), loss


shared_stack = functools.cache(Stack)  # No test changes one, and initialising it is slow.


@pytest.fixture
def stack(library):
    return shared_stack(library)


def watched(run, *target, **options):
    """The record of each step that `run` makes. They must be logged without any removal."""
    logged = {}
    with jhooks.watch(*target, log=lambda values, step: logged.update({step: values}), **options):
        run(), jax.effects_barrier()
        records = dict(logged)
    assert list(records) == sorted(records) == list(logged)
    return records


def captured(fn, *args, values=KINDS, at="**"):
    return jhooks.capture(fn, at=at, values=values, reduce=jhooks.stats)(*args)[1]


def same(got, want):
    assert sorted(got) == sorted(want)
    close(got, want)


def test_training_is_unchanged_and_the_records_are_those_of_capture(stack):
    step = jax.jit(stack.step, donate_argnums=0)

    def train(before_step=lambda params: None):
        params, losses = jax.tree.map(jnp.copy, stack.params), []
        for _ in range(5):
            before_step(params)
            old = params
            params, loss = step(params, X)
            assert all(x.is_deleted() for x in jax.tree.leaves(old))
            losses.append(loss)
        return params, losses

    want, results = [], []
    plain = train(lambda params: want.append(captured(stack.step, params, X).scalars()))
    records = watched(lambda: results.append(train()), values=KINDS, every=2)
    assert list(records) == [0, 2, 4] and "grad_output/layers.fc[3]/std" in records[0]
    for number, values in records.items():
        same(values, want[number])
    close(results[0], plain, 1e-6)


@pytest.mark.parametrize("by_target", [True, False])
def test_each_scanned_layer_has_its_parameters_and_their_gradients(stack, by_target):
    step = warm(jax.grad(stack.loss), stack.params, X)
    trees = {"param": stack.params, "param_grad": step()}
    where = {"target": stack.block} if by_target else {"at": stack.block}
    records = watched(step, **where, values=list(trees), reduce=jnp.sum)
    want = {
        f"{kind}/layers.fc.{name}[{i}]": x[:, i].sum()
        for kind, tree in trees.items()
        for name, x in tree["layers"]["fc"].items()
        for i in range(4)
    }
    same(records[0], want)


@pytest.mark.full
@pytest.mark.parametrize("form", ["scan of grad", "grad of scan", "unrolled", "while"])
def test_each_microbatch_is_a_step(stack, form):
    parts, grad = X.reshape(4, 2, 3), jax.grad(stack.loss)

    def accumulate(params, parts):
        if form == "scan of grad":
            return jax.lax.map(lambda x: grad(params, x), parts)
        if form == "grad of scan":
            return jax.grad(lambda p: jax.lax.map(lambda x: stack.loss(p, x), parts).sum())(params)
        if form == "unrolled":
            loss = jax.jit(stack.loss)
            return jax.grad(lambda p: sum(loss(p, x) for x in parts))(params)
        count = parts.size // 6 + (parts.sum() > 99)
        return jax.lax.fori_loop(0, count, lambda i, _: grad(params, parts[i]), params)

    step = warm(accumulate, stack.params, parts)
    records = watched(lambda: (step(), step()), values=KINDS, every=3)
    assert list(records) == [0, 3, 6]
    for number, values in records.items():
        same(values, captured(grad, stack.params, parts[number % 4]).scalars())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(f),
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.jit(lambda p, x: jax.jacrev(lambda x: f(p, x) * x[0])(x)),
        lambda f: jax.jit(jax.grad(jax.jit(f))),
        lambda f: jax.jit(jax.grad(jax.checkpoint(jax.checkpoint(f)))),
        lambda f: jax.jit(jax.vmap(jax.grad(f), (None, 0))),
        lambda f: jax.jit(jax.grad(lambda p, x: jax.vmap(f, (None, 0))(p, x).sum())),
        lambda f: jax.jit(
            jax.grad(lambda p, x: jax.lax.cond(x[0, 0] < 9, f, lambda *_: ONE, p, x))
        ),
    ],
)
def test_the_records_are_those_of_capture_under(stack, transform):
    step = functools.partial(transform(stack.loss), stack.params, X)
    want = captured(step).scalars()
    step()
    records = watched(lambda: (step(), step(), step()), values=KINDS, every=2)
    assert list(records) == [0, 2]
    same(records[0], want), same(records[2], want)


def test_a_parameter_that_examples_share_has_one_entry(library):
    net = Net(library, scale(2.0))
    xs, mapped = np.float32([1, 2]), jax.vmap(net.forward, (None, 0))
    options = {"values": ["param", "param_grad"], "reduce": jnp.sum}
    summed = warm(jax.grad(lambda p: mapped(p, xs).sum()), net.params)
    assert watched(summed, **options) == {0: {"param/w": 2, "param_grad/w": 3}}
    each = warm(jax.vmap(jax.grad(net.forward), (None, 0)), net.params, xs)
    assert watched(each, **options) == {
        0: {"param/w": 2, "param_grad/w[0]": 1, "param_grad/w[1]": 2}
    }


def test_repeated_calls_functions_and_points_have_the_keys_of_capture(library):
    def twice(m, x):
        return jnp.tanh(jhooks.point(jnp.tanh(m.fc(x)), "between"))

    block = Spec(twice, fc=dense(0))
    net = Net(library, Spec(lambda m, x: jnp.tanh(m.block(m.block(x))), block=block))
    step = warm(jax.grad(lambda x: net(x).sum()), X)
    at = ["**", "**:tanh"]
    records = watched(step, at=at, values=KINDS)
    assert {"output/block#1:tanh#0/std", "grad_output/between#1/std"} < records[0].keys()
    same(records[0], captured(step, at=at).scalars())


def test_a_jitted_helper_inside_the_model_belongs_to_each_step(library):
    inner = Net(library, chain(b=scale(2.0)))
    helper = jax.jit(inner)
    net = Net(library, Spec(lambda m, x: helper(helper(x))))
    step = warm(jax.grad(lambda x: net(net(x))), ONE)
    for run in (step, lambda: jax.grad(lambda x: net(net(x)))(ONE)):
        records = watched(run, inner.model, at="b", reduce=jnp.sum)
        assert [list(values.values()) for values in records.values()] == [
            [2, 4, 8, 4],
            [8, 16, 2, 1],
        ]


@pytest.mark.parametrize(
    "transform, gradients",
    [
        (lambda f: lambda x: jax.jvp(f, (x,), (x,)), {}),
        (lambda f: lambda x: jax.linearize(f, x)[1](x), {}),
        (lambda f: jax.grad(lambda x: x * jax.lax.stop_gradient(f(x))), {}),
        (lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,)), {"grad_output/a": 12}),
        (lambda f: jax.grad(jax.grad(f)), {"grad_output/a": 12, "grad_output/a@1": 24}),
        (
            lambda f: jax.grad(jax.grad(jax.checkpoint(f))),
            {"grad_output/a": 12, "grad_output/a@1": 24},
        ),
    ],
)
@pytest.mark.parametrize("is_jitted", [True, False])
def test_a_step_waits_for_just_the_gradients_that_come(library, transform, gradients, is_jitted):
    net = Net(library, chain(a=scale(2.0), cube=Spec(lambda m, x: x**3)))
    run = transform(lambda x: net(x))
    run = warm(run, ONE) if is_jitted else functools.partial(run, ONE)
    assert watched(run, at="a", reduce=jnp.sum) == {0: {"output/a": 2, **gradients}}


def test_a_gradient_for_what_only_a_hook_brings_in_is_waited_for(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))

    def loss(shift):
        with net.on("forward_pre", lambda m, args: args[0] + shift, at="b"):
            return net(ONE)

    records = watched(warm(jax.grad(loss), ONE), at=["a", "b"], reduce=jnp.sum)
    assert records == {0: {"output/a": 2, "output/b": 9, "grad_output/b": 1}}


@pytest.mark.full
@pytest.mark.parametrize("explicit", [True, False])
def test_sharded_training_keeps_its_numbers_and_shardings(library, explicit):
    net = Net(library, chain(a=dense(0, 4), b=dense(1, 4)))
    grad = jax.value_and_grad(lambda params, x: (net.forward(params, x) ** 2).mean())
    x = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)

    def reduce(x):
        return {**jhooks.stats(x), "histogram": jhooks.histogram(x, 4)}

    options = {"values": [*KINDS, "param", "param_grad"], "reduce": reduce}
    want = watched(warm(grad, net.params, x), **options)
    with jax.set_mesh(mesh(explicit)):
        step = warm(grad, jax.device_put(net.params, jax.P()), jax.device_put(x, jax.P("d")))
        results = [step()]
        same(watched(lambda: results.append(step()), **options)[0], want[0])
    close(*results, 1e-6)
    for plain, got in zip(*map(jax.tree.leaves, results), strict=True):
        assert got.sharding == plain.sharding


@pytest.mark.parametrize("form", ["pmap", "around", "inside"])
def test_each_device_of_a_shard_map_has_an_index(library, form):
    devices = mesh()
    specs = {"mesh": devices, "in_specs": jax.P("d"), "out_specs": jax.P("d")}
    part = Net(library, chain(a=scale(2.0)))
    if form == "inside":
        net = Net(library, Spec(lambda m, x: jax.shard_map(part, **specs)(x)))
        step = jax.jit(jax.grad(lambda x: (net(x) ** 2).sum()))
    else:
        grad = jax.grad(lambda x: (part(x) ** 2).sum())
        step = jax.pmap(grad) if form == "pmap" else jax.jit(jax.shard_map(grad, **specs))
    x = np.arange(devices.size, dtype=np.float32)
    step(x)
    records = watched(
        lambda: [step(k * x) for k in range(3)], part.model, at="a", reduce=jnp.sum, every=2
    )
    assert list(records) == [0, 2]
    assert records[2] == {
        f"{kind}/a[{i}]": factor * i
        for kind, factor in [("output", 4), ("grad_output", 8)]
        for i in range(devices.size)
    }


@pytest.mark.full
@pytest.mark.needs("eager")
def test_an_eager_function_is_watched(stack):
    run = functools.partial(jhooks.eager(jax.grad(stack.loss)), stack.params, X)
    want = captured(jax.grad(stack.loss), stack.params, X).scalars()
    run()
    jhooks.register_forward_hook(stack.linear, lambda m, args, out: None)
    records = watched(lambda: (run(), run()), values=KINDS)
    assert list(records) == [0, 1]
    same(records[1], want)


def test_a_model_in_a_custom_derivative_is_left_out_with_a_warning(library):
    net = Net(library, chain(a=scale(2.0)))
    f = jax.custom_vjp(lambda x: net(x))
    f.defvjp(lambda x: (net(x), x), lambda x, g: jax.vjp(net, x)[1](g))
    step = warm(jax.grad(f), ONE)
    with pytest.warns(jhooks.HookWarning, match="records nothing in a custom derivative"):
        assert watched(step, at="a") == {}
