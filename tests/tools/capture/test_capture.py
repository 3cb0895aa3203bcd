import concurrent.futures
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, capture
from tests.models import NnxMlp, Training, X, numbers
from tests.nets import FOUR_KINDS, ONE, Net, Nnx, Spec, chain, close, mesh, plain, scale, warm

ALL = ("input", "kwargs", "output", "grad_input", "grad_output")
TWO = chain(z=scale(2.0), a=scale(5.0))


def captured(fn, *args, target=None, **options):
    jax.jit(fn)(*args)
    result, got = jax.jit(capture(fn, target, **options))(*args)
    values = {kind: {path: plain(value) for path, value in got[kind].items()} for kind in got}
    return plain(result), values


def test_every_kind_comes_in_the_order_computed(library):
    net = Net(library, TWO)
    _, got = captured(jax.grad(net), 1.0, values=ALL)
    assert [(kind, list(values.items())) for kind, values in got.items()] == [
        ("input", [("", (1,)), ("z", (1,)), ("a", (2,))]),
        ("kwargs", [("", {}), ("z", {}), ("a", {})]),
        ("output", [("z", 2), ("a", 10), ("", 10)]),
        ("grad_input", [("a", (5,)), ("z", (10,)), ("", (10,))]),
        ("grad_output", [("", 1), ("a", 1), ("z", 5)]),
    ]


def test_values_keep_their_structure_and_their_static_leaves(library):
    net = Net(
        library, Spec(lambda m, d, *, k, mode: (d["x"] * k, {"n": d["n"], "unused": k * d["x"]}))
    )
    loss = lambda x: net({"x": x, "n": jnp.int32(7)}, k=2 * x, mode="fast")[0]  # noqa: E731
    _, got = captured(jax.grad(loss), 3.0, values=ALL)
    assert {kind: values[""] for kind, values in got.items()} == {
        "input": ({"x": 3, "n": 7},),
        "kwargs": {"k": 6, "mode": "fast"},
        "output": (18, {"n": 7, "unused": 18}),
        "grad_input": ({"x": 6, "n": None},),
        "grad_output": (1, {"n": None, "unused": 0}),
    }


def test_an_input_that_is_not_differentiated_has_no_gradient(library):
    net = Net(library, TWO)
    _, got = captured(jax.grad(net.forward), net.params, 1.0, at="*", values=["grad_input"])
    assert got == {"grad_input": {"a": (5,), "z": (None,)}}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_calls_are_numbered_alike_for_values_and_gradients(library, wrap):
    net = Net(library, chain(fc=scale()))
    f = wrap(lambda x: net(x))
    loss = lambda x: f(f(x)) + 0 * f(jax.lax.stop_gradient(5 * x))  # noqa: E731
    _, got = captured(jax.grad(loss), 1.0, at="fc", values=["output", "grad_output"])
    assert got["output"] == {"fc#0": 3, "fc#1": 9, "fc#2": 15}
    assert got["grad_output"] == {"fc#1": 1, "fc#0": 3}


def test_the_bare_name_of_a_repeated_call_raises(library):
    net = Net(library, chain(fc=scale()))
    _, got = capture(lambda x: net(net(x)))(1.0)
    with pytest.raises(KeyError, match="'fc#0', 'fc#1'"):
        (lambda: got["output"]["fc"])()
    with pytest.raises(KeyError, match="closest paths"):
        (lambda: got["output"]["fx"])()
    with pytest.raises(KeyError, match="not among the `values`"):
        (lambda: got["input"])()
    assert "fc" not in got["output"]


def test_a_gradient_that_could_belong_to_either_call_is_an_error(library):
    net = Net(library, scale())
    f = jax.jit(lambda x: net(x))
    step = capture(jax.grad(lambda x: f(x) + jax.lax.stop_gradient(f(x))), values="grad_output")
    with pytest.raises(HookError, match="which call"):
        step(1.0)


