import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Log, Net, Spec, chain, close, plain, scale, warm

PRODUCT = Spec(lambda m, *xs: math.prod(xs))


def observed(net, loss, *args, argnums=0, at=None):
    """The gradient, and each `(grad_input, grad_output)` that a full hook saw, under warm jit."""
    step, log = warm(jax.grad(loss, argnums), *args), Log()
    with net.on("full_backward", log.hook(), host=True, at=at):
        return plain(step()), log.read()


def test_inputs_are_tapped_after_pre_hooks_and_outputs_after_forward_hooks(library):
    net = Net(library, scale())
    net.on("forward_pre", lambda m, args: 5 * args[0])
    net.on("forward", lambda m, args, out: 7 * out)
    assert net(2.0) == 210
    assert observed(net, net, 2.0) == (105, [((21,), (1,))])


def test_a_forward_hooks_use_of_an_argument_counts_in_grad_input(library):
    net = Net(library, scale())
    net.on("forward", lambda m, args, out: out + 10 * args[0])
    assert observed(net, net, 2.0) == (13, [((13,), (1,))])


@pytest.mark.parametrize(("weight", "want"), [(1, (33, [((33,), (1,))])), (None, (30, []))])
def test_an_output_kept_by_a_forward_hook_bypasses_grad_output(library, weight, want):
    net = Net(library, scale())

    def loss(x):
        kept = []
        with net.on("forward", lambda m, args, out: kept.append(out), host=False):
            y = net(x)
        return 10 * kept[0] + (y if weight else 0)

    assert observed(net, loss, 2.0) == want


def test_grad_input_is_this_calls_share_only(library):
    net = Net(library, scale())
    assert observed(net, lambda x: net(x) + x, 2.0) == (4, [((3,), (1,))])


def test_one_array_passed_twice_has_two_entries(library):
    net = Net(library, Spec(lambda m, a, b: 2 * a + 5 * b))
    assert observed(net, lambda x: net(x, x), 1.0) == (7, [((2, 5), (1,))])


def test_keyword_arguments_have_no_slot_but_their_gradient_flows(library):
    net = Net(library, Spec(lambda m, a, b: 2 * a + 5 * b))
    assert observed(net, lambda x: net(x, b=x), 1.0) == (7, [((2,), (1,))])
    assert observed(net, lambda x: net(a=x, b=x), 1.0) == (7, [((), (1,))])


def test_unused_and_constant_inputs_get_zeros_and_other_leaves_none(library):
    net = Net(library, Spec(lambda m, x, unused, constant, count, flag, text: x * constant * count))
    loss = lambda x, c, n, flag: net(x, x, c, n, flag, "text")  # noqa: E731
    assert observed(net, loss, 1.0, 2.0, 3, True) == (6, [((6, 0, 0, None, None, None), (1,))])


def test_only_the_last_argument_need_be_differentiated(library):
    net = Net(library, Spec(lambda m, a, b: m.f(a) * b, f=scale()))
    assert observed(net, net, 2.0, 5.0, argnums=1) == (6, [((0, 6), (1,))])


def test_a_child_of_a_hooked_module_still_knows_that_it_is_a_first_layer(library):
    net = Net(library, Spec(lambda m, a, b: m.f(a) * b, f=scale()))
    args = net.params, 2.0, 5.0
    _, seen = observed(net, net.forward, *args, argnums=(0, 2), at="**")
    assert seen == [((None,), (5,)), ((0, 6), (1,))]


def test_unused_and_integer_outputs_are_none_in_grad_output(library):
    net = Net(library, Spec(lambda m, x: (2 * x, 3 * x, jnp.int32(1), None)))
    assert observed(net, lambda x: net(x)[1], 1.0) == (3, [((3,), (None, 1, None, None))])


def test_a_first_layer_fires_with_none_and_its_pre_hook_reaches_the_weights(library):
    net = Net(library, scale())
    net.on("full_backward_pre", lambda m, go: (10 * go[0],))
    assert observed(net, net.forward, net.params, 2.0) == ({"w": 20}, [((None,), (10,))])


def test_a_first_layer_may_return_none_but_not_a_gradient(library):
    net = Net(library, scale())
    step = warm(jax.grad(net.forward), net.params, 2.0)
    with net.on("full_backward", lambda m, gi, go: gi):
        assert step() == {"w": 2}
    with net.on("full_backward", lambda m, gi, go: go):
        with pytest.raises(jhooks.HookError, match="no input of the module is differentiated"):
            step()


@pytest.mark.parametrize(
    ("body", "after", "want"),
    [
        (lambda m, x: x * m.p("w"), lambda y: 0, []),
        (lambda m, x: x * m.p("w"), jax.lax.stop_gradient, []),
        (lambda m, x: jax.lax.stop_gradient(x), lambda y: y, []),
        (lambda m, x: 2 * m.p("w"), lambda y: y, ["pre"]),
    ],
    ids=["unused output", "stopped output", "stopped inside", "unused input"],
)
def test_hooks_do_not_fire_where_no_gradient_passes(library, body, after, want):
    net, log = Net(library, Spec(body, w=3.0)), Log()
    step = warm(jax.grad(lambda p, x: after(net.forward(p, x)) + x, (0, 1)), net.params, 1.0)
    net.on("full_backward_pre", log.hook("pre"), host=True)
    net.on("full_backward", log.hook("full"), host=True)
    step()
    assert log.read() == want


