"""`summary` lists each site, by a path that `at` takes."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from models import NnxMlp, Training, X, numbers
from nets import Net, Spec, close

import jhooks


def attend(m, x):
    weights = jax.nn.softmax(jnp.einsum("qd,kd->qk", x, x))
    return jhooks.point(jnp.einsum("qk,kd->qd", weights, x), "mixed")


def model(library):
    return Net(library, Spec(lambda m, x: jax.nn.swish(m.attn(x)).sum(), attn=Spec(attend)))


def test_it_lists_modules_points_and_functions_in_order(library, compiles):
    net = model(library)
    net.jitted(net.params, X)
    compiles.clear()
    rows = jhooks.summary(net.jitted, net.model)(net.params, X)
    assert compiles == []
    assert [(row.path, row.kind, row.output.shape) for row in rows] == [
        ("attn:dot_general#0", "function", (8, 8)),
        ("attn:einsum#0", "function", (8, 8)),
        ("attn:softmax", "function", (8, 8)),
        ("attn:dot_general#1", "function", (8, 3)),
        ("attn:einsum#1", "function", (8, 3)),
        ("mixed", "point", (8, 3)),
        ("attn", "module", (8, 3)),
        (":sigmoid", "function", (8, 3)),
        (":silu", "function", (8, 3)),
        ("", "module", ()),
    ]
    for row in rows:
        _, got = jax.eval_shape(jhooks.capture(net, net.model, at=row.path), X)
        assert [(k, x.shape) for k, x in got["output"].items()] == [(row.path, row.output.shape)]


def test_it_prints_as_a_table(library):
    rows = jhooks.summary(model(library))(jax.ShapeDtypeStruct((5, 3), jnp.bfloat16))
    lines = [line.split(None, 2) for line in str(rows).splitlines()]
    assert lines[0] == ["path", "kind", "output"]
    assert ["attn:softmax", "function", "bfloat16[5, 5]"] in lines
    assert ">attn:softmax</td>" in rows._repr_html_()


def test_it_leaves_a_training_step_untaken(library):
    training = Training(library)
    before = numbers(training.state)
    rows = jhooks.summary(training.step, training.model)(training.state, X, 2)
    assert [row.path for row in rows] == [
        *("fc:dot_general", "fc", "norm", ":tanh", "drop", "out:dot_general", "out", "")
    ]
    close(numbers(training.state), before, 0)


def test_an_nnx_model_may_have_no_weights_yet():
    rows = jhooks.summary(nnx.eval_shape(NnxMlp))(X)
    assert rows[-1].output.shape == (8, 2)


def test_a_function_without_sites_is_refused():
    with pytest.raises(jhooks.HookError, match="no module"):
        jhooks.summary(jax.nn.relu)(X)
