"""Which calls are the steps of a watch."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import (
    ONE,
    WITH_AND_WITHOUT_JIT,
    Net,
    Spec,
    chain,
    close,
    dense,
    for_tabulate,
    mesh,
    plain,
    scale,
    statistics,
    warm,
)
from tests.tools.watch.helpers import outputs, watch_a


@WITH_AND_WITHOUT_JIT
def test_an_evaluation_is_no_step(net, transform):
    step, evaluate = transform(jax.grad(net)), transform(lambda x: net(x))
    tangent = transform(lambda x: jax.jvp(net, (x,), (x,)))
    step(ONE), evaluate(ONE), tangent(ONE)
    with watch_a(net) as run:
        evaluate(9 * ONE), step(ONE), evaluate(9 * ONE), tangent(9 * ONE), step(2 * ONE)
        run.disable()
        step(9 * ONE)
        run.enable()
        step(3 * ONE)
    assert outputs(run) == {0: 2, 1: 4, 2: 6} and run.step == 3


@WITH_AND_WITHOUT_JIT
def test_a_watch_of_outputs_counts_every_call_until_one_trains(net, library, transform):
    student = Net(library, scale())
    step = transform(jax.grad(lambda w, x: student.forward({"w": w}, net(x))))
    evaluate = transform(lambda x: net(x))
    step(ONE, ONE), evaluate(ONE)
    with watch_a(net, values="output") as run:
        evaluate(ONE), evaluate(2 * ONE), step(ONE, 3 * ONE), evaluate(9 * ONE), step(ONE, 4 * ONE)
    assert outputs(run) == {0: 2, 1: 4, 2: 6, 3: 8}


def test_a_watch_that_has_seen_only_evaluations_names_the_fix(net):
    evaluate = warm(net, ONE)
    with pytest.warns(jhooks.HookWarning, match="values='output'"), watch_a(net) as run:
        evaluate()
    with pytest.raises(KeyError, match="values='output'"):
        run.history["output/a"]


@WITH_AND_WITHOUT_JIT
def test_a_step_counts_though_it_reaches_nothing_that_is_watched(library, transform):
    net = Net(library, Spec(lambda m, x, head: getattr(m, head)(x), a=scale(2.0), b=scale()))
    on_a, on_b = (transform(jax.grad(lambda x, head=head: net(x, head))) for head in "ab")
    on_a(ONE), on_b(ONE)
    with watch_a(net) as run:
        on_a(ONE), on_b(ONE), on_b(ONE), on_a(2 * ONE)
    assert outputs(run) == {0: 2, 3: 4} and run.step == 4


def test_a_watch_whose_records_are_all_empty_says_so(library):
    frozen = Spec(lambda m, x: m.b(jax.lax.stop_gradient(m.a(x))), a=scale(), b=scale())
    net = Net(library, frozen)
    step = warm(jax.grad(net.forward), net.params, ONE)
    with pytest.warns(jhooks.HookWarning, match="all empty"), watch_a(net, values="grad_output"):
        step()


def test_a_resumed_run_records_the_same_steps(net):
    step = jax.jit(jax.grad(net))
    step(ONE)
    with watch_a(net, every=3, start=jnp.int32(4)) as run:
        assert run.step == 4
        for i in range(4, 10):
            step(i * ONE)
        run.step = 2**31 - 3
        step(ONE), step(2 * ONE)
    assert outputs(run) == {6: 12, 9: 18, 2**31 - 2: 4}


def update(net, params, x):
    """Adds 1 to a's weight, so that its output is the step's number plus 2, for an input of 1."""
    grads = jax.grad(net.forward)(params, x)
    return {"a": {"w": params["a"]["w"] + 1 + 0 * grads["a"]["w"]}, "b": params["b"]}


def loops_of_six_updates(net):
    def scan(params, length, body=lambda params: update(net, params, ONE)):
        return jax.lax.scan(lambda params, _: (body(params), None), params, length=length)[0]

    def dynamic(params, length=6):
        count = length + (params["b"]["w"] < 0)
        return jax.lax.fori_loop(0, count, lambda _, params: update(net, params, ONE), params)

    def with_evaluations(params):
        params = scan(params, 3)
        net.forward(params, 9 * ONE)
        return params

    def in_branch(params):
        taken = jax.lax.cond(params["b"]["w"] > 0, lambda p: scan(p, 6), lambda p: p, params)
        return jax.lax.cond(params["b"]["w"] < 0, lambda p: scan(p, 2), lambda p: p, taken)

    def in_refs(params):
        refs = jax.tree.map(jax.new_ref, params)

        def body(_, nothing):
            new = update(net, jax.tree.map(lambda ref: ref[...], refs), ONE)
            refs["a"]["w"][...] = new["a"]["w"]

        jax.lax.fori_loop(0, 6, body, None)
        return jax.tree.map(jax.freeze, refs)

    def through_stop_gradient(params):
        return scan(params, 6, lambda params: update(net, jax.lax.stop_gradient(params), ONE))

    return {
        "in refs": in_refs,
        "through stop_gradient": through_stop_gradient,
        "scan": lambda params: scan(params, 6),
        "while": dynamic,
        "nested": lambda params: scan(params, 2, lambda params: dynamic(params, 3)),
        "peeled": lambda params: update(net, scan(update(net, params, ONE), 4), ONE),
        "with evaluations": lambda params: scan(params, 2, with_evaluations),
        "in a branch": in_branch,
    }


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "plain"])
@pytest.mark.parametrize("form", loops_of_six_updates(None))
def test_each_update_in_a_loop_is_a_step(net, form, transform):
    train = transform(loops_of_six_updates(net)[form])
    train(net.params)
    for every in (1, 4):
        with watch_a(net, every=every, start=1) as run:
            train(train(net.params))
        assert outputs(run) == {step: step + 1 for step in range(1, 13) if step % every == 0}
        assert run.step == 13 and sorted(run.history) == ["grad_output/a", "output/a"]


def test_a_spectral_norm_does_not_make_steps_of_microbatches(library):
    x = jnp.arange(24.0).reshape(4, 2, 3)
    if library == "linen":

        class Normed(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.SpectralNorm(nn.Dense(2))(x, update_stats=True)

        model = Normed()
        variables = model.init(jax.random.key(0), x[0])
        params, rest = variables["params"], variables["batch_stats"]

        def loss(params, rest, x):
            given = {"params": params, "batch_stats": rest}
            y, new = model.apply(given, x, mutable="batch_stats")
            return y.sum(), (new["batch_stats"], y)
    else:
        rngs = nnx.Rngs(0)
        model = nnx.SpectralNorm(nnx.Linear(3, 2, rngs=rngs), rngs=rngs, update_stats=True)
        _, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params, rest, x):
            copy = nnx.merge(nnx.graphdef(model), params, rest, copy=True)
            y = copy(x)
            return y.sum(), (nnx.state(copy, nnx.Not(nnx.Param)), y)

    def microbatch(rest, x):
        grads, (rest, y) = jax.grad(loss, has_aux=True)(params, rest, x)
        return rest, (grads, y)

    step = warm(lambda x: jax.lax.scan(microbatch, rest, x)[1], x)
    with jhooks.watch(model, at="") as run:
        _, y = step()
    assert run.step == 1
    close(run.history["output/(root)/std"][0], np.std(y))


def test_a_line_search_is_part_of_its_step(library):
    net = Net(library, chain(a=dense(0), b=dense(1)))
    optimizer = optax.lbfgs()

    def loss(params):
        return jnp.square(net.forward(params, jnp.eye(3)) - 1).sum()

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = step(net.params, optimizer.init(net.params))
    means = []
    with jhooks.watch(net.model, at="a") as run:
        for _ in range(3):
            means.append(params["a"]["w"].mean())
            params, state = step(params, state)
    assert run.step == 3
    close(run.history["output/a#0/mean"], np.array(means))


def test_a_frozen_layer_has_the_steps_of_its_model(net):
    train = warm(loops_of_six_updates(net)["scan"], net.params)
    with jhooks.watch(net.model, at="b", values="output", reduce=jnp.sum) as run:
        train()
    assert plain(dict(run.history)) == {"output/b": [6, 9, 12, 15, 18, 21]}


@pytest.mark.needs("eager")
def test_the_steps_of_an_eager_function_are_those_of_jit(net):
    train = jhooks.eager(loops_of_six_updates(net)["with evaluations"])
    train(net.params)
    with watch_a(net, every=2) as run, net.on("forward", lambda m, args, out: out + 10, at="a"):
        train(net.params)
    assert outputs(run) == {0: 12, 2: 14, 4: 16}


def test_a_loop_of_updates_in_a_shard_map_has_the_same_steps(net):
    def train(x):
        def body(params, _):
            return jax.lax.pmean(update(net, params, x), "d"), None

        return jax.lax.scan(body, net.params, length=3)[0]

    x = np.arange(mesh().size, dtype=np.float32)
    step = jax.pmap(train, "d")
    step(x)
    with jhooks.watch(net.model, at="a", every=2) as run:
        step(x), step(x)
    assert run.steps.tolist() == [0, 2, 4]
    close(run.history["output/a/std"], x.std() * np.array([2, 4, 3]))


def test_updates_that_are_differentiated_are_part_of_one_step(net):
    inner = loops_of_six_updates(net)["scan"]
    step = warm(jax.grad(lambda params: net.forward(inner(params), ONE)), net.params)
    with jhooks.watch(net.model, at="a", values="output") as run:
        step(), step()
    assert plain([run.history[f"output/a#{i}/mean"] for i in (0, 1)]) == [[4.5] * 2, [8] * 2]


def test_a_while_loop_says_when_it_outgrows_its_room(net):
    def train(count):
        return jax.lax.fori_loop(0, count, lambda _, params: update(net, params, ONE), net.params)

    with pytest.raises(jhooks.HookError, match="room for 1000 records.*step 1001"):
        with watch_a(net) as run:
            jax.jit(train)(1002)
    assert run.steps.tolist() == list(range(1000)) and run.step == 1002

    generate = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, _: net(i * ONE), ONE))
    with pytest.raises(jhooks.HookError, match="room for only 1024"):
        with watch_a(net, values="output") as run:
            generate(2), generate(1025)
    close(run.history["output/a[1]"], np.array([2, 2]))
    close(run.history["output/a[1023]"], np.array([np.nan, 2046]))
    with jhooks.watch(net.model, at="a", values="output") as run:
        generate(5000)
    close(
        [run.history[f"output/a/{x}"][0] for x in statistics(0)],
        list(statistics(2 * np.arange(5000)).values()),
        1e-4,
    )


def test_the_members_of_an_ensemble_keep_an_index_and_their_examples_do_not(library):
    net, x = Net(library, scale()), np.float32([1, 2, 6])
    each = jax.vmap(jax.vmap(net.forward, (0, None)), (None, 0))
    step = warm(jax.grad(lambda w: (each({"w": w}, x) ** 2).sum() / 2), jnp.array([2.0, 3.0]))
    with jhooks.watch(net.model, values=["output", "grad_output", "param", "param_grad"]) as run:
        step()
    means = {key: x.item() for key, x in run.history.items() if key.endswith("/mean")}
    for i, w in enumerate([2, 3]):
        keys = [
            f"output/(root)[{i}]",
            f"grad_output/(root)[{i}]",
            f"param/w[{i}]",
            f"param_grad/w[{i}]",
        ]
        close([means.pop(f"{key}/mean") for key in keys], [3 * w, 3 * w, w, 41 * w])
    assert not means


def test_what_is_not_finite_is_counted_once(library):
    net = Net(library, chain(a=scale(np.inf)))
    x = np.float32([[0, 1], [1, 1], [1, -1]])
    step = warm(lambda params: jax.lax.map(lambda x: net.forward(params, x), x), net.params)
    with jhooks.watch(net.model, at="a", values=["output", "param"]) as run:
        step()
    assert run.history["output/a/nonfinite"] == 6 and run.history["param/a.w/nonfinite"] == 1
    assert np.isnan(run.history["output/a/absmax"])


def test_a_branch_that_is_not_taken_has_no_key(net):
    step = jax.jit(jax.grad(lambda x: jax.lax.cond(x > 0, net, jnp.sin, x)))
    step(ONE)
    logged = []
    with watch_a(net, log=lambda values, step: logged.append(values)):
        step(-ONE), step(ONE)
    assert logged == [{}, {"output/a": 2, "grad_output/a": 3}]


def test_a_number_in_at_counts_the_calls_of_the_whole_step(net):
    step = warm(jax.grad(lambda x: net(net(x))), ONE)
    with jhooks.watch(net.model, at="a#1", reduce=jnp.sum) as run:
        step()
    assert plain(dict(run.history)) == {"output/a#1": [12], "grad_output/a#1": [3]}


@WITH_AND_WITHOUT_JIT
def test_a_pullback_belongs_to_the_step_of_its_forward_pass(net, transform):
    forward, logged = transform(lambda x: net(x)), []
    with watch_a(net, log=lambda values, step: logged.append((step, values))) as run:
        for x in (ONE, 2 * ONE):
            jax.vjp(forward, x)[1](x)
        _, pullback = jax.vjp(forward, 3 * ONE)
        jhooks.flush()
        pullback(3 * ONE)
    assert run.history["grad_output/a"].tolist() == [3, 6, 9] and outputs(run) == {0: 2, 1: 4, 2: 6}
    assert logged[1:] == [
        (1, {"output/a": 4, "grad_output/a": 6}),
        (2, {"output/a": 6}),
        (2, {"grad_output/a": 9}),
    ]


def test_pullbacks_in_any_order_are_told_apart_or_refused(net):
    def interleave(forward):
        first, second = (jax.vjp(forward, x)[1] for x in (ONE, 2 * ONE))
        first(ONE), second(2 * ONE)

    with watch_a(net) as run:
        interleave(lambda x: net(x))
    assert run.history["grad_output/a"].tolist() == [3, 6] and outputs(run) == {0: 2, 1: 4}
    with pytest.raises(jhooks.HookError, match=r"to which of the steps \[0, 1\]"), watch_a(net):
        interleave(jax.jit(lambda x: net(x)))


def test_a_forward_and_a_backward_pass_that_are_compiled_apart_are_one_step(net):
    forward, backward = jax.jit(lambda x: jax.vjp(net, x)[1]), jax.jit(lambda f, x: f(x))
    with watch_a(net, every=2) as run:
        for x in (ONE, 2 * ONE, 3 * ONE):
            backward(forward(x), x)
    assert outputs(run) == {0: 2, 2: 6} and run.history["grad_output/a"].tolist() == [3, 9]


def test_a_capture_is_one_step_and_an_inspection_is_none(net):
    step = jax.grad(lambda x: net(net(x)))
    with jhooks.watch(net.model, at="a", values="output", reduce=jnp.sum) as run:
        jhooks.find_nonfinite(step)(ONE), jhooks.summary(step)(ONE)
        jhooks.capture(step)(ONE), jhooks.capture(net)(ONE)
    assert plain(dict(run.history)) == {"output/a#0": [2], "output/a#1": [12]}


def test_a_table_of_nnx_is_no_step():
    model = for_tabulate()
    with jhooks.watch(model, values="output") as run:
        nnx.tabulate(model, jnp.ones(1))
        model(jnp.ones(1))
    assert run.steps.tolist() == [0]


def test_a_call_that_fails_is_no_step(net):
    step = jax.jit(jax.grad(net), donate_argnums=0)
    x = jnp.float32(1)
    with watch_a(net) as run:
        step(x)
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            step(x)
        step(jnp.float32(2))
    assert outputs(run) == {0: 2, 1: 4}


@pytest.mark.parametrize("form, count", [(None, 1), ("while", 6)])
def test_threads_share_one_count(net, form, count):
    step = warm(loops_of_six_updates(net)[form], net.params) if form else warm(jax.grad(net), ONE)
    with watch_a(net, keep=2000) as run:
        threads = [threading.Thread(target=lambda: [step() for _ in range(50)]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert run.steps.tolist() == list(range(200 * count))