def test_a_second_backward_pass_gets_a_key_of_its_own(library):
    net = Net(library, chain(fc=scale()))
    second = jax.grad(jax.grad(lambda x: net(x) ** 2))
    result, got = captured(second, 1.0, at="fc", values=["output", "grad_output"])
    assert (result, got) == (18, {"output": {"fc": 3}, "grad_output": {"fc": 6, "fc@1": 6}})


def test_points_are_captured_by_name():
    loss = lambda x: 5 * jhooks.point(2 * x, "my.point")  # noqa: E731
    jhooks.register_hook("my.*", lambda g: g + 1)
    _, got = captured(jax.grad(loss), 1.0, at="my.*", values=ALL)
    assert {k: v for k, v in got.items() if v} == {
        "output": {"my.point": 2},
        "grad_output": {"my.point": 6},
    }


def scan(f, xs):
    return jax.lax.scan(lambda _, x: (None, f(x)), None, xs)[1]


def reverse_scan(f, xs):
    return jax.lax.scan(lambda _, x: (None, f(x)), None, xs, reverse=True)[1]


def vmap(f, xs):
    return jax.vmap(f)(xs)


@pytest.mark.parametrize(
    "nesting",
    [(vmap, scan, vmap), (scan, vmap, reverse_scan), (scan, scan, vmap), (vmap, vmap, scan)],
    ids=lambda nesting: "-".join(f.__name__ for f in nesting),
)
def test_leading_axes_come_outermost_first(library, nesting):
    net, x = Net(library, scale()), np.arange(24.0, dtype=np.float32).reshape(2, 3, 4)
    a, b, c = nesting
    loss = lambda x: (a(lambda x: b(lambda x: c(net, x), x), x) ** 2).sum()  # noqa: E731
    _, got = captured(jax.grad(loss), x, values=["output", "grad_output"])
    assert got == {"output": {"": plain(3 * x)}, "grad_output": {"": plain(6 * x)}}


def test_jacrev_adds_its_axis_to_gradients_alone(library):
    net, x = Net(library, scale()), jnp.arange(2.0)
    _, got = captured(jax.jacrev(lambda x: scan(net, x)[::-1]), x, values=["output", "grad_output"])
    assert got == {"output": {"": [0, 3]}, "grad_output": {"": [[0, 1], [1, 0]]}}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_a_value_that_ignores_its_loop_still_gets_the_axis(library, wrap):
    net = Net(library, scale())
    f = wrap(lambda x: net(x))
    loss = lambda x: jax.lax.scan(lambda h, _: (h * f(x), None), 1.0, length=2)[0]  # noqa: E731
    _, got = captured(jax.grad(loss), 1.0, values=["output", "grad_output"])
    assert got == {"output": {"": [3, 3]}, "grad_output": {"": [3, 3]}}
    _, got = captured(lambda x: jax.vmap(lambda y: y * f(1.0))(x), jnp.ones(2))
    assert got == {"output": {"": [3, 3]}}


def test_nn_scans_trial_trace_records_nothing():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, h, shared):
            return h + nn.Sequential([jnp.square], name="constant")(shared), None

    model = nn.scan(Cell, in_axes=nn.broadcast, length=2)()
    _, got = captured(lambda x: model.apply({}, x, x), 3.0, target=model, at="constant")
    assert got == {"output": {"constant": [9, 9]}}


@pytest.mark.parametrize("x", [1.0, -1.0])
def test_a_branch_not_taken_gives_nan_and_no_runs(library, x):
    net = Net(library, Spec(lambda m, x: jax.lax.cond(x > 0, m.a, m.b, x), a=scale(2.0), b=scale()))
    if library == "linen":  # Linen wants its own lifted cond.
        branch = lambda m, x: nn.cond(x > 0, lambda m, x: m.a(x), lambda m, x: m.b(x), m, x)  # noqa: E731
        net = Net(library, Spec(branch, a=scale(2.0), b=scale()))
    _, got = jax.jit(capture(jax.grad(net), at="*", values=["output", "grad_input"]))(x)
    taken, other, w = ("a", "b", 2) if x > 0 else ("b", "a", 3)
    assert (got["output"][taken], got["grad_input"][taken]) == (w * x, (w,))
    assert np.isnan([got["output"][other], *got["grad_input"][other]]).all()
    assert [got.runs[kind][path] for kind in got for path in (taken, other)] == [1, 0, 1, 0]


