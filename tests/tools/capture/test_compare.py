"""`got.compare` names the first site at which two runs differ."""

import collections
import importlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from jhooks import HookError
from tests.nets import Net, Spec, chain, scale

X = jnp.array([1.0, 2.0])


def captured(net, *args, **options):
    return jax.jit(jhooks.capture(net, net.model, **options))(*args or (X,))[1]


def unrolled(library, second=3.0):
    blocks = {f"h_{i}": chain(a=scale(2.0), b=scale(w)) for i, w in enumerate([3.0, second, 3.0])}
    return Net(library, chain(**blocks))


def looped(library, reverse=False):
    """The same arithmetic as `unrolled`, in a scan."""

    def body(m, x):
        m.h.a.p("w"), m.h.b.p("w")  # Linen must set its modules up outside the scan.
        return jax.lax.scan(lambda x, _: (m.h(x), None), x, length=3, reverse=reverse)[0]

    return Net(library, Spec(body, h=chain(a=scale(2.0), b=scale(3.0))))


def test_equal_runs(library):
    result = captured(unrolled(library)).compare(captured(unrolled(library)))
    assert (result.first, result.index) == (None, None)
    assert str(result).endswith("No array that was compared differs.")


def test_the_table_has_each_error_in_order_of_execution(library):
    result = captured(unrolled(library)).compare(captured(unrolled(library, 4.0)))
    assert (result.first, result.index) == ("h_1.b", None)
    lines = [line.split() for line in str(result).splitlines()]
    assert lines[5:7] == [["h_1.a", "0", "0", "1", "ok"], ["h_1.b", "24", "0.25", "1", "differs"]]
    assert str(result).endswith("The first to differ is the output of h_1.b.")


def test_the_tolerances(library):
    got, other = captured(unrolled(library)), captured(unrolled(library, 3.003))
    assert got.compare(other).first == "h_1.b"
    assert got.compare(other, rtol=2e-3).first is None
    assert got.compare(other, rtol=0, atol=0.1).first == "h_2.a"


def test_a_scan_is_compared_layer_by_layer(library):
    got, other = captured(looped(library)), captured(unrolled(library, 4.0))
    # `h.a` comes first in the body, but does not differ until the layer after.
    for theirs in (other, other["output"], pickle.loads(pickle.dumps(other))):
        result = pickle.loads(pickle.dumps(got)).compare(theirs)
        assert (result.first, result.index) == ("h.b", 1)
        assert "Only" not in str(result)
    assert other.compare(got).first == "h_1.b"


def test_a_reversed_scan_begins_at_its_last_layer(library):
    got = captured(looped(library, reverse=True))
    result = got.compare({"h.b": got["output"]["h.b"] + jnp.array([[1], [1], [0]])})
    assert (result.first, result.index) == ("h.b", 1)


def test_a_vmap_is_no_layer(library):
    net = looped(library)
    _, got = jhooks.capture(jax.vmap(net), net.model)(jnp.ones(4))
    result = got.compare({"h.0": np.full(4, 6), "h.1": np.full(4, 36), "h.2": np.full(4, 0)})
    assert (result.first, result.index) == ("h", 2)


@pytest.mark.parametrize("batch", [jax.vmap, lambda f: lambda x: jax.lax.map(f, x)])
def test_a_batch_of_captures_is_still_compared_by_layer(library, batch):
    net = looped(library)
    _, got = batch(jhooks.capture(net, net.model))(jnp.ones(3))
    for ours in (got, pickle.loads(pickle.dumps(got))):
        result = ours.compare({"h.0": np.full(3, 6), "h.1": np.full(3, 36), "h.2": np.full(3, 0)})
        assert (result.first, result.index) == ("h", 2)


def test_a_vmap_on_one_side_alone_moves_no_layer(library):
    net, x = looped(library), jnp.arange(3.0)
    _, mapped = jax.vmap(jhooks.capture(net, net.model))(x)
    assert mapped.compare(captured(net, x)) and captured(net, x).compare(mapped)
    assert mapped.compare(captured(net, x + 1)).index == 0


def test_mappings_inside_a_value_are_looked_into(library):
    got = captured(Net(library, Spec(lambda m, x: {"out": {"hidden": x}})))

    def theirs(x):
        return {"": collections.UserDict(out=collections.UserDict(hidden=x))}

    assert str(got.compare(theirs(X))).endswith("No array that was compared differs.")
    assert got.compare(theirs(X + 1)).first == ""