def test_pytrees_have_gradients_of_the_same_structure(library):
    Pair = collections.namedtuple("Pair", "low high")

    def body(module, batch):
        return {"y": Pair(2 * batch["z"], [batch["a"][0] * batch["a"][1]])}

    net = Net(library, Spec(body))

    def loss(x):
        y = net({"z": x, "a": [x, jnp.int32(5)]})["y"]
        return y.low + 10 * y.high[0]

    want = [(({"z": 2, "a": [50, None]},), ({"y": (1, [10])},))]
    assert observed(net, loss, 1.0) == (52, want)
    net.on("full_backward", lambda m, gi, go: ({"z": None, "a": gi[0]["a"]},))
    assert jax.jit(jax.grad(loss))(1.0) == 50


def test_dicts_keep_their_order_through_the_taps(library):
    net = Net(library, Spec(lambda m, d: {"z": next(iter(d.values())), "a": d["a"]}))
    step = warm(jax.grad(lambda x: next(iter(net({"z": 2 * x, "a": 3 * x}).values()))), 1.0)
    net.on("full_backward", lambda m, gi, go: gi)
    assert step() == 2


def test_hooks_chain(library):
    net, log = Net(library, scale()), Log()
    step = warm(jax.grad(net), 1.0)
    for factor in (2, 5):
        net.on("full_backward_pre", log.hook(), host=True)
        net.on("full_backward_pre", lambda m, go, factor=factor: (factor * go[0],))
    net.on("full_backward", log.hook(), host=True)
    net.on("full_backward", lambda m, gi, go: [gi[0] + 100])
    net.on("full_backward", log.hook(), host=True)
    assert step() == 130
    assert log.read() == [((1,),), ((2,),), ((30,), (10,)), ((130,), (10,))]


@pytest.mark.parametrize(
    ("kind", "hook", "want"),
    [
        ("full_backward", lambda m, gi, go: (0 * gi[0] + 7, "ignored"), (2, 7)),
        ("full_backward", lambda m, gi, go: (None, None), (2, 0)),
        ("full_backward_pre", lambda m, go: (None,), (0, 0)),
    ],
)
@pytest.mark.parametrize("is_global", [False, True])
def test_the_reach_of_a_replaced_gradient(library, kind, hook, want, is_global):
    net = Net(library, Spec(lambda m, x, count: m.p("w") * x, w=3.0))
    step = warm(jax.grad(net.forward, (0, 1)), net.params, 2.0, 1)
    getattr(jhooks, f"register_module_{kind}_hook")(hook) if is_global else net.on(kind, hook)
    assert plain(step()) == ({"w": want[0]}, want[1])


@WITH_AND_WITHOUT_JIT
def test_module_hooks_are_fixed_at_forward_time(library, transform):
    net = Net(library, scale())
    forward = transform(lambda x: net(x))
    with net.on("full_backward", lambda m, gi, go: (2 * gi[0],)):
        _, pullback = jax.vjp(forward, 1.0)
    net.on("full_backward", lambda m, gi, go: (10 * gi[0],))
    assert [pullback(1.0), pullback(2.0)] == [(6,), (12,)]


def test_the_last_call_of_a_module_goes_back_first(library):
    net = Net(library, scale())
    assert observed(net, lambda x: net(net(x)), 1.0) == (9, [((3,), (1,)), ((9,), (3,))])


def test_forward_mode_through_a_backward_hook_raises(library):
    net = Net(library, scale())
    net.on("full_backward", lambda m, gi, go: gi)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(net, (1.0,), (1.0,))


@pytest.mark.all_cases
@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(("factors", "want"), [((2.0, 3.0), (3, 2)), ((2.0, 3.0, 4.0), (12, 8, 6))])
def test_tutorial_backward_scripts_get_the_full_hooks_values(library, is_global, factors, want):
    net, log = Net(library, PRODUCT), Log()
    step = warm(jax.grad(net, range(len(factors))), *factors)
    with pytest.warns(FutureWarning, match="full_backward_hook"):
        if is_global:
            jhooks.register_module_backward_hook(log.hook(), host=True)
        else:
            net.on("backward", log.hook(), host=True)
    net.on("full_backward", log.hook(), host=True)  # Unlike in PyTorch, the two may be mixed.
    step()
    assert log.read() == [(want, (1,))] * 2


