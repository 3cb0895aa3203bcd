"""`eager`: hooks as plain Python on real arrays. Gradients are in test_gradients.py."""

import traceback
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import ENDURANCE, ONE, Net, Nnx, Spec, chain, close, collect, mesh, plain, scale
from tests.tools.eager.helpers import warm

WEIGHTS = np.float32([2, 3, 4])


def over_layers(net, x, weights=WEIGHTS, **options):
    def layer(x, w):
        x = net.forward({"w": w}, x)
        return x, x

    return jax.lax.scan(layer, x, weights, **options)


def keeping(seen):
    def hook(module, args, out):
        assert isinstance(out, jax.Array) and not isinstance(out, jax.core.Tracer)
        seen.append((jhooks.current_path(), out.tolist()))

    return hook


@pytest.mark.parametrize("by_class", [False, True])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_new_hook_at_a_new_site_costs_no_trace_and_no_compile(net, by_class, is_jitted, compiles):
    traces = []

    def forward(params, x):
        traces.append(None)
        return net.forward(params, x)

    run = warm(jax.jit(forward) if is_jitted else forward, net.params, ONE)
    target = net.cls if by_class else net.model
    for shift, (path, gain) in enumerate([("a", 3), ("a", 3), ("b", 1), ("a", 3)] * 4):
        if shift == 2:  # The hook's own addition has been compiled by now.
            compiles.clear()
        with jhooks.register_forward_hook(target, lambda m, a, out, k=shift: out + k, at=path):
            got = run()
        assert np.asarray(got) == 6 + gain * shift
    assert (len(traces), compiles) == (1, [])
    assert run() == 6


def test_a_hook_branches_on_values_and_reads_variables_that_change(net):
    run, limit = jhooks.eager(net), 5

    def cap(module, args, out):
        if out > limit:
            return np.float32(limit)

    net.on("forward", cap, at="a")
    assert [run(ONE), run(4 * ONE)] == [6, 15]
    limit = 1
    assert run(ONE) == 3


def test_order_and_options_are_those_of_traced_hooks(library):
    net = Net(library, Spec(lambda m, x, by: m.p("w") * x * by, w=2.0))
    run, log = warm(lambda x: net(x, by=5 * x), ONE), []

    def in_place(module, args, kwargs):
        kwargs["by"] += 1

    net.on("forward", lambda m, a, out: log.append(("last", out)))
    net.on(
        "forward",
        lambda m, a, kw, out: log.append(("first", kw["by"])) or out + 1,
        prepend=True,
        with_kwargs=True,
    )
    jhooks.register_module_forward_hook(lambda m, a, out: log.append(("global", out)))
    net.on("forward", lambda m, a, out: log.append(("host", out)), host=True, reduce=jnp.negative)
    net.on("forward_pre", in_place, with_kwargs=True)
    assert run() == 13
    assert log == [("global", 12), ("first", 6), ("last", 13), ("host", -13)]
    assert isinstance(log[-1][1], np.ndarray)


def test_a_hook_may_remove_itself_and_add_another(net):
    run, seen = warm(net, ONE), []

    def once(module, args, out):
        handle.remove()
        net.on("forward", keeping(seen), at="b")
        return out + 1

    handle = net.on("forward", once, at="a")
    assert [run(), run()] == [9, 6]
    assert seen == [("b", 9), ("b", 6)]


def test_a_hooks_exception_shows_its_frame_and_the_next_call_works(net):
    run, log = warm(net, ONE), []

    def stop_early(module, args, out):
        raise StopIteration(float(out))

    net.on(
        "forward",
        lambda m, a, out: log.append((jhooks.current_path(), a, out)),
        at="**",
        always_call=True,
    )
    with (
        net.on("forward", stop_early, at="a", prepend=True),
        pytest.raises(StopIteration) as raised,
    ):
        run()
    assert raised.value.value == 2
    assert traceback.extract_tb(raised.tb)[-1].name == "stop_early"
    assert "on 'a' raised this" in raised.value.__notes__[0]
    assert log == [("a", (1,), 2), ("", (1,), None)]
    assert run() == 6


