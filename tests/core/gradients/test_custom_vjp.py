"""A hook that may edit a gradient runs as the backward rule of a `jax.custom_vjp`."""

import traceback

import jax
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import Log, Net, Spec, close, scale, warm

AROUND = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x > 0, f, jnp.sin, x),
}


def is_in_a_custom_vjp():
    return any(
        frame.filename.endswith("custom_derivatives.py") and "bwd" in frame.name
        for frame in traceback.extract_stack()
    )


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("kind", ["full_backward", "full_backward_pre", "point", "hook_grad"])
def test_an_editing_hook_is_called_by_a_custom_vjp(library, around, kind):
    net, calls = Net(library, scale()), []

    def double(grad):
        calls.append(is_in_a_custom_vjp())
        return 2 * grad

    def forward(x):
        x = jhooks.hook_grad(x, double) if kind == "hook_grad" else x
        return net(jhooks.point(x, "x"))

    step = warm(jax.grad(around(forward)), jnp.float32(1))
    if kind == "point":
        jhooks.register_hook("x", double)
    elif kind != "hook_grad":
        net.on(kind, lambda module, grads, *_: (double(grads[0]),))
    assert (step(), set(calls)) == (6, {True})


def test_a_hook_that_only_observes_leaves_forward_mode_open(library):
    net, log = Net(library, scale()), Log()
    step = warm(lambda x: jax.linearize(net, x)[1](x), 1.0)
    net.on("full_backward", log.hook(), host=True)
    assert (step(), log.read()) == (3, [])


def test_a_custom_jvp_may_differentiate_a_hooked_module_under_vmap(library):
    net = Net(library, scale())
    forward = jax.custom_jvp(lambda params, x: net.forward(params, x))
    forward.defjvp(lambda primals, tangents: jax.jvp(net.forward, primals, tangents))
    loss = lambda params: jax.vmap(forward, (None, 0))(params, jnp.arange(3.0)).sum()  # noqa: E731
    step = warm(jax.grad(loss), net.params)
    net.on("full_backward_pre", lambda m, go: (2 * go[0],))
    net.on("full_backward", lambda m, gi, go: None, host=False)
    assert step()["w"] == 6


def test_a_hessian_vector_product_by_linearize(library):
    net = Net(library, Spec(lambda m, x: x**3))
    step = warm(lambda x: jax.linearize(jax.grad(net), x)[1](1.0), 2.0)
    net.on("full_backward", lambda m, gi, go: (2 * gi[0],))
    close(step(), 24)


def test_so_does_one_whose_gradient_does_not_reach_the_modules_input(library):
    def inner(x):
        def loss(k):
            return Net(library, Spec(lambda m, x: k * x**3))(x)

        return jax.grad(loss)(1.0)

    step = warm(lambda x: (jax.jvp(inner, (x,), (1.0,))[1], jax.linearize(inner, x)[1](1.0)), 2.0)
    jhooks.register_module_full_backward_pre_hook(lambda m, go: (2 * go[0],))
    jhooks.register_module_full_backward_hook(lambda m, gi, go: gi)
    close(step(), [24, 24])


@pytest.mark.all_cases
@pytest.mark.parametrize("inner", [lambda fn: fn, jax.jit, jax.checkpoint, jax.vmap])
@pytest.mark.parametrize("kind", ["custom_vjp", "custom_jvp"])
def test_a_hook_that_ends_with_its_trace_is_never_lost_from_a_later_rule(library, inner, kind):
    net = Net(library, scale(2.0))
    if kind == "custom_vjp":
        custom = jax.custom_vjp(lambda x: net(x))
        custom.defvjp(lambda x: (net(x), None), lambda _, g: (2 * g,))
    else:
        custom = jax.custom_jvp(lambda x: net(x))
        custom.defjvp(lambda xs, ts: (net(*xs), 2 * ts[0]))

    def loss(x):
        return inner(lambda x: custom(x))(x).sum()

    def hooked(fn):
        def run(x):
            with net.on("forward", lambda m, args, out: out + 1):
                return fn(x)

        return run

    x = jnp.ones(1)
    assert jax.jit(hooked(loss))(x) == 3
    assert jax.jit(hooked(jax.value_and_grad(loss)))(x) == (3, 2)
    assert jax.jit(jax.value_and_grad(hooked(loss)))(x) == (3, 2)
    with pytest.raises(jhooks.HookError, match="would be lost from this gradient"):
        jax.grad(jax.jit(hooked(loss)))(x)


def test_a_hook_that_the_rules_register_themselves_is_not_refused(library):
    net = Net(library, scale(2.0))

    def hooked(x):
        with net.on("forward", lambda m, args, out: out + 1):
            return net(x)

    custom = jax.custom_vjp(hooked)
    custom.defvjp(lambda x: (hooked(x), None), lambda _, g: (2 * g,))
    assert jax.value_and_grad(jax.jit(custom))(1.0) == (3, 2)
