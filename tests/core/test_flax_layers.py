"""Editing hooks on Flax's own layers, against PyTorch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.models import LinenMlp, NnxMlp, X
from tests.nets import close, warm

HOOKS = {
    "forward_pre": lambda m, args: args[0] * 0.5 + 0.25,
    "forward": lambda m, args, out: out + args[0] * 0.5,
    "full_backward_pre": lambda m, go: (go[0] * 2,),
    "full_backward": lambda m, gi, go: (gi[0] + 0.5 * go[0],),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_batch_norm_and_dropout_match_pytorch(library, torch, dtype, tolerance):
    x = jnp.asarray(X, dtype)
    if library == "linen":
        model = LinenMlp(x.dtype)
        variables = model.init(jax.random.key(0), x, train=False)
        weights = jhooks.state_dict(model, variables=variables)

        def forward(x):
            rngs = {"dropout": jax.random.key(0)}
            y, updated = model.apply(variables, x, rngs=rngs, mutable="batch_stats")
            return y, updated["batch_stats"]["norm"]["mean"]
    else:
        model = NnxMlp(x.dtype)
        weights = jhooks.state_dict(model)

        def forward(x):
            copy = nnx.clone(model)
            return copy(x), copy.norm.mean[...]

    def tensor(array):
        return torch.tensor(np.asarray(array, np.float32)).to(getattr(torch, dtype))

    class SameMask(torch.nn.Module):
        def forward(self, x):
            return x * tensor(mask) / 0.75

    mask = jhooks.capture(forward, at="drop")(x)[1]["output"]["drop"] != 0
    assert 0 < mask.mean() < 1
    norm, drop = torch.nn.BatchNorm1d(4, momentum=0.01).to(getattr(torch, dtype)), SameMask()

    def loss(x):
        y, mean = forward(x)
        return y.sum(), (y, mean)

    step = warm(jax.grad(loss, has_aux=True), x)
    for kind, hook in HOOKS.items():
        getattr(jhooks, f"register_{kind}_hook")(model, hook, at=["norm", "drop"])
        for layer in (norm, drop):
            getattr(layer, f"register_{kind}_hook")(hook)
    leaf = tensor(x).requires_grad_()
    y = drop(norm(leaf @ tensor(weights["fc.kernel"])).tanh()) @ tensor(weights["out.kernel"])
    y.sum().backward()
    got = step()
    assert got[0].dtype == got[1][0].dtype == dtype
    close(got, [t.detach().float() for t in (leaf.grad, y, norm.running_mean)], tolerance)


def test_an_embedding_tied_to_the_output_has_hooks_on_both_methods(library):
    table, tokens = jnp.arange(6.0).reshape(3, 2), jnp.array([0, 2])
    if library == "linen":
        model = nn.Embed(3, 2)
        bind = lambda table: model.bind({"params": {"embedding": table}})  # noqa: E731
    else:
        model = nnx.Embed(3, 2, rngs=nnx.Rngs(0))
        bind = lambda table: nnx.merge(nnx.graphdef(model), {"embedding": table})  # noqa: E731
    step = warm(jax.grad(lambda t: bind(t).attend(bind(t)(tokens)).sum()), table)
    jhooks.register_forward_hook(model, lambda m, args, out: out + 1)
    jhooks.register_full_backward_hook(model, lambda m, gi, go: (None,), method="attend")
    close(step(), jax.grad(lambda t: ((table[tokens] + 1) @ t.T).sum())(table))


def test_nnx_objects_among_the_arguments_keep_their_identity():
    layer, rngs = nnx.Dropout(0.5), nnx.Rngs(0)
    outer = nnx.Sequential(lambda x, streams: layer(x, rngs=streams))
    step = nnx.jit(nnx.grad(lambda x, rngs: outer(x, rngs).sum()))
    step(X, rngs)
    jhooks.register_full_backward_hook(outer, lambda m, gi, go: (-gi[0], gi[1]))
    assert set(np.unique(step(X, rngs))) == {-2, 0}
    assert rngs.default.count[...] == 2