def test_a_point_has_eager_value_hooks(library):
    net = Net(
        library, Spec(lambda m, x: 3 * jhooks.point({"h": m.p("w") * x}, "hidden")["h"], w=2.0)
    )
    run = warm(net, ONE, target=net.model)
    with jhooks.register_value_hook("hidden", lambda value: {"h": float(value["h"]) + 1}):
        assert run() == 9


def test_a_hook_outside_at_or_on_a_function_or_method_works_too(library):
    inner = Spec(lambda m, x: jnp.sin(jnp.sin(m.p("w") * x)), w=2.0)
    net, traces, seen = Net(library, chain(a=inner, b=scale(3.0))), [], []
    run = warm(lambda x: traces.append(None) or net(x), ONE, target=net.model, at="b")
    for at, count in [("a", 1), ("a:sin#1", 2), ("a:sin#0", 2), ("b", 2)]:
        with net.on("forward", keeping(seen), at=at):
            run()
        assert len(traces) == count
    twice = np.sin(np.sin(2))
    assert [path for path, _ in seen] == ["a", "a:sin#1", "a:sin#0", "b"]
    close([value for _, value in seen], [twice, twice, np.sin(2), 3 * twice])


def test_another_method_can_be_hooked(library):
    if library == "linen":
        model = nn.Embed(2, 2)
        params = model.init(jax.random.key(0), jnp.int32(0))
        run = warm(lambda x: model.apply(params, x, method="attend"), np.ones(2))
    else:
        model = nnx.Embed(2, 2, rngs=nnx.Rngs(0))
        run = warm(lambda x: model.attend(x), np.ones(2))
    before = run()
    with jhooks.register_forward_hook(
        model, lambda m, a, out: np.asarray(out) + 1, method="attend"
    ):
        close(run(), before + 1)


def test_wrappers_parametrizations_and_hooks_registered_inside_are_traced(net):
    def forward(x):
        with net.on("forward", lambda m, args, out: out + x, at="b"):
            return net(x)

    run, seen = warm(forward, ONE), []
    net.on("forward", keeping(seen), at="*")
    with (
        jhooks.register_parametrization(net.model, lambda w: w + 1, at="a.w"),
        jhooks.register_forward_wrapper(net.model, lambda m, f, a, k: f(f(*a)), at="b"),
    ):
        assert run() == 28
    assert run() == 7
    assert seen == [("a", 3), ("b", 27), ("a", 2), ("b", 6)]


# Loops and vmaps


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_runs_in_python_with_no_compile_for_its_first_hook(library, reverse, compiles):
    net, seen = Net(library, scale()), []
    run = warm(lambda x, w: over_layers(net, x, w, reverse=reverse), ONE, WEIGHTS)
    want = plain(run())
    compiles.clear()

    def hook(module, args, out):
        seen.append((jhooks.scan_index(), out.tolist()))

    with net.on("forward", hook):
        assert plain(run()) == want
    assert seen == ([(2, 4), (1, 12), (0, 24)] if reverse else [(0, 2), (1, 6), (2, 24)])
    assert {type(index) for index, _ in seen} == {int}
    assert len(compiles) <= 1  # That is for stacking the results of the iterations.


def test_a_scanned_model_that_an_eager_hook_runs_has_its_own_index(library):
    net, probe = Net(library, scale()), Net(library, scale())
    run = warm(lambda x: over_layers(net, x, np.ones(2, np.float32))[0], ONE)
    net.on("forward", lambda m, args, out: over_layers(probe, out, np.ones(3, np.float32))[0])
    probe.on("forward", lambda m, args, out: out + 10 ** jhooks.scan_index())
    assert run() == 1 + 2 * 111


def test_a_long_scan_runs_compiled_and_then_in_python(library):
    net = Net(library, scale())
    run = warm(lambda x: over_layers(net, x, np.ones(2000, np.float32))[1], ONE)
    assert run().tolist() == [1] * 2000
    net.on("forward", lambda m, args, out: out + 1)
    assert run().tolist() == list(range(2, 2002))


def test_a_loop_without_a_hooked_site_runs_compiled(net):
    def forward(x):
        loop = Net(net.library, scale(1.0))
        return net(jax.lax.fori_loop(0, 3_000_000, lambda _, x: loop(x), x))

    run, seen = warm(forward, ONE), []  # In Python, that loop would take many minutes.
    net.on("forward", keeping(seen), at="a")
    assert (run(), seen) == (6, [("a", 2)])


