"""`summary` lists each site, by a path that `at` takes."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jhooks
from tests.models import NnxMlp, Training, X, numbers
from tests.nets import Net, Spec, chain, close, dense, warm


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
    lines = [re.split(r"  +", line) for line in str(rows).splitlines()]
    assert lines[0] == ["path", "kind", "type", "output", "params", "bytes", "flops"]
    assert ["attn:einsum#0", "function", "bfloat16[5, 5]", "50", "150"] in lines
    assert lines[-1] == [f"Total: 0 parameters, {rows[-1].flops} FLOPs"]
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


def test_a_row_has_the_class_and_the_line_of_its_call(library):
    def body(m, x):
        x = m.fc(x)
        return jhooks.point(jax.nn.relu(x), "hidden")

    net = Net(library, Spec(body, fc=dense(0)))
    rows = {row.path: row for row in jhooks.summary(net, net.model)(X)}
    first = body.__code__.co_firstlineno
    assert (rows["fc"].type, rows["fc"].source) == (net.cls, f"{__file__}:{first + 1}")
    assert (rows[":relu"].type, rows[":relu"].source) == (net.cls, f"{__file__}:{first + 2}")
    assert (rows["hidden"].type, rows["hidden"].bytes) == (None, X.nbytes)


def test_operators_show_which_sum_is_the_residual(library):
    def block(m, x):
        x = jnp.asarray(x)  # This computes nothing.
        x = x + jax.nn.gelu(m.fc(x))  # The sums inside `gelu` count too, and are not listed.
        return jax.lax.max(x + 1, x)

    net = Net(library, Spec(block, fc=dense(0)))
    step = warm(net, X)
    rows = jhooks.summary(net, net.model, operators=True)(X)
    paths = [row.path for row in rows if row.kind == "function" and row.path.startswith(":")]
    assert paths == [":tanh", ":gelu", ":add#2", ":add#3", ":lax.max"]
    assert "fc:matmul" in [row.path for row in rows]
    with net.on("forward", lambda m, args, out: args[0], at=":add#2"):
        close(step(), X + 1)


def test_operators_must_be_a_flag():
    with pytest.raises(jhooks.HookError, match="`operators`"):
        jhooks.summary(NnxMlp(), operators="add")


def stack_of(library, depth):
    def block(m, x):
        return x + m.down(jax.nn.relu(m.up(x)))

    # It reads its parameter without a method, which would have a row of its own.
    linear = Spec(lambda m, x: x @ m.w[...], w=jnp.eye(3))
    blocks = {f"h_{i}": Spec(block, up=linear, down=linear) for i in range(depth)}
    return Net(library, chain(**blocks, head=linear))


def test_equal_layers_are_printed_once_with_their_count(library):
    rows = jhooks.summary(stack_of(library, 12))(X)
    lines = [line.split() for line in str(rows).splitlines()[2:-1]]
    assert [line[0] for line in lines] == [
        "h_0.up",
        "h_0:relu",
        "h_0.down",
        "h_0",
        "head",
        "(root)",
    ]
    assert [line[-1] == "x12" for line in lines] == [True] * 4 + [False] * 2
    assert len(rows) == 12 * 6 + 3 and ">x12<" in rows._repr_html_()


def test_a_layer_that_differs_is_printed(library):
    net = stack_of(library, 5)
    with net.on("forward", lambda m, args, out: 2 * out, at="h_2.up"):
        lines = str(jhooks.summary(net, depth=1)(X)).splitlines()[2:-1]
    assert [line.split()[0] for line in lines] == ["h_0", "h_2", "h_3", "head", "(root)"]


def test_at_and_depth_choose_the_rows_and_leave_the_totals(library):
    net = stack_of(library, 2)
    whole = jhooks.summary(net, net.model)(X)

    def paths(**options):
        rows = jhooks.summary(net, net.model, **options)(X)
        assert str(rows).splitlines()[-1] == str(whole).splitlines()[-1]
        assert all(row in whole for row in rows if ":add" not in row.path)
        return [row.path for row in rows]

    assert paths(depth=0) == [""] and paths(depth=1) == ["h_0", "h_1", "head", ""]
    assert paths(at="h_*.up") == ["h_0.up", "h_1.up"]
    assert paths(at=["h_1:relu", "h_1:add"]) == ["h_1:relu", "h_1:add"]
    assert paths(at="h_1.**", depth=1) == ["h_1"]
    with pytest.raises(jhooks.HookError, match="at='h_3' matches no"):
        paths(at=["h_0", "h_3"])
    with pytest.raises(jhooks.HookError, match="`depth`"):
        paths(depth=-1)
