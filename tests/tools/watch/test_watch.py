"""`watch`: its records, handle and options. What a step is, is in test_steps.py."""

import gc
import queue
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import ONE, Net, Spec, chain, close, plain, scale, warm

EVERYTHING = ("input", "output", "grad_output", "param", "param_grad")


@pytest.fixture
def step(net):
    """The gradient of `(6 * x) ** 2 / 2` for the parameters."""
    jitted = jax.jit(jax.grad(lambda params, x: net.forward(params, x) ** 2 / 2))
    jitted(net.params, ONE)
    return lambda x=ONE: jitted(net.params, np.float32(x))


class Logged(list):
    def __call__(self, values, step):
        self.append((step, values))


def test_every_kind_of_value(net, step):
    logged = Logged()
    with jhooks.watch(net.model, values=EVERYTHING, reduce=jnp.sum, log=logged):
        step(5)
    want = {
        **{"input/a/0": 5, "input/b/0": 10, "input/(root)/0": 5},
        **{"output/a": 10, "output/b": 30, "output/(root)": 30},
        **{"grad_output/a": 90, "grad_output/b": 30, "grad_output/(root)": 30},
        **{"param/a.w": 2, "param/b.w": 3, "param_grad/a.w": 450, "param_grad/b.w": 300},
    }
    assert logged == [(0, want)]
    assert list(logged[0][1]) == list(want)
    assert {type(x) for x in logged[0][1].values()} == {float}


def test_only_every_nth_step_is_reduced_and_the_last_are_kept(net, step):
    reduced, logged = [], Logged()

    def reduce(x):
        jax.debug.callback(reduced.append, x)
        return x

    with jhooks.watch(net.model, at="a", reduce=reduce, every=3, keep=2, log=logged) as run:
        assert run.steps.shape == (0,) and not run.history
        for x in range(8):
            step(x)
        assert run.steps.tolist() == [3, 6]
    assert len(reduced) == 6
    assert logged == [(x, {"output/a": 2 * x, "grad_output/a": 18 * x}) for x in (0, 3, 6)]
    step()
    assert run.steps.tolist() == [3, 6]
    assert run.history["grad_output/a"].tolist() == [54, 108]
    with pytest.raises(KeyError, match="grad_output/a"):
        run.history["grad_ouput/a"]


def test_a_step_is_logged_as_soon_as_it_has_run_and_compiles_once(net, step, compiles):
    logged = queue.SimpleQueue()
    jhooks.watch(net.model, at="a", reduce=jnp.sum, log=lambda *record: logged.put(record))
    want = {"output/a": 2, "grad_output/a": 18}
    step()
    assert logged.get(timeout=60) == (want, 0)
    compiles.clear()
    step()
    assert logged.get(timeout=60) == (want, 1) and compiles == []
    jax.grad(lambda x: net(x) ** 2 / 2)(ONE)
    assert logged.get(timeout=60) == (want, 2)


@pytest.mark.parametrize("has_target", [True, False])
def test_a_point_outside_the_model_belongs_to_the_step(net, has_target):
    step = warm(jax.grad(lambda x: 2 * jhooks.point(net(x), "loss")), ONE)
    with jhooks.watch(net.cls if has_target else None, at="loss", reduce=jnp.sum) as run:
        step()
    assert plain(dict(run.history)) == {"output/loss": [6], "grad_output/loss": [2]}


def test_a_watch_offers_no_state(net):
    with jhooks.watch(net.model) as run:
        assert not {"state", "reset"} & set(dir(run))


def test_another_model_is_no_step(net, library):
    other = Net(library, chain(c=scale(5.0)))
    both = warm(lambda x: other(net(other(x))), ONE)
    with jhooks.watch(net.model, at="a", reduce=jnp.sum, values=["output", "param"]) as run:
        both(), other(ONE), both()
    assert run.steps.tolist() == [0, 1]
    assert {key: x.tolist() for key, x in run.history.items()} == {
        "output/a": [10, 10],
        "param/a.w": [2, 2],
    }


def test_two_watches_count_apart(net, step):
    with jhooks.watch(net.model, at="a", every=2) as first:
        step()
        with jhooks.watch(at="b", every=2) as second:
            step(), step(), step()
    assert first.steps.tolist() == [0, 2] and second.steps.tolist() == [0, 2]
    assert "output/b/std" in second.history and "output/b/std" not in first.history


