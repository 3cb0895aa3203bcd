"""`capture(grad=True)` and `Captured.stack`."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jhooks
from tests.models import Training, X
from tests.nets import WITH_AND_WITHOUT_JIT, Net, Spec, chain, close, dense, plain, scale
from tests.oracles.nested import in_linen, in_nnx, transformed


def layers(library):
    return Net(library, chain(a=scale(2.0), b=scale(3.0), c=scale(5.0)))


@WITH_AND_WITHOUT_JIT
def test_it_needs_nothing_else_to_be_differentiated(library, transform):
    net = layers(library)
    net.jitted(net.params, 1)
    frozen = lambda x: net.jitted(jax.lax.stop_gradient(net.params), x)  # noqa: E731
    value, got = transform(jhooks.capture(frozen, net.model, at="*", grad=True))(jnp.int32(1))
    assert (value, list(got), list(got["grad_output"])) == (30, ["output", "grad_output"], [*"cba"])
    assert plain((got.stack("output"), got.stack("grad_output"))) == ([2, 6, 30], [15, 5, 1])


def test_inputs_points_functions_and_backward_hooks(library):
    net = Net(library, chain(a=Spec(lambda m, x: 2 * jnp.square(jhooks.point(x, "p"))), b=scale()))
    options = {"at": ["a", "a:square", "p"], "values": ["grad_input", "grad_output"]}
    capture = jhooks.capture(net, net.model, grad=True, **options)
    with net.on("full_backward", lambda m, gi, go: (-gi[0],), at="b"):
        _, got = capture(jnp.float32(2))
    assert plain(dict(got["grad_output"])) == {"a": -3, "a:square": -6, "p": -24}
    assert plain(dict(got["grad_input"])) == {"a:square": (-24,), "a": (-24,)}


@pytest.mark.parametrize("name", ["jit", "remat", "scan", "vmap", "cond", "shard_map"])
def test_under_transforms_it_gives_what_a_gradient_inside_gives(library, name):
    lift = in_linen if library == "linen" else in_nnx
    lifted = "jit" if name == "shard_map" else name
    net = Net(library, Spec(lambda m, x: jnp.sin(lift(lifted, m, x)), a=dense(0, 2)))

    def loss(x):
        return transformed(name, net.forward, net.params, x).sum()

    options = {"at": "a", "values": ["grad_output"]}
    _, want = jax.jit(jhooks.capture(jax.grad(loss), net.model, **options))(X[0, :2])
    _, got = jax.jit(jhooks.capture(loss, net.model, grad=True, **options))(X[0, :2])
    close(got, want)


def test_it_costs_what_differentiating_added_zeros_does(library):
    def model(m, x, zero=0.0):
        return jnp.tanh(m.c(jnp.tanh(m.b(jnp.tanh(m.a(x))) + zero))).sum()

    net = Net(library, Spec(model, **{name: dense(0, 64) for name in "abc"}))
    x = jnp.ones((32, 64))

    def by_hand(params, x):
        return jax.value_and_grad(lambda zero: net.forward(params, x, zero))(jnp.zeros_like(x))

    ours = jhooks.capture(net.forward, net.model, at="b", values=["grad_output"], grad=True)
    ours, theirs = (jax.jit(f).lower(net.params, x).compile() for f in (ours, by_hand))
    close(ours(net.params, x), theirs(net.params, x))
    assert ours.cost_analysis()["flops"] == pytest.approx(theirs.cost_analysis()["flops"], rel=0.02)


def test_an_nnx_model_is_updated_once():
    model, twin = Training("nnx").model, Training("nnx").model
    value, _ = nnx.jit(jhooks.capture(lambda m: m(X).sum(), model, grad=True))(model)
    close((value, model.norm.mean[...]), (twin(X).sum(), twin.norm.mean[...]))


def test_mistakes(library):
    net = layers(library)
    loop = lambda x: jax.lax.while_loop(lambda x: x < 9, net, x)  # noqa: E731
    for fn, message in [
        (lambda x: net(x)[None], r"scalar.*float32\[1\]"),
        (lambda x: (net(x), 1), "scalar.*tuple"),
        (lambda x: jax.lax.stop_gradient(net(x)), "does not depend"),
        (loop, "inside 'while'"),
    ]:
        with pytest.raises(jhooks.HookError, match=message):
            jhooks.capture(fn, net.model, grad=True)(jnp.float32(1))


def test_stack_selects_and_keeps_the_forward_order(library):
    pair = Spec(lambda m, x: (jnp.abs(m.p("w") * x), "static"), w=2.0)
    net = Net(library, Spec(lambda m, x: m.b(m.a(m.b(x)[0])[0])[0], a=pair, b=pair))
    options = {"at": ["*", "*:abs"], "values": ["grad_output"], "grad": True}
    _, got = jax.jit(jhooks.capture(net, net.model, **options))(1.0)
    for got in (got, pickle.loads(pickle.dumps(got))):  # noqa: B020
        assert plain(got.stack("grad_output", at="**")) == ([4, 2, 1], None)
        assert plain(got.stack("grad_output", at="b")[0]) == [4, 1]
        assert plain(got.stack("grad_output", at=["b#1", "a"])[0]) == [2, 1]
        assert plain(got.stack("grad_output", at="*:abs")) == [4, 2, 1]
    with pytest.raises(jhooks.HookError, match="closest"):
        got.stack("grad_output", at="c")
    with pytest.raises(jhooks.HookError, match="Cannot stack.*'a:abs'.*'b#1'"):
        got.stack("grad_output", at=["a:abs", "b#1"])


def test_stack_refuses_gradients_that_would_not_pair_with_the_outputs(library):
    net = Net(library, Spec(lambda m, x: m.b(jax.lax.stop_gradient(m.a(x))), a=scale(), b=scale()))
    _, got = jhooks.capture(net, net.model, at="*", grad=True)(1.0)
    with pytest.raises(jhooks.HookError, match="no gradient reaches 'a'"):
        got.stack("grad_output")


def test_stack_refuses_a_default_that_leaves_out_functions(library):
    net = Net(library, chain(a=Spec(lambda m, x: jax.nn.relu(x) + 1)))
    _, got = jhooks.capture(net, net.model, at=["a", "a:relu"])(2.0)
    with pytest.raises(
        jhooks.HookError, match="leave out the calls of functions, such as 'a:relu'"
    ):
        got.stack("output")
    assert got.stack("output", "**").tolist() == [3]
    assert got.stack("output", ["**", "**:relu"]).tolist() == [2, 3]
