"""The parameters and FLOPs in a summary, against arithmetic, XLA and PyTorch."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx
from jax.experimental import pallas
from jax.experimental.ode import odeint

import jhooks
from tests.models import Training, X
from tests.nets import Net, Spec, chain, dense, in_torch, mesh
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
    assert "Total: 18 parameters" in str(jhooks.summary(lambda x: twin(first(first(x))))(X))


def layer_of(stack, i):
    return jax.tree.map(lambda w: w[i], stack)


def sgd(forward, params, x=X):
    grads = jax.grad(lambda params: forward(params, x).sum())(params)
    return jax.tree.map(lambda w, grad: w - 0.1 * grad, params, grads)


def with_noise(forward, stack, seed):
    return forward({"w": jax.random.normal(jax.random.key(seed), (3, 3)) + stack["w"][0]}, X)


def adapted(forward, stack, x):
    return forward(sgd(forward, layer_of(stack, 0), x), x)


# Each takes `forward` and a stack of four layers. With it go the layers in each row, and in all.
USES = {
    "scan": (lambda f, stack: jax.lax.scan(lambda x, p: (f(p, x), None), X, stack), [4], 4),
    "fori_loop": (
        lambda f, stack: jax.lax.fori_loop(0, 4, lambda i, x: f(layer_of(stack, i), x), X),
        [4],
        4,
    ),
    "ensemble": (lambda f, stack: jax.vmap(f, (0, None))(stack, X), [4], 4),
    "examples": (lambda f, stack: jax.vmap(f, (None, 0))(layer_of(stack, 0), X), [1], 1),
    "time": (lambda f, stack: jax.lax.map(lambda x: f(layer_of(stack, 0), x), X), [1], 1),
    "unrolled": (lambda f, stack: [f(layer_of(stack, i), X) for i in (0, 1, 0)], [1] * 3, 2),
    "two updates": (lambda f, stack: sgd(f, sgd(f, layer_of(stack, 0))), [1, 1], 1),
    "noise": (
        lambda f, stack: jax.vmap(with_noise, (None, None, 0))(f, stack, np.arange(5)),
        [1],
        1,
    ),
    "meta-learning": (lambda f, stack: jax.vmap(adapted, (None, None, 0))(f, stack, X), [1, 1], 1),
    "masked": (lambda f, stack: [f({"w": X[:3] * stack["w"][i]}, X) for i in (0, 1)], [1, 1], 2),
    "all and one": (
        lambda f, stack: (jax.vmap(f, (0, None))(stack, X), f(layer_of(stack, 0), X)),
        [4, 1],
        4,
    ),
    "cast": (
        lambda f, stack: [
            jax.vmap(f, (0, None))(jax.tree.map(jnp.bfloat16, stack), X) for _ in range(2)
        ],
        [4, 4],
        4,
    ),
}


@pytest.mark.parametrize("given", [jnp.ones, lambda shape: jax.ShapeDtypeStruct(shape, "float32")])
@pytest.mark.parametrize("use", USES)
def test_each_array_counts_once_however_it_reaches_the_model(library, use, given):
    net = Net(library, dense(0))
    fn, in_rows, in_all = USES[use]
    rows = jhooks.summary(lambda stack: fn(net.forward, stack), net.model)({"w": given((4, 3, 3))})
    assert [row.params for row in rows if row.path in ("", "#0", "#1", "#2")] == [
        9 * n for n in in_rows
    ]
    assert f"Total: {9 * in_all} parameters" in str(rows)


def test_the_total_has_a_model_that_a_hook_calls(library):
    net, spliced = Net(library, Spec(lambda m, x: m.fc(x), fc=dense(0))), Net(library, dense(1))
    with net.on("forward", lambda m, args, out: spliced(out), at="fc"):
        assert "Total: 18 parameters" in str(jhooks.summary(net)(X))


@pytest.mark.parametrize("is_ref", [False, True])
def test_the_parameters_of_a_clone_are_its_own(is_ref):
    with nnx.var_defaults(ref=is_ref):
        tower = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        model = nnx.Sequential(tower, nnx.clone(tower))
    assert [row.params for row in jhooks.summary(model, depth=1)(X)] == [12, 12, 24]


def in_kernel(m, x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jax.nn.relu(x_ref[...] @ jnp.ones((3, 3)))

    cost = pallas.CostEstimate(flops=7, transcendentals=0, bytes_accessed=0)
    return pallas.pallas_call(kernel, jax.typeof(x), cost_estimate=cost, interpret=True)(x)


SOLVERS = {
    "solve": lambda m, x: jnp.linalg.solve(x.T @ x, x.T),
    "expm": lambda m, x: jax.scipy.linalg.expm(x.T @ x),
    "svd": lambda m, x: jnp.linalg.svd(x)[1],
    "cg": lambda m, x: jax.scipy.sparse.linalg.cg(lambda v: m.fc(v), x)[0],
    "ode": lambda m, x: odeint(lambda y, t: jnp.tanh(m.fc(y)), x, jnp.array([0.0, 1.0])),
    "root": lambda m, x: jax.lax.custom_root(
        lambda y: jax.nn.silu(m.fc(y)), x, lambda f, y: y - f(y), lambda g, y: g(y)
    ),
    "transpose": lambda m, x: jax.linear_transpose(m.fc, x)(x)[0],
    "composite": lambda m, x: jax.lax.composite(lambda x: jax.nn.relu(x), "a.relu")(x),
    "associative_scan": lambda m, x: jax.lax.associative_scan(lambda a, b: m.fc(a) + b, x),
    "kernel": in_kernel,
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_it_goes_on_past_an_operation_that_takes_a_function(library, solver):
    def body(m, x):
        m.fc.p("w")  # Linen must set its modules up outside a transform.
        SOLVERS[solver](m, x)
        return m.out(x)

    net = Net(library, Spec(body, fc=dense(0), out=dense(1)))
    net(X)
    rows = by_path(net, net.model, X)
    assert (rows["out"].flops, rows[""].params) == (PRODUCT, 18)


def test_a_model_that_runs_only_in_a_solver_is_refused_by_its_name(library):
    net = Net(library, dense(0))
    solve = jhooks.summary(lambda x: jax.scipy.sparse.linalg.cg(lambda v: net(v), x)[0], net.model)
    with pytest.raises(jhooks.HookError, match="out of the JAX operation 'custom_linear_solve'"):
        solve(X)


def test_a_python_float_is_a_parameter(library):
    net = Net(library, Spec(lambda m, x: m.w * x, w=1.0))
    table = jhooks.summary(lambda x: net.forward({"w": 2.0}, x), net.model)(X)
    assert table[-1].params == 1 and "Total: 1 parameter" in str(table)


def test_a_kernel_counts_as_it_declares_or_is_named(library):
    assert jhooks.summary(Net(library, Spec(in_kernel)))(X)[-1].flops == 7
    assert "leave out svd" in str(jhooks.summary(Net(library, Spec(SOLVERS["svd"])))(X))
    usual = Spec(lambda m, x: jax.lax.top_k(jnp.sort(jax.nn.gelu(x, False)), 2)[0].cumsum())
    assert "leave out" not in str(jhooks.summary(Net(library, usual))(X))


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
        nnx.ConvTranspose(5, 2, (3, 3), padding="VALID", **options),
    )
    twin = torch.nn.Sequential(
        torch.nn.Conv2d(4, 6, 3, 2, 1, groups=2, bias=False),
        torch.nn.ConvTranspose2d(6, 5, 2, 2, bias=False),
        torch.nn.ConvTranspose2d(5, 2, 3, bias=False),
    )
    flops, params = count_in_torch(torch, twin, torch.zeros(3, 4, 8, 8))
    rows = by_path(model, model, jnp.zeros((3, 8, 8, 4)))
    for ours, theirs in [("", ""), *((f"layers.{i}", i) for i in "012")]:
        assert (rows[ours].flops, rows[ours].params) == (flops[theirs], params[theirs])


@pytest.mark.parametrize("is_shared", [False, True])
def test_two_towers_agree_with_pytorch(library, torch, is_shared):
    def towers(m, x):
        return m.text(x) @ (m.text if is_shared else m.image)(x).T

    spec = Spec(towers, text=chain(a=dense(0), b=dense(1)), image=chain(a=dense(2), b=dense(3)))
    net = Net(library, spec)
    flops, params = count_in_torch(torch, in_torch(torch, spec), torch.zeros(8, 3))
    rows = jhooks.summary(net, net.model)(X)
    assert (rows[-1].flops, rows[-1].params) == (flops[""], params[""])
    assert f"Total: {params['']} parameters, {flops['']} FLOPs" in str(rows)


def test_a_model_need_not_fit_into_memory(library, monkeypatch):
    monkeypatch.setattr(large_model, "DEPTH", 2)
    monkeypatch.setattr(large_model, "VOCABULARY", 10**9)
    rows = large_model.summarise(library)
    # Two tables and a last norm; in each layer two norms, attention, and three wide matrices.
    layer = 2 * 8192 + 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672
    assert rows[-1].params == 2 * 10**9 * 8192 + 8192 + 2 * layer
    assert rows[-1].bytes == 4096 * 10**9 * 4


@pytest.mark.full
def test_a_transformer_with_tied_weights_agrees_with_pytorch(torch):
    class Ours(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(11, 8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.mlp = nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, tokens):
            return self.embed.attend(self.mlp(self.attention(self.embed(tokens))))

    class Theirs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(11, 8)
            self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
            self.mlp = torch.nn.Linear(8, 8)

        def forward(self, tokens):
            x = self.embed(tokens)
            return self.mlp(self.attention(x, x, x)[0]) @ self.embed.weight.T

    flops, params = count_in_torch(torch, Theirs(), torch.zeros((3, 5), dtype=torch.int32))
    model = Ours(nnx.Rngs(0))
    rows = jhooks.summary(model)(jnp.zeros((3, 5), int))
    assert sum(row.flops for row in rows if ":dot_general" in row.path) == flops[""]
    arrays = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    assert arrays == params[""] == rows[-1].params and f"Total: {arrays} " in str(rows)
