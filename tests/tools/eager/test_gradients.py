"""Gradients under `eager`: backward hooks on real arrays, and the derivatives of forward edits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import point
from tests.nets import ONE, Net, Spec, chain, close, plain, scale
from tests.tools.eager.helpers import warm

X = np.float32([0.5, -1.0])


def loss_of(net):
    return lambda params, x: jnp.sin(net.forward(params, x)).sum()


@jax.custom_vjp
def reverse(x):
    return x


reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

EDITS = {
    "arithmetic": lambda args, out: out**2 + 1,
    "with the arguments": lambda args, out: out * args[0],
    "the arguments alone": lambda args, out: args[0],
    "a constant": lambda args, out: jnp.ones(2),
    "stop_gradient": lambda args, out: out * jax.lax.stop_gradient(out),
    "indexing": lambda args, out: out.at[0].set(out[1] * 3),
    "unpacking": lambda args, out: jnp.array([b * b for b in out][::-1]),
    "custom_jvp": lambda args, out: jax.nn.relu(out),
    "custom_vjp": lambda args, out: reverse(out),
    "hook_grad": lambda args, out: jhooks.hook_grad(out, lambda g: g + 1),
    "grad": lambda args, out: jax.grad(lambda y: (y**3).sum())(out),
    "scan": lambda args, out: jax.lax.scan(lambda c, y: (c * y, c + out[0]), out[1], out)[1],
    "cond": lambda args, out: jax.lax.cond(True, lambda: out * 2, lambda: out),
    "vmap": lambda args, out: jax.vmap(lambda y: y * out.sum())(out),
    "a cast and a copy": lambda args, out: jax.device_put(
        out.astype(jnp.float16).astype(out.dtype).copy()
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_gradient_flows_through_an_edit_as_under_jit(net, name):
    step = jax.value_and_grad(loss_of(net), (0, 1))
    run, calls = warm(step, net.params, X), []

    def hook(module, args, out):
        calls.append(out)
        return EDITS[name](args, out)

    net.on("forward", hook, at="a", host=False)
    got = run()
    assert [np.asarray(out).tolist() for out in calls] == [[1, -2]]
    close(got, jax.jit(step)(net.params, X))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        jax.jacfwd,
        jax.jacrev,
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        lambda f: lambda x: [jax.vjp(f, x)[1](g) for g in (x, 2 * x)],
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
        lambda f: jax.grad(
            lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x), None), x, length=2)[0].sum()
        ),
    ],
)
def test_an_edit_has_its_derivative_under_each_transform(net, transform):
    run = warm(transform(net), X)
    net.on("forward", lambda m, args, out: jnp.sin(out) * args[0], at="*")
    by_hand = lambda x: jnp.sin(3 * (h := jnp.sin(2 * x) * x)) * h  # noqa: E731
    close(run(), transform(by_hand)(X))


def test_a_gradient_flows_through_a_value_that_an_earlier_hook_has_kept(net):
    run, kept = warm(jax.grad(net), ONE), {}
    net.on("forward", lambda m, args, out: kept.update(square=out**2), at="a")
    with net.on("forward", lambda m, args, out: out + kept["square"], at="b"):
        assert run() == 6 + 8
    # What was kept in an earlier call is a constant.
    earlier = kept["square"]
    net.on("forward", lambda m, args, out: out * earlier, at="b")
    assert run() == 6 * 4


def test_a_module_that_an_eager_hook_calls_has_its_own_backward_hooks(net):
    run, probe = warm(jax.grad(net), ONE), Net(net.library, chain(c=scale(5.0)))
    net.on("forward", lambda m, args, out: point(probe(out), "probed"), at="a")
    probe.on("full_backward", lambda m, gi, go: (gi[0] + 1,), at="c")
    jhooks.register_hook("probed", lambda g: 10 * g)
    assert run() == 2 * (5 * 30 + 1)


def test_such_a_module_gets_the_gradient_of_its_input(net):
    run, probe = warm(jax.grad(net), ONE), Net(net.library, scale(5.0))
    net.on("forward", lambda m, args, out: probe.forward({"w": jnp.float32(5)}, out), at="a")
    probe.on("full_backward", lambda m, gi, go: (9 * gi[0],))
    assert run() == 9 * 30


def test_the_users_own_array_is_a_constant_though_it_is_the_argument(net):
    x = jnp.ones(())
    run = warm(jax.grad(net), x)
    net.on("forward_pre", lambda m, args: args[0] * x)
    assert run() == 6


def test_a_backward_hook_may_use_kept_activations(net):
    run, kept = warm(jax.grad(net), ONE), {}
    net.on("forward", lambda m, args, out: kept.update(out=out), at="a")
    net.on("full_backward_pre", lambda m, g: (g[0] * kept["out"],), at="a")
    assert run() == 12


def test_an_edit_keeps_its_derivative_after_its_hook_has_removed_itself(net):
    run = warm(jax.grad(lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=2)[0]), ONE)
    handle = net.on("forward", lambda m, args, out: handle.remove() or 5 * out, at="a")
    assert [run(), run()] == [180, 36]


def test_a_second_derivative_passes_hooks_that_look_and_backward_edits(net):
    second = jax.grad(jax.grad(lambda x: net(x) ** 3))
    run, seen = warm(second, ONE), []
    net.on("full_backward", lambda m, gi, go: (jnp.tanh(gi[0] / 100),), at="a")
    want = jax.jit(second)(ONE)
    net.on("forward", lambda m, args, out: seen.append(float(out)), at="a")
    close(run(), want)
    assert seen == [2]


@pytest.mark.parametrize(
    ("transform", "hook", "message"),
    [
        (jax.grad, lambda m, args, out: np.asarray(out) * 2, "NumPy array"),
        (jax.grad, lambda m, args, out: out * m.p("w"), "parameter of `module`"),
        (jax.jacfwd, lambda m, args, out: out * m.p("w"), "parameter of `module`"),
        (jax.grad, lambda m, args, out: jax.jit(lambda: out * 2)(), "closes over"),
        (jax.grad, lambda m, args, out: jax.freeze(jax.new_ref(out)), "into a ref"),
        (jax.hessian, lambda m, args, out: out * 2, "second derivative"),
    ],
)
def test_an_edit_that_cannot_be_differentiated_raises(net, transform, hook, message):
    run = warm(transform(net.forward), net.params, ONE)
    with net.on("forward", hook, at="a"), pytest.raises(jhooks.HookError, match=message):
        run()
    close(run(), transform(net.forward)(net.params, ONE))


def test_an_edit_of_a_first_layers_input_by_its_parameter_raises(net):
    run = warm(jax.grad(net.forward), net.params, ONE)
    net.on("forward_pre", lambda m, args: args[0] * m.p("w"), at="a")
    with pytest.raises(jhooks.HookError, match="cannot differentiate"):
        run()


def test_an_edit_that_would_open_a_new_path_for_the_gradient_raises(library):
    net = Net(library, chain(a=Spec(lambda m, x: jax.lax.stop_gradient(x))))
    run = warm(jax.grad(net), ONE)
    net.on("forward", lambda m, args, out: out + args[0], at="a")
    with pytest.raises(jhooks.HookError, match="in place of one that is not"):
        run()


def test_a_gradient_made_from_zeros_after_a_cut_raises(net):
    run = warm(jax.grad(net), ONE)
    net.on("full_backward", lambda m, gi, go: (None,), at="b")
    assert run() == 0
    net.on("full_backward_pre", lambda m, g: (g[0] + 1,), at="a")
    with pytest.raises(jhooks.HookError, match="makes a gradient from zeros"):
        run()


def test_forward_mode_refuses_a_backward_hook_as_under_jit(net):
    run = warm(jax.jacfwd(net), ONE)
    net.on("full_backward", lambda m, gi, go: None, at="a")
    with pytest.raises(TypeError, match="forward-mode"):
        run()


def test_a_capture_inside_sees_the_eager_edits(net):
    run = warm(jhooks.capture(net, net.model, at="a", grad=True), ONE)
    net.on("forward", lambda m, args, out: out**2, at="b")
    value, got = run()
    assert [value, got["grad_output"]["a"]] == [36, 36]


# PyTorch's everyday hooks, and the tutorial's, in a jitted, scanned, rematerialised training step


def layer(w, x):
    """The tutorial's graph: e = (a * b) * d."""
    b, a = point(w, "b"), point(x, "a")
    return point(point(a * b, "c") * point(4 + 0 * x, "d"), "e")