def test_gradients_come_after_outputs_and_from_the_last_layer(library):
    net = unrolled(library)

    def run():
        return jhooks.capture(lambda x: net(x).sum(), net.model, grad=True)(X)[1]

    got = run()
    with net.on("full_backward", lambda m, grads, _: (2 * grads[0],), at="h_1"):
        result = got.compare(run())
    assert result.first == "h_0"
    assert str(result).endswith("The first to differ is the grad_output of h_0.")


def test_what_only_one_side_has_is_listed(library):
    got = captured(unrolled(library), at="h_0.*")
    result = got.compare({"h.0.a": (2 * X, X, None), "h/0/b": X[None], "head": X})
    assert [" ".join(line.split()) for line in str(result).splitlines()[2:]] == [
        "h_0.a 0 0 1 ok; [1] only there",
        "h_0.b inf nan nan shapes differ: [2] and [1, 2]",
        "Only there: head",
        "The first to differ is the output of h_0.b.",
    ]
    assert "Only here: h_0.b" in str(got.compare({"h_0.a": X}))


def returning(library, value):
    return captured(Net(library, Spec(lambda m, x: x)), value)


def test_the_rows_have_the_distances_of_each_site(library):
    ours, theirs = np.random.default_rng(0).normal(size=(2, 3, 2)).astype(np.float32)
    got = captured(looped(library), at="h")
    result = jax.tree.map(lambda _: ours, got).compare({"h": theirs})
    assert not result and got.compare(got)
    assert [(row.path, row.index) for row in result.rows] == [("h", 0), ("h", 1), ("h", 2)]
    norm = np.linalg.norm
    for row, x, y in zip(result.rows, ours, theirs, strict=True):
        want = abs(x - y).max(), norm(x - y) / norm(y), x @ y / norm(x) / norm(y)
        assert (row.error, row.relative_error, row.cosine) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("size", [1e-20, 1e-6, 1, 1e12])
def test_the_default_tolerance_follows_the_size_of_the_array(library, size):
    x = np.float32([1, -1, 0]) * size
    got = returning(library, x)
    assert got.compare({"": x + 1e-6 * size}) and not got.compare({"": x + 1e-3 * size})


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("size", [1e4, 1e9, np.finfo(np.float32).max, np.inf])
def test_a_mask_does_not_widen_the_tolerance(library, sign, size):
    mask = sign * size
    got = returning(library, np.float32([1, mask, mask]))
    assert got.compare(got) and not got.compare({"": np.float32([1.01, mask, mask])})


@pytest.mark.parametrize("mask", [-1e9, -np.inf])
def test_a_mask_that_both_have_is_left_out_of_the_distances(library, mask):
    got = returning(library, np.float32([3, 4, mask]))
    (row,) = got.compare({"": np.float32([-4, 3, mask])}).rows
    assert (row.error, row.relative_error, row.cosine) == pytest.approx((7, 2**0.5, 0))


def test_large_values_that_do_not_stand_apart_are_no_mask(library):
    x = np.float32([0, 500, 2e4, 1e6])
    assert returning(library, x).compare({"": x + np.float32([1, 0, 0, 0])})


def test_integers_agree_only_if_equal(library):
    got = returning(library, np.int32(20_000))
    assert got.compare({"": 20_000}) and got.compare({"": 20_000.0})
    assert not got.compare({"": 20_001}, atol=5) and not got.compare({"": 20_001.0})
    assert not returning(library, np.True_).compare({"": False}, atol=5)


def test_a_stack_of_another_depth_differs(library):
    got = captured(looped(library), at="h")
    assert got.compare({"h": got["output"]["h"][:2]}).first == "h"


@pytest.mark.parametrize("spelling", ["h.{layer}.0", "h.0.{layer}"])
def test_a_layer_is_told_from_a_number_in_its_path(library, spelling):
    def body(m, x):
        getattr(m.h, "0").p("w")
        return jax.lax.scan(lambda x, _: (m.h(x), None), x, length=2)[0]

    got = captured(Net(library, Spec(body, h=chain(**{"0": scale(3.0)}))), at="h.0")
    theirs = {f"h.{i}.{j}": 0 * X for i in (0, 1) for j in (0, 1)}
    theirs |= {spelling.format(layer=layer): 3 ** (layer + 1) * X for layer in (0, 1)}
    assert got.compare(theirs) and len(got.compare(theirs).rows) == 2