def test_tutorial_shapes_of_two_linear_layers(library):
    x, shapes = jnp.ones((8, 10)), []
    if library == "linen":
        model = nn.Sequential([nn.Dense(20), nn.Dense(30)])
        state, forward, cls = model.init(jax.random.key(0), x), model.apply, nn.Dense
    else:
        rngs, forward, cls = nnx.Rngs(0), lambda m, x: m(x), nnx.Linear
        state = model = nnx.Sequential(nnx.Linear(10, 20, rngs=rngs), nnx.Linear(20, 30, rngs=rngs))
    step = jax.jit(jax.grad(lambda state: forward(state, x).sum()))
    step(state)
    record = lambda m, gi, go: shapes.append(jax.tree.map(np.shape, (gi, go)))  # noqa: E731
    with jhooks.register_full_backward_hook(model, record, at=cls, host=True):
        step(state)
    assert shapes == [(((8, 20),), ((8, 30),)), ((None,), ((8, 20),))]


WRAPPERS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=1)[0],
    "cond": lambda f: lambda x: jax.lax.cond(x > 0, f, lambda x: x, x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_backward_hooks_may_close_over_tracers(library, wrap):
    net = Net(library, scale())

    def hooked(x):
        local = 2 * x  # It belongs to the innermost trace, which ends before the backward pass.
        with (
            net.on("full_backward_pre", lambda m, go: (go[0] * local,)),
            net.on("full_backward", lambda m, gi, go: (gi[0] + local,)),
        ):
            return net(x)

    with jax.checking_leaks():
        assert jax.jit(jax.grad(wrap(hooked)))(5.0) == 40
    assert jax.grad(wrap(hooked))(5.0) == 40


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_backward_hook_reads_its_modules_parameters(library, wrap):
    net = Net(library, scale())
    step = warm(jax.grad(wrap(lambda x: net.forward({"w": x + 1}, x))), 2.0)
    net.on("full_backward", lambda m, gi, go: (gi[0] * m.p("w"),))
    assert step() == 3 * 3 + 2


def test_one_can_differentiate_and_vmap_over_a_backward_intervention(library):
    net = Net(library, scale())

    def gradient(s):
        with net.on("full_backward", lambda m, gi, go: (gi[0] * s**2,)):
            return jax.grad(jax.jit(lambda x: net(x)))(1.0)

    close(jax.jit(jax.vmap(jax.grad(gradient)))(jnp.arange(3.0)), np.array([0, 6, 12]))


def test_a_shared_input_is_hooked_once_for_each_vmapped_intervention(library):
    net = Net(library, scale())

    def steered(x, s):
        with net.on("forward", lambda m, args, out: out * s):
            return net(x)

    step = warm(jax.grad(lambda x: jax.vmap(steered, (None, 0))(x, jnp.arange(3.0)).sum()), 1.0)
    net.on("full_backward", lambda m, gi, go: (gi[0] ** 2,))
    assert step() == 0 + 9 + 36


def test_a_shared_input_beside_a_batched_one_is_hooked_per_example(library):
    net = Net(library, PRODUCT)
    step = warm(jax.grad(lambda x: jax.vmap(net, (None, 0))(x, jnp.arange(3.0)).sum()), 1.0)
    net.on("full_backward", lambda m, gi, go: (gi[0] ** 2, gi[1]))
    assert step() == 0 + 1 + 4


def test_hooks_that_share_a_store_can_return_it_from_the_trace(library):
    net = Net(library, scale())

    @jax.jit
    def step(x):
        store = {"x": x}
        with net.on("full_backward", lambda m, gi, go: store.update(g=gi[0]), host=False):
            jax.grad(net)(x)
        return store

    assert step(2.0) == {"x": 2, "g": 3}


def test_jacrev_runs_the_hook_on_each_row(library):
    net = Net(library, chain(a=scale()))
    jacobian = warm(jax.jacrev(net), jnp.ones(2))
    net.on("full_backward", lambda m, gi, go: (gi[0] ** 2 + go[0],), at="a")
    close(jacobian(), 10 * np.eye(2))


def test_a_module_may_change_the_lists_and_dicts_that_it_is_given(library):
    def push(module, x, skips, losses):
        skips.append(2 * x)
        losses[len(losses)] = 5 * x
        return x

    def body(module, x):
        skips, losses = [], {}
        x = module.push(module.push(x, skips, losses), skips, losses)
        return module.pop(x, skips) + sum(skips) + sum(losses.values())

    net = Net(library, Spec(body, push=Spec(push), pop=Spec(lambda m, x, skips: x * skips.pop())))
    step = warm(jax.value_and_grad(net), 1.0)
    net.on("full_backward", lambda m, gi, go: gi, at="*")
    assert plain(step()) == (2 + 2 + 10, 4 + 2 + 10)


def test_concrete_arguments_and_outputs_stay_concrete(library):
    net = Net(library, Spec(lambda m, x, rate: (x * rate if rate > 0 else x, rate)))

    def loss(x):
        y, rate = net(x, np.float32(2))
        return y * float(rate)

    assert observed(net, loss, 1.0) == (4, [((4, 0), (2, None))])


def test_a_backward_hook_that_changes_its_nnx_module_is_an_error():
    net = Net("nnx", scale())
    net.on("full_backward_pre", lambda m, go: m.w.set_value(go[0]))
    with pytest.raises(jhooks.HookError, match="changed its module's state"):
        jax.jit(jax.grad(net.forward))(net.params, 1.0)
