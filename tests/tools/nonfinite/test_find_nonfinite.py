import re
import types

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import find_nonfinite
from tests.models import NnxMlp, Training, X, numbers
from tests.nets import Net, Spec, chain, close, mesh, scale

LOG, ROOT = Spec(lambda m, x: jnp.log(x)), Spec(lambda m, x: jnp.sqrt(x))


def facts(found):
    return found.path, found.phase, found.index, found.origin


def test_the_first_module_to_produce_it_is_named_in_one_compile(library, compiles):
    net = Net(library, chain(a=scale(), inner=chain(bad=LOG), c=scale()))
    find = find_nonfinite(net.forward, net.model)
    compiles.clear()
    assert find(net.params, np.float32(1)) is None
    for x in (-1, 0):  # NaN, then -inf.
        found = find(net.params, np.float32(x))
        assert facts(found) == ("inner.bad", "forward", None, "module")
    assert str(found) == "'inner.bad' produced NaN or Inf in the forward pass."
    assert len(compiles) == 1


def test_in_the_backward_pass(library):
    net = Net(library, chain(a=scale(), bad=ROOT, c=scale()))
    assert facts(find_nonfinite(jax.grad(net))(jnp.zeros(()))) == (
        "bad",
        "backward",
        None,
        "module",
    )


@pytest.mark.parametrize("remat", [lambda f: f, jax.checkpoint], ids=["", "remat"])
@pytest.mark.parametrize(
    ("weights", "want"), [([1, 1, -1, 1], ("forward", 2)), ([1, 0, 1, 1], ("backward", 3))]
)
def test_the_scan_iteration(library, remat, weights, want):
    net = Net(library, chain(a=scale(), bad=ROOT, c=scale()))

    def loss(x, weights):
        layer = lambda x, w: (net.forward(net.params | {"a": {"w": w}}, x), None)  # noqa: E731
        return jax.lax.scan(remat(layer), x, weights)[0]

    found = find_nonfinite(jax.grad(loss))(jnp.ones(()), np.float32(weights))
    assert facts(found) == ("bad", *want, "module")
    assert f"scan iteration {want[1]}" in str(found)


def test_an_input_that_was_already_bad(library):
    found = find_nonfinite(Net(library, chain(a=scale())))(jnp.array([1, jnp.nan]))
    assert facts(found) == ("", "forward", None, "input")
    assert "input already had" in str(found)


def test_a_value_that_arose_between_two_modules(library):
    net = Net(library, Spec(lambda m, x: m.b(jnp.log(m.a(x))), a=scale(), b=scale()))
    found = find_nonfinite(net)(-jnp.ones(()))
    assert facts(found) == ("b", "forward", None, "between")
    assert "between 'a' and 'b'" in str(found)


def test_a_value_that_arose_in_the_loss(library):
    net = Net(library, scale())
    found = find_nonfinite(lambda x: {"loss": jnp.log(net(x))})(-jnp.ones(()))
    assert facts(found) == (None, "forward", None, "between")
    assert "'loss'" in str(found)
    found = find_nonfinite(jax.grad(lambda x: jnp.sqrt(net(x))))(jnp.zeros(()))
    assert facts(found) == ("", "backward", None, "between")
    assert "between the loss and" in str(found)


def test_masks_and_branches_not_taken_are_no_findings(library):
    net = Net(library, Spec(lambda m, x, mask: jax.nn.softmax(x + mask)))
    run = lambda x, mask: jax.lax.cond(x[0] > 0, net, lambda x, mask: net(-x, mask), x, mask)  # noqa: E731
    assert find_nonfinite(run)(jnp.ones(2), jnp.array([0, -jnp.inf])) is None


@pytest.mark.full
def test_a_whole_training_step_is_checked_and_left_as_it_was(library):
    run = Training(library)
    before, find = numbers(run.state), find_nonfinite(run.step, run.model)
    assert find(run.state, X, 2) is None
    with jhooks.register_forward_hook(run.model, lambda m, args, out: out / 0, at="norm"):
        assert facts(find(run.state, X, 2)) == ("norm", "forward", None, "module")
    close(numbers(run.state), before)


def test_a_closed_over_nnx_model_is_read_afresh():
    model = NnxMlp()
    find = find_nonfinite(lambda x: model(x))
    assert find(X) is None
    model.out.bias[...] += jnp.inf
    assert find(X).path == "out"


def test_under_jit_it_is_an_error():
    with pytest.raises(jhooks.HookError, match="outside jit"):
        jax.jit(find_nonfinite(NnxMlp()))(X)


def test_a_function_that_uses_forward_mode(library):
    net = Net(library, chain(a=scale(), bad=LOG))
    for fn in (jax.jacfwd(net), jax.grad(jax.jacfwd(net))):
        assert facts(find_nonfinite(fn)(-jnp.ones(()))) == ("bad", "forward", None, "module")