def test_a_while_loop_and_a_cond_call_the_hook_each_time(net):
    def forward(x):
        x = jax.lax.while_loop(lambda x: x < 100, net, net(x))
        return jax.lax.cond(x > 1000, net, jnp.negative, x)

    run, seen = warm(forward, ONE), []

    def hook(module, args, out):
        seen.append(jhooks.loop_index(default="outside"))
        if out > 30:
            return out * 100

    assert run() == -216
    net.on("forward", hook)
    assert run() == 3600 * 600
    assert seen == ["outside", 0, "outside"]


def test_under_vmap_a_hook_sees_one_example_at_a_time(net):
    xs = np.float32([[1, 2], [3, 4]])
    run, seen = warm(jax.vmap(jax.vmap(net), in_axes=1), xs), []
    net.on(
        "forward", lambda m, args, out: seen.append(out) or (0 * out if out == 6 else None), at="a"
    )
    assert run().tolist() == [[6, 0], [12, 24]]
    assert seen == [2, 6, 4, 8]


def test_site_key_is_as_under_jit(library):
    net = Net(library, Spec(lambda m, x: m.a(m.a(x)) * m.p("w"), a=scale(1.0), w=1.0))

    def forward(x):
        return jax.lax.scan(lambda x, _: (net(x), x), x, length=3)

    run, key = warm(forward, ONE), jax.random.key(0)
    net.on("forward", lambda m, a, out: out + jax.random.normal(jhooks.site_key(key)), at="a")
    close(run(), jax.jit(forward)(ONE))


def test_state_has_an_axis_for_layers_and_is_shared_with_jit(library):
    net = Net(library, scale())
    step = jax.grad(lambda x: over_layers(net, x)[0])
    run = warm(step, ONE)

    def add_up(module, args, out, total):
        return None, total + float(out) if isinstance(
            out, jnp.ndarray
        ) and is_eager else total + out

    forward = net.on("forward", add_up, state=0.0)
    backward = net.on("full_backward_pre", lambda m, g, total: (None, total + g[0]), state=0.0)
    is_eager = True
    assert run() == 24
    is_eager = False
    jax.jit(step)(ONE)
    assert plain([forward.state, backward.state]) == [{"": [4, 12, 48]}, {"": [24, 8, 2]}]


def test_no_gradient_flows_through_an_eager_state(library):
    net = Net(library, Spec(lambda m, x: m.a(x) + m.a(x), a=scale(2.0)))
    run = warm(jax.grad(net), ONE)
    net.on("forward", lambda m, args, out, last: (out * last, out), at="a", state=1.0)
    assert run() == 2 * 1 + 2 * 2


def test_an_edit_by_state_under_vmap_is_refused(net):
    run = warm(jax.vmap(net), np.ones(2, np.float32))
    with net.on("forward", lambda m, args, out, n: (None, n + 1), state=0) as handle:
        run()
    assert handle.state == {"": 2}
    net.on("forward", lambda m, args, out, n: (out + n, n + 1), state=0.0)
    with pytest.raises(jhooks.HookError, match="has state, and edits a value under vmap"):
        run()


@pytest.mark.parametrize("explicit", [False, True])
def test_a_hook_sees_the_whole_of_a_sharded_array(net, explicit):
    with jax.set_mesh(mesh(explicit)):
        x = jax.device_put(np.arange(4, dtype=np.float32), jax.P("d"))
        run, seen = warm(jax.value_and_grad(lambda x: net(x).sum()), x), []
        net.on("forward", keeping(seen), at="a")
        net.on("forward", lambda m, args, out: out + out.max(), at="a")
        assert plain(run()) == (108, [6, 6, 6, 30])
        net.on("forward", lambda m, args, out: jnp.ones(4), at="a")
        assert plain(run()) == (12, [0, 0, 0, 0])
    assert seen[0] == ("a", [0, 2, 4, 6])


# The module


