"""Transformers' unedited Flax DistilGPT-2, against PyTorch's hooks on the same weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import warm

pytestmark = pytest.mark.full

NAME = "distilbert/distilgpt2"
CLEAN = np.array([[3347, 318, 5335, 11, 290, 607, 1438, 318]])  # She is Mary, and her name is
CORRUPT = np.where(CLEAN == 5335, 14862, CLEAN)  # Alice
HEADS, SIZE = 12, 64


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def reference(optional, torch):
    model = optional("transformers").GPT2LMHeadModel.from_pretrained(
        NAME, attn_implementation="eager"
    )
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def gpt2(optional, reference):
    return optional("transformers").FlaxGPT2LMHeadModel.from_pretrained(NAME)


def test_attention_patterns_and_an_edit_of_one_head(gpt2, reference, torch):
    forward = jax.jit(lambda params: gpt2(CLEAN, params=params).logits)
    _, got = jax.jit(jhooks.capture(forward, gpt2.module, at="**.attn:softmax"))(gpt2.params)
    want = reference(torch.tensor(CLEAN), output_attentions=True)
    close(got.stack("output"), np.stack(want.attentions))
    close(forward(gpt2.params), want.logits)

    def attend_to_self(module, args, weights):
        return weights.at[:, 3].set(jnp.eye(CLEAN.size))

    with jhooks.register_forward_hook(
        gpt2.module, attend_to_self, at="transformer.h.4.attn:softmax"
    ):
        logits = forward(gpt2.params)

    def in_torch(module, args, weights):  # That dropout is the one module that sees the pattern.
        weights[:, 3] = torch.eye(CLEAN.size)

    with reference.transformer.h[4].attn.attn_dropout.register_forward_hook(in_torch):
        edited = reference(torch.tensor(CLEAN)).logits
    close(logits, edited)
    assert (edited - want.logits).abs().max() > 0.1


OPTIONS = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 50256}


def test_one_capture_gives_every_token_of_generate(gpt2):
    def generate(params):
        return gpt2.generate(CLEAN, params=params, **OPTIONS).sequences

    at = "transformer.h.2"
    capture = jhooks.capture(generate, gpt2.module, at=at, max_iterations=8)
    text, got = jax.jit(capture)(gpt2.params)
    (prefill,), (steps,) = got["output"].values()
    assert got.runs["output"][f"{at}#1"] == 5 and np.isnan(steps[5:]).all()
    uncached = jax.jit(
        lambda p: gpt2(text[:, :-1], params=p, output_hidden_states=True).hidden_states[3]
    )
    close(np.concatenate([prefill, *steps[:5]], axis=1), uncached(gpt2.params))


def test_steering_from_a_chosen_token(gpt2, reference, torch):
    generate = warm(lambda p: gpt2.generate(CLEAN, params=p, **OPTIONS).sequences, gpt2.params)
    vector, calls = 40 * np.asarray(gpt2.params["transformer"]["wte"]["embedding"][9151]), []

    def steer(module, args, out):  # The prefill makes the first new token, so this is the third.
        return (out[0] + (jhooks.loop_index(default=-1) >= 1) * vector, *out[1:])

    def in_torch(module, args, out):
        calls.append(1)
        return (out[0] + (len(calls) >= 3) * torch.tensor(vector), *out[1:])

    with jhooks.register_forward_hook(gpt2.module, steer, at="transformer.h.2"):
        steered = generate()
    with reference.transformer.h[2].register_forward_hook(in_torch):
        assert steered.tolist() == reference.generate(torch.tensor(CLEAN), **OPTIONS).tolist()
    assert (steered != generate())[0].tolist().index(True) == CLEAN.size + 2


@pytest.mark.needs("eager")
def test_an_eager_hook_decides_from_the_values_when_to_steer(gpt2, reference, torch):
    generate = jhooks.eager(lambda p: gpt2.generate(CLEAN, params=p, **OPTIONS).sequences)
    unsteered = generate(gpt2.params)
    vector = 40 * np.asarray(gpt2.params["transformer"]["wte"]["embedding"][9151])

    def steering(as_array, decisions):
        def steer(module, args, out):
            last = np.asarray(out[0])[0, -1]
            decisions.append(bool(last @ vector < 0))
            if decisions[-1]:
                return (out[0] + as_array(vector), *out[1:])

        return steer

    ours, theirs = [], []
    with jhooks.register_forward_hook(
        gpt2.module, steering(jnp.asarray, ours), at="transformer.h.2"
    ):
        steered = generate(gpt2.params)
    with reference.transformer.h[2].register_forward_hook(steering(torch.tensor, theirs)):
        assert steered.tolist() == reference.generate(torch.tensor(CLEAN), **OPTIONS).tolist()
    assert ours == theirs and set(ours) == {True, False}
    assert (steered != unsteered).any()


@pytest.mark.needs("sweep")
def test_patching_every_head_and_its_attribution(gpt2, reference, torch):
    def lead(params, tokens):
        logits = gpt2(tokens, params=params).logits[0, -1]
        return logits[5335] - logits[14862]

    at, split = "**.attn.c_proj", lambda x: x.reshape(-1, CLEAN.size, HEADS, SIZE)
    options = {"at": at, "values": ["input", "grad_input"], "grad": True}
    capture = jax.jit(jhooks.capture(lead, gpt2.module, **options))
    (_, clean), (_, corrupt) = capture(gpt2.params, CLEAN), capture(gpt2.params, CORRUPT)
    change = clean.stack("input")[0] - corrupt.stack("input")[0]
    estimate = split(change * corrupt.stack("grad_input")[0]).sum((1, 3))

    def patch(x, head):
        is_heads = jnp.arange(HEADS * SIZE) // SIZE == head
        return jnp.where(is_heads, clean["input"][jhooks.current_path()][0], x)

    sweep = jhooks.sweep(lead, gpt2.module, patch, at=at, over=range(HEADS), value="input")
    patched = np.stack(list(sweep(gpt2.params, CORRUPT).values()))

    def in_torch(tokens, edit, layers):
        handles = [
            layer.register_forward_pre_hook(lambda m, args: edit(args[0])) for layer in layers
        ]
        logits = reference(torch.tensor(tokens), logits_to_keep=1).logits[:, 0]
        for handle in handles:
            handle.remove()
        return logits[:, 5335] - logits[:, 14862]

    layers, kept, inputs = [block.attn.c_proj for block in reference.transformer.h], [], []
    in_torch(CLEAN, kept.append, layers)
    value = in_torch(CORRUPT, lambda x: inputs.append(x.requires_grad_()), layers)
    grads = torch.stack(torch.autograd.grad(value, inputs))
    close(estimate, split((torch.stack(kept) - torch.stack(inputs).detach()) * grads).sum((1, 3)))
    masks = (torch.arange(HEADS * SIZE) // SIZE == torch.arange(HEADS)[:, None])[:, None]
    for layer, restored, got in zip(layers, kept, patched, strict=True):
        edit = lambda x, restored=restored: torch.where(masks, restored, x)  # noqa: E731
        close(got, in_torch(CORRUPT.repeat(HEADS, 0), edit, [layer]))
    assert np.ptp(patched) > 0.5