def test_under_vmap_both_branches_run(library):
    net = Net(library, scale())
    choose = lambda x: jax.lax.cond(x > 0, net, lambda x: x, x)  # noqa: E731
    assert captured(jax.vmap(choose), jnp.array([1.0, -1.0])) == (
        [3, -1],
        {"output": {"": [3, -3]}},
    )


def test_a_while_loop_gives_its_last_iteration_and_their_count(library):
    net = Net(library, scale())
    loop = lambda x: jax.lax.while_loop(lambda x: x < 20, net, x)  # noqa: E731
    xs = jnp.array([1.0, 9.0, 50.0])
    _, got = jax.jit(jax.vmap(capture(loop)))(xs)
    np.testing.assert_array_equal(got["output"][""], [27, 27, np.nan])
    assert got.runs["output"][""].tolist() == [3, 1, 0]
    with pytest.raises(HookError, match=r"vmap\(capture\(fn\)\)"):
        capture(jax.vmap(loop))(xs)
    in_condition = lambda x: jax.lax.while_loop(lambda x: net(x) < 20, jnp.exp, x)  # noqa: E731
    with pytest.raises(HookError, match="condition of a while_loop"):
        capture(in_condition)(1.0)


def test_gradients_taken_inside_a_while_loop(library):
    net = Net(library, scale())
    loop = lambda x: jax.lax.while_loop(lambda x: x < 20, jax.grad(lambda x: net(x) ** 2), x)  # noqa: E731
    assert captured(loop, 1.0, values="grad_output") == (324, {"grad_output": {"": 108}})


def with_custom_derivative(kind, f):
    """`f` with its derivative multiplied by ten."""
    if kind == "jvp":
        wrapped = jax.custom_jvp(f)
        wrapped.defjvp(lambda x, t: jax.jvp(f, x, (10 * t[0],)))
    else:
        wrapped = jax.custom_vjp(f)
    if kind == "vjp":
        wrapped.defvjp(lambda x: jax.vjp(f, x), lambda pullback, g: pullback(10 * g))
    if kind == "recomputing vjp":
        wrapped.defvjp(lambda x: (f(x), x), lambda x, g: jax.vjp(f, x)[1](10 * g))
    return wrapped


@pytest.mark.parametrize("kind", ["jvp", "vjp", "recomputing vjp"])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["", "jit"])
def test_a_users_custom_derivative(library, kind, inner):
    net = Net(library, scale())
    f = with_custom_derivative(kind, inner(lambda x: net(x)))
    assert captured(f, 2.0) == (6, {"output": {"": 6}})
    assert captured(jax.grad(f), 2.0) == (30, {"output": {"": 6}})
    assert captured(lambda xs: scan(f, xs), jnp.ones(2))[1] == {"output": {"": [3, 3]}}

    def loss(x):
        y, got = capture(f)(x)
        return y + 100 * got["output"][""]

    assert jax.jit(jax.grad(loss))(2.0) == 30 + 300
    if kind != "jvp":
        _, got = captured(jax.grad(lambda x: f(f(x))), 2.0, values=["output", "grad_output"])
        assert got == {"output": {"#0": 6, "#1": 18}, "grad_output": {"#1": 10, "#0": 300}}


def test_jax_remat3_is_an_error_that_names_it(library):
    net = Net(library, scale())
    jax.config.update("jax_remat3", True)
    try:
        with pytest.raises(HookError, match="jax_remat3"):
            capture(jax.checkpoint(lambda x: net(x)))(1.0)
        with pytest.raises(HookError, match="jax_remat3"):
            capture(jax.grad(jax.checkpoint(lambda x: net(x))))(1.0)
    finally:
        jax.config.update("jax_remat3", False)