def test_the_module_has_its_class_its_fields_and_real_parameters(net):
    run, seen = jhooks.eager(jax.jit(jax.grad(net.forward))), []
    run(net.params, ONE)

    def hook(module, *values):
        seen.append((type(module), module.spec, float(module.p("w"))))

    net.on("forward", hook, at="a")
    net.on("full_backward", hook, at="a")
    run(jax.tree.map(lambda w: w + 5, net.params), ONE)
    assert seen == [(net.cls, net.model.spec.children["a"], 7)] * 2


@pytest.mark.parametrize("read", [float, np.asarray, lambda w: w * 2, jnp.sin, lambda w: w.sum()])
@pytest.mark.parametrize("how", ["scan", "vmap"])
def test_a_parameter_that_is_not_at_hand_says_why(library, read, how):
    net = Net(library, scale())
    ensemble = jax.vmap(lambda w: net.forward({"w": w}, w))
    run = warm(ensemble if how == "vmap" else lambda w: over_layers(net, ONE, w), WEIGHTS)
    net.on("forward", lambda module, args, out: read(module.p("w")))
    with pytest.raises((jhooks.HookError, TypeError), match="sliced by a scan or vmap"):
        run()


def test_a_change_to_the_module_is_refused():
    net = Net("nnx", scale())
    run = warm(net, ONE)
    net.on("forward", lambda module, args, out: setattr(module, "calls", 1))
    with pytest.raises(jhooks.HookError, match="that is a copy"):
        run()


# The function


def test_the_function_is_traced_for_each_signature(net):
    traces = []

    def forward(x, *, by, name):
        traces.append(name)
        return {"y": net(x) * by, "name": name}

    run = jhooks.eager(forward)
    for x, by in [(ONE, 2), (2 * ONE, 2), (ONE, 2.0), (np.ones(2, np.float32), 2), (ONE, 2)]:
        got = run(x, by=by, name="text")
        assert (got["name"], got["y"].tolist()) == ("text", (12 * x).tolist())
    with jax.default_matmul_precision("bfloat16"):
        run(ONE, by=2, name="other settings")
    assert len(traces) == 4


def test_an_argument_without_a_hash_is_never_stale(net):
    class Options:
        __hash__ = None

    run, options = jhooks.eager(lambda x, options: net(x) * options.by), Options()
    for options.by in (1, 2):
        assert run(ONE, options) == 6 * options.by


def test_a_bound_linen_module_as_an_argument_is_never_stale():
    model, run = Net("linen", scale()).model, jhooks.eager(lambda bound, x: bound(x))
    assert [run(model.bind({"params": {"w": w}}), ONE) for w in WEIGHTS] == [2, 3, 4]


def test_the_function_may_close_over_itself_and_over_abstract_models(net):
    names, traces = {"abstract": nnx.eval_shape(lambda: Nnx(scale()))}, []
    names["run"] = jhooks.eager(lambda x: traces.append(len(names)) or net(x))
    assert [names["run"](ONE), names["run"](ONE), traces] == [6, 6, [2]]


def test_the_function_may_use_refs(net):
    total = jax.new_ref(0.0)

    def forward(x):
        own = jax.new_ref(x)
        own[...] += net(x)
        total[...] += own[...]
        return jax.freeze(own)

    run = warm(forward, ONE)
    net.on("forward", lambda m, args, out: out + 1, at="a")
    assert (run(), total[...]) == (10, 17)


def make_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers)
    return model, nnx.Optimizer(model, optax.sgd(0.01, momentum=0.5), wrt=nnx.Param)


@pytest.mark.parametrize("closes_over", [False, True])
def test_the_function_may_update_nnx_objects(closes_over):
    traces, x = [], np.float32([[1, 2], [3, 5], [0, 1]])

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 3).sum())(model)
        optimizer.update(model, grads)
        return loss

    def train(wrap):
        model, optimizer = make_model()
        if closes_over:
            run = wrap(lambda: traces.append(None) or step(model, optimizer))
        else:
            wrapped = wrap(lambda *args: traces.append(None) or step(*args))
            run = lambda: wrapped(model, optimizer)  # noqa: E731
        losses = [run()]
        with jhooks.register_forward_hook(model.layers[1], lambda m, args, out: jnp.tanh(out)):
            losses += [run(), run()]
        model.eval()
        losses += [run(), run()]
        return losses, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    got = train(jhooks.eager)
    assert len(traces) == 2  # The second is for `eval`.
    close(got, train(lambda fn: fn), 1e-3)


