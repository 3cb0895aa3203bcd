"""The sites and the values that a sweep can edit."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, sweep
from tests.nets import Net, Spec, chain, close, dense, plain, warm


def test_a_sweep_edits_the_first_argument(library):
    net = Net(
        library,
        Spec(
            lambda m, x: m.b(m.a(x, 1), 10), a=(child := Spec(lambda m, x, k: 2 * x + k)), b=child
        ),
    )
    sweep = jhooks.sweep(net.jitted, net.model, jnp.add, at="*", over=[0.0, 1.0], value="input")
    net.jitted(net.params, 1.0)
    assert plain(dict(sweep(net.params, 1.0))) == {"a": [16, 20], "b": [16, 18]}
    with pytest.raises(jhooks.HookError, match="'output' or 'input'"):
        jhooks.sweep(net, net.model, jnp.add, at="*", value="kwargs")
    with pytest.raises(jhooks.HookError, match="without a positional"):
        jhooks.sweep(lambda: net(x=1.0), net.model, jnp.add, at="", over=[1.0], value="input")()


def test_a_sweep_edits_another_method(library):
    table = jnp.eye(2)
    if library == "linen":
        model = nn.Embed(2, 2)
        attend = lambda x: model.apply({"params": {"embedding": table}}, x, method="attend")  # noqa: E731
    else:
        model = nnx.Embed(2, 2, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))
        attend = lambda x: model.attend(x)  # noqa: E731
    sweep = jhooks.sweep(attend, model, jnp.multiply, at="", over=[2.0], method="attend")
    assert plain(sweep(jnp.float32([1, 3]))[""]) == [[2, 6]]


def test_a_sweep_shares_the_layers_before_each_site(library):
    names = "abcdefgh"
    net = Net(library, chain(**{name: dense(i, 32) for i, name in enumerate(names)}))
    x, order = jnp.ones((4, 32)), [*reversed(names)]
    sweep = jhooks.sweep(net.jitted, net.model, jnp.multiply, at=order, over=jnp.arange(8.0))
    program = jax.jit(sweep).lower(net.params, x).compile()
    clean = warm(net, x)()
    close(program(net.params, x), [jnp.arange(8.0)[:, None, None] * clean] * 8, 1e-3)
    plain_vmap = 2 * x.size * 32 * (1 + 7 * 64)
    assert (
        program.cost_analysis()["flops"] < 0.67 * plain_vmap
    )  # Four stages leave 0.58, and the edits.


def test_a_sweep_reaches_each_call_and_point(library):
    child = Spec(lambda m, x: jnp.abs(3 * jhooks.point(2 * jnp.abs(x), "p")))
    net = Net(library, chain(a=child, b=Spec(lambda m, x: jnp.abs(m.p("w") * x), w=1.0)))
    sweep = jhooks.sweep(net.jitted, net.model, jnp.add, at=["*:abs", "p", "a"], over=[1.0, 2.0])
    net.jitted(net.params, 1.0)
    want = {"a:abs#0": [12, 18], "p": [9, 12], "a:abs#1": [7, 8], "a": [7, 8], "b:abs": [7, 8]}
    assert plain(dict(sweep(net.params, 1.0))) == want


def test_a_sweep_refuses_to_change_what_is_no_number(library):
    net = Net(library, Spec(lambda m, x: (x, "fast")))
    with pytest.raises(HookError, match="'slow'.*'fast'.*only numbers"):
        sweep(lambda x: net(x)[0], None, lambda out, _: (out[0], "slow"), at="")(jnp.ones(()))