@pytest.mark.parametrize("kept", [None, 1])
def test_first_is_refused_if_it_may_lie_in_a_dropped_iteration(library, kept):
    def run(limit):
        def decode(m, x):
            def step(carry):
                return carry[0] + 1, m.a(carry[1])

            return jax.lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))[1]

        net = Net(library, Spec(decode, a=Spec(lambda m, x: jnp.minimum(2 * x, limit))))
        return captured(net, max_iterations=kept)

    result = run(100).compare(run(5))
    assert not result
    with pytest.raises(HookError, match="max_iterations=3"):
        _ = result.first


def test_nan_equals_only_nan(library):
    got = captured(unrolled(library), jnp.array([jnp.nan, jnp.inf]), at="h_0")
    assert got.compare({"h_0": np.array([np.nan, np.inf])}).first is None
    assert got.compare({"h_0": np.array([0, np.inf])}).first == "h_0"


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda got: got.compare({"model.h_0": X}), "such as 'model.h_0'.*closest paths are 'h_0'"),
        (lambda got: got.compare({"h_0": {"x": X}}), r"h_0 has \['0'\] here, and \['x'\] there"),
        (lambda got: got.compare({}), "nothing to compare"),
        (lambda got: got.compare([X]), "dict from path to array"),
        (lambda got: got.compare(got, rtol=-1), "`rtol`"),
        (lambda got: jax.jit(lambda got: got.compare(got))(got), "outside jit"),
    ],
)
def test_what_cannot_be_compared_is_an_error(library, use, message):
    with pytest.raises(HookError, match=message):
        use(captured(unrolled(library), at="h_0"))


def test_pytorchs_tensors_are_taken_as_they_are(library, torch):
    got = captured(unrolled(library), at="h_0")
    x = torch.tensor([6.0, 12.0], dtype=torch.bfloat16, requires_grad=True)
    assert got.compare({"h.0": x * 1}).first is None
    assert got.compare({"h.0": x * 2}).first == "h_0"
    lazily_conjugated = torch.tensor([1 + 2j]).conj()
    assert returning(library, np.complex64([1 - 2j])).compare({"": lazily_conjugated})


NAME = "distilbert/distilgpt2"
TOKENS = np.array([[3347, 318, 5335, 11, 290, 607, 1438, 318]])


@pytest.fixture(scope="module")
def original(optional, torch):
    """What PyTorch's hooks see in DistilGPT-2."""
    model = optional("transformers").GPT2Model.from_pretrained(NAME)
    outputs = {}
    for path, module in model.named_modules():
        module.register_forward_hook(lambda m, args, out, path=path: outputs.update({path: out}))
    model(torch.tensor(TOKENS))
    return outputs


@pytest.mark.full
def test_a_wrong_epsilon_in_an_unrolled_port(optional, original):
    port = optional("transformers").FlaxGPT2Model.from_pretrained(NAME)

    def compare():
        _, got = jax.jit(jhooks.capture(lambda p: port(TOKENS, params=p), port.module))(port.params)
        return got.compare(original)

    def with_wrong_epsilon(module, forward, args, kwargs):
        return module.clone(epsilon=1e-2, parent=None).apply(module.variables, *args)

    assert compare().first is None
    with jhooks.register_forward_wrapper(port.module, with_wrong_epsilon, at="h.2.ln_2"):
        assert compare().first == "h.2.ln_2"


@pytest.mark.full
def test_a_wrong_epsilon_in_a_scanned_port(optional, original):
    optional("tokenizers")
    port, _ = importlib.import_module("gpt2_model").load(NAME)

    def compare():
        forward = jax.vmap(lambda model, tokens: model(tokens), in_axes=(None, 0))
        _, got = nnx.jit(jhooks.capture(forward, port, at=["wte", "h.**", "ln_f"]))(port, TOKENS)
        return got.compare(original)

    assert compare().first is None
    port.h.ln_1.epsilon = 1e-6  # Flax's default.
    result = compare()
    assert (result.first, result.index) == ("h.ln_1", 0)
