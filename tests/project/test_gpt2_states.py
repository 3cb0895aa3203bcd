"""The states of the examples' scanned GPT-2, against the model unrolled and against PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from tests.nets import close, mesh, warm

pytestmark = pytest.mark.full

CONFIG = {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 8, "vocab_size": 32}
TOKENS = np.random.default_rng(0).integers(32, size=(8, 6), dtype=np.int32)


@pytest.fixture(scope="module")
def gpt2(optional):
    optional("huggingface_hub"), optional("tokenizers")
    return optional("gpt2_model")


class Unrolled(nnx.Module):
    def __init__(self, model):
        self.wte, self.wpe, self.ln_f = model.wte, model.wpe, model.ln_f
        self.h = nnx.List(jax.tree.map(lambda x, i=i: x[i], model.h) for i in range(model.depth))

    def __call__(self, tokens):
        x = self.wte(tokens) + self.wpe(jnp.arange(len(tokens)))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def gradient(model, tokens):
    return jax.grad(lambda model: jax.nn.logsumexp(jax.vmap(model)(tokens), -1).sum())(model)


def in_microbatches(model, tokens):
    return jax.lax.map(lambda part: gradient(model, part), tokens.reshape(2, 4, -1))


def moving_squares(*args):
    """Its state depends on the order of the examples."""
    *values, old = args
    return None, 0.9 * old + (jax.tree.leaves(values[-1])[0] ** 2).mean(0)


def states(model, step, block, remat=False):
    def start(*args):
        return jnp.zeros(jax.tree.leaves(args[-1])[0].shape[-1])

    at = [block, f"{block}.attn", f"{block}.mlp.c_fc", f"{block}.mlp:gelu"]
    registers = jhooks.register_forward_hook, jhooks.register_full_backward_pre_hook
    handles = [register(type(model), moving_squares, at=at, state=start) for register in registers]
    if remat:
        jhooks.remat(type(model), at=block)
    step(), step()
    jhooks.remove_all_hooks()
    return [handle.state for handle in handles]


@pytest.fixture(scope="module")
def model(gpt2):
    return gpt2.Gpt2(CONFIG, nnx.Rngs(0))


@pytest.fixture(scope="module")
def want(model):
    unrolled = Unrolled(model)
    return [
        {
            f"h{rest}": np.stack([by_path[f"h.{i}{rest}"] for i in range(model.depth)])
            for rest in ("", ".attn", ".mlp.c_fc", ".mlp:gelu")
        }
        for by_path in states(unrolled, warm(gradient, unrolled, TOKENS), "h.*")
    ]


@pytest.mark.parametrize("how", ["plain", "remat", "microbatches", "mesh", "all"])
def test_a_scanned_model_has_the_states_of_an_unrolled_one(model, want, how):
    tokens = TOKENS
    if how in ("mesh", "all"):
        devices = mesh()

        def by_last_axis(x):
            return jax.NamedSharding(devices, jax.P(*[None] * (x.ndim - 1), "d"))

        model = jax.device_put(model, jax.tree.map(by_last_axis, model))
        tokens = jax.device_put(tokens, jax.NamedSharding(devices, jax.P("d")))
    step = warm(in_microbatches if how in ("microbatches", "all") else gradient, model, tokens)
    got = states(model, step, "h", remat=how in ("remat", "all"))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        close(ours / theirs.max(), theirs / theirs.max(), 1e-4)


def test_calibrated_scales_equal_those_of_pytorchs_hooks(gpt2, torch, optional):
    name = "distilbert/distilgpt2"
    model, tokenizer = gpt2.load(name)
    reference = optional("transformers").GPT2LMHeadModel.from_pretrained(name)
    text = (
        "The tide went out before dawn, and the boats lay tilted on the sand. By noon the water "
        "had come back, and the whole town walked down to the harbour to watch them leave again."
    )
    batches = np.int32(tokenizer.encode(text).ids[:36]).reshape(3, 12)
    forward = jax.jit(lambda model, tokens: model(tokens))
    forward(model, batches[0])

    def observe(module, args, scale):
        return None, jnp.maximum(scale, jnp.abs(args[0]).max() / 127)

    with jhooks.register_forward_pre_hook(model, observe, at=nnx.Linear, state=0.0) as handle:
        for tokens in batches:
            forward(model, tokens)

    want = {path: np.zeros(model.depth) for path in handle.state}
    assert sorted(want) == ["h.attn.c_attn", "h.attn.c_proj", "h.mlp.c_fc", "h.mlp.c_proj"]
    for path, scales in want.items():
        for i, block in enumerate(reference.transformer.h):

            def in_torch(module, args, scales=scales, i=i):
                scales[i] = max(scales[i], args[0].abs().max().item() / 127)

            block.get_submodule(path.removeprefix("h.")).register_forward_pre_hook(in_torch)
    with torch.no_grad():
        for tokens in batches:
            reference(torch.tensor(tokens[None]).long())
    for path, scales in want.items():
        np.testing.assert_allclose(handle.state[path], scales, rtol=1e-3)
