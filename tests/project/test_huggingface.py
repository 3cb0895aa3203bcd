"""Hugging Face's Flax GPT-2, whose blocks take keyword arguments and return tuples."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import close, warm

pytestmark = pytest.mark.full

TOKENS = jnp.array([[3, 1, 4, 1, 5]])


@pytest.fixture(scope="module")
def gpt2(optional):
    transformers = optional("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return transformers.FlaxGPT2LMHeadModel(config)


def with_bias(params, vector):
    """Adding to the last bias of block 0 adds to that block's output."""
    params = jax.tree.map(lambda x: x, params)
    params["transformer"]["h"]["0"]["mlp"]["c_proj"]["bias"] += vector
    return params


def test_the_wrapper_is_refused_with_the_fix(gpt2):
    with pytest.raises(jhooks.HookError, match=r"\.module"):
        jhooks.register_forward_hook(gpt2, lambda m, args, out: out)


def test_capture(gpt2):
    def loss(params):
        return (gpt2(TOKENS, params=params).logits ** 2).sum()

    kinds = ["kwargs", "output", "grad_output"]
    step = jhooks.capture(jax.grad(loss), gpt2.module, at="transformer.h.*", values=kinds)
    grads, got = jax.jit(step)(gpt2.params)
    assert got["kwargs"]["transformer.h.1"]["deterministic"] is True
    hidden = gpt2(TOKENS, output_hidden_states=True).hidden_states
    close(got["output"]["transformer.h.0"], hidden[1])
    bias = grads["transformer"]["h"]["0"]["mlp"]["c_proj"]["bias"]
    close(got["grad_output"]["transformer.h.0"][0].sum((0, 1)), bias, 1e-4)


def test_steering(gpt2):
    vector = jnp.arange(8.0) / 8
    forward = warm(lambda params: gpt2(TOKENS, params=params).logits, gpt2.params)
    want = gpt2(TOKENS, params=with_bias(gpt2.params, vector)).logits
    steer = lambda m, args, out: (out[0] + vector, *out[1:])  # noqa: E731
    with jhooks.register_forward_hook(gpt2.module, steer, at="transformer.h.0"):
        close(forward(), want)


def test_a_gradient_hook(gpt2):
    step = warm(jax.grad(lambda p: (gpt2(TOKENS, params=p).logits ** 2).sum()), gpt2.params)
    before = step()["transformer"]["h"]
    halve = lambda m, gi, go: (gi[0] / 2, *gi[1:])  # noqa: E731
    with jhooks.register_full_backward_hook(gpt2.module, halve, at="transformer.h.1"):
        after = step()["transformer"]["h"]
    close(after, {"0": jax.tree.map(lambda g: g / 2, before["0"]), "1": before["1"]})


def test_the_tied_head_has_its_path(gpt2):
    forward = warm(lambda params: gpt2(TOKENS, params=params).logits, gpt2.params)
    logits = forward()
    with jhooks.register_forward_hook(gpt2.module, lambda m, args, out: -out, at="lm_head"):
        close(forward(), -logits)


def test_remat_on_the_blocks(optional):
    transformers, tokens = optional("transformers"), jnp.arange(128).reshape(2, 64) % 11
    config = transformers.GPT2Config(vocab_size=11, n_positions=64, n_embd=16, n_layer=4, n_head=2)
    gpt2, options = transformers.FlaxGPT2LMHeadModel(config), {"dropout_rng": jax.random.key(0)}

    def loss(params):
        return (gpt2(tokens, params=params, train=True, **options).logits ** 2).mean()

    def kept():
        pullback = jax.eval_shape(lambda: jax.vjp(loss, gpt2.params)[1])
        return sum(x.size for x in jax.tree.leaves(pullback))

    step, before = warm(jax.grad(loss), gpt2.params), kept()
    want = step()
    with jhooks.remat(gpt2.module, at="transformer.h.*"):
        close(step(), want)
        assert kept() < before / 4
