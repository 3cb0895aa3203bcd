"""`watch` under each transform, against `capture` and plain JAX."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from jax.experimental.ode import odeint

import jhooks
from tests.nets import ONE, Net, Spec, chain, close, dense, mesh, scale, statistics, warm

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
        run(), jhooks.flush()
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


@pytest.mark.parametrize("form", ["scan of grad", "grad of scan", "while", "vmap", "grad of vmap"])
def test_microbatches_are_pooled_into_one_step(stack, form):
    parts, grad = X.reshape(4, 2, 3), jax.grad(stack.loss)

    def accumulate(params, parts):
        if form == "scan of grad":
            return jax.lax.map(lambda x: grad(params, x), parts)
        if form == "grad of scan":
            return jax.grad(lambda p: jax.lax.map(lambda x: stack.loss(p, x), parts).sum())(params)
        if form == "vmap":
            return jax.vmap(grad, (None, 0))(params, parts)
        if form == "grad of vmap":
            return jax.grad(lambda p: jax.vmap(stack.loss, (None, 0))(p, parts).sum())(params)
        count = parts.size // 6 + (parts.sum() > 99)
        return jax.lax.fori_loop(0, count, lambda i, _: grad(params, parts[i]), params)

    step = warm(accumulate, stack.params, parts)
    records = watched(lambda: [step() for _ in range(4)], values=KINDS, every=3)
    assert list(records) == [0, 3]
    # The four means have the gradient of four times the mean of the whole batch.
    want = captured(jax.grad(lambda p: 4 * stack.loss(p, X)), stack.params).scalars()
    same(records[0], want), same(records[3], want)


@pytest.mark.full
def test_microbatches_of_a_python_loop_have_their_numbers(stack):
    loss = jax.jit(stack.loss)
    step = warm(jax.grad(lambda p: sum(loss(p, x) for x in X.reshape(2, 4, 3))), stack.params)
    records = watched(step, values=KINDS)
    assert list(records) == [0] and "grad_output/layers.fc#1[3]/std" in records[0]
    same(records[0], captured(step).scalars())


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
    # A `reduce` of the user's keeps every index, as a capture does.
    reduce = functools.partial(jhooks.stats)
    want = captured(step).scalars()
    step()
    records = watched(lambda: (step(), step(), step()), values=KINDS, reduce=reduce, every=2)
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


def test_each_call_of_a_jitted_helper_has_its_number(library):
    inner = Net(library, chain(b=scale(2.0)))
    helper = jax.jit(inner)
    net = Net(library, Spec(lambda m, x: helper(helper(x))))
    step = warm(jax.grad(lambda x: net(net(x))), ONE)
    for run in (step, lambda: jax.grad(lambda x: net(net(x)))(ONE)):
        records = watched(run, inner.model, at="b", reduce=jnp.sum)
        want = {f"output/b#{i}": 2 * 2**i for i in range(4)}
        assert records == {0: want | {f"grad_output/b#{i}": 8 / 2**i for i in range(4)}}


@pytest.mark.parametrize(
    "transform, gradients",
    [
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
def test_a_step_has_just_the_gradients_that_come(library, transform, gradients, is_jitted):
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


@pytest.mark.parametrize("has_context", [True, False])
@pytest.mark.parametrize("inner", ["nothing", "auto_axes", "shard_map", "vmap", "while"])
def test_explicit_shardings_in_a_scan_over_layers(library, inner, has_context):
    net, devices = Net(library, chain(a=scale())), mesh(explicit=True)
    by_rows = jax.NamedSharding(devices, jax.P("d"))
    specs = {"mesh": devices, "in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}

    def once(params, x):
        is_new = lambda state: state[0] < 1 + 0 * x[0]  # noqa: E731
        return jax.lax.while_loop(is_new, lambda s: (s[0] + 1, net.forward(params, s[1])), (0, x))[
            1
        ]

    layer = {
        "nothing": net.forward,
        "auto_axes": jax.sharding.auto_axes(net.forward, out_sharding=by_rows),
        "shard_map": jax.shard_map(net.forward, **specs),
        "vmap": jax.vmap(net.forward, (None, 0)),
        "while": jax.shard_map(once, **specs),
    }[inner]

    def forward(weights, x):
        return jax.lax.scan(lambda x, w: (layer({"a": {"w": w}}, x), None), x, weights)[0]

    x, found = np.arange(devices.size, dtype=np.float32), []
    with jax.set_mesh(devices if has_context else None):
        step = warm(forward, np.float32([2, 3]), jax.device_put(x, by_rows))
        with jhooks.detect_anomaly(on_anomaly=found.append):
            pooled = watched(step, at="a", values="output")[0]
            apart = watched(step, at="a", values="output", reduce=jnp.sum)[0]
    close([pooled[f"output/a[{i}]/std"] for i in range(2)], [2 * x.std(), 6 * x.std()])
    assert sum(apart.values()) == 8 * x.sum() and not found


@pytest.mark.parametrize("form", ["pmap", "around", "inside"])
def test_the_devices_of_a_shard_map_are_pooled_or_have_an_index(library, form):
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
    want = {"output": statistics(2 * x), "grad_output": statistics(4 * x)}
    same(
        watched(lambda: step(x), part.model, at="a")[0],
        {f"{kind}/a/{name}": y for kind in want for name, y in want[kind].items()},
    )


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


def test_a_model_in_a_custom_derivative_is_recorded_once(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
    f = jax.custom_vjp(lambda x: net(x))
    f.defvjp(lambda x: (net(x), x), lambda x, g: jax.vjp(net, x)[1](g))
    for step in (warm(jax.grad(f), ONE), lambda: jax.grad(f)(ONE)):
        assert watched(step, at="a", reduce=jnp.sum) == {0: {"output/a": 2, "grad_output/a": 3}}


@pytest.mark.full
def test_a_neural_ode_has_the_outputs_of_every_evaluation_of_its_field(library):
    solve = Spec(
        lambda m, x: m.head(odeint(lambda y, t: field(y), x, jnp.arange(2.0))[1]), head=scale()
    )
    field = Net(library, chain(f=scale(0.5)))
    net = Net(library, solve)
    step = warm(jax.grad(net), ONE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The watch leaves out the gradients at '(<.*>.?)?f?'")
        records = watched(step, field.model, at="f"), watched(step, net.model, at="head")
    close(records[1][0]["output/head/mean"], 3 * np.exp(0.5))
    largest = max(x for key, x in records[0][0].items() if re.fullmatch("output/.*/absmax", key))
    assert largest >= 0.5 * np.exp(0.5) - 1e-5


def test_what_no_value_can_leave_is_named(net):
    def run(x):
        return jax.lax.while_loop(lambda x: x < 99, net, x)

    step = warm(jax.vmap(run), jnp.ones(2))
    with pytest.warns(jhooks.HookWarning, match="The watch of 'a' is left out.*vmapped"):
        assert watched(step, at="a", values="output") == {}
