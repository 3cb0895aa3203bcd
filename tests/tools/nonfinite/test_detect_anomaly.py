"""`detect_anomaly`: its error, its log, its findings and its options."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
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
    mesh,
    plain,
    scale,
    stopped_at,
    warm,
)
from tests.oracles.nested import in_linen, in_nnx


def root():
    return Spec(lambda m, x: jnp.sqrt(m.p("w") * x), w=1.0)


@pytest.fixture
def net(library):
    return Net(library, chain(a=scale(1.0), b=root(), c=scale()))


@WITH_AND_WITHOUT_JIT
def test_a_loop_that_swallows_errors_has_each_in_the_log_once(net, caplog, transform):
    step = transform(jax.grad(net))
    step(ONE)
    jhooks.detect_anomaly(net.model)
    for x in (-ONE, ONE, 0 * ONE):
        try:
            step(x), jhooks.flush()
        except jhooks.HookError:
            continue
    assert [(record.name, record.getMessage()) for record in caplog.records] == [
        (
            "jhooks",
            f"detect_anomaly: 'b' produced NaN or Inf in the {phase} pass. Its class is "
            f"{net.cls.__name__}. That was in step {number}.",
        )
        for number, phase in [(0, "forward"), (2, "backward")]
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    "ending",
    [
        "step(-1.0); assert has_logged.wait(60); print('Bye', file=sys.stderr); os._exit(1)",
        "step(1.0); step(-slow(jnp.ones((512, 512))).sum()); sys.exit(1)",
    ],
    ids=["it calls nothing more", "it exits before the step has run"],
)
def test_a_loop_that_exits_cannot_hide_the_finding(ending):
    start = """
        import logging, os, sys, threading, jax, jax.numpy as jnp, jhooks
        from flax import nnx
        model = nnx.Sequential(*map(nnx.Sequential, [jnp.positive, jnp.log, jnp.sin, jnp.cos]))
        step = jax.jit(lambda x: model(jnp.float32(x)))
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: jnp.tanh(x @ x), x))
        has_logged, handler = threading.Event(), logging.StreamHandler()
        handler.flush = has_logged.set
        logging.getLogger("jhooks").addHandler(handler)
        jhooks.detect_anomaly(model)
    """
    command = [sys.executable, "-c", textwrap.dedent(start) + ending]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert "'layers.1' produced NaN" in output.partition("Bye")[0]
    assert "layers.2" not in output and "layers.3" not in output


@pytest.mark.parametrize("form", ["jit", "eager", "scan", "pmap"])
def test_on_anomaly_gets_the_first_finding_of_each_step(net, form, caplog):
    xs, grad, found = np.float32([1, -1, -1, 0, 0, np.nan, 1]), jax.grad(net), []
    jitted, mapped = jax.jit(grad), jax.pmap(grad)

    def update(params, x):
        return jax.tree.map(lambda w: w + 0, params), jax.grad(net.forward, 1)(params, x)

    steps = {
        "eager": lambda: [grad(x) for x in xs],
        "jit": lambda: [jitted(x) for x in xs],
        "scan": warm(lambda xs: jax.lax.scan(update, net.params, xs)[1], xs),
        "pmap": lambda: [mapped(np.full(mesh().size, x)) for x in xs],
    }
    want = steps[form]()
    with jhooks.detect_anomaly(net.model, start=10, on_anomaly=found.append):
        np.testing.assert_array_equal(steps[form](), want)
    assert [(x.path, x.phase, x.origin) for x in found] == [
        *[("b", "forward", "module")] * 2,
        *[("b", "backward", "module")] * 2,
        ("", "forward", "input"),
    ]
    assert len(caplog.records) == 5 and [x.step for x in found] == [11, 12, 13, 14, 15]


def test_a_finding_has_the_class_and_the_index_of_every_loop(library):
    net, found = Net(library, chain(a=root())), []

    def run(xs):
        def row(i, _):
            return jax.lax.map(net, xs[i])

        return jax.lax.fori_loop(0, jnp.asarray(len(xs)) + 0, row, xs[0])

    xs = np.ones((3, 4), np.float32)
    xs[2, 1] = -1
    step = warm(run, xs)
    with jhooks.detect_anomaly(on_anomaly=found.append):
        step()
    (finding,) = found
    assert (finding.type, finding.indices, finding.index) == (net.cls, (2, 1), 1)
    assert str(finding) == str(jhooks.find_nonfinite(run)(xs))


def test_an_exception_in_on_anomaly_stops_the_loop(net):
    step = warm(net, -ONE)
    with pytest.raises(KeyError, match="b"):
        with jhooks.detect_anomaly(net.model, on_anomaly=lambda finding: {}[finding.path]):
            step()


def test_without_inf_only_nan_counts(library):
    net = Net(library, chain(a=Spec(lambda m, x: x / 0), b=Spec(lambda m, x: x - x)))
    step = warm(net, ONE)
    for inf, message in [(True, "'a' produced NaN or Inf in"), (False, "'b' produced NaN in")]:
        with pytest.raises(jhooks.HookError, match=message):
            with jhooks.detect_anomaly(net.model, inf=inf):
                step()


@pytest.mark.parametrize(
    "at, message",
    [("c", "reached 'c' in the forward"), ("b:sqrt", "'b:sqrt' produced"), ("a", None)],
)
def test_at_selects_what_is_checked(net, at, message):
    step, found = warm(net, -ONE), []
    with jhooks.detect_anomaly(net.model, at=at, on_anomaly=found.append):
        step()
    assert [message in str(finding) for finding in found] == ([True] if message else [])


@pytest.mark.parametrize(
    "name, value", [("inf", "no"), ("on_anomaly", []), ("on_anomaly", lambda: 0)]
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(jhooks.HookError, match=f"`{name}`"):
        jhooks.detect_anomaly(**{name: value})


@pytest.mark.parametrize("inf", [True, False])
def test_a_mask_of_minus_inf_does_not_hide_the_layer(library, inf):
    layer = Spec(lambda m, x, mask: jnp.sqrt(x) * jnp.exp(mask))
    net = Net(library, Spec(lambda m, x, mask: m.att(x, mask), att=layer))
    step, found = warm(net, -ONE, np.float32(-np.inf)), []
    with jhooks.detect_anomaly(net.model, inf=inf, on_anomaly=found.append):
        step()
    (finding,) = found
    assert (finding.path, finding.origin) == ("att", "module")


@pytest.mark.parametrize("lifted", ["jit", "scan", "remat", "vmap", "sharded", "shard_map"])
def test_a_nan_stops_a_compiled_loop_and_is_named(library, lifted):
    lift, devices = in_linen if library == "linen" else in_nnx, mesh()
    is_spread = lifted.startswith("shard")
    inner = Spec(lambda m, x: m.b(x * x - 1), b=root())
    model = Spec(lambda m, x: m.c(lift("jit" if is_spread else lifted, m, x)), a=inner, c=scale())
    net = Net(library, model)
    forward, specs = net.forward, {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    if lifted == "shard_map":
        forward = jax.shard_map(forward, mesh=devices, **specs)

    @jax.jit
    def step(i):
        # 1.5 goes wrong only in the second iteration or example.
        x = jnp.full(4, 9.0).at[3].set(jnp.where(i == 5, 1.5 * (lifted in ("scan", "vmap")), 9))
        if is_spread:
            x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(devices, jax.P("d")))
        return jax.grad(lambda params: forward(params, x).sum())(net.params)

    step(np.float32(0))
    where = r"'a.b' \(scan iteration 1\)" if lifted == "scan" else "'a.b'"
    with jhooks.detect_anomaly(net.model):
        # The loop waits for no step, so up to 32 are queued behind the bad one.
        assert 5 < stopped_at(step, jhooks.HookError, f"{where} produced .* forward") <= 5 + 32
        step(np.float32(0))


def over_devices(fn):
    return jax.shard_map(fn, mesh=mesh(), in_specs=jax.P("d"), out_specs=jax.P("d"))


def on_each_device(fn):
    return jax.shard_map(fn, mesh=mesh(), in_specs=jax.P(), out_specs=jax.P())


VMAPS_WITH_A_DEVICE_AXIS = {
    "pmap": lambda fn: jax.pmap(jax.vmap(fn, axis_name="d"), axis_name="d"),
    "shard_map": lambda fn: jax.jit(over_devices(jax.vmap(fn, axis_name="d"))),
    "spmd_axis_name": lambda fn: jax.jit(jax.vmap(on_each_device(fn), spmd_axis_name="d")),
}


@pytest.mark.parametrize("form", VMAPS_WITH_A_DEVICE_AXIS)
def test_a_nan_on_one_device_is_found_under_a_vmap_that_names_a_device_axis(net, form):
    step = VMAPS_WITH_A_DEVICE_AXIS[form](lambda x: net(x))
    x = np.ones((mesh().size, 2), np.float32)
    want = step(x)
    with jhooks.detect_anomaly(net.model):
        np.testing.assert_array_equal(step(x), want)
        jhooks.flush()
        x[-1, 1] = -1
        with pytest.raises(jhooks.HookError, match="'b' produced NaN or Inf in the forward"):
            step(x)
            jhooks.flush()


CASES = {
    "backward": (lambda m, x: m.b(m.a(x - 1)), "'a' produced NaN or Inf in the backward"),
    "between": (lambda m, x: m.b(m.a(x) / 0), "reached 'b' in the forward"),
    "going back": (lambda m, x: m.a(x) + jnp.sqrt(m.b(x) - 3), "reached 'b' in the backward"),
    "a point": (lambda m, x: m.b(jhooks.point(m.a(x) / 0, "p")), "reached 'p' in the forward"),
}


@pytest.mark.parametrize("case", [*CASES, "input"])
@WITH_AND_WITHOUT_JIT
def test_it_names_what_find_nonfinite_does(library, case, transform):
    fn, message = CASES.get(case, (lambda m, x: m.b(m.a(x)), "reached the root module"))
    net, x = (
        Net(library, Spec(fn, a=root(), b=scale())),
        np.nan if case == "input" else 1,
    )
    step = transform(jax.grad(net))
    step(jnp.float32(x))
    found = jhooks.find_nonfinite(step)(jnp.float32(x))
    with pytest.raises(jhooks.HookError, match=message) as error, jhooks.detect_anomaly():
        step(jnp.float32(x))
    assert (repr(found.path) if found.path else "root") in str(error.value)
    assert found.phase in str(error.value)


def test_a_mask_is_no_anomaly_and_results_are_unchanged(library):
    masked = Spec(lambda m, x, *, mask: jax.nn.softmax(x + mask)[0])
    huge = Spec(lambda m, x: jnp.full(3, 3e38) * x[::-1].cumsum())  # Its sum overflows.
    net = Net(
        library,
        Spec(
            lambda m, x: m.a(x, mask=m.b(jnp.array([0, 0, 1])) - jnp.array([0, 0, jnp.inf])),
            a=masked,
            b=huge,
        ),
    )
    step = warm(jax.value_and_grad(net), jnp.ones(3))
    want = plain(step())
    with jhooks.detect_anomaly(net.cls):
        assert plain(step()) == plain(step()) == want


@pytest.mark.parametrize("is_jitted", [True, False])
def test_an_evaluation_is_checked_and_is_no_step(net, is_jitted):
    transform = jax.jit if is_jitted else lambda f: f
    step, evaluate, found = transform(jax.grad(net)), transform(lambda x: net(x)), []
    step(ONE), evaluate(ONE)
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        step(ONE), evaluate(ONE), evaluate(-ONE), step(ONE), step(-ONE)
    assert [(x.path, x.step) for x in found] == [("b", 1), ("b", 2)]


def test_the_first_finding_of_a_long_loop_of_steps_is_never_lost(net):
    def update(i, params):
        grads = jax.grad(net.forward)(params, jnp.where(i == 1500, -1.0, 1.0))
        return jax.tree.map(lambda w, grad: w - 1e-9 * grad, params, grads)

    train, found = warm(lambda n: jax.lax.fori_loop(0, n, update, net.params), 2000), []
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        train()
    assert [(x.path, x.step, x.indices) for x in found] == [("b", 1500, (1500,))]


def test_the_earliest_nan_of_all_devices_is_found_in_nested_maps(net):
    devices = jax.make_mesh((2, 2), ("d", "e"), (jax.sharding.AxisType.Auto,) * 2)
    inner = jax.shard_map(
        lambda x: jax.lax.map(net, x.ravel()).reshape(x.shape),
        in_specs=jax.P(None, "e"),
        out_specs=jax.P(None, "e"),
        axis_names={"e"},
    )
    outer = jax.shard_map(inner, in_specs=jax.P("d"), out_specs=jax.P("d"), axis_names={"d"})
    x, found = np.ones((2, 6), np.float32), []
    x[0, 2] = x[1, 4] = -1  # The third iteration of one device, and the second of another.
    with jax.set_mesh(devices):
        step = warm(outer, x)
        with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
            step()
    assert [(x.path, x.index) for x in found] == [("b", 1)]


def test_evaluations_before_training_do_not_shift_the_steps(net):
    step, evaluate = jax.jit(jax.grad(net)), warm(net, ONE)
    found = []
    with jhooks.detect_anomaly(net.model, start=100, on_anomaly=found.append):
        evaluate(), evaluate(), step(ONE), evaluate(), step(np.nan * ONE)
    assert [finding.step for finding in found] == [101]


def test_its_steps_follow_a_count_of_the_users(net):
    step, found = jax.jit(jax.grad(net)), []
    step(ONE)
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append) as checked:
        step(ONE)
        assert checked.step == 1
        checked.step = 50
        step(ONE), step(-ONE)
    assert [finding.step for finding in found] == [51]


def test_a_step_counts_though_it_reaches_nothing_that_is_checked(library):
    net = Net(library, Spec(lambda m, x, head: getattr(m, head)(x), a=scale(), b=root()))
    step, found = jax.jit(jax.grad(net), static_argnums=1), []
    step(ONE, "a"), step(ONE, "b")
    with jhooks.detect_anomaly(net.model, at="b", on_anomaly=found.append):
        step(ONE, "b"), step(ONE, "a"), step(-ONE, "b")
    assert [finding.step for finding in found] == [2]


def test_a_backward_pass_that_is_compiled_apart_is_in_the_step_of_its_forward_pass(net):
    forward, backward = jax.jit(lambda x: jax.vjp(net, x)[1]), jax.jit(lambda f, x: f(x))
    found = []
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        for x in (ONE, ONE, np.nan * ONE):
            backward(forward(x), x)
    assert [(finding.step, finding.phase) for finding in found] == [(2, "forward")]


def test_a_gradient_that_overflows_only_in_a_parameter_is_found(library):
    half = Spec(lambda m, x: (x.astype("float16") * m.p("w").astype("float16")).sum(), w=1.0)
    net, found = Net(library, chain(a=scale(1.0), b=half)), []

    @jax.jit
    @jax.grad
    def step(params, loss_scale):
        return loss_scale * net.forward(params, jnp.full(2, 300.0)).astype("float32")

    step(net.params, 1.0)
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        step(net.params, 1.0), step(net.params, 300.0)
    assert [(x.path, x.type, x.step) for x in found] == [("b", net.cls, 1)]
    assert "in the gradient of 'b.w'" in str(found[0])
    with jhooks.detect_anomaly(net.model, at="a"):
        step(net.params, 300.0)


def test_a_model_may_still_write_and_map_its_parameters(library):
    x = jnp.arange(6.0).reshape(2, 3)
    if library == "linen":

        class Normed(nn.Module):
            @nn.compact
            def __call__(self, x):
                y = nn.WeightNorm(nn.Dense(2))(x)
                assert type(self.variables["params"]) is dict
                return y

        model = Normed()
        params = model.init(jax.random.key(0), x)
        step = warm(jax.grad(lambda params: model.apply(params, x).sum()), params)
    else:
        rngs = nnx.Rngs(0)
        model = nnx.WeightNorm(nnx.Linear(3, 2, rngs=rngs), rngs=rngs)

        def step():
            return nnx.jit(nnx.grad(lambda model: model(x).sum()))(nnx.clone(model))

    want = step()
    with jhooks.detect_anomaly():
        close(step(), want)


def test_an_array_keeps_its_identity(library):
    attend = Spec(lambda m, query, key: query if query is key else query + key)
    net = Net(library, Spec(lambda m, x: x * (m.attend(x, x) is x), attend=attend))
    step = warm(jax.value_and_grad(net), ONE)
    with jhooks.detect_anomaly(net.model):
        assert plain(step()) == (1, 1)


def test_a_parametrization_still_gets_a_parameter_that_was_passed_on():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, x):
            kernel = self.param("kernel", nn.initializers.ones, (1, 1))
            return nn.Dense(1, use_bias=False, parent=None).apply({"params": {"kernel": kernel}}, x)

    x, params = jnp.ones(1), {"params": {"kernel": jnp.ones((1, 1))}}
    step = warm(Tied().apply, params, x)
    with jhooks.register_parametrization(nn.Dense, lambda w: 5 * w), jhooks.detect_anomaly():
        assert plain(step()) == [5]