ARRANGEMENTS = {
    "eager": lambda jit, wrap, step: wrap(step),
    "jit outside": lambda jit, wrap, step: jit(wrap(step), static_argnums=2),
    "jit inside": lambda jit, wrap, step: wrap(jit(step, static_argnums=2)),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize(
    ("library", "jit"),
    [("linen", jax.jit), ("nnx", nnx.jit), ("nnx", jax.jit)],
    ids=["linen", "nnx.jit", "nnx"],
)
def test_training_with_capture_gives_the_same_state(library, jit, arrange, compiles):
    reference, run = Training(library), Training(library)
    step = arrange(jit, lambda f: capture(f, run.model, at="*", values=ALL), run.step)
    plain_step = arrange(jit, lambda f: f, reference.step)
    for _ in range(3):
        compiles.clear()
        reference.state, loss = plain_step(reference.state, X, 2)
        (run.state, same_loss), got = step(run.state, X, 2)
    assert compiles == []
    close(numbers((run.state, same_loss)), numbers((reference.state, loss)))
    assert list(got["grad_output"]) == ["out", "drop", "norm", "fc"]
    close(got["grad_output"]["out"], 2 * got["output"]["out"] / 16)


def test_nnx_objects_are_updated_in_place_even_from_a_closure():
    model, reference = NnxMlp(), NnxMlp()
    forward = capture(lambda x: model(x))
    for _ in range(2):
        close(forward(X)[0], reference(X))
    close(numbers(model), numbers(reference))
    assert model.drop.rngs.count[...] == 2


def test_an_nnx_instance_is_told_from_its_twin_unless_jit_copied_it_first():
    student, teacher = Nnx(TWO), Nnx(TWO)
    both = lambda student, teacher: student(1.0) + teacher(10.0)  # noqa: E731
    for fn in (both, nnx.jit(both)):
        step = capture(fn, teacher, at="z")
        assert dict(step(student, teacher)[1]["output"]) == {"z": 20}
        assert dict(step(teacher, student)[1]["output"]) == {"z": 2}
    with pytest.raises(jhooks.HookError, match="several models of the class Nnx.*Put jit inside"):
        nnx.jit(step)(student, teacher)


def test_paths_count_from_an_instance_target_and_from_the_top_for_a_class():
    model = Nnx(chain(body=TWO))
    assert list(capture(model, model.body, at="z")(1.0)[1]["output"]) == ["z"]
    assert list(capture(model, Nnx, at="z")(1.0)[1]["output"]) == ["body.z"]


class LinenResidual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(64)(x)), None


class NnxResidual(nnx.Module):
    def __init__(self, rngs):
        self.fc = nnx.Linear(64, 64, rngs=rngs)

    def __call__(self, x, _):
        return x + jnp.tanh(self.fc(x)), None


