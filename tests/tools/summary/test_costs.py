"""The parameters and FLOPs in a summary, against arithmetic, XLA and PyTorch."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.models import Training, X
from tests.nets import Net, Spec, dense, mesh
from tests.tools.summary import large_model

PRODUCT = 2 * 8 * 3 * 3  # Of `X` with the weights of `dense`.


def by_path(fn, model, *args):
    return {row.path: row for row in jhooks.summary(fn, model)(*args)}


def test_straight_code_costs_what_xla_says(library):
    def body(m, x):
        x = jax.nn.softmax(m.fc(x)) * jnp.tanh(x)
        return (x - x.mean(0)).max()

    net = Net(library, Spec(body, fc=dense(0)))
    analysis = jax.jit(net).lower(X).cost_analysis()
    rows = by_path(net, net.model, X)
    assert rows[""].flops == analysis["flops"] + analysis["transcendentals"]
    assert rows["fc"].flops == PRODUCT


def over_time(m, x):
    return jax.lax.scan(lambda x, _: (m.fc(x), None), x, length=5)[0]


def sharded(m, x):
    return jax.shard_map(m.fc, mesh=mesh(), in_specs=jax.P("d"), out_specs=jax.P("d"))(x)


def jitted_twice(m, x):
    call = jax.jit(lambda x: m.fc(x))
    return call(x), jax.vmap(call)(jnp.stack([x] * 3))


@pytest.mark.parametrize(
    ("body", "products", "in_all"),
    [
        (over_time, [5], 5),
        (sharded, [1], 1),
        (jitted_twice, [1, 3], 4),
        (lambda m, x: jax.checkpoint(lambda x: m.fc(x))(x), [1], 1),
        (
            lambda m, x: jax.lax.cond(True, lambda x: m.fc(x), lambda x: m.fc(m.fc(x)), x),
            [1, 1, 1],
            2,
        ),
    ],
)
def test_transforms_count_as_they_run(library, body, products, in_all):
    def run(m, x):
        m.fc.p("w")  # Linen sets a module up at its first use, which must be outside transforms.
        return body(m, x)

    net = Net(library, Spec(run, fc=dense(0)))
    rows = jhooks.summary(net, net.model)(X)
    calls = [row for row in rows if re.fullmatch(r"fc(#\d)?", row.path)]
    assert [row.flops for row in calls] == [n * PRODUCT for n in products]
    assert {row.params for row in calls} == {9}
    assert (rows[-1].flops, rows[-1].params) == (in_all * PRODUCT, 9)


def test_a_training_step_has_the_costs_of_its_forward_pass(library):
    training = Training(library)
    rows = by_path(training.step, training.model, training.state, X, 2)
    width = rows["fc"].output.shape[-1]
    assert rows["fc"].flops == X.size * 2 * width + len(X) * width
    assert rows["fc"].params == 3 * width + width
    assert rows["norm"].params == 2 * width  # Its running statistics are no parameters.


def test_the_totals_count_a_models_parameters_once(library):
    net = Net(library, dense(0))
    table = str(jhooks.summary(lambda x: net(net(x)), net.model)(X))
    assert table.endswith(f"Total: 9 parameters, {2 * PRODUCT} FLOPs")


def test_the_totals_count_the_dearest_branch_and_a_child_with_its_parent(library):
    net = Net(library, Spec(lambda m, x: m.fc(m.fc(x)), fc=dense(0)))

    def child(x):
        if library == "nnx":
            return net.model.fc(x)
        return net.model.apply({"params": net.params}, x, method=lambda model, x: model.fc(x))

    table = str(jhooks.summary(lambda x: jax.lax.cond(x[0, 0] > 0, net, child, x), net.model)(X))
    assert table.endswith(f"Total: 9 parameters, {2 * PRODUCT} FLOPs")
    assert "No method of the target itself" in str(jhooks.summary(child, net.model)(X))


def test_the_totals_of_two_models(library):
    first, twin = Net(library, dense(0)), Net(library, dense(1))
    other = Net(library, Spec(lambda m, x: x, w=np.ones(4)))
    assert "Total: 13 parameters" in str(jhooks.summary(lambda x: other(first(x)))(X))
    table = str(jhooks.summary(lambda x: twin(first(x)))(X))
    assert table.endswith("Models of one class and size count as one in the parameters.")


def test_what_cannot_be_counted_is_said(library):
    def body(m, x):
        x = jax.lax.while_loop(lambda x: x.sum() > 0, lambda x: x - 1, x)
        return jax.ffi.ffi_call("kernel", x)(x)

    lines = str(jhooks.summary(Net(library, Spec(body)))(X)).splitlines()
    assert lines[-2:] == [
        "The FLOPs count one iteration of each while_loop.",
        "The FLOPs leave out ffi_call, whose cost is not known.",
    ]


def test_an_explicit_mesh_changes_no_cost(library):
    net = Net(library, Spec(lambda m, x: jax.nn.softmax(m.fc(x)).mean(), fc=dense(0)))
    want = str(jhooks.summary(net)(X))
    with jax.set_mesh(mesh(explicit=True)):
        assert str(jhooks.summary(net)(jax.device_put(X, jax.P("d")))) == want


def test_a_ragged_product_counts_one_expert_for_each_row(library):
    experts, sizes = jnp.ones((4, 3, 3)), jnp.full(4, 2)
    net = Net(library, Spec(lambda m, x: jax.lax.ragged_dot(x, experts, sizes)))
    assert jhooks.summary(net)(X)[-1].flops == PRODUCT


def test_a_tied_parameter_counts_once():
    first, second = (nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2))
    second.kernel = first.kernel
    model = nnx.Sequential(first, second)
    rows = by_path(model, model, X)
    assert [rows[path].params for path in ("layers.0", "layers.1", "")] == [12, 12, 15]


def test_a_scanned_linen_model_has_all_its_layers():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(3, use_bias=False, name="fc")(x), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 4}
    model = nn.scan(nn.remat(Layer), **options)()
    rows = by_path(
        model.apply, model, jax.eval_shape(model.init, jax.random.key(0), X, None), X, None
    )
    assert [(rows[path].params, rows[path].flops) for path in ("fc", "")] == [(36, 4 * PRODUCT)] * 2


def count_in_torch(torch, model, x):
    """The FLOPs of each module by its path, and the parameters."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(x)
    counts = counter.get_flop_counts()
    flops = {name.partition(".")[2]: sum(ops.values()) for name, ops in counts.items()}
    params = {name: sum(p.numel() for p in m.parameters()) for name, m in model.named_modules()}
    return flops, params


