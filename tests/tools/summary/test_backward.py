"""What a summary says of the backward pass, against PyTorch and the pullback of `jax.vjp`."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.extend import core

import jhooks
from tests.models import Training, X
from tests.nets import Net, Spec, chain, dense, in_torch, mesh, warm

PRODUCT = 2 * 8 * 3 * 3  # Of `X` with the weights of `dense`.


def by_path(fn, model, *args):
    warm(fn, *args)
    return {row.path: row for row in jhooks.summary(jax.jit(fn), model)(*args)}


def gradient(net, argnums=0):
    return jax.grad(lambda params, x: net.forward(params, x).sum(), argnums)


def pullback_bytes(fn, *args):
    """Each array once, and none that is an argument."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.tree.leaves(jax.vjp(fn, *args)[1]))(*args).jaxpr
    kept = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    kept -= {*jaxpr.invars, *jaxpr.constvars}
    return sum(var.aval.size * var.aval.dtype.itemsize for var in kept)


def torch_backward_flops(torch, model, x):
    counter = importlib.import_module("torch.utils.flop_counter").FlopCounterMode(display=False)
    loss = model(torch.tensor(x)).sum()
    with counter:
        loss.backward()
    return counter.get_total_flops()


def random(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_an_mlp_has_pytorchs_backward_flops(library, torch):
    spec = chain(a=dense(0), b=dense(1), c=dense(2))
    net = Net(library, spec)
    rows = by_path(gradient(net), net.model, net.params, X)
    # The input needs no gradient.
    assert [rows[name].backward_flops for name in "abc"] == [PRODUCT, 2 * PRODUCT, 2 * PRODUCT]
    assert rows[""].backward_flops == torch_backward_flops(torch, in_torch(torch, spec), X)


def test_a_cnn_has_pytorchs_backward_flops(library, torch):
    functional = torch.nn.functional

    def convolution(stride, pad):
        def run(m, x):
            if isinstance(x, torch.Tensor):
                return functional.conv2d(x, m.p("w"), stride=stride, padding=pad)
            return jax.lax.conv(x, m.p("w"), (stride,) * 2, [(pad, pad)] * 2)

        return Spec(run, w=random(4, 4, 3, 3))

    def transposed(m, x):
        if isinstance(x, torch.Tensor):
            return functional.conv_transpose2d(x, m.p("w"), stride=2)
        numbers = "NCHW", "IOHW", "NCHW"
        return jax.lax.conv_transpose(x, m.p("w"), (2, 2), "VALID", dimension_numbers=numbers)

    options = {"first": (1, 1), "valid": (1, 0), "strided": (2, 1), "both": (3, 0), "tiny": (1, 1)}
    layers = {name: convolution(*pair) for name, pair in options.items()}
    spec = chain(**layers, up=Spec(transposed, w=random(4, 5, 3, 3)))
    net, x = Net(library, spec), np.ones((2, 4, 16, 16), np.float32)
    rows = by_path(gradient(net), net.model, net.params, x)
    assert rows[""].backward_flops == torch_backward_flops(torch, in_torch(torch, spec), x)
    assert all(rows[name].backward_flops == 2 * rows[name].flops for name in [*layers, "up"][1:])

    of_one_example = jax.grad(lambda params, x: jnp.square(net.forward(params, x)).sum())
    mapped = by_path(jax.vmap(of_one_example, (None, 0)), net.model, net.params, x[:, None])
    assert all(mapped[name].backward_flops == rows[name].backward_flops for name in rows)


def transformer(xp, softmax, gelu):
    def linear(inputs, outputs):
        return Spec(lambda m, x: xp.einsum("btd,de->bte", x, m.p("w")), w=random(inputs, outputs))

    def attend(m, x):
        q, k, v = (project(x).reshape(2, 6, 2, 4) for project in (m.q, m.k, m.v))
        weights = softmax(xp.einsum("bqhd,bkhd->bhqk", q, k))
        return x + m.out(xp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(2, 6, 8))

    attention = Spec(attend, **dict.fromkeys(["q", "k", "v", "out"], linear(8, 8)))
    mlp = Spec(lambda m, x: x + m.down(gelu(m.up(x))), up=linear(8, 32), down=linear(32, 8))
    return chain(first=chain(attn=attention, mlp=mlp), second=chain(attn=attention, mlp=mlp))


def test_a_transformers_products_have_pytorchs_backward_flops(library, torch):
    net, x = (
        Net(library, transformer(jnp, jax.nn.softmax, jax.nn.gelu)),
        np.float32(random(2, 6, 8)),
    )
    rows = by_path(gradient(net), net.model, net.params, x)
    products = sum(row.backward_flops for path, row in rows.items() if ":einsum" in path)
    spec = transformer(torch, lambda x: x.softmax(-1), torch.nn.functional.gelu)
    assert products == torch_backward_flops(torch, in_torch(torch, spec), x)
    assert rows[""].saved == pullback_bytes(net.forward, net.params, x)


@pytest.mark.parametrize("how", ["not differentiated", "stop_gradient", "optimizer"])
def test_a_frozen_layer_costs_and_keeps_less(library, how):
    net = Net(library, chain(a=dense(0), b=dense(1), c=dense(2), d=dense(3)))

    def loss(trained, params):
        frozen = jax.lax.stop_gradient(params) if how == "stop_gradient" else params
        return net.forward(frozen | {name: trained[name] for name in "bd"}, X).sum()

    def step(params):
        if how == "optimizer":
            freeze = optax.masked(
                optax.set_to_zero(), {"a": True, "b": False, "c": True, "d": False}
            )
            return freeze.update(gradient(net)(params, X), freeze.init(params))[0]
        if how == "stop_gradient":
            return jax.grad(lambda params: loss(params, params))(params)
        return jax.grad(loss)(params, params)

    rows = by_path(step, net.model, net.params)
    assert [rows[name].backward_flops // PRODUCT for name in "abcd"] == [0, 1, 1, 2]
    assert [rows[name].saved for name in "abcd"] == [0, X.nbytes, 0, X.nbytes]


def test_remat_moves_memory_into_arithmetic(library):
    net = Net(library, chain(first=dense(0), block=chain(a=dense(1), b=dense(2), c=dense(3))))
    plain = by_path(gradient(net), net.model, net.params, X)["block"]
    with jhooks.remat(net.model, at="block"):
        rows = by_path(gradient(net), net.model, net.params, X)
    assert (plain.backward_flops, plain.saved) == (6 * PRODUCT, 3 * X.nbytes)
    # The last product is not needed again.
    assert (rows["block"].backward_flops, rows["block"].saved) == (8 * PRODUCT, X.nbytes)
    assert rows["block"].flops == plain.flops and rows["block.b"].saved == 0


def over_time(m, x):
    return jax.lax.scan(lambda x, _: (jax.nn.relu(m.fc(x)), None), x, length=5)[0]


def sharded(m, x):
    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d")}
    return jax.shard_map(lambda x: jnp.sin(m.fc(x * x)), mesh=mesh(), **specs)(x)


BODIES = {
    "activations": lambda m, x: jax.nn.gelu(jax.nn.relu(jnp.where(x > 0, m.fc(x), jnp.tanh(x)))),
    "bfloat16": lambda m, x: jnp.square(m.fc(x).astype(jnp.bfloat16)),
    "scan": over_time,
    "remat": lambda m, x: jax.checkpoint(lambda x: jnp.sin(m.fc(x)))(jnp.exp(x)),
    "jit": lambda m, x: jax.jit(lambda x: jnp.sin(m.fc(x)) * x)(jnp.exp(x)),
    "vmap": lambda m, x: jax.vmap(lambda x: jax.nn.softmax(m.fc(x)))(x),
    "cond": lambda m, x: jax.lax.cond(x[0, 0] > 0, lambda x: jnp.sin(m.fc(x)), jnp.exp, 2 * x),
    "shard_map": sharded,
}


@pytest.mark.parametrize("body", BODIES)
def test_saved_is_what_the_pullback_holds(library, body):
    def run(m, x):
        m.fc.p("w")  # Linen sets a module up at its first use, which must be outside transforms.
        return BODIES[body](m, x)

    net = Net(library, Spec(run, fc=dense(0)))
    rows = by_path(gradient(net, (0, 1)), net.model, net.params, X)
    assert rows[""].saved == pullback_bytes(net.forward, net.params, X) > 0


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.full
def test_an_lstm_keeps_what_its_pullback_holds(is_packed):
    model, x = nn.RNN(nn.OptimizedLSTMCell(5)), np.ones((3, 6, 8), np.float32)
    params, shapes = model.init(jax.random.key(0), x), []

    def pack(x):
        shapes.append(x.shape)
        return x

    def loss(params, x):
        return model.apply(params, x).sum()

    if is_packed:
        jhooks.register_saved_tensors_hooks(model, pack, lambda x: x)
    rows = by_path(jax.grad(loss, (0, 1)), model, params, x)
    assert rows[""].saved == pullback_bytes(loss, params, x)
    assert {shape[0] for shape in shapes} == ({3} if is_packed else set())  # No joined kernel.


def test_an_array_that_two_calls_keep_counts_once_in_their_parent(library):
    both = Spec(lambda m, x: m.a(x) + m.b(x), a=dense(1), b=dense(2))
    net = Net(library, chain(first=dense(0), both=both))
    rows = by_path(gradient(net), net.model, net.params, X)
    assert [rows[path].saved for path in ("both.a", "both.b", "both", "")] == [X.nbytes] * 4
    assert [rows[path].depth for path in ("both.a", "both", "")] == [2, 1, 0]
    assert rows["first"].saved == 0  # Its input is an argument.


def test_calls_that_share_a_trace_have_their_own_costs(library):
    net = Net(library, dense(0))

    def loss(params):
        return net.jitted(params, net.jitted(params, X)).sum()

    rows = by_path(jax.grad(loss), net.model, net.params)
    assert [(rows[key].backward_flops, rows[key].saved) for key in ("#0", "#1")] == [
        (PRODUCT, 0),
        (2 * PRODUCT, X.nbytes),
    ]


def test_microbatches_all_cost_but_only_one_is_kept_at_a_time(library):
    net = Net(library, chain(a=dense(0), b=dense(1)))

    def accumulate(params, x):
        return jax.lax.map(lambda x: gradient(net)(params, x), x)

    rows = by_path(accumulate, net.model, net.params, X.reshape(4, 2, 3))
    assert (rows[""].backward_flops, rows[""].saved) == (3 * PRODUCT, X.nbytes // 4)


def test_a_rule_that_runs_the_module_again_counts_as_its_backward_pass(library):
    net = Net(library, dense(0))
    again = jax.custom_vjp(net.forward)
    again.defvjp(
        lambda *args: (net.forward(*args), args), lambda args, g: jax.vjp(net.forward, *args)[1](g)
    )
    rows = by_path(jax.grad(lambda *args: again(*args).sum(), (0, 1)), net.model, net.params, X)
    assert (rows[""].flops, rows[""].backward_flops) == (PRODUCT, 3 * PRODUCT)


def test_the_gradient_that_a_pullback_is_given_is_not_saved(library):
    net = Net(library, chain(a=dense(0), b=dense(1)))

    def step(params, x):
        y, pullback = jax.vjp(net.forward, params, x)
        return pullback(jnp.ones_like(y))

    assert by_path(step, net.model, net.params, X)[""].saved == X.nbytes


def test_saved_follows_saved_tensor_hooks(library):
    net = Net(library, chain(a=dense(0), b=chain(c=dense(1), d=dense(2))))
    pair = lambda x: x.astype(jnp.bfloat16), lambda x: x.astype(jnp.float32)
    with jhooks.register_saved_tensors_hooks(net.model, *pair, at="b"):
        rows = by_path(gradient(net), net.model, net.params, X)
        assert rows[""].saved == pullback_bytes(lambda p: net.forward(p, X), net.params)
    assert [rows[path].saved for path in ("b.c", "b.d", "b")] == [X.nbytes // 2] * 2 + [X.nbytes]


def test_only_a_gradient_brings_the_two_columns(library):
    training = Training(library)
    table = jhooks.summary(training.step, training.model)(training.state, X, 2)
    header, *_, total = str(table).splitlines()
    assert header.split()[-3:] == ["backward", "flops", "saved"]
    root = table[-1]
    assert (
        total == f"Backward pass: {root.backward_flops:,} FLOPs, {root.saved:,} bytes saved for it"
    )

    net = Net(library, chain(a=dense(0), b=dense(1)))
    table = jhooks.summary(lambda x: jax.jvp(net, (x,), (x,)), net.model)(X)
    assert {(row.backward_flops, row.saved) for row in table} == {(0, 0)}
    assert "saved" not in str(table)