@pytest.mark.parametrize("has_target", [True, False])
@pytest.mark.parametrize("values", [["param"], ["param_grad"], ["param", "param_grad"]])
def test_parameters_are_those_of_the_selected_modules(library, has_target, values):
    inner = Spec(lambda m, x: m.p("v") * m.p("v") * m.c(x), v=2.0, c=scale(3.0))
    net = Net(library, Spec(lambda m, x: m.p("u") * m.b(m.a(x)), u=5.0, a=inner, b=scale(7.0)))
    step = warm(jax.grad(net.forward), net.params, ONE)
    target = net.model if has_target else None
    for at, paths in [("a", ["a.v", "a.c.w"]), (lambda path, _: path == "b", ["b.w"])]:
        with jhooks.watch(target, at=at, values=values, reduce=jnp.sum) as run:
            step()
        assert set(run.history) == {f"{kind}/{path}" for kind in values for path in paths}
    with jhooks.watch(target, values=values, reduce=jnp.sum) as run:
        step()
    want = {"param": [5, 2, 3, 7], "param_grad": [84, 420, 140, 60]}
    for kind in values:
        got = [run.history[f"{kind}/{path}"].item() for path in ("u", "a.v", "a.c.w", "b.w")]
        assert got == want[kind]


def test_a_read_that_gets_no_gradient_has_no_number_but_another_run_has():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = Net("nnx", scale([2.0, 3.0])).model

        def __call__(self, x):
            count = len(self.layers.w[...])  # MaxText reads its stack outside the scan too.
            graphdef, state = nnx.split(self.layers)
            layer = lambda x, state: (nnx.merge(graphdef, state)(x), None)  # noqa: E731
            return jax.lax.scan(layer, x, state, length=count)[0]

    model, options = Stack(), {"values": ["param", "param_grad"], "reduce": jnp.sum}
    want = {"param/layers.w@": 5, "param/layers.w@[0]": 2, "param/layers.w@[1]": 3}
    want |= {"param_grad/layers.w@[0]": 3, "param_grad/layers.w@[1]": 2}
    for numbers in ([""], ["#0", "#1"]):
        with jhooks.watch(Stack, **options) as run:
            jax.jit(jax.grad(lambda model, n=numbers: sum(model(ONE) for _ in n)))(model)
        got = {key: x.item() for key, x in run.history.items()}
        assert got == {key.replace("@", n): x for n in numbers for key, x in want.items()}


def test_a_parameter_is_watched_as_it_is_stored(net, step):
    jhooks.register_parametrization(net.model, lambda w: 10 * w, at="a.w")
    with jhooks.watch(net.model, at="a", values=["param", "param_grad"], reduce=jnp.sum) as run:
        grads = step()
    assert run.history["param/a.w"] == 2 and run.history["param_grad/a.w"] == grads["a"]["w"]


def test_a_parameter_that_a_parent_reads_first_has_its_whole_gradient(library):
    net = Net(library, Spec(lambda m, x: m.a.p("w") * m.b(x) * m.a(x), a=scale(), b=scale()))
    step = warm(jax.grad(net.forward), net.params, ONE)
    run = jhooks.watch(net.model, at="a", values="param_grad", reduce=jnp.sum)
    step()
    assert dict(run.history) == {"param_grad/a.w": 18}


def test_a_read_before_linen_has_built_the_module_is_refused():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return self.variables["params"]["fc"]["bias"] * nn.Dense(1, name="fc")(x)

    params = {"params": {"fc": {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}}}
    jhooks.watch(Model, at=nn.Dense, values="param_grad")
    with pytest.raises(jhooks.HookError, match="would get only a share"):
        jax.jit(jax.grad(lambda params: Model().apply(params, jnp.ones(1)).sum()))(params)


def test_it_sees_what_the_hooks_leave(net, step):
    net.on("forward", lambda m, args, out: out + 1, at="a")
    net.on("full_backward_pre", lambda m, grads: (-grads[0],), at="a")
    with jhooks.watch(net.model, at="a", reduce=jnp.sum) as run:
        step()
    assert run.history["output/a"] == 3 and run.history["grad_output/a"] == -27


def test_an_exception_in_log_stops_the_loop_and_loses_no_record(net, step):
    def log(values, number):
        if number == 2:
            raise ZeroDivisionError("the disk is full")

    run = jhooks.watch(net.model, log=log)
    with pytest.raises(ZeroDivisionError, match="the disk is full"):
        for _ in range(1000):
            step()
    step()
    assert 3 < len(run.steps) < 1000 and run.steps.tolist() == list(range(len(run.steps)))


def test_log_may_read_and_remove_its_watch(net):
    lengths = []

    def log(values, number):
        lengths.append(len(run.steps))
        if number == 1:
            run.remove()

    def update(params, _):
        return jax.tree.map(jnp.subtract, params, jax.grad(net.forward)(params, ONE)), None

    several = warm(lambda params: jax.lax.scan(update, params, length=5), net.params)
    run = jhooks.watch(net.model, log=log)
    several(), jhooks.flush()
    assert lengths == [1, 2] and jhooks.list_hooks() == []