def test_a_hook_on_an_nnx_object_does_not_reach_its_twin():
    first, second = Nnx(scale(2.0)), Nnx(scale(3.0))
    run = jhooks.eager(nnx.jit(lambda a, b, x: (a(x), b(x))))
    run(first, second, ONE)
    jhooks.register_forward_hook(first, lambda m, args, out: out + 10)
    assert [run(first, second, ONE), run(second, first, ONE)] == [(12, 3), (3, 12)]


def test_a_model_that_the_function_returns_anew_keeps_its_hooks():
    model = Nnx(scale(2.0))
    run = jhooks.eager(lambda model: (jax.tree.map(lambda w: w + 1, model), model(jnp.ones(()))))
    run(model)
    jhooks.register_forward_hook(model, lambda m, args, out: out + 10)
    model, first = run(model)
    assert [first, run(model)[1]] == [12, 13]


def test_a_step_that_maps_over_the_model_and_a_clone_under_an_error_of_its_own():
    model = Nnx(scale(2.0))

    def step(model, average):
        try:
            return jax.tree.map(jnp.add, model, average)(ONE)
        except ValueError as error:
            raise ValueError("The average is of another model.") from error

    assert jhooks.eager(step, model)(model, nnx.clone(model)) == 4


def test_a_step_that_maps_over_the_model_and_its_optax_state_works():
    model, tx, seen = Nnx(scale(2.0)), optax.sgd(1.0, momentum=0.5), []

    def step(model, state):
        updates, state = tx.update(jax.grad(lambda model: model(jnp.ones(())))(model), state)
        return optax.apply_updates(model, updates), state

    run = jhooks.eager(step, model)
    after = run(model, tx.init(model))
    jhooks.register_forward_hook(Nnx, keeping(seen))
    assert run(*after)[0].w[...] == -0.5
    assert seen == [("", 1)]


def test_a_function_that_adds_to_an_object_is_traced_again():
    model = Nnx(Spec(lambda m, x: m.sow(nnx.Intermediate, "seen", x) and x, w=1.0))
    run = jhooks.eager(lambda x: (model(x), model)[1])
    assert run(ONE) is run(2 * ONE) is model
    assert model.seen.get_value() == (1, 2)
    jhooks.register_forward_hook(model, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(ONE)
    assert model.seen.get_value() == (1, 2)


def test_a_tied_nnx_module_answers_to_each_path():
    layer = nnx.Sequential(jnp.square)
    model, seen = nnx.Sequential(layer, layer), []
    run = warm(model, 2 * ONE)
    jhooks.register_forward_hook(nnx.Sequential, keeping(seen), at="layers.1")
    run()
    assert seen == [("layers.1", 4), ("layers.1", 16)]


def test_a_modules_change_to_a_list_reaches_its_caller(library):
    inner = Spec(lambda m, xs: xs.append(m.p("w") * xs[0]), w=2.0)
    net = Net(library, Spec(lambda m, x: (xs := [x], m.a(xs), xs[1])[2], a=inner))
    run = warm(jax.value_and_grad(net), ONE)
    net.on("forward_pre", lambda m, args: ([3 * args[0][0]],), at="a")
    assert run() == (6, 6)


@pytest.mark.full
def test_memory_is_flat_over_hundreds_of_hooks(net):
    jax.clear_caches()  # Else the arrays that they drop could make up for a leak.
    run, tries = warm(net, np.ones(1000, np.float32)), 40 * ENDURANCE

    def after_tries(count):
        for i in range(count):
            shift = jnp.full(1000, ONE * i)
            with net.on("forward", lambda m, args, out, shift=shift: out + shift, at="ab"[i % 2]):
                run()
        collect()
        return np.array([len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]])

    tracemalloc.start()
    try:
        sizes = [after_tries(tries) for _ in range(6)]
    finally:
        tracemalloc.stop()
    arrays, growth = np.diff(sizes, axis=0).T
    assert arrays.max() <= 0
    # A leak shows in every stretch. A table that earlier tests have filled is resized in only one.
    assert np.median(growth) < 100 * tries  # A hook that stayed would take kilobytes.


