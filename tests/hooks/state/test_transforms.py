"""Hooks with state under each transform. Random nestings are in test_nested_transforms.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import ONE, Net, Spec, close, mesh, plain, scale, warm
from tests.small_hooks import add_up, count

WEIGHTS = np.float32([2, 3, 4])


def digits(module, args, out, number):
    """Appends the output as a decimal digit, so that the order of the calls shows."""
    return None, 10 * number + out


@pytest.fixture
def net(library):
    return Net(library, scale(2.0))


def over_layers(net, x, weights=WEIGHTS, **options):
    def layer(x, w):
        return net.forward({**net.params, "w": w}, x), None

    return jax.lax.scan(layer, x, weights, **options)[0]


def remat(fn):
    return jax.checkpoint(lambda x: jnp.sin(fn(x)))


@pytest.mark.all_cases
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(remat(f)),
        lambda f: jax.grad(remat(remat(f))),
        lambda f: jax.grad(jax.grad(remat(f))),
        lambda f: lambda x: jax.jacfwd(f)(x * jnp.ones(3)),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        lambda f: lambda x: jax.lax.cond(x > 0, f, lambda x: f(f(x)), x),
        lambda f: lambda x: (jax.eval_shape(f, x), f(x))[1],
        lambda f: lambda x: (f(x), x)[1],
    ],
)
@pytest.mark.parametrize("is_jitted", [True, False])
def test_a_call_updates_its_state_once(net, transform, is_jitted):
    run = transform(net)
    run = warm(run, ONE) if is_jitted else functools.partial(run, ONE)
    handle = net.on("forward", count, state=0)
    run(), run()
    assert handle.state == {"": 2}


def test_tracing_alone_leaves_no_state(net):
    handle = net.on("forward", count, state=lambda m, args, out: jnp.zeros(out.shape))
    jax.eval_shape(net, jnp.ones(5))
    jhooks.summary(net, net.model)(jnp.ones(7))
    assert handle.state == {}
    net(ONE)
    assert handle.state == {"": 1}


def test_a_recomputed_result_uses_the_state_of_the_forward_pass(net):
    step = warm(jax.grad(jax.checkpoint(lambda x: net(x) ** 2)), ONE)
    net.on("forward", lambda m, args, out, n: (out * n, n + 1), state=1.0)
    assert [step(), step(), step()] == [8, 32, 72]


def test_a_call_that_does_not_depend_on_its_loop_counts_in_each_iteration(net):
    def loss(x):
        return jax.lax.scan(lambda total, _: (total * net(x), None), x, length=3)[0]

    step = warm(jax.grad(loss), ONE)
    handles = [net.on(kind, count, state=0) for kind in ("forward", "full_backward")]
    assert step() == 32
    assert [handle.state for handle in handles] == [{"": 3}, {"": 3}]


@pytest.mark.parametrize("where", ["jit(grad)", "grad(jit)", "grad"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers_has_a_state_for_each(net, reverse, where):
    loss = jax.checkpoint(functools.partial(over_layers, net, reverse=reverse))
    step = jax.grad(jax.jit(loss) if where == "grad(jit)" else loss)
    step = jax.jit(step) if where == "jit(grad)" else step
    step(ONE)
    forward = net.on("forward", add_up, state=0.0)
    backward = net.on("full_backward", add_up, state=0.0)
    forward.state = {"": np.float32([100, 200, 300])}
    assert step(ONE) == 24
    assert plain(forward.state[""]) == ([124, 212, 304] if reverse else [102, 206, 324])
    assert plain(backward.state[""]) == ([1, 2, 6] if reverse else [12, 4, 1])


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = jhooks.point(self.param("w", nn.initializers.ones, ()) * x, "hidden")
        return nn.remat(nn.Sequential)([jax.nn.relu], name="act")(x), None


class LinenRematStack(nn.Module):
    shares: bool

    @nn.compact
    def __call__(self, x):
        axes = {"variable_broadcast": "params"} if self.shares else {"variable_axes": {"params": 0}}
        scan = nn.scan(nn.remat(LinenBlock), length=3, split_rngs={"params": False}, **axes)
        return scan(name="layers")(x, None)[0]


class NnxBlock(nnx.Module):
    def __init__(self, w):
        self.w = nnx.Param(jnp.asarray(w))
        self.act = nnx.Sequential(jax.nn.relu)

    def __call__(self, x):
        x = jhooks.point(self.w[...] * x, "hidden")
        return nnx.remat(lambda act, x: act(x))(self.act, x)


class NnxRematStack(nnx.Module):
    def __init__(self, w):
        self.layers = NnxBlock(w)

    def __call__(self, x):
        axis = 0 if self.layers.w.ndim else None
        block = nnx.remat(lambda block, x: block(x))
        return nnx.scan(block, in_axes=(axis, nnx.Carry), out_axes=nnx.Carry, length=3)(
            self.layers, x
        )


@pytest.mark.parametrize(
    ("w", "outputs", "grads"), [(WEIGHTS, [2, 6, 24], [12, 4, 1]), (2.0, 2 + 4 + 8, 4 + 2 + 1)]
)
def test_state_lies_where_flax_puts_the_parameters(library, w, outputs, grads):
    """A module without parameters, a function and a point go by the block around them."""
    if library == "linen":
        model = LinenRematStack(shares=np.ndim(w) == 0)
        run = functools.partial(model.apply, {"params": {"layers": {"w": jnp.asarray(w)}}})
    else:
        model = NnxRematStack(w)
        run = lambda x: nnx.clone(model)(x)  # noqa: E731
    step = warm(jax.grad(run), ONE)
    at = ["layers", "layers.act", "layers.act:relu"]
    forward = jhooks.register_forward_hook(model, add_up, at=at, state=0.0)
    backward = jhooks.register_full_backward_hook(model, add_up, at=at, state=0.0)
    step()
    assert plain(forward.state) == dict.fromkeys(at, outputs)
    assert plain(backward.state) == dict.fromkeys(at, grads)
    jhooks.remove_all_hooks()

    values = jhooks.register_value_hook("hidden", add_up, state=0.0)
    gradients = jhooks.register_hook("hidden", add_up, state=0.0)
    step()
    assert plain([values.state, gradients.state]) == [{"hidden": outputs}, {"hidden": grads}]


def test_a_random_key_can_be_the_state_of_each_layer_of_nn_scan():
    model = LinenRematStack(shares=False)
    step = warm(model.apply, {"params": {"layers": {"w": WEIGHTS}}}, ONE)
    key = jax.random.key(0)

    def advance(module, args, out, key):
        return None, jax.random.fold_in(key, jhooks.scan_index())

    handle = jhooks.register_forward_hook(model, advance, at="layers", state=key)
    step()
    assert all(handle.state["layers"][i] == jax.random.fold_in(key, i) for i in range(3))


def test_a_jitted_helper_finds_the_layer_of_each_caller(library):
    helper = jax.jit(lambda x: jhooks.point(x, "hidden"))
    net = Net(library, Spec(lambda m, x: helper(m.p("w") * x), w=2.0))
    steps = [warm(lambda x: over_layers(net, x), ONE) for _ in range(2)]
    handle = jhooks.register_value_hook("hidden", add_up, state=0.0)
    assert [step() for step in steps] == [24, 24]
    assert plain(handle.state) == {"hidden": [4, 12, 48]}


def test_layers_that_a_loop_takes_by_index_have_a_state_each(net):
    def run(x, weights):
        return jax.lax.fori_loop(0, 3, lambda i, x: net.forward({"w": weights[i]}, x), x)

    step = warm(run, ONE, WEIGHTS)
    handle = net.on("forward", add_up, state=0.0)
    step()
    assert plain(handle.state) == {"": [2, 6, 24]}


@pytest.mark.parametrize("wrap", [nnx.jit, nnx.remat])
def test_a_stack_that_nnx_carries_unchanged_has_a_state_for_each_layer(wrap):
    @wrap
    def layer(stack, i, x):
        return jax.tree.map(lambda w: w[i], stack)(x)

    def run(stack, x):
        return nnx.fori_loop(
            0, 3, lambda i, c: (c[0], layer(c[0], i, c[1])), (nnx.clone(stack), x)
        )[1]

    step = warm(jax.grad(run, 1), NnxBlock(WEIGHTS), ONE)
    handle = jhooks.register_forward_hook(NnxBlock, add_up, state=0.0)
    step()
    assert plain(handle.state) == {"": [2, 6, 24]}


def test_an_expert_that_the_data_chooses_has_one_state(net):
    def run(x, experts):
        def token(x, _):
            return net.forward({"w": experts[(x > 3).astype(int)]}, x), None

        return jax.lax.scan(token, x, length=4)[0]

    step = warm(run, ONE, WEIGHTS)
    handle = net.on("forward", add_up, state=0.0)
    step()
    assert handle.state == {"": 2 + 4 + 12 + 36}


def test_a_state_is_carried_through_steps_and_tokens_around_the_layers(net):
    def train(weights, x):
        ahead = weights + 0 * jax.grad(lambda w: over_layers(net, x, w))(weights)
        return ahead + 0 * jax.grad(lambda w: over_layers(net, x, w))(ahead), None

    def run(weights):
        weights, _ = jax.lax.scan(train, weights, jnp.ones(5))
        return jax.lax.while_loop(lambda x: x < 100, lambda x: over_layers(net, x, weights), ONE)

    step = warm(run, WEIGHTS)
    forward = net.on("forward", count, state=0)
    backward = net.on("full_backward_pre", count, state=0)
    step()
    assert plain([forward.state, backward.state]) == [{"": [12] * 3}, {"": [10] * 3}]


def test_a_hook_with_state_may_ask_for_its_layer(net):
    step = warm(functools.partial(over_layers, net), ONE)
    handle = net.on("forward", lambda m, a, out, s: (None, s + jhooks.scan_index()), state=1)
    step(), step()
    assert plain(handle.state) == {"": [1, 3, 5]}


@pytest.mark.parametrize("is_jitted", [True, False])
def test_vmap_folds_its_examples_in_order_and_gives_each_the_old_state(net, is_jitted):
    xs = np.float32([[0.5, 1], [1.5, 2]])
    run = jax.vmap(jax.vmap(net), in_axes=1)
    run = warm(run, xs) if is_jitted else functools.partial(run, xs)
    shifts = net.on("forward", lambda m, args, out, n: (out + n, n + 1), state=1.0)
    handle = net.on("forward", digits, state=0.0)
    assert plain(run()) == [[2, 4], [3, 5]]
    assert [shifts.state, handle.state] == [{"": 5}, {"": 2435}]


def test_an_ensemble_has_an_axis_for_its_members(net):
    members = np.float32([[2, 3, 4], [1, 1, 2]])
    step = warm(jax.vmap(jax.grad(functools.partial(over_layers, net)), (None, 0)), ONE, members)
    forward = net.on("forward", lambda m, args, out, s: (out + s, out), state=0.0)
    backward = net.on("full_backward", add_up, state=0.0)
    step(), step()
    assert plain(forward.state) == {"": [[2, 12, 72], [1, 2, 6]]}
    assert plain(backward.state) == {"": [[24, 8, 2], [4, 4, 2]]}


def test_an_eager_ensemble_has_an_axis_too(net):
    handle = net.on("forward", add_up, state=0.0)
    jax.vmap(lambda w: net.forward({"w": w}, ONE))(WEIGHTS)
    assert plain(handle.state) == {"": [2, 3, 4]}


def test_an_ensemble_of_optimizers_has_an_axis_for_its_members():
    tx = jhooks.hooked_optimizer(optax.sgd(1.0, momentum=0.9))
    params = {"w": jnp.asarray(WEIGHTS)}
    step = warm(jax.vmap(tx.update), params, jax.vmap(tx.init)(params))
    handle = jhooks.register_param_grad_hook(tx, add_up, state=0.0)
    step()
    assert plain(handle.state) == {"w": [2, 3, 4]}


def test_a_capture_updates_the_state_once(net):
    capture = jhooks.capture(functools.partial(over_layers, net), net.model, at="", grad=True)
    step = warm(capture, ONE)
    handle = net.on("forward", count, state=0)
    step(), capture(ONE)
    assert plain(handle.state) == {"": [2, 2, 2]}


def test_host_hooks_run_beside_a_state(net):
    step = warm(functools.partial(over_layers, net), ONE)
    seen = []
    net.on("forward", lambda m, args, out, n: (out + n, n + 1), state=0.0)
    net.on("forward", lambda m, a, out: seen.append((jhooks.scan_index(), out)), host=True)
    step(), step()
    jhooks.flush()
    assert seen == [(0, 2), (1, 6), (2, 24), (0, 3), (1, 10), (2, 41)]


@pytest.mark.parametrize(
    "how", ["arguments", "set_mesh", "explicit", "explicit arguments", "constraint"]
)
def test_the_hook_sees_the_whole_of_a_sharded_array(net, how):
    devices = mesh(explicit="explicit" in how)
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    by_row, by_column = (
        jax.NamedSharding(devices, spec) for spec in [jax.P("d"), jax.P(None, "d")]
    )

    def loss(x):
        if how == "constraint":
            x = jax.lax.with_sharding_constraint(x, by_column)
        return (
            over_layers(net, x).sum() + jax.vmap(lambda row: over_layers(net, row[None]))(x).sum()
        )

    def column_sums(module, args, out, total):
        return out + 0 * total, total + out.sum(0)

    step = jax.jit(jax.grad(loss))
    step(x)
    forward = net.on("forward", column_sums, state=lambda m, a, out: jnp.zeros_like(out[0]))
    backward = net.on("full_backward", add_up, state=0.0)
    step(x)  # The state begins on one device, moves to all, and comes back.
    for sharding in (by_row, by_column):
        if how in ("set_mesh", "explicit"):
            with jax.set_mesh(devices):
                step(jax.device_put(x, sharding))
                forward.state = forward.state
        else:
            step(x if how == "constraint" else jax.device_put(x, sharding))
    step(x if how == "constraint" else jax.device_put(x, jax.devices()[-1]))
    close(forward.state, {"": 8 * np.outer([2, 6, 24], x.sum(0))})
    close(backward.state, {"": 8 * 16 * np.float32([12, 4, 1])})


@pytest.mark.parametrize("explicit", [False, True])
def test_an_eager_call_takes_the_state_to_its_devices(net, explicit):
    devices = mesh(explicit)
    x = np.arange(4, dtype=np.float32)
    handle = net.on("forward", lambda m, a, out, s: (None, s + out), state=np.zeros(4, np.float32))
    net(jax.device_put(x, jax.devices()[-1]))
    with jax.set_mesh(devices):
        sharded = jax.device_put(x, jax.P("d"))
        net(sharded)
        jax.grad(lambda x: net(x).sum())(sharded)
    jax.grad(lambda x: net(x).sum())(jax.device_put(x, jax.devices()[0]))
    close(handle.state, {"": 8 * x})


def in_custom_vmap(f):
    custom = jax.custom_batching.custom_vmap(f)
    custom.def_vmap(lambda size, is_batched, x: (x, True))
    return custom


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f: jax.vmap(lambda x: jax.lax.cond(x > 2, f, jnp.sin, x)), "cond.*lax.map"),
        (lambda f: jax.vmap(lambda x: jax.lax.while_loop(lambda x: x < 9, f, x)), "while.*lax.map"),
        (lambda f: lambda x: jax.lax.while_loop(lambda x: f(x[0]) < 0, jnp.sin, x), "condition"),
        (lambda f: jax.lax.composite(f, "my.op"), "composite"),
        (in_custom_vmap, "custom_vmap"),
        (lambda f: lambda x: jax.linear_transpose(f, x)(x), "linear_transpose"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(net, transform, message):
    step = warm(transform(net), WEIGHTS)
    handle = net.on("forward", count, state=0)
    with pytest.raises(jhooks.HookError, match=f"count .* has state.*{message}"):
        step()
    assert handle.state == {}


def test_one_path_is_not_both_stacked_and_plain(net):
    handle = net.on("forward", count, state=0)
    over_layers(net, ONE)
    with pytest.raises(jhooks.HookError, match=r"leading axes \(3,\) and also \(\)"):
        net(ONE)
    assert plain(handle.state) == {"": [1, 1, 1]}


@pytest.mark.parametrize("how", ["after", "shorter", "inside", "vmap"])
def test_one_cached_trace_is_not_both_stacked_and_plain(net, how):
    def scan(x, weights, inner=lambda x: x):
        return jax.lax.scan(lambda x, w: (inner(net.jitted({"w": w}, x)), None), x, weights)[0]

    def shared(x):
        return net.jitted({"w": jnp.float32(2)}, x)

    step = {
        "after": lambda x, w: shared(scan(x, w)),
        "shorter": lambda x, w: scan(scan(x, w), w[:2]),
        "inside": lambda x, w: scan(x, w, shared),
        "vmap": lambda x, w: jax.vmap(net.jitted, (0, None))({"w": w}, shared(x)),
    }[how]
    step = warm(step, ONE, WEIGHTS)
    net.on("forward", count, state=0)
    with pytest.raises(jhooks.HookError, match="A path has one state"):
        step()


def test_a_scan_under_disable_jit_is_refused(net):
    handle = net.on("forward", count, state=0)
    with jax.disable_jit():
        net.jitted(net.params, ONE)
        with pytest.raises(jhooks.HookError, match="disable_jit"):
            over_layers(net, ONE)
    assert handle.state == {"": 1}


@pytest.mark.parametrize("outer", [lambda f: f, jax.grad])
def test_axes_whose_order_a_custom_derivative_hides_are_refused(net, outer):
    @jax.custom_vjp
    def layer(x, w):
        return net.forward({"w": w}, x)

    layer.defvjp(lambda *args: jax.vjp(layer.fun, *args), lambda pullback, g: pullback(g))

    def model(weights):
        return jax.lax.scan(lambda x, w: (layer(x, w), None), ONE, weights)[0]

    step = warm(outer(lambda members: jax.vmap(model)(members).sum()), np.ones((2, 2), np.float32))
    net.on("forward", count, state=0)
    with pytest.raises(jhooks.HookError, match="which of those is the outer one"):
        step()


def test_a_point_in_a_custom_derivative_works_or_is_refused(library):
    @jax.custom_vjp
    def marked(x):
        return jhooks.point(x, "hidden")

    marked.defvjp(lambda x: (jhooks.point(x, "hidden"), None), lambda _, g: (g,))
    net = Net(library, Spec(lambda m, x: marked(m.p("w") * x), w=2.0))
    with jhooks.register_value_hook("hidden", add_up, state=0.0) as handle:
        jax.grad(jax.jit(net.forward))(net.params, ONE)
        jax.grad(net.forward)(net.params, ONE)
    assert handle.state == {"hidden": 4}
    with jhooks.register_value_hook("hidden", add_up, state=0.0) as handle:
        over_layers(net, ONE)
        with pytest.raises(jhooks.HookError, match="custom derivative's rule in a scan"):
            jax.grad(functools.partial(over_layers, net))(ONE)
    assert plain(handle.state) == {"hidden": [2, 6, 24]}


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_an_inner_jit_that_has_shardings(library, explicit):
    net = Net(library, Spec(lambda m, x: 3 * m.a(x), a=scale(2.0)))
    sharded = jax.NamedSharding(mesh(explicit), jax.P("d"))
    inner = jax.jit(net.forward, in_shardings=(None, sharded), out_shardings=sharded)
    step = warm(lambda x: inner(net.params, x), jax.device_put(np.ones(4, np.float32), sharded))
    handle = net.on("forward", lambda m, args, y, total: (None, total + y.sum()), at="a", state=0.0)
    step()
    output = step()
    assert output.tolist() == [6] * 4 and output.sharding.is_equivalent_to(sharded, 1)
    assert handle.state["a"] == 16
    assert jhooks.find_nonfinite(inner, net.model)(net.params, output / 0).origin == "input"