def test_a_model_that_raises_holds_up_no_later_step(library):
    net = Net(library, Spec(lambda m, x, ok: m.a(x) if ok else m.a(x) + "", a=scale()))
    logged = Logged()
    jhooks.watch(net.model, at="a", reduce=jnp.sum, log=logged)
    with pytest.raises(TypeError) as kept:
        jax.grad(net)(ONE, False)
    jax.grad(net)(2 * ONE, True), jhooks.flush()
    assert logged == [(0, {"output/a": 3}), (1, {"output/a": 6, "grad_output/a": 1})] and kept


@pytest.mark.full
def test_memory_is_bounded(net, step):
    run = jhooks.watch(net.model, at="a", keep=10, reduce=jhooks.histogram)
    sizes = []
    tracemalloc.start()
    for _ in range(6):
        for _ in range(100):
            step()
        jhooks.flush(), gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert np.median(np.diff(sizes)) < 10_000  # The histograms of 100 steps have 100,000 bytes.
    assert run.steps.tolist() == list(range(590, 600))


def test_a_histogram_stays_one_entry(library):
    net = Net(library, chain(a=scale(1.0)))
    x = np.random.default_rng(0).normal(size=(2, 50)).astype(np.float32)
    step = warm(jax.grad(lambda x: (net(x) ** 2).sum()), x)
    frozen = warm(jax.grad(lambda y: (y * net(x)).sum()), ONE)
    logged = Logged()

    def reduce(x):
        return {"mean": x.mean(), "histogram": jhooks.histogram(x, bins=8)}

    with jhooks.watch(net.model, at="a", reduce=reduce, log=logged) as run:
        step(), frozen()
    values = logged[0][1]
    assert len(values) == 4
    close(tuple(values["output/a/histogram"]), np.histogram(x, 8))
    counts, edges = run.history["grad_output/a/histogram"]
    close((counts[0], edges[0]), np.histogram(2 * x, 8))
    assert counts[1].tolist() == [0] * 8 and np.isnan(edges[1]).all()


def test_plot_has_a_panel_of_layer_against_step_for_each_kind(net, step, optional):
    optional("matplotlib")
    with jhooks.watch(net.model, at=["a", "b"], every=2) as run:
        with pytest.raises(jhooks.HookError, match="no step has been recorded"):
            run.plot()
        for x in range(1, 6):
            step(x)
    panels = {axes.get_title(): axes for axes in run.plot("mean").axes if axes.get_title()}
    assert list(panels) == ["output: mean", "grad_output: mean"]
    gradients = panels["grad_output: mean"]
    assert [label.get_text() for label in gradients.get_yticklabels()] == ["a", "b"]
    assert gradients.collections[0].get_array().tolist() == [[18, 54, 90], [6, 18, 30]]
    with pytest.raises(jhooks.HookError, match="No recorded number is a 'median'"):
        run.plot("median")


@pytest.mark.all_cases
@pytest.mark.parametrize(
    "name, value",
    [
        *[("every", x) for x in (0, -1, 1.5, True, "1", None, 2**31)],
        *[("start", x) for x in (-1, 2.0, None, 2**31)],
        *[("keep", x) for x in (-1, 2.0, None)],
        *[("values", x) for x in ("outputs", [], ["grad_input"], None)],
        *[("reduce", x) for x in (None, "mean", lambda: 0)],
        *[("log", x) for x in ([], lambda values: None)],
    ],
)
def test_a_bad_option_is_refused_by_name(net, name, value):
    with pytest.raises(jhooks.HookError, match=f"`{name}`"):
        jhooks.watch(net.model, **{name: value})
    assert jhooks.list_hooks() == []


def test_other_mistakes_are_named(net):
    with pytest.raises(jhooks.HookError, match="Expected a Flax module"):
        jhooks.watch(net.params)
    with pytest.raises(jhooks.HookError, match="watch is registered inside a transform"):
        jax.jit(lambda: jhooks.watch(net.model))()
    with pytest.raises(jhooks.HookError, match="`bins`"):
        jhooks.histogram(ONE, bins=0)
    with pytest.raises(jhooks.HookError, match=r"float32\[2000\] from `reduce`"):
        with jhooks.watch(net.model, reduce=jnp.abs):
            net(jnp.ones(2000))
    with pytest.raises((jhooks.HookError, jhooks.HookWarning), match="at='c' matches no module"):
        with jhooks.watch(net.model, at="c", values="output"):
            net(ONE)
    with pytest.raises(jhooks.HookError, match="`step` must be an integer"):
        with jhooks.watch(net.model) as run:
            run.step = -1


def test_what_log_runs_of_the_model_is_no_step(net, step):
    evaluate, results = jax.jit(jax.grad(lambda x: net(x))), []
    with jhooks.watch(net.model, log=lambda values, step: results.append(evaluate(ONE))) as run:
        step(), jhooks.flush(), step(), jhooks.flush()
    assert run.steps.tolist() == [0, 1] and results == [6, 6]


