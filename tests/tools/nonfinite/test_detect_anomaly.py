"""The log, the findings and the options of `detect_anomaly`. Its error is in test_long_runs.py."""

import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import ONE, WITH_AND_WITHOUT_JIT, Net, Spec, chain, mesh, scale, warm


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
            f"{net.cls.__name__}.",
        )
        for phase in ("forward", "backward")
    ]


@pytest.mark.parametrize(
    "ending",
    [
        "step(-1.0).block_until_ready(); print('Bye', file=sys.stderr); os._exit(1)",
        "step(1.0); step(-slow(jnp.ones((512, 512))).sum()); sys.exit(1)",
    ],
    ids=["it exits at once", "it exits before the step has run"],
)
def test_a_loop_that_exits_cannot_hide_the_finding(ending):
    start = """
        import os, sys, jax, jax.numpy as jnp, jhooks
        from flax import nnx
        model = nnx.Sequential(*map(nnx.Sequential, [jnp.positive, jnp.log, jnp.sin, jnp.cos]))
        step = jax.jit(lambda x: model(jnp.float32(x)))
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: jnp.tanh(x @ x), x))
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
    steps = {
        "eager": lambda: [grad(x) for x in xs],
        "jit": lambda: [jitted(x) for x in xs],
        "scan": warm(lambda xs: jax.lax.map(grad, xs), xs),
        "pmap": lambda: [mapped(np.full(mesh().size, x)) for x in xs],
    }
    want = steps[form]()
    with jhooks.detect_anomaly(net.model, on_anomaly=found.append):
        np.testing.assert_array_equal(steps[form](), want)
    assert [(x.path, x.phase, x.origin) for x in found] == [
        *[("b", "forward", "module")] * 2,
        *[("b", "backward", "module")] * 2,
        ("", "forward", "input"),
    ]
    assert len(caplog.records) == 5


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
    assert (finding.path, finding.origin) == (("", "input") if inf else ("att", "module"))
    assert "'att'" in str(finding) and ("pass inf=False" in str(finding)) == inf