@pytest.fixture(scope="module")
def gpt2_in_torch(optional, torch):
    transformers = optional("transformers")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_implementation="eager"))
        return count_in_torch(torch, model.eval(), torch.zeros((1, 128), dtype=torch.int32))


@pytest.mark.full
def test_unrolled_gpt2_agrees_with_pytorch(optional, gpt2_in_torch):
    transformers = optional("transformers")
    flops, params = gpt2_in_torch
    gpt2 = transformers.FlaxGPT2LMHeadModel(transformers.GPT2Config(), _do_init=False)
    forward = lambda params: gpt2(np.zeros((1, 128), int), params=params).logits  # noqa: E731
    rows = by_path(forward, gpt2.module, gpt2.params_shape_tree)
    assert rows[""].params == params[""] == 124_439_808
    for path in rows.keys() & params.keys():
        assert rows[path].params == params[path]
    products = [row.flops for path, row in rows.items() if ":dot_general" in path]
    assert sum(products) == flops[""]
    for path in ("", "transformer.h.3", "transformer.h.3.attn", "lm_head"):
        assert rows[path].flops == pytest.approx(flops[path], rel=0.02)


@pytest.mark.full
def test_scanned_gpt2_agrees_with_pytorch(optional, gpt2_in_torch):
    optional("tokenizers")
    flops, params = gpt2_in_torch
    config = optional("transformers").GPT2Config().to_dict()
    model = nnx.eval_shape(lambda: importlib.import_module("gpt2_model").Gpt2(config, nnx.Rngs(0)))
    rows = by_path(model, model, jnp.zeros(128, int))
    assert rows[""].params == params[""]
    assert rows[""].flops == pytest.approx(flops[""], rel=0.02)
    for path in ("", ".attn", ".mlp.c_fc"):
        assert rows[f"h{path}"].params == 12 * params[f"transformer.h.0{path}"]
        assert rows[f"h{path}"].flops == pytest.approx(
            12 * flops[f"transformer.h.0{path}"], rel=0.02
        )


@pytest.mark.full
def test_resnet18_agrees_with_pytorch(optional, torch):
    optional("matplotlib")
    transformers = optional("transformers")
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    with torch.device("meta"):
        config = transformers.ResNetConfig(layer_type="basic", **sizes)
        original = transformers.ResNetForImageClassification(config).eval()
        flops, params = count_in_torch(torch, original, torch.zeros(1, 3, 224, 224))

    model, x = importlib.import_module("grad_cam").ResNet18(), jnp.zeros((1, 224, 224, 3))
    rows = jhooks.summary(model.apply, model)(jax.eval_shape(model.init, jax.random.key(0), x), x)
    assert rows[-1].params == params[""] == 11_689_512
    assert rows[-1].flops == pytest.approx(flops[""], rel=0.02)
    products = [row.flops for row in rows if row.type is nn.Conv or row.path == "fc:dot_general"]
    assert sum(products) == flops[""]


def test_convolutions_agree_with_pytorch(torch):
    options = {"use_bias": False, "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(
        nnx.Conv(4, 6, (3, 3), 2, padding=1, feature_group_count=2, **options),
        nnx.ConvTranspose(6, 5, (2, 2), (2, 2), **options),
    )
    layers = torch.nn.Conv2d(4, 6, 3, 2, 1, groups=2), torch.nn.ConvTranspose2d(6, 5, 2, 2)
    flops, _ = count_in_torch(torch, torch.nn.Sequential(*layers), torch.zeros(3, 4, 8, 8))
    rows = by_path(model, model, jnp.zeros((3, 8, 8, 4)))
    assert [rows[f"layers.{i}"].flops for i in "01"] == [flops[i] for i in "01"]


def test_a_model_need_not_fit_into_memory(library, monkeypatch):
    monkeypatch.setattr(large_model, "DEPTH", 2)
    monkeypatch.setattr(large_model, "VOCABULARY", 10**9)
    rows = large_model.summarise(library)
    # Two tables and a last norm; in each layer two norms, attention, and three wide matrices.
    layer = 2 * 8192 + 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672
    assert rows[-1].params == 2 * 10**9 * 8192 + 8192 + 2 * layer
    assert rows[-1].bytes == 4096 * 10**9 * 4
