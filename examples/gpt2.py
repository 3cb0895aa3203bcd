"""Looks inside GPT-2 and steers it: a logit lens, steering, patching and attention patterns."""

import argparse
import pathlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from gpt2_model import Gpt2, load
from gpt2_plots import heat_map, patterns
from tokenizers import Tokenizer

import jhooks

LENS_PROMPT = "Monday, Tuesday, Wednesday,"
STORY = "Yesterday I went out, and"
ABOUT_THE_SEA = "The ocean waves, the sea, the beach, the ship, the sailors, the fish, the whales."
ABOUT_NOTHING = "The first thing, the day, the time, the way, the people, the work, the others."
CLEAN = "Her name is Mary. She walked to the store, and the clerk said hello to"
CORRUPT = "Her name is Alice. She walked to the store, and the clerk said hello to"
ANSWERS = " Mary", " Alice"


@nnx.jit
def residuals(model: Gpt2, tokens: jax.Array) -> jax.Array:
    """Each block's output. The scan gives the leading axis: (layer, position, width)."""
    _, got = jhooks.capture(model, model, at="h")(tokens)
    return got["output"]["h"]


def logit_lens(model: Gpt2, tokenizer: Tokenizer) -> None:
    print(f"Logit lens: {LENS_PROMPT!r}")
    last = residuals(model, encode(tokenizer, LENS_PROMPT))[:, -1]
    for layer, probabilities in enumerate(jax.nn.softmax(model.unembed(last))):
        best = np.argsort(-np.asarray(probabilities))[:3]
        guesses = (f"{tokenizer.decode([i])!r} {probabilities[i]:.0%}" for i in best)
        print(f"  after block {layer}:", ", ".join(guesses))


def steering(model: Gpt2, tokenizer: Tokenizer, length: int) -> None:
    layer = model.depth // 2 - 1
    sea, nothing = (
        residuals(model, encode(tokenizer, text))[layer, 1:].mean(0)
        for text in (ABOUT_THE_SEA, ABOUT_NOTHING)
    )

    @nnx.jit
    def sample(model: Gpt2, tokens: jax.Array, position: int) -> jax.Array:
        logits, candidates = jax.lax.top_k(model(tokens, position - 1), 10)
        choice = jax.random.categorical(jax.random.key(position), logits)
        return tokens.at[position].set(candidates[choice])

    def generate() -> str:
        prompt = encode(tokenizer, STORY)
        tokens = jnp.pad(prompt, (0, length))
        for position in range(len(prompt), len(tokens)):
            tokens = sample(model, tokens, position)
        return " ".join(tokenizer.decode(tokens.tolist()).split())

    def steer(block: nnx.Module, args: tuple, output: jax.Array) -> jax.Array:
        return jnp.where(jhooks.scan_index() == layer, output + 0.5 * (sea - nothing), output)

    print(f"Steering block {layer} towards the sea")
    print("  plain:  ", generate())
    with jhooks.register_forward_hook(model, steer, at="h"):  # `sample` is already compiled.
        print("  steered:", generate())


def lead(model: Gpt2, tokens: jax.Array, answers: Sequence[int]) -> jax.Array:
    """How far the right answer's logit is ahead of the wrong one's."""
    logits = model(tokens, -1)
    return logits[answers[0]] - logits[answers[1]]


def patching(
    model: Gpt2, clean: jax.Array, corrupt: jax.Array, answers: Sequence[int]
) -> jax.Array:
    """The lead when one block's output at one position is the clean run's."""
    restored = residuals(model, clean)

    def patch(output: jax.Array, position: jax.Array) -> jax.Array:
        return output.at[position].set(restored[jhooks.scan_index(), position])

    sweep = jhooks.sweep(lead, model, patch, at="h", over=range(len(clean)), batch_size=17)
    return sweep(model, corrupt, answers)["h"]


def head_patching(
    model: Gpt2, clean: jax.Array, corrupt: jax.Array, answers: Sequence[int]
) -> jax.Array:
    """The same for each head. Heads lie side by side in the input of the output projection."""
    at, heads = "h.attn.c_proj", model.h.attn.heads
    _, got = nnx.jit(jhooks.capture(lambda model: model(clean), model, at=at, values="input"))(
        model
    )
    (restored,) = got["input"][at]

    def patch(x: jax.Array, head: jax.Array) -> jax.Array:
        is_heads = jnp.arange(x.shape[-1]) // (x.shape[-1] // heads) == head
        return jnp.where(is_heads, restored[jhooks.scan_index()], x)

    sweep = jhooks.sweep(lead, model, patch, at=at, over=range(heads), value="input", batch_size=12)
    return sweep(model, corrupt, answers)[at]


@nnx.jit
def attention(model: Gpt2, tokens: jax.Array) -> jax.Array:
    """Every pattern, as (layer, head, query, key). JAX's attention adds two axes of size 1."""
    _, got = jhooks.capture(model, model, at="h.attn:softmax")(tokens)
    return got["output"]["h.attn:softmax"][:, 0, 0]


def knock_out(
    model: Gpt2, tokens: jax.Array, answers: Sequence[int], layer: int, head: int, key: int
) -> tuple[jax.Array, jax.Array]:
    """The lead with and without one edge: that of one head from the last position to `key`."""

    def cut(module: nnx.Module, args: tuple) -> jax.Array:
        (scores,) = args
        return jnp.where(
            jhooks.scan_index() == layer, scores.at[0, head, -1, key].set(-jnp.inf), scores
        )

    run = nnx.jit(lambda model: lead(model, tokens, answers))
    before = run(model)
    with jhooks.register_forward_pre_hook(model, cut, at="h.attn:softmax"):
        return before, run(model)


def encode(tokenizer: Tokenizer, text: str) -> jax.Array:
    return jnp.array(tokenizer.encode(text).ids)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model name or folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many tokens to generate")
    parser.add_argument("--out", default="patching.png", help="two more pictures go beside it")
    options = parser.parse_args(argv)

    model, tokenizer = load(options.weights)
    logit_lens(model, tokenizer)
    steering(model, tokenizer, options.tokens)
    clean, corrupt = encode(tokenizer, CLEAN), encode(tokenizer, CORRUPT)
    answers, out = [tokenizer.encode(a).ids[0] for a in ANSWERS], pathlib.Path(options.out)
    words, others = ([tokenizer.decode([i]).strip() for i in tokens] for tokens in (clean, corrupt))
    unit = "logit of{} − logit of{}".format(*ANSWERS)  # noqa: RUF001

    leads = patching(model, clean, corrupt, answers)
    labels = [a if a == b else f"{a} → {b}" for a, b in zip(others, words, strict=True)]
    heat_map(leads, labels, "Activation patching: where GPT-2 keeps the name", unit, out)
    print(f"Patching: {leads.size} runs, drawn in {out}")

    leads, path = head_patching(model, clean, corrupt, answers), out.with_name("heads.png")
    labels = [f"head {i}" for i in range(leads.shape[1])]
    heat_map(leads, labels, "Head patching: which heads move the name", unit, path)
    layer, head = map(int, np.unravel_index(leads.argmax(), leads.shape))
    print(f"Heads: head {head} of block {layer} moves the name most; drawn in {path}")

    weights, path = attention(model, clean)[layer], out.with_name("attention.png")
    patterns(weights, words, f"Attention in block {layer}", path)
    name = int((clean != corrupt).argmax())
    print(f"Attention: it gives the name {weights[head, -1, name]:.0%}; drawn in {path}")
    before, after = knock_out(model, clean, answers, layer, head, name)
    print(f"Without that edge, the lead of{ANSWERS[0]} goes from {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    main()
