"""Looks inside GPT-2 and steers it: a logit lens, a steering vector and activation patching."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from gpt2_model import Gpt2, load
from matplotlib.figure import Figure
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


def patching(
    model: Gpt2, clean: jax.Array, corrupt: jax.Array, answers: Sequence[int]
) -> jax.Array:
    """The right answer's lead when one block's output at one position is the clean run's."""
    restored = residuals(model, clean)

    def lead(model: Gpt2, tokens: jax.Array) -> jax.Array:
        logits = model(tokens, -1)
        return logits[answers[0]] - logits[answers[1]]

    def patch(output: jax.Array, position: jax.Array) -> jax.Array:
        return output.at[position].set(restored[jhooks.scan_index(), position])

    sweep = jhooks.sweep(lead, model, patch, at="h", over=range(len(clean)), batch_size=17)
    return sweep(model, corrupt)["h"]


def heat_map(leads: jax.Array, labels: Sequence[str], path: str) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(leads, cmap="Blues", origin="lower", aspect="auto")
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set(ylabel="block", title="Activation patching: where GPT-2 keeps the name")
    figure.colorbar(image, label="logit of{} − logit of{}".format(*ANSWERS))  # noqa: RUF001
    figure.savefig(path, dpi=110)


def encode(tokenizer: Tokenizer, text: str) -> jax.Array:
    return jnp.array(tokenizer.encode(text).ids)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model name or folder")
    parser.add_argument("--tokens", type=int, default=30, help="how many tokens to generate")
    parser.add_argument("--out", default="patching.png")
    options = parser.parse_args(argv)

    model, tokenizer = load(options.weights)
    logit_lens(model, tokenizer)
    steering(model, tokenizer, options.tokens)
    clean, corrupt = encode(tokenizer, CLEAN), encode(tokenizer, CORRUPT)
    leads = patching(model, clean, corrupt, [tokenizer.encode(a).ids[0] for a in ANSWERS])
    words = [
        [tokenizer.decode([i]).strip() for i in pair] for pair in zip(corrupt, clean, strict=True)
    ]
    heat_map(leads, [a if a == b else f"{a} → {b}" for a, b in words], options.out)
    print(f"Patching: {leads.size} runs, drawn in {options.out}")


if __name__ == "__main__":
    main()
