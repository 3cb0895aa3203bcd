"""Nothing is lost between tracing a captured function and running it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.extend import core

import jhooks
from jhooks import HookError, capture
from tests.nets import DOUBLE, Log, Net, Spec, close, plain, warm


def composite(f):
    return jax.lax.composite(lambda x: f(x), name="test.double")


def root(f):
    return lambda x: jax.lax.custom_root(f, x, lambda f, y: y - f(y) / 2, lambda g, y: y / 2)


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["", "jit"])
def test_a_module_in_a_composite_is_an_error_each_time(library, inner):
    net = Net(library, DOUBLE)
    shared = jax.jit(lambda x: net(x))  # Its one trace is found outside the composite too.
    hidden = inner(composite(shared))
    step = capture(lambda x: hidden(shared(x)))
    for _ in range(2):
        with pytest.raises(HookError, match="capture of '' .* 'composite'.*out of `at`"):
            step(1.0)
    forward, nested = warm(inner(composite(net)), 1.0), warm(hidden, 1.0)
    net.on("forward", lambda *_: None, host=True)
    with pytest.raises(KeyError, match="hook with host=True.*lax.composite"):
        nested()  # JAX fails on the inner jit, before it gets to the hook.
    with pytest.raises(HookError, match="Forward hook <lambda> .* on the root.*lax.composite"):
        forward()


def test_a_module_in_custom_root_is_captured_or_an_error(library):
    net = Net(library, DOUBLE)
    step = capture(lambda x: root(lambda y: net(y))(net(x)))
    if jax.__version_info__ < (0, 11):
        assert plain(dict(step(1.0)[1]["output"])) == {"#0": 2, "#1": 4}
    else:
        with pytest.raises(HookError, match="'CustomRoot'"):
            step(1.0)


def test_a_module_in_a_scan3_is_seen_or_an_error(library):
    net, log = Net(library, DOUBLE), Log()
    stack = lambda x: jax.lax.scan(lambda x, _: (net(x), None), net(x), length=2)[0]  # noqa: E731
    jax.config.update("jax_scan3", True)
    try:
        with pytest.raises(HookError, match="capture of ''"):
            capture(stack)(1.0)
        net.on("forward", lambda m, args, out: log.append(out), host=True)
        if jax.__version_info__ < (0, 11):
            jax.jit(stack)(1.0)
            assert log.read() == [2, 4, 8]
        else:
            with pytest.raises(HookError, match="jax_scan3"):
                jax.jit(stack)(1.0)
    finally:
        jax.config.update("jax_scan3", False)


def test_a_call_that_runs_while_tracing_is_refused_and_one_that_never_runs_is_not(library):
    net = Net(library, DOUBLE)

    def early(x):
        with jax.ensure_compile_time_eval():
            constant = net(jnp.ones(()))
        return net(x) + constant

    with pytest.raises(HookError, match="capture of '' would miss a call"):
        capture(early)(1.0)
    assert dict(capture(lambda x: net(x + jax.eval_shape(net, x).size))(1.0)[1]["output"]) == {
        "": 4
    }


@pytest.mark.parametrize("name", ["transpose(x)", "transpose"])
def test_a_named_scope_is_not_taken_for_a_backward_pass(library, name):
    net = Net(library, DOUBLE)
    _, got = jax.jit(capture(lambda x: jax.named_scope(name)(lambda x: net(x))(net(x))))(1.0)
    assert dict(got["output"]) == {"#0": 2, "#1": 4}


def test_linear_transpose_has_no_forward_values_and_says_so(library):
    net, log = Net(library, DOUBLE), Log()
    transposed = lambda x: jax.linear_transpose(net, x)(net(x))[0]  # noqa: E731
    step = warm(transposed, 1.0)
    with pytest.raises(HookError, match="capture of ''.*linear_transpose.*jax.vjp"):
        capture(transposed)(jnp.ones(()))
    net.on("forward", log.hook(), host=True)
    with pytest.raises(HookError, match="Forward hook .*linear_transpose"):
        step()


def test_platform_dependent_lowers_one_branch(library):
    net = Net(library, DOUBLE)
    f = lambda x: jax.lax.platform_dependent(x, tpu=lambda x: jnp.tan(net(x)), default=net)  # noqa: E731
    step = jax.jit(capture(f))
    assert "stablehlo.tan " not in step.trace(1.0).lower(lowering_platforms=("cpu",)).as_text()
    assert plain(step(1.0)[1].runs["output"]["#1"]) == 1


def test_an_inner_jit_keeps_its_layouts(library):
    net, x = Net(library, DOUBLE), np.ones((2, 3), np.float32)
    columns = Format(Layout((1, 0)), jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    y, _ = capture(jax.jit(lambda x: net(x), out_shardings=columns))(x)
    assert y.format.layout.major_to_minor == (1, 0)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(f, keep_unused=True, donate_argnums=0),
        lambda f: jax.checkpoint(
            f, prevent_cse=False, policy=jax.checkpoint_policies.dots_saveable
        ),
        lambda f: lambda x: jax.lax.platform_dependent(x, tpu=f, default=f),
        lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, None, 4, True, 2)[0],
        lambda f: lambda x: jax.lax.while_loop(lambda x: x < 9, f, x),
    ],
    ids=["jit", "remat", "cond", "scan", "while"],
)
def test_every_parameter_that_need_not_change_is_passed_on(library, transform):
    def parameters(f):
        (eqn,) = [e for e in jax.make_jaxpr(f)(1.0).eqns if list(core.jaxprs_in_params(e.params))]
        changing = re.compile("jaxpr|branches$|^out_|^ft_|^num_")
        return {name: value for name, value in eqn.params.items() if not changing.search(name)}

    net = Net(library, DOUBLE)
    f = transform(lambda x: net(x))
    assert parameters(capture(f)) == parameters(f)


def test_a_donating_call_deletes_no_captured_value(library):
    net, negate = Net(library, DOUBLE), jax.jit(jnp.negative, donate_argnums=0)
    y, got = capture(lambda x: net(negate(net(x))))(jnp.ones(64))
    negate(y)
    close(got, [np.full(64, 2), np.full(64, -4)])


def test_debug_nans_passes_over_fillers(library):
    net = Net(library, DOUBLE)
    loop = lambda x: jax.lax.cond(x > 99, net, abs, jax.lax.while_loop(lambda x: x < 3, net, x))  # noqa: E731
    for step in (capture(loop), capture(jax.jit(loop))):
        step(1.0)
        with jax.debug_nans(True):
            _, got = step(1.0)
        assert (got["output"]["#0"], plain(list(got.runs["output"].values()))) == (4, [2, 0])


@pytest.mark.needs("sweep")
def test_a_scan_keeps_its_axis_under_disable_jit(library):
    net = Net(library, DOUBLE)
    stack = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=3)[0]  # noqa: E731
    with jax.disable_jit():
        _, got = capture(stack)(1.0)
        swept = jhooks.sweep(stack, net.model, lambda out, _: out + 1, at="")(jnp.ones(()))
    assert plain((got["output"][""], swept[""])) == ([2, 4, 8], [12, 10, 9])


@pytest.mark.parametrize("flag", [False, True])
def test_keys_are_captured_under_cond_and_while(library, flag):
    net, key = Net(library, Spec(lambda m, key: jax.random.fold_in(key, 1))), jax.random.key(7)

    def f(flag, key):
        key = jax.lax.cond(flag, net, lambda key: key, key)
        return jax.lax.while_loop(lambda c: c[0], lambda c: (False, net(c[1])), (flag, key))

    _, got = jax.jit(capture(f, values="input"))(flag, key)
    want = [key, jax.random.fold_in(key, 1)] if flag else [jax.random.key(0)] * 2
    assert [value for (value,) in got["input"].values()] == want