@pytest.mark.parametrize("remat", [lambda f: f, jax.checkpoint], ids=["", "remat"])
def test_a_reduced_capture_costs_what_editing_the_model_would(library, remat):
    x, keys = jnp.ones((256, 64)), jax.random.split(jax.random.key(0), 16)
    if library == "linen":
        params, layer = (
            jax.vmap(lambda k: LinenResidual().init(k, x, None))(keys),
            LinenResidual().apply,
        )
    else:
        params, layer = (
            jax.vmap(lambda k: NnxResidual(nnx.Rngs(k)))(keys),
            lambda m, *args: m(*args),
        )

    def loss(params, x):
        return (jax.lax.scan(remat(lambda x, p: layer(p, x, None)), x, params)[0] ** 2).mean()

    @jax.custom_vjp
    def probe(x, norm):
        return x

    probe.defvjp(lambda x, norm: (x, None), lambda _, g: (g, jnp.linalg.norm(g)))

    def edited_loss(params, norms, x):
        def body(x, sliced):
            x, _ = layer(sliced[0], x, None)
            return probe(x, sliced[1]), jnp.linalg.norm(jax.lax.stop_gradient(x))

        x, outputs = jax.lax.scan(remat(body), x, (params, norms))
        return (x**2).mean(), outputs

    def by_hand(params, x):
        (grads, norms), outputs = jax.grad(edited_loss, (0, 1), has_aux=True)(
            params, jnp.zeros(16), x
        )
        return grads, (outputs, norms)

    step = capture(jax.grad(loss), at="", values=["output", "grad_output"], reduce=jnp.linalg.norm)
    ours, theirs = (jax.jit(f).lower(params, x) for f in (step, by_hand))
    assert "callback" not in ours.as_text()
    assert not jax.make_jaxpr(step)(params, x).effects
    ours, theirs = ours.compile(), theirs.compile()
    close(ours(params, x), theirs(params, x), 1e-4)
    assert ours.cost_analysis()["flops"] <= 1.01 * theirs.cost_analysis()["flops"]
    memory = [f.memory_analysis().temp_size_in_bytes for f in (ours, theirs)]
    assert memory[0] <= 1.05 * memory[1]


def test_a_warm_captured_step_is_dispatched_without_python(library):
    net = Net(library, TWO)
    step, frames = warm(capture(jax.grad(net), values=ALL), 1.0), []
    step()
    sys.setprofile(lambda frame, *_: frames.append(frame.f_code.co_filename))
    step()
    sys.setprofile(None)
    assert not [name for name in frames if name.endswith("pjit.py")]


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize("inside", ["plain", "scan", "cond", "shard_map"])
def test_captured_values_keep_their_sharding(library, explicit, inside):
    net = Net(library, TWO)
    f = {
        "plain": net,
        "scan": lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=1)[0],
        "cond": lambda x: jax.lax.cond(True, net, lambda x: x, x),
        "shard_map": lambda x: jax.shard_map(net, in_specs=jax.P("d"), out_specs=jax.P("d"))(x),
    }[inside]
    with jax.set_mesh(mesh(explicit)):
        net.params = jax.device_get(net.params)
        x = jax.device_put(np.arange(16.0, dtype=np.float32).reshape(8, 2), jax.P("d"))
        net.on("full_backward", lambda m, gi, go: (jnp.ones(gi[0].shape),), at="z")
        kinds = ["output", "grad_output"]
        step = jax.jit(capture(jax.grad(lambda x: (f(x) ** 2).sum()), at="a", values=kinds))
        grad, got = step(x)
        assert "all-gather" not in step.lower(x).compile().as_text()
    close(grad, np.ones((8, 2)))
    for kind, factor in zip(kinds, (10, 20), strict=True):
        value = got[kind]["a"]
        close(np.reshape(jax.device_get(value), (8, 2)), factor * np.asarray(x))
        assert value.addressable_shards[0].data.size == x.addressable_shards[0].data.size


def test_an_inner_jits_shardings_and_donation_are_kept(library):
    net, sharding = Net(library, TWO), jax.NamedSharding(mesh(), jax.P("d"))
    y, _ = capture(jax.jit(lambda x: net(x), out_shardings=sharding))(np.ones(8, np.float32))
    assert y.sharding == sharding
    x = jnp.ones(8)
    assert capture(jax.jit(lambda x: net(x), donate_argnums=0))(x)[0][0] == 10
    assert x.is_deleted()


def test_captured_values_join_a_loss(library):
    net = Net(library, TWO)

    def loss(params):
        y, got = capture(net.forward, net.model, at="z")(params, 3.0)
        return y + (got["output"]["z"] - 1) ** 2

    assert plain(jax.jit(jax.grad(loss))(net.params)) == {"z": {"w": 15 + 30}, "a": {"w": 6}}
    features = lambda x: capture(net, at="z")(x)[1]["output"]["z"] ** 2  # noqa: E731
    assert (jax.jacfwd(features)(1.0), jax.hessian(features)(1.0)) == (8, 8)
    assert captured(lambda x: jax.jvp(net, (x,), (x,)), 1.0, at="z")[1] == {"output": {"z": 2}}