def test_a_forward_hook_does_not_see_variables_or_arguments_from_before_the_call(library):
    x, seen = np.float32([[1], [3]]), []
    if library == "linen":
        model = nn.BatchNorm(use_running_average=False)
        variables = model.init(jax.random.key(0), x)
        run = warm(lambda x: model.apply(variables, x, mutable="batch_stats"), x)
        read = lambda module, *_: float(module.get_variable("batch_stats", "mean")[0])  # noqa: E731
    else:
        model = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        run = warm(model, x)
        read = lambda module, *_: float(module.mean[0])  # noqa: E731
    with jhooks.register_forward_pre_hook(model, lambda *args: seen.append(read(*args))):
        run()
    close(seen, [0 if library == "linen" else 0.02])  # NNX has been updated by the first call.
    with (
        jhooks.register_forward_hook(model, read),
        pytest.raises(jhooks.HookError, match="at hand"),
    ):
        run()

    net, seen = (
        Net(library, Spec(lambda m, cache: cache.update(k=2 * cache["k"]) or cache["k"])),
        [],
    )
    run = warm(lambda x: net({"k": x}), ONE)
    with net.on("forward", lambda m, args, out: seen.append(args[0]["k"])):
        run()
    assert seen == [2]
    net.on("forward", lambda m, args, out: args[0].update(k=0 * out))
    with pytest.raises(jhooks.HookError, match="changed an argument in place"):
        run()


def test_a_linen_module_has_its_path_and_closed_over_parameters_and_cannot_sow():
    net, seen = Net("linen", chain(a=scale(2.0))), []
    run = warm(lambda x: net.model.apply({"params": net.params}, x, mutable="intermediates"), ONE)
    with net.on("forward", lambda m, args, out: seen.append((m.path, m.w)), at="a"):
        run()
    assert seen == [(("a",), 2)]
    net.on("forward", lambda m, args, out: m.sow("intermediates", "out", out) and None, at="a")
    with pytest.raises(jhooks.HookError, match="that is a copy"):
        run()


def test_a_change_to_the_running_model_is_refused():
    model = Nnx(chain(a=scale(2.0), b=scale(3.0)))
    run = warm(model, ONE)
    with jhooks.register_forward_hook(model, lambda *_: model.b.w.set_value(jnp.zeros(())), at="a"):
        with pytest.raises(jhooks.HookError, match="Change the object between calls"):
            run()
    assert run() == 0


def test_an_edit_by_a_value_kept_from_another_example_is_refused(net):
    run, kept = warm(jax.vmap(net), np.float32([1, 2])), []
    net.on("forward", lambda m, args, out: kept.append(out + 1), at="a")
    with net.on("forward", lambda m, args, out: out + kept.pop(0), at="b"):
        assert run().tolist() == [9, 17]
    net.on("forward", lambda m, args, out: out + kept[-1], at="b")
    with pytest.raises(jhooks.HookError, match="kept from another"):
        run()


def test_the_results_may_be_donated(net):
    def forward(x):
        y = net(x)
        return y, y, jnp.int32(0), table

    table = np.zeros(64, np.float32)
    run = warm(forward, ONE)
    spend = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)
    for table[0] in (1, 2):  # As under jit, the trace keeps the values that it has read.
        assert [x.sum() for x in spend(run())] == [7, 7, 1, 64]


def test_a_python_number_that_keeps_changing_warns(net):
    run = jhooks.eager(lambda x, step: net(x) / step)
    assert [run(ONE, 0.0), run(ONE, -0.0)] == [np.inf, -np.inf]
    with pytest.warns(jhooks.HookWarning, match="traced again at each call.*as arrays"):
        assert [run(ONE, step) for step in (1, 2, 3, 6)] == [6, 3, 2, 1]


# Mistakes


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.ones(2, np.float32), r"float32\[2\] in place of float32\[\]"),
        (np.int32(1), r"int32\[\] in place of float32\[\]"),
        ((ONE,), r"\(float32\[\],\) in place of"),
        ("text", "str in place of"),
    ],
)
def test_a_result_of_another_type_is_refused(net, result, message):
    run = warm(net, ONE)
    with net.on("forward", lambda m, args, out: result, at="a"):
        with pytest.raises(jhooks.HookError, match=f"on 'a' gave {message}.*without `eager`"):
            run()
    assert run() == 6


