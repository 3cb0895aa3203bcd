"""Gradient hooks under second derivatives, forward mode and other unusual differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from jhooks import capture
from tests.nets import Log, Net, Spec, close, in_torch, mesh, plain, scale, warm

TANH = Spec(lambda m, x: x.tanh() if hasattr(x, "tanh") else jnp.tanh(x))
REMATS = {
    "plain": lambda f: f,
    "remat": jax.checkpoint,
    "twice": lambda f: jax.checkpoint(jax.checkpoint(f)),
    "of jit": lambda f: jax.checkpoint(jax.jit(f)),
    "saving all": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable),
}


@pytest.mark.parametrize("remat", REMATS.values(), ids=REMATS)
@pytest.mark.parametrize("between", [lambda f: f, jax.jit], ids=["", "jit"])
def test_a_second_derivative_is_the_same_under_remat(library, remat, between):
    net = Net(library, TANH)
    second = warm(jax.grad(between(jax.grad(lambda x: jnp.sin(remat(lambda x: net(x))(x))))), 0.5)
    net.on("full_backward", lambda m, gi, go: (-0.5 * gi[0],))
    close(second(), -0.2316, 1e-4)


def test_a_nonlinear_hook_gets_the_whole_second_gradient_under_remat(library, torch):
    def hook(module, grad_input, grad_output):
        return (grad_input[0] ** 2 + grad_output[0],)

    model, x = in_torch(torch, TANH), torch.tensor(0.5, requires_grad=True)
    model.register_full_backward_hook(hook)
    (first,) = torch.autograd.grad(model(x**2).exp().sin(), x, create_graph=True)
    net = Net(library, TANH)
    inner = jax.checkpoint(lambda x: jnp.exp(net(x**2)))
    second = warm(jax.grad(jax.grad(lambda x: jnp.sin(inner(x)))), 0.5)
    net.on("full_backward", hook)
    close(second(), torch.autograd.grad(first, x)[0])


def test_a_second_derivative_under_jax_remat3_is_refused(library):
    net = Net(library, TANH)
    net.on("full_backward", lambda m, gi, go: (-0.5 * gi[0],))
    first = jax.grad(lambda x: jnp.sin(jax.checkpoint(lambda x: net(x))(x)))
    jax.config.update("jax_remat3", True)
    try:
        close(first(0.5), -0.5 * jax.grad(lambda x: jnp.sin(jnp.tanh(x)))(0.5))
        with pytest.raises(jhooks.HookError, match="on the root module .* jax_remat3"):
            jax.grad(first)(0.5)
    finally:
        jax.config.update("jax_remat3", False)


def test_backward_hooks_leave_what_remat_saves_as_it_is(library):
    net = Net(library, TANH)
    block = jax.checkpoint(lambda x: net(net(net(x))))

    def memory():
        loss = lambda x: jax.lax.scan(lambda x, _: (block(x), None), x, length=16)[0].sum()  # noqa: E731
        compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(2**14)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    unhooked = memory()
    net.on("full_backward", lambda m, gi, go: (2 * gi[0],))
    assert memory() <= 1.1 * unhooked


def test_a_gradient_through_a_captured_value_passes_the_hooks(library):
    net = Net(library, Spec(lambda m, x: jhooks.point(2 * x, "y")))
    steps = [
        warm(jax.grad(lambda x, at=at: capture(net, net.model)(x)[1]["output"][at]), 1.0)
        for at in ("", "y")
    ]
    net.on("full_backward", lambda m, gi, go: (10 * gi[0],))
    assert steps[0]() == 20
    jhooks.remove_all_hooks()
    jhooks.register_hook("y", lambda g: 10 * g)
    assert steps[1]() == 20


@jax.custom_vjp
def squared_gradient(x):
    return x


squared_gradient.defvjp(lambda x: (x, None), lambda _, g: (g**2,))
SECOND = {
    "jvp": lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,))[1],
    "jvp of jit": lambda f: lambda x: jax.jvp(jax.jit(jax.grad(f)), (x,), (x,))[1],
    "hessian": jax.hessian,
    "hessian of remat": lambda f: jax.hessian(jax.checkpoint(f)),
}


@pytest.mark.parametrize("second", SECOND.values(), ids=SECOND)
@pytest.mark.parametrize("how", ["module", "point", "hook_grad"])
def test_forward_mode_over_a_hooked_gradient(library, second, how):
    net, x = Net(library, TANH), jnp.array([0.5, -1.0])
    tap = (lambda x: jhooks.hook_grad(x, jnp.square)) if how == "hook_grad" else lambda x: x
    step = warm(second(lambda x: jnp.sin(net(jhooks.point(tap(x), "x"))).sum()), x)
    if how == "module":
        net.on("full_backward", lambda m, gi, go: (gi[0] ** 2,))
    elif how == "point":
        jhooks.register_hook("x", jnp.square)
    close(step(), second(lambda x: jnp.sin(jnp.tanh(squared_gradient(x))).sum())(x))


@pytest.mark.parametrize("order", ["forward over reverse", "reverse over forward"])
def test_watching_gradients_leaves_a_hessian_vector_product_alone(library, order):
    net, log = Net(library, TANH), Log()

    def hvp(f, x):
        if order == "forward over reverse":
            return jax.jvp(jax.grad(f), (x,), (1.0,))[1]
        return jax.grad(lambda x: jax.jvp(f, (x,), (1.0,))[1])(x)

    step = warm(capture(lambda x: hvp(lambda x: jnp.sin(net(x)), x), values="grad_output"), 0.5)
    net.on("full_backward_pre", log.hook(), host=True)
    result, got = step()
    y = np.tanh(0.5)
    want = np.cos(y) if order == "forward over reverse" else -np.sin(y) * (1 - y**2)
    close((result, got, log.read()), (hvp(lambda x: jnp.sin(jnp.tanh(x)), 0.5), want, want))


def test_forward_mode_over_the_gradient_of_a_first_layer(library):
    net = Net(library, scale())
    step = warm(jax.jacfwd(lambda x: jax.grad(net.forward)(net.params, x**2)["w"]), 5.0)
    net.on("full_backward_pre", lambda m, go: (3 * go[0],))
    net.on("full_backward", lambda m, gi, go: gi)
    assert step() == 30


def test_forward_mode_names_the_hook_that_it_cannot_apply(library):
    net = Net(library, scale())
    net.on("full_backward_pre", lambda m, go: (-go[0],))
    with pytest.raises(TypeError, match="Backward pre-hook <lambda> .* on the root.*reverse mode"):
        jax.jit(jax.jacfwd(net))(1.0)


def test_gradient_taps_in_a_shard_map_without_jit(library):
    net, x = Net(library, scale()), jnp.arange(4.0)
    net.params = jax.device_get(net.params)
    specs = {"mesh": mesh(), "in_specs": jax.P("d"), "out_specs": jax.P("d")}
    f = jax.shard_map(lambda x: net(jhooks.hook_grad(x, jnp.square)), **specs)
    net.on("full_backward", lambda m, gi, go: (gi[0] + 1,))
    assert plain((f(x), jax.grad(lambda x: f(x).sum())(x))) == ([0, 3, 6, 9], [16] * 4)


def test_an_input_that_a_hidden_vmap_shares_is_refused(library):
    net = Net(library, Spec(lambda m, x: x * jax.lax.axis_index("i")))
    batched = lambda x: jax.vmap(net, None, axis_name="i", axis_size=3)(x).sum()  # noqa: E731
    step = warm(jax.grad(batched), 1.0)
    net.on("full_backward", lambda m, gi, go: (2 * go[0],))
    with pytest.raises(jhooks.HookError, match="on the root module .* summed over a vmap"):
        step()


def test_transposing_a_linear_module_is_a_backward_pass(library):
    net, log = Net(library, scale()), Log()
    step = warm(lambda g: jax.linear_transpose(net, 1.0)(g), 2.0)
    net.on("full_backward", log.hook(), host=True)
    net.on("full_backward", lambda m, gi, go: (gi[0] + 1,))
    assert (step(), log.read()) == ((7,), [((6,), (2,))])