def test_capture_sees_values_after_the_hooks_even_when_warm(library):
    net = Net(library, TWO)
    step = warm(capture(jax.grad(net), net.model, at="z", values=ALL), 1.0)
    net.on("forward_pre", lambda m, args: args[0] + 1, at="z")
    net.on("forward", lambda m, args, out: out + 100, at="z")
    net.on("full_backward_pre", lambda m, go: (2 * go[0],), at="z")
    net.on("full_backward", lambda m, gi, go: (gi[0] + 1,), at="z")
    assert plain([values["z"] for values in step()[1].values()]) == [(2,), {}, 104, (21,), 10]


def test_captures_nest(library):
    net = Net(library, TWO)
    inner = capture(lambda xs: scan(net, xs), at="z")
    (_, first), second = jax.jit(capture(inner, at="a"))(jnp.ones(2))
    assert plain([dict(got["output"]) for got in (first, second)]) == [
        {"z": [2, 2]},
        {"a": [10, 10]},
    ]


@pytest.mark.parametrize("with_target", [False, True])
@pytest.mark.parametrize("at", ["zz", ["a", "zz"]])
def test_a_selector_that_matches_nothing_raises_at_each_call(library, with_target, at):
    net = Net(library, TWO)
    step = capture(jax.jit(lambda x: net(x)), net.model if with_target else None, at=at)
    for _ in range(2):
        with pytest.raises(HookError, match="'zz' matches no module.*closest paths are 'z'"):
            step(1.0)


def test_other_mistakes_name_the_fix(library):
    net = Net(library, TWO)
    with pytest.raises(HookError, match="'outputs'.*Choose from"):
        capture(net, values=["outputs"])
    with pytest.raises(HookError, match="Expected a Flax module"):
        capture(net, net.params)
    with pytest.raises(HookError, match="function of one array"):
        capture(net, reduce="mean")
    with pytest.raises(HookError, match=r"capture\(jax.grad\(loss\)"):
        capture(net, values=ALL)(1.0)
    with pytest.raises(HookError, match="no module"):
        capture(jnp.sin, net.model)(1.0)
    assert jhooks.list_hooks() == []


def test_an_optax_state_shaped_like_the_nnx_model():
    model, tx = Nnx(TWO), optax.sgd(1.0, momentum=0.5)

    @jax.jit
    def step(model, state):
        updates, state = tx.update(jax.grad(lambda m: m(1.0))(model), state)
        return optax.apply_updates(model, updates), state

    (updated, _), got = capture(step, model, at="z")(model, tx.init(model))
    assert (got["output"]["z"], updated.z.w[...]) == (2, -3)


def test_a_step_that_maps_over_the_nnx_model_and_a_clone_under_an_error_of_its_own():
    model = Nnx(TWO)
    average = nnx.clone(model)

    def step(x):
        try:
            jax.tree.map(jnp.add, model, average)
        except ValueError as error:
            raise ValueError("The average is of another model.") from error
        return model(x)

    assert capture(step, model, at="z")(1.0)[1]["output"]["z"] == 2


def test_another_thread_can_use_an_nnx_model_during_its_capture():
    model, forward = Nnx(TWO), nnx.jit(lambda m, x: m(x))

    def fn(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: float(forward(model, 1.0))).result() == 10
        return model(x)

    assert capture(fn, model, at="z")(1.0)[1]["output"]["z"] == 2
    assert model(1.0) == 10


def test_has_aux_differentiates_the_first_of_a_pair(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))

    def loss(x):
        out = net(x)
        return out**2, {"out": out, "name": None}

    capture = jhooks.capture(loss, net.model, at="a", grad=True, has_aux=True)
    result, got = jax.jit(capture)(1.0)
    assert result == (36, {"out": 6, "name": None})
    assert got["grad_output"]["a"] == 36