def test_a_reduce_that_returns_nothing_is_refused(net, step):
    with pytest.raises(jhooks.HookError, match="got None from `reduce`"):
        with jhooks.watch(net.model, reduce=lambda x: None):
            step()


def test_two_models_in_one_step_have_their_numbers(net, library):
    other = Net(library, chain(a=scale(-1.0)))
    both = warm(lambda x: other(net(x)), ONE)
    with jhooks.watch(at="a", every=2, values="output", reduce=jnp.sum) as run:
        both(), both(), both()
    assert plain(dict(run.history)) == {"output/a#0": [2, 2], "output/a#1": [-6, -6]}


def test_the_parameters_of_a_module_that_is_not_called_are_watched():
    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Embed(2, 1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
            self.temperature = nnx.Param(2 * ONE)

        def loss(self, x):
            return (self.table.attend(x) * self.temperature).sum()

    model = Model()
    step = nnx.jit(nnx.grad(lambda model: model.loss(jnp.full(1, 3.0))))
    step(model)
    for at, want in [("**", {"temperature": 6}), ("table", {})]:
        with jhooks.watch(model, at=at, values="param_grad", reduce=jnp.sum) as run:
            step(model)
        got = {key.removeprefix("param_grad/"): x.item() for key, x in run.history.items()}
        assert got == {"table.embedding": 12, **want}


def test_the_parameters_behind_a_bridge_are_watched_by_path_and_refused_by_class():
    class Wrapper(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nnx.bridge.to_linen(
                lambda rngs: nnx.Sequential(nnx.Linear(1, 2, rngs=rngs)), name="w"
            )(x)

    model, x = Wrapper(), jnp.ones(1)
    step = warm(jax.grad(lambda v: model.apply(v, x).sum()), model.init(jax.random.key(0), x))
    with jhooks.watch(model, at="w.layers.0", values="param_grad", reduce=jnp.sum) as run:
        step()
    assert run.history["param_grad/w.layers.0.bias"] == 2
    with pytest.raises(jhooks.HookError, match="would miss the parameter 'w.layers.0.bias'"):
        with jhooks.watch(model, at=nnx.Linear, values="param_grad"):
            step()


def test_a_linen_model_that_applies_another_keeps_the_parameters_of_both():
    class Frozen(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("w", lambda key: 3.0)

    frozen = Frozen()

    class Trained(nn.Module):
        @nn.compact
        def __call__(self, x):
            return frozen.apply({"params": {"w": jnp.float32(3)}}, x) * self.param(
                "w", lambda key: 2.0
            )

    step = warm(jax.grad(lambda w: Trained().apply({"params": {"w": w}}, ONE * 5)), ONE * 2)
    with jhooks.watch(values=["param", "param_grad"], reduce=jnp.sum) as run:
        assert step() == 15
    got = {key: x.item() for key, x in run.history.items()}
    assert got == {"param/w#0": 3, "param/w#1": 2, "param_grad/w#1": 15}


def test_a_parameter_that_is_read_in_a_custom_derivative_is_refused():
    class Doubling(nn.Module):
        @nn.compact
        def __call__(self, x):
            def call(module, x):
                return module(x)

            def backward(pullback, grad):
                return jax.tree.map(lambda g: 2 * g, pullback(grad))

            doubled = nn.custom_vjp(call, lambda module, x: nn.vjp(call, module, x), backward)
            return doubled(nn.Dense(1), x).sum()

    model, x = Doubling(), jnp.ones(1)
    step = warm(jax.grad(lambda v: model.apply(v, x)), model.init(jax.random.key(0), x))
    with pytest.raises(jhooks.HookError, match="The watch on .* a custom derivative returns"):
        with jhooks.watch(model, values="param_grad"):
            step()


def test_an_nnx_parameter_that_is_read_in_a_custom_derivative_is_refused():
    @nnx.custom_vjp
    def doubled(module, x):
        return module(x)

    def forward(module, x):
        return module(x), jax.tree.map(jnp.ones_like, nnx.state(module))

    def backward(ones, grads):
        _, grad = grads
        return jax.tree.map(lambda one: 2 * one * grad, ones), grad

    doubled.defvjp(forward, backward)

    class Doubling(nnx.Module):
        def __init__(self):
            self.fc = nnx.Linear(1, 1, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return doubled(self.fc, x).sum()

    model = Doubling()
    step = nnx.jit(nnx.grad(lambda model: model(jnp.ones(1))))
    step(model)
    with pytest.raises(jhooks.HookError, match="The watch on .* a custom derivative returns"):
        with jhooks.watch(model, values="param_grad"):
            step(model)