def test_an_nnx_model_with_an_unhashable_config():
    model = NnxMlp()
    model.config = types.SimpleNamespace(width=4)
    assert find_nonfinite(model)(X) is None


@pytest.mark.parametrize("how", ["linen", "nnx", "nnx.jit", "nnx refs"])
def test_the_step_that_breaks_a_weight_names_it(how):
    def loss(y, bias):
        return y.sum() + jnp.linalg.norm(bias)  # Its gradient at zero is NaN.

    if how == "linen":
        model = nn.Sequential([nn.Dense(2)])
        state = model.init(jax.random.key(0), X)

        def step(state):
            grads = jax.grad(lambda v: loss(model.apply(v, X), v["params"]["layers_0"]["bias"]))(
                state
            )
            return jax.tree.map(jnp.subtract, state, grads)
    else:
        with nnx.var_defaults(ref=how == "nnx refs"):
            state = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        state.mask = jnp.array(-jnp.inf)

        def step(model):
            bias = model.layers[0].bias
            bias[...] -= jax.grad(lambda bias: loss(model(X), bias))(bias[...])

    found = find_nonfinite(nnx.jit(step) if how == "nnx.jit" else step)(state)
    assert (found.path, found.origin) == (None, "between")
    assert re.search(r"at '.*layers.0\.bias'", str(found))
    assert how == "linen" or not state.layers[0].bias[...].any()


@pytest.mark.parametrize(
    ("old", "new", "is_found"), [(1, "nan", True), ("inf", "nan", True), ("inf", "inf", False)]
)
def test_a_write_is_judged_against_what_that_variable_held(old, new, is_found):
    def step(model, other):
        model.w[...] = jnp.float32(new)
        return {"loss": model.a(1.0), "best": float("inf")}

    model, other = (Net("nnx", Spec(None, a=scale(), w=float(w))).model for w in (old, "nan"))
    assert bool(find_nonfinite(step)(model, other)) == is_found


def test_it_reads_its_variables_afresh(library, compiles):
    net, batch = Net(library, chain(a=scale())), types.SimpleNamespace(x=jnp.ones(2))
    find = jhooks.find_nonfinite(lambda: net(batch.x))
    assert find() is None
    batch = types.SimpleNamespace(x=jnp.full(2, 3e38, jnp.float32))
    compiles.clear()
    assert (find().path, compiles) == ("a", [])


def test_it_leaves_the_users_variables_alone(library):
    net, factor, seen = Net(library, scale()), jnp.float32(2), []

    def fn(x):
        seen.append(factor)
        return factor * net(x)

    find_nonfinite(fn, net.model)(jnp.float32(1))
    assert seen and all(x is factor for x in seen)


def test_it_may_close_over_an_array_on_other_devices_than_its_arguments(library):
    net = Net(library, scale())
    gain = jax.device_put(jnp.float32(2), jax.devices()[0])
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh(), jax.P("d")))
    assert find_nonfinite(lambda x: (gain * net(x)).sum(), net.model)(x) is None


def test_at_and_inf_say_what_counts(library):
    net = Net(library, chain(a=Spec(lambda m, x: x / 0), b=Spec(lambda m, x: x - x), c=scale()))
    x = jnp.ones(2)
    assert find_nonfinite(net)(x).path == "a"
    assert facts(find_nonfinite(net, inf=False)(x)) == ("b", "forward", None, "module")
    assert facts(find_nonfinite(net, net.model, at="c")(x)) == ("c", "forward", None, "between")
    with pytest.raises(jhooks.HookError, match="at='d' matches no"):
        find_nonfinite(net, net.model, at="d")(x)
    with pytest.raises(jhooks.HookError, match="calls no module"):
        find_nonfinite(jnp.sin, net.model)(x)
    with pytest.raises(jhooks.HookError, match="`inf`"):
        find_nonfinite(net, inf="no")


def test_an_inf_that_is_handed_on_hides_no_new_one(library):
    net = Net(library, scale())

    def step(best, x):
        loss = 1 / net(x)
        return jnp.where(x > 5, jnp.minimum(best, loss), best), loss

    find = find_nonfinite(jax.jit(step))
    assert find(jnp.float32("inf"), jnp.float32(1)) is None
    assert "the result, at '1'" in str(find(jnp.float32("inf"), jnp.float32(0)))


def test_an_nnx_target_is_found_in_a_copy_that_was_split_earlier():
    net = Net("nnx", chain(a=scale(), bad=LOG))
    graphdef = nnx.graphdef(net.model)
    find = find_nonfinite(lambda params, x: nnx.merge(graphdef, params)(x), net.model)
    assert find(net.params, -jnp.ones(2)).path == "bad"