@pytest.mark.parametrize(
    ("pack", "options", "message"),
    [
        (lambda out: out, {"grad": True, "has_aux": True}, "must return a pair"),
        (lambda out: (out[None], 0), {"grad": True, "has_aux": True}, r"returned .*\[1\]"),
        (lambda out: (out, 0), {"grad": True}, "pass has_aux=True"),
        (lambda out: (out, 0), {"has_aux": True}, "goes with grad=True"),
    ],
)
def test_has_aux_must_fit_the_result(library, pack, options, message):
    net = Net(library, scale())
    with pytest.raises(jhooks.HookError, match=message):
        jhooks.capture(lambda x: pack(net(x)), net.model, **options)(1.0)


@pytest.mark.parametrize("held", [float, jnp.float32, np.float32, lambda x: np.full(2, x)])
def test_a_reduce_that_reads_a_variable_is_never_stale(net, held, compiles):
    factors = {"a": held(1), "b": held(1)}

    def by_path(x):
        return (x * factors[jhooks.current_path()]).mean()

    def alike(x):
        return (x * factors["a"]).mean()

    forward = jax.jit(lambda x: net(x))
    runs = [capture(forward, at="*", reduce=reduce) for reduce in (by_path, alike)]

    def outputs():
        return [plain(list(run(1.0)[1]["output"].values())) for run in runs]

    assert outputs() == [[2, 6], [2, 6]]
    compiles.clear()
    assert (outputs(), compiles) == ([[2, 6], [2, 6]], [])
    factors["b"] = held(10)
    assert outputs() == [[2, 60], [2, 6]]
    factors["a"] = held(0.5)
    assert outputs() == [[1, 60], [1, 3]]


def test_nor_are_the_names_that_it_gives(net):
    names = ["first"]
    run = capture(jax.jit(lambda x: net(x)), at="a", reduce=lambda x: {names[-1]: x})
    run(1.0)
    names.append("second")
    assert run(1.0)[1]["output"]["a"] == {"second": 2}


def test_outputs_and_gradients_can_be_mapped_together(net):
    read = jhooks.capture(net, net.model, values=FOUR_KINDS, grad=True)
    _, fresh = jax.jit(read)(ONE)
    for got in (fresh, pickle.loads(pickle.dumps(fresh))):
        scores = jax.tree.map(jnp.multiply, got["output"], got["grad_output"])
        assert plain(dict(scores)) == {"a": 6, "b": 6, "": 6}
        assert list(got["grad_output"]) == ["", "b", "a"]
        scores = jax.tree.map(jnp.multiply, got["grad_input"], got["input"])
        assert plain(dict(scores)) == {"": (6,), "b": (6,), "a": (6,)}


def test_a_map_over_an_array_without_a_gradient_names_the_fix(library):
    net = Net(library, Spec(lambda m, x: m.a(x)[0], a=Spec(lambda m, x: (x, jnp.int32(x)))))
    _, got = jhooks.capture(net, net.model, values=["output", "grad_output"], grad=True)(ONE)
    with pytest.raises(ValueError, match="Leave those out of `at`"):
        jax.tree.map(jnp.multiply, got["output"], got["grad_output"])


def test_scalars_have_no_key_for_what_did_not_run(net):
    def every_other(x):
        return jax.lax.map(lambda i: jax.lax.cond(i == 1, net, lambda x: x, x), jnp.arange(3))

    def twice(x):
        return jax.lax.while_loop(lambda x: x < 10, net, x)

    def scalars(fn, **options):
        read = jhooks.capture(fn, net.model, at="a", reduce=jnp.sum, **options)
        return jax.jit(read)(ONE)[1].scalars()

    assert scalars(every_other) == {"output/a[1]": 2}
    assert scalars(twice, max_iterations=4) == {"output/a[0]": 2, "output/a[1]": 12}