def test_a_change_to_a_constant_of_the_trace_is_refused(net):
    run = warm(lambda: net(1.0))
    net.on("forward_pre", lambda m, args: args[0] + 1)
    with pytest.raises(jhooks.HookError, match="constant .* of type float.*as an array"):
        run()


def test_a_change_to_an_integer_that_examples_share_is_refused(library):
    net = Net(library, Spec(lambda m, x, n: x * n))
    run = warm(jax.vmap(net, (0, None)), WEIGHTS, np.int32(2))
    net.on("forward_pre", lambda m, args: (args[0], args[1] + 1))
    with pytest.raises(jhooks.HookError, match="Map that array too"):
        run()


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_eager_inside_a_transform_is_refused(net, transform):
    with pytest.raises(jhooks.HookError, match=r"eager\(grad\(fn\)\)"):
        transform(jhooks.eager(net))(ONE)


def at_compile_time(f):
    def run(x):
        with jax.ensure_compile_time_eval():
            return f(jnp.ones(()))

    return run


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f: jax.shard_map(f, mesh=mesh(), in_specs=jax.P(), out_specs=jax.P()), "shard_map"),
        (lambda f: jax.vmap(lambda x: jax.lax.while_loop(lambda x: x < 9, f, x)), "batched"),
        (lambda f: jax.lax.composite(f, "my.op"), "composite"),
        (lambda f: lambda x: jax.linear_transpose(f, x)(x), "linear_transpose"),
        (at_compile_time, "while tracing"),
    ],
)
def test_a_hook_where_python_cannot_run_is_refused(net, transform, message):
    run = warm(transform(net), WEIGHTS)
    close(run(), transform(net)(WEIGHTS))
    with pytest.raises(jhooks.HookError, match=f"on 'a' cannot run eagerly.*{message}"):
        with net.on("forward", lambda m, args, out: None, at="a"):
            run()


def test_bad_arguments_and_paths_are_named(net):
    with pytest.raises(jhooks.HookError, match="function to run first"):
        jhooks.eager(1)
    with pytest.raises(jhooks.HookError, match="Expected a Flax module"):
        jhooks.eager(net, net.params)
    with pytest.raises(jhooks.HookError, match="at='aa' matches no.*closest paths are 'a'"):
        warm(net, ONE, target=net.model, at="aa")
    run = warm(net, ONE)
    jhooks.register_forward_hook(net.cls, lambda m, args, out: None, at="bb")
    with pytest.warns(jhooks.HookWarning, match="at='bb' matches no.*closest paths are 'b'"):
        run()


def test_a_hook_added_during_a_call_that_is_not_cut_there_is_refused(net):
    run = warm(net, ONE, at="a")
    net.on("forward", lambda *_: net.on("forward", lambda *_: None, at="b") and None, at="a")
    with pytest.raises(jhooks.HookError, match="that call has missed it"):
        run()


def test_the_warnings_about_traced_hooks_name_eager_and_state(net):
    step, kept, limit = jax.jit(net), [], 1.0
    with pytest.warns(jhooks.HookWarning, match="keeps a tracer.*jhooks.eager.*`state=`"):
        with net.on("forward", lambda m, args, out: kept.append(out)):
            step(ONE)
    with pytest.warns(jhooks.HookWarning, match="only while tracing.*jhooks.eager.*`state=`"):
        with net.on("forward", lambda m, args, out: None):
            step(ONE)
    with pytest.warns(jhooks.HookWarning, match="was reassigned.*`state=`.*jhooks.eager"):
        with net.on("forward", lambda m, args, out: out + limit):
            step(ONE)
            limit = 2.0


@pytest.mark.parametrize("at", ["a#3", "a#3:relu", ["a#0", "a#3"]], ids=str)
def test_a_numbered_call_that_never_comes_is_refused(library, at):
    layer = Spec(lambda m, x: 2 * jax.nn.relu(x))
    net = Net(library, Spec(lambda m, x: m.a(m.a(m.a(x))), a=layer))
    with pytest.raises(jhooks.HookError, match="at='a#3"):
        jhooks.eager(net, net.model, at=at)(1.0)