class LinenGraph(nn.Module):
    @nn.compact
    def __call__(self, x):
        return layer(self.param("w", nn.initializers.ones, ()), x), None


class LinenModel(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(LinenGraph), length=self.depth, **axes)(name="layers")(x)[0]


class NnxGraph(nnx.Module):
    def __init__(self, w):
        self.w = nnx.Param(w)

    def __call__(self, x):
        return layer(self.w[...], x), None


class NnxModel(nnx.Module):
    def __init__(self, w):
        self.layers = NnxGraph(w)

    def __call__(self, x):
        body = nnx.remat(lambda x, layer: layer(x))
        return nnx.scan(body, in_axes=(nnx.Carry, 0))(x, self.layers)[0]


def training(library, weights):
    """A model, and a warm step that gives the loss and the gradients for the weights and `x`."""
    w = jnp.float32(weights)
    if library == "linen":
        model = LinenModel(len(w))
        apply = lambda w, x: model.apply({"params": {"layers": {"w": w}}}, x)  # noqa: E731
    else:
        model = NnxModel(w)
        apply = lambda w, x: nnx.merge(nnx.graphdef(model), {"layers": {"w": w}})(x)  # noqa: E731
    step = warm(jax.jit(jax.value_and_grad(apply, (0, 1))), w, 2 * ONE)
    return model, lambda: plain(step())


