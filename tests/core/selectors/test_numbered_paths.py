"""`at="shared#1"` selects one call of a module that is called several times."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from jhooks import HookError, HookWarning
from tests.nets import BY_INSTANCE_AND_CLASS, EAGER, Log, Net, Spec, plain, scale, warm
from tests.small_hooks import add_one


def thrice(library, inner=None):
    """A model that doubles its input three times, with one module."""
    return Net(library, Spec(lambda m, x: m.a(m.a(m.a(x))), a=inner or scale(2.0)))


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize(
    ("at", "want"), [("a#0", 12), ("a#2", 9), (["a#0", "a#1"], 14), ("*#1", 10), (["a#0", "a"], 15)]
)
def test_a_hook_on_one_call(library, by, at, want):
    net = thrice(library)
    step = warm(net, 1.0)
    with jhooks.register_forward_hook(by(net.model), add_one, at=at):
        assert step() == step() == net(1.0) == want
    assert step() == 8


def test_every_kind_of_hook_goes_by_number(library):
    net, log = thrice(library), Log()
    step = warm(jax.value_and_grad(net), 1.0)
    with net.on("forward_pre", lambda m, args: args[0] + 1, at="a#1"):
        assert step() == (12, 8)
    with net.on("full_backward_pre", lambda m, grads: (grads[0] + 1,), at="a#1"):
        assert step() == (8, 12)
    with net.on("full_backward", log.hook(), at="a#0", host=True):
        step()
        assert log.read() == [((8,), (4,))]
    with jhooks.register_forward_wrapper(net.model, lambda m, f, args, _: args[0], at="a#2"):
        assert step() == (4, 4)
    total = lambda m, args, out, state: (None, state + out)  # noqa: E731
    with net.on("forward", total, at="a#1", state=jnp.float32(0)) as handle:
        step(), step()
    assert plain(handle.state) == {"a#1": 8}


@pytest.mark.parametrize("run", [jax.jit, EAGER])
@pytest.mark.parametrize(
    ("at", "want"),
    [
        ("a:relu", {"a:relu#0": 7, "a:relu#1": 14}),
        ("a:relu#0", {"a:relu#0": 7}),
        (["a#0:relu#1", "a#1"], {"a#0:relu#1": 2, "a#1": 4}),
    ],
    ids=str,
)
def test_each_call_of_a_function_has_a_state_of_its_own(library, run, at, want):
    net = thrice(library, Spec(lambda m, x: jax.nn.relu(2 * jax.nn.relu(x))))
    step, one = run(lambda x: net(x)), jnp.float32(1)
    step(one)
    total = lambda m, args, out, state: (None, state + out)  # noqa: E731
    with net.on("forward", total, at=at, state=0.0) as first:
        step(one)
    with net.on("forward", total, at=at, state=0.0) as resumed:
        resumed.state = first.state
        step(one)
    assert plain(first.state) == want
    assert plain(resumed.state) == {key: 2 * x for key, x in want.items()}


def test_remat_does_not_count_a_call_twice(library):
    net = thrice(library, Spec(lambda m, x: 2 * jax.nn.relu(x)))
    step = warm(jax.value_and_grad(net), 1.0)
    with jhooks.remat(net.model, at="a"), net.on("forward", add_one, at=["a#2", "a#1:relu"]):
        assert step() == (13, 8)


def test_a_check_of_shapes_is_no_call(library):
    def check_first(m, x):
        m.a(x)
        jax.eval_shape(lambda x: m.a(x), x)
        return m.a(x)

    net = Net(library, Spec(check_first, a=Spec(lambda m, x: 2 * x)))
    with net.on("forward", add_one, at="a#1"):
        assert net.jitted(net.params, 1.0) == 3


@pytest.mark.needs("sweep")
def test_a_hook_counts_within_each_run_and_a_tool_within_its_function(library):
    net = thrice(library)
    model = jax.jit(lambda x: net(x))
    twice = lambda x: model(model(x))  # noqa: E731
    assert twice(1.0) == 64
    with net.on("forward", add_one, at="a#2"):
        assert twice(1.0) == 73
    _, got = jhooks.capture(twice, net.model, at=["a#4", "#0"], grad=True)(1.0)
    assert plain(dict(got["output"])) == {"#0": 8, "a#4": 32}
    assert plain(dict(got["grad_output"])) == {"a#4": 2, "#0": 8}
    swept = jhooks.sweep(twice, net.model, lambda out, _: out + 1, at=["a#0", "a#4"])(1.0)
    assert plain(dict(swept)) == {"a#0": 96, "a#4": 66}


@pytest.mark.needs("sweep", "watch")
def test_sweep_and_watch_give_the_keys_of_a_capture(library):
    net = thrice(library, Spec(lambda m, x: jhooks.point(2 * jax.nn.relu(x), "p")))
    at = ["a#0:relu", "p#1", "a#2"]
    swept = jhooks.sweep(net, net.model, lambda out, _: out + 1, at=at)(1.0)
    assert plain(dict(swept)) == {"a#0:relu": 16, "p#1": 10, "a#2": 9}
    step = warm(net, 1.0)
    with jhooks.watch(at=at, values="output", reduce=jnp.mean) as run:
        step()
    history = {key: x.tolist() for key, x in run.history.items()}
    assert history == {"output/a#0:relu": [1], "output/p#1": [4], "output/a#2": [8]}


def test_a_point_outside_any_module_is_counted_within_the_transform():
    step = warm(jax.grad(lambda x: 3 * jhooks.point(2 * jhooks.point(x, "p"), "p")), 1.0)
    with jhooks.register_hook("p#1", lambda grad: grad + 1), jhooks.retain_grad("p#0") as kept:
        assert step() == 8
    assert kept.grad == 8


@pytest.mark.parametrize("at", ["a#3", "a#3:relu", ["a#0", "a#3"]], ids=str)
def test_a_call_that_never_comes(library, at):
    net = thrice(library, Spec(lambda m, x: 2 * jax.nn.relu(x)))
    with pytest.raises(HookError, match="at='a#3.*closest paths are 'a#2"):
        jhooks.capture(net, net.model, at=at)(1.0)
    with pytest.warns(HookWarning, match="never fired at 'a#3.*numbered from 0") as warned:
        with net.on("forward", add_one, at=at):
            net.jitted(net.params, 1.0)
    assert len(warned) == 1


def test_a_call_that_only_a_later_run_makes_gets_no_warning(library):
    net = Net(library, Spec(lambda m, x, again: m.a(m.a(x)) if again else m.a(x), a=scale(2.0)))
    with net.on("forward", add_one, at="a#1"):
        assert (net(1.0, False), net(1.0, True)) == (2, 5)


@pytest.mark.parametrize("at", ["a#", "a#-1", "a#first"])
def test_a_bad_number_is_explained(library, at):
    net = thrice(library)
    with pytest.raises(HookError, match="numbered from 0"):
        jhooks.capture(net, net.model, at=at)(1.0)


def with_custom_derivative(m, x):
    call = jax.custom_jvp(lambda x: m.a(x))
    call.defjvp(lambda xs, ts: (m.a(*xs), 2 * ts[0]))
    return m.a(call(x))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Spec(with_custom_derivative, a=Spec(lambda m, x: 2 * x)), "custom derivative"),
        (
            Spec(lambda m, x: m.a(x, 1), a=Spec(lambda m, x, n: m(x, n - 1) if n else x)),
            "inside a call of itself",
        ),
    ],
    ids=["custom derivative", "recursion"],
)
def test_a_number_that_cannot_be_trusted_is_refused(library, spec, message):
    net = Net(library, spec)
    with pytest.raises(HookError, match=message), net.on("forward", add_one, at="a#1"):
        net.jitted(net.params, 1.0)


def test_a_module_with_such_a_name_is_still_selected_by_it(library):
    children = {"a": scale(2.0), "a#0": scale(3.0)}
    named_first = Net(library, Spec(lambda m, x: m.a(getattr(m, "a#0")(x)), **children))
    with named_first.on("forward", add_one, at="a#0"):
        assert named_first(1.0) == 8

    named_last = Net(library, Spec(lambda m, x: getattr(m, "a#0")(m.a(x)), **children))
    with named_last.on("forward", add_one, at="a#0"):
        if library == "nnx":
            assert named_last(1.0) == 7
        else:  # Linen shows a module only as it runs.
            with pytest.raises(HookError, match="both a call with that number and a module"):
                named_last(1.0)


@pytest.mark.parametrize("run", [jax.jit, EAGER])
def test_a_number_is_refused_if_the_targets_own_method_is_not_seen(library, run):
    net = thrice(library)

    def twice(model, x):
        return model.a(model.a(x))

    def forward(x):
        if library == "linen":
            return net.model.apply({"params": net.params}, x, method=twice)
        return twice(net.model, x)

    step = run(forward) if run is jax.jit else run(forward, net.model)
    step(jnp.float32(1))
    with pytest.raises(HookError, match="the count starts again"):
        with net.on("forward", add_one, at="a#0"):
            step(jnp.float32(1))
    _, got = jhooks.capture(forward, net.model, at="a#1")(1.0)  # It counts within its function.
    assert plain(dict(got["output"])) == {"a#1": 4}
