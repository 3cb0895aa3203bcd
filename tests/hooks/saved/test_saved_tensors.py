"""Saved-tensor hooks change how arrays are kept for the backward pass, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.hooks.saved.pairs import BFLOAT16, DOUBLING, IDENTITY, INT8, Spy, kept_bytes, layer
from tests.models import Training, X, numbers
from tests.nets import (
    BY_INSTANCE_AND_CLASS,
    WITH_AND_WITHOUT_JIT,
    Log,
    Net,
    Spec,
    chain,
    close,
    dense,
    in_torch,
    plain,
    scale,
    warm,
)

register = jhooks.register_saved_tensors_hooks


def gradient(net):
    return jax.value_and_grad(lambda params, x: net.forward(params, x).sum(), (0, 1))


@WITH_AND_WITHOUT_JIT
@BY_INSTANCE_AND_CLASS
def test_the_backward_pass_reads_what_unpack_gives(net, by, transform):
    step = transform(gradient(net))
    before = step(net.params, 5.0)
    with register(by(net.model), lambda x: x + 1, lambda x: 10 * x, at="b"):
        # The gradient of b's weight is its input, 10. All others come from weights.
        assert plain(step(net.params, 5.0)) == (30, ({"a": {"w": 15}, "b": {"w": 110}}, 6))
    close(step(net.params, 5.0), before)


@pytest.mark.parametrize("pair", ["bfloat16", "shifting"])
def test_gradients_are_pytorchs_under_the_same_hooks(library, torch, pair):
    def mlp(tanh):
        hidden = Spec(lambda m, x: tanh(m.fc(x)), fc=dense(0))
        return chain(a=hidden, b=dense(1), c=Spec(lambda m, x: x * m.fc(x), fc=dense(2)))

    ours, theirs = {
        "bfloat16": (BFLOAT16, (torch.Tensor.bfloat16, torch.Tensor.float)),
        "shifting": [(lambda x: x + 0.25, lambda x: x)] * 2,
    }[pair]
    net, model = Net(library, mlp(jnp.tanh)), in_torch(torch, mlp(torch.tanh))
    x = torch.tensor(X, requires_grad=True)

    def pack(x):  # PyTorch packs parameters too.
        return (x,) if isinstance(x, torch.nn.Parameter) else theirs[0](x)

    def unpack(packed):
        return packed[0] if isinstance(packed, tuple) else theirs[1](packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        loss = model(x).sum()
    want = loss.detach(), torch.autograd.grad(loss, [*model.parameters(), x])

    step = warm(gradient(net), net.params, X)
    exact = step()
    with register(net.model, *ours):
        got = step()
    close(got, want)
    assert abs(got[1][1] - exact[1][1]).max() > 1e-4


@pytest.mark.parametrize("at", ["", "*", "**"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.full
def test_training_with_identities_is_as_without_them(library, at, dtype):
    def train(pair):
        training = Training(library, dtype=dtype)
        step = jax.jit(training.step, static_argnums=2, donate_argnums=0)
        state = training.state
        step.lower(state, X, 2).compile()
        if pair:
            register(training.model, pair.pack, pair.unpack, at=at)
        for _ in range(3):
            state, loss = step(state, X, 2)
        return loss, numbers(state)

    spy = Spy()
    close(train(None), train(spy), 1e-5 if dtype == jnp.float32 else 2**-6)
    assert spy.packed


def test_the_pullback_holds_only_what_pack_returns_and_the_parameters(library):
    net = Net(library, chain(a=layer(0), b=layer(1)))
    forward = jax.jit(net.forward)
    before = kept_bytes(forward, net.params, X)
    weights = 2 * 9 * 4
    for pair, size in [(IDENTITY, 4), (BFLOAT16, 2)]:
        with register(net.model, *pair, at="*"):  # Each keeps its input and its tanh.
            assert kept_bytes(forward, net.params, X) == weights + 4 * X.size * size
    with register(net.model, *INT8):  # Here the first tanh is the second input.
        assert kept_bytes(forward, net.params, X) == weights + 3 * (X.size + 4)
    assert kept_bytes(forward, net.params, X) == before


@pytest.mark.parametrize("function", [jax.nn.gelu, jax.nn.silu, jax.nn.relu])
def test_what_is_cheap_to_make_again_is_not_kept(library, function):
    net, spy = Net(library, Spec(lambda m, x: function(x))), Spy()
    step = warm(gradient(net), net.params, X)
    want = step()
    with register(net.model, spy.pack, spy.unpack):
        close(step(), want)
    assert spy.shapes == ([] if function is jax.nn.relu else [X.shape])  # That keeps booleans.


def test_a_table_that_depends_on_no_input_is_not_rounded(library):
    net = Net(library, Spec(lambda m, x: x * jnp.cos(jnp.arange(3.0)) / jnp.sqrt(8.0)))
    step = warm(jax.grad(lambda x: net(x).sum()), X[0])
    with register(net.model, *BFLOAT16):
        close(step(), np.cos(np.arange(3)) / np.sqrt(8))


def test_pack_gets_no_parameter_however_it_is_cast_or_handed_on(library):
    def parent(m, x):
        return m.a(x, m.p("w").T)

    def child(m, x, tied):
        own = m.p("w").astype(jnp.bfloat16).reshape(4, 3)[:3].T
        return x.astype(jnp.bfloat16) @ own @ tied

    net = Net(library, Spec(parent, w=np.ones((3, 3)), a=Spec(child, w=np.ones(12))))
    step, spy = warm(gradient(net), net.params, X), Spy()
    with register(net.model, spy.pack, spy.unpack):
        step()
    assert spy.shapes == [X.shape] * 2

    net = Net(
        library, Spec(lambda m, x: m.a(x, m.p("w")), w=np.eye(3), a=Spec(lambda m, x, w: x @ w))
    )
    step, spy = warm(gradient(net), net.params, X), Spy()
    with register(net.model, spy.pack, spy.unpack, at="a"):
        step()
    assert spy.shapes == [X.shape]


@WITH_AND_WITHOUT_JIT
def test_without_a_gradient_neither_runs(library, transform):
    net, spy = Net(library, chain(a=layer(0), b=layer(1))), Spy()
    forward = transform(jax.vmap(net))
    want = forward(X)
    with register(net.model, spy.pack, spy.unpack, at="**"), jhooks.remat(net.model, at="b"):
        np.testing.assert_array_equal(forward(X), want)
        close(net(X), want)
    assert spy.packed == spy.unpacked == []


def test_the_innermost_pair_applies_and_knows_its_path(library):
    net = Net(library, Spec(lambda m, x: m.b(m.a(x)) ** 2, a=scale(2.0), b=scale(3.0)))
    step = warm(gradient(net), net.params, 5.0)
    inner, earlier, outer = Spy(), Spy(), Spy()
    register(net.model, earlier.pack, earlier.unpack, at="b")
    register(net.model, inner.pack, inner.unpack, at="b")
    register(net.model, outer.pack, outer.unpack)
    assert plain(step()) == (900, ({"a": {"w": 900}, "b": {"w": 600}}, 360))
    assert inner.packed == inner.unpacked == ["b"] and not earlier.packed
    assert outer.packed == outer.unpacked == ["", ""]


def test_a_function_or_one_call_can_be_selected(library):
    net = Net(library, Spec(lambda m, x: jax.nn.tanh(m.a(m.a(x))), a=scale(0.5)))
    step, spy = warm(gradient(net), net.params, 1.0), Spy()
    want = step()
    with register(net.model, spy.pack, spy.unpack, at=["a#1", ":tanh"]):
        close(step(), want)
    assert spy.packed == ["a#1", ":tanh"] == spy.unpacked[::-1]


def test_a_pullback_unpacks_after_the_hooks_are_removed(net):
    with register(net.model, *DOUBLING):
        _, pullback = jax.vjp(net.forward, net.params, 5.0)
    assert plain(pullback(1.0)) == plain(pullback(1.0)) == ({"a": {"w": 30}, "b": {"w": 20}}, 6)


def test_they_and_remat_pass_jaxs_check_for_leaks(net):
    step = warm(gradient(net), net.params, 5.0)
    with register(net.model, *DOUBLING), jhooks.remat(net.model, at="b"), jax.checking_leaks():
        assert plain(step()) == (30, ({"a": {"w": 30}, "b": {"w": 20}}, 6))


def test_outside_jit_both_get_real_arrays(net):
    def pack(x):
        return np.asarray(x).tobytes()

    def unpack(data):
        return np.frombuffer(data, np.float32).reshape(())

    with register(net.model, pack, unpack):
        assert plain(gradient(net)(net.params, 5.0)) == (30, ({"a": {"w": 15}, "b": {"w": 10}}, 6))


def test_gradient_hooks_fire_only_where_they_did(library):
    """One branch is frozen, and another leads nowhere and has an infinite derivative."""

    def block(m, x):
        frozen = jax.lax.stop_gradient(jnp.sin(x))
        return x * x, frozen, jnp.sqrt(0 * m.unused(x))

    def model(m, x):
        square, frozen, _ = m.block(x)
        return square + m.after(frozen)

    identity = Spec(lambda m, x: x * 1.0)
    net = Net(library, Spec(model, block=Spec(block, unused=identity), after=identity))
    step, log = warm(gradient(net), net.params, 3.0), Log()
    net.on("full_backward_pre", lambda m, g: log.append(jhooks.current_path()), at="**", host=True)
    want = step(), log.read()
    with register(net.model, *IDENTITY, at="block"):
        assert (plain(step()), log.read()) == (plain(want[0]), want[1])
    assert want[1] == ["", "block"] and want[0][1][1] == 6


def test_an_array_that_is_handed_on_or_no_float_is_left_alone(library):
    def body(m, x, index):
        return {"same": x, "picked": jnp.sin(x[index]), "where": x.argmax(), "name": "out"}

    net, spy = Net(library, Spec(body)), Spy()

    def loss(x, index):
        out = net(x, index)
        return out["same"].sum() + out["picked"]

    step = warm(jax.grad(loss), X[0], 1)
    with register(net.model, spy.pack, spy.unpack):
        close(step(), np.float32([1, 1 + np.cos(X[0, 1]), 1]))
    assert spy.shapes == [()]


def test_a_linen_model_is_initialised_as_without_them():
    model, spy = nn.Sequential([nn.Dense(2), nn.tanh]), Spy()
    init = warm(model.init, jax.random.key(0), X)
    want = init()
    with register(nn.Dense, spy.pack, spy.unpack):
        close(init(), want)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_offloading_lowers_for_accelerators(library, platform):
    def to(space):
        return lambda x: jax.device_put(x, space)

    net = Net(library, chain(a=layer(0), b=layer(1)))
    step = jax.jit(gradient(net))
    want = step(net.params, X)
    with register(net.model, to(jax.memory.Space.Host), to(jax.memory.Space.Device), at="*"):
        text = step.trace(net.params, X).lower(lowering_platforms=(platform,)).as_text()
        close(step(net.params, X), want)
    assert text.count('_xla_buffer_placement = "pinned_host"') >= 4
    assert text.count('_xla_buffer_placement = "device"') >= 4


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("unpack", "message"),
    [
        (lambda x: x.ravel(), r"on 'a' returned the shape \(24,\).*float32\[8, 3\].*x.shape too"),
        (BFLOAT16[0], "returned the dtype bfloat16.*x.dtype too"),
        (lambda x: None, "returned NoneType.*Return the array"),
        (lambda x: jax.device_put(x, jax.memory.Space.Host), "host memory.*jax.device_put"),
    ],
    ids=["shape", "dtype", "none", "space"],
)
def test_an_unpack_that_returns_something_else_is_an_error(library, unpack, message):
    net = Net(library, chain(a=dense(0)))
    step = warm(gradient(net), net.params, X)
    with register(net.model, lambda x: x, unpack, at="a"):
        with pytest.raises(jhooks.HookError, match=message):
            step()


def test_bad_functions_are_refused(net):
    with pytest.raises(jhooks.HookError, match="`pack` must be a function.*None"):
        register(net.model, None, lambda x: x)
    with pytest.raises(jhooks.HookError, match="`unpack` must be a function of one argument"):
        register(net.model, lambda x: x, lambda values, scale: values)
    assert not jhooks.list_hooks()

    class Box:
        def __init__(self, x):
            self.x = x

    with register(net.model, Box, lambda box: box.x):
        with pytest.raises(jhooks.HookError, match="Pack hook Box.*not a pytree"):
            jax.jit(gradient(net))(net.params, 1.0)


@pytest.mark.full
def test_an_nnx_training_step_that_updates_in_place():
    def train(pair):
        training = Training("nnx")
        step = nnx.jit(training.step, static_argnums=2)
        step(training.state, X, 2)
        with register(nnx.BatchNorm, *pair):
            step(training.state, X, 2)
        model, _ = training.state
        return model.norm.mean[...], model.drop.rngs.count[...], model.out.kernel[...]

    close(train(IDENTITY), train(DOUBLING))  # These three do not depend on what the norm keeps.