def test_pytorchs_everyday_hooks_work_in_a_training_step(library, capsys):
    model, step = training(library, [3, 0.5])
    on_layers = functools.partial(jhooks.register_forward_hook, model, at="layers")
    unhooked = (48, ([16, 96], 24))
    assert step() == unhooked

    activations = {}

    def keep(module, args, out):
        activations[jhooks.current_path(), jhooks.scan_index()] = out[0]

    def show(module, grad_input, grad_output):
        print(f"{jhooks.scan_index()}: {jnp.linalg.norm(grad_output[0]):.1f}")

    with on_layers(keep), jhooks.register_full_backward_hook(model, show, at="layers"):
        assert step() == unhooked
    assert activations == {("layers", 0): 24, ("layers", 1): 48}
    assert capsys.readouterr().out == "1: 1.0\n0: 2.0\n"

    class Enough(Exception):
        pass

    def leave(module, args, out):
        raise Enough(out[0])

    with on_layers(leave), pytest.raises(Enough, match="24"):
        step()

    def first_only(module, args, out):
        handle.remove()
        return 2 * out[0], None

    handle = on_layers(first_only)
    assert [step(), step()] == [(96, ([32, 192], 48)), unhooked]


def test_the_tutorials_tensor_hooks_work_in_a_training_step(library, capsys):
    _, step = training(library, [3])

    def gradients():
        kept = [jhooks.retain_grad(name) for name in "abcde"]
        step()
        jhooks.remove_all_hooks()
        return [handle.grad for handle in kept]

    assert gradients() == [12, 8, 4, 6, 1]
    for remove, want in (False, [30, 20, 10, 112, 2]), (True, [24, 16, 8, 112, 2]):
        add_two = jhooks.register_hook("c", lambda g: g + 2)
        jhooks.register_hook("c", lambda g: print(f"c's second hook sees {g:g}"))
        jhooks.register_hook("d", lambda g: g + 100)
        jhooks.register_hook("e", lambda g: g * 2)
        if remove:  # Between the forward and the backward pass.
            jhooks.register_value_hook("e", lambda _, handle=add_two: handle.remove())
        assert gradients() == want
        assert capsys.readouterr().out == f"c's second hook sees {want[2]}\n"

    def scale_in_place(grad):
        grad *= 100

    jhooks.register_hook("d", scale_in_place)
    assert gradients() == [12, 8, 4, 6, 1]
    seen = []
    jhooks.register_hook("*", lambda g: seen.append(f"{jhooks.current_path()}={g:g}"))
    step()
    assert seen == ["e=1", "d=6", "c=4", "a=12", "b=8"]


def test_the_tutorials_module_hooks_work_in_a_training_step(library, capsys):
    total, product = Spec(lambda m, a, b, c: a + b + c), Spec(lambda m, a, b: a * b)
    spec = Spec(lambda m, x: m.product(m.sum(x, 2 * x, c=3 * x), 3 * x), sum=total, product=product)
    net = Net(library, spec)
    body = jax.checkpoint(lambda x, _: (net(x), None))
    step = warm(jax.jit(jax.value_and_grad(lambda x: jax.lax.scan(body, x, length=1)[0])), ONE)

    def before(module, args):
        print("the pre-hook sees", *args)
        return args[0] + 10, args[1]

    def after(module, args, output):
        print("the hook sees", *args, "and", output)
        return output + 100

    def show(module, grad_input, grad_output):
        print("grad_input", *grad_input, "grad_output", *grad_output)

    with pytest.warns(FutureWarning):
        net.on("backward", show, at="product")
    with net.on("forward_pre", before, at="sum"), net.on("forward", after, at="sum"):
        assert step() == (3 * 116, 3 * 116 + 18)
    assert step() == (18, 36)
    assert capsys.readouterr().out.splitlines() == [
        "the pre-hook sees 1.0 2.0",
        "the hook sees 11.0 2.0 and 16.0",
        "grad_input 3.0 116.0 grad_output 1.0",
        "grad_input 3.0 6.0 grad_output 1.0",
    ]
