"""Profiles a training step of GPT-2, finds what holds its memory, and shrinks that."""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt2_model import Gpt2, load

import jhooks

OPTIMIZER = optax.sgd(1e-4)


def loss(model: Gpt2, tokens: jax.Array) -> jax.Array:
    logits = jax.vmap(model)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@jax.jit
def train_step(model: Gpt2, state: Any, tokens: jax.Array) -> tuple[Any, Any, Any]:
    grads = jax.grad(loss)(model, tokens)
    updates, state = OPTIMIZER.update(grads, state)
    return optax.apply_updates(model, updates), state, grads.h.ln_1.scale[...]


def pack(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16)


def unpack(packed: jax.Array) -> jax.Array:
    return packed.astype(jnp.float32)


def report(label: str, model: Gpt2, tokens: jax.Array) -> np.ndarray:
    """Prints what the step keeps, and what XLA needs for it. Returns one of its gradients."""
    args = model, OPTIMIZER.init(model), tokens
    saved = jhooks.summary(train_step, model)(*args)[-1].saved
    compiled = train_step.lower(*args).compile()
    analysis: Any = compiled.memory_analysis()
    temporary = analysis.temp_size_in_bytes
    print(f"{label}: {saved / 1e6:.0f} MB saved, {temporary / 1e6:.0f} MB of temporary memory")
    return np.asarray(compiled(*args)[-1])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model name or folder")
    parser.add_argument("--tokens", type=int, default=512, help="the length of the sequence")
    parser.add_argument("--out", default="profile.png")
    options = parser.parse_args(argv)

    model, tokenizer = load(options.weights)
    text = tokenizer.encode("Which layer takes the time, and which holds the memory? ").ids
    tokens = jnp.array([np.resize(text, options.tokens + 1)])

    measure = jhooks.profile(train_step, model, depth=2, runs=3)
    table = measure(model, OPTIMIZER.init(model), tokens)
    print(table)
    table.plot().savefig(options.out, dpi=100)

    # The blocks are scanned, so the row of each of their parts has all the layers.
    parts = sorted((row for row in table if row.path.startswith("h.")), key=lambda row: -row.saved)
    largest = [row.path for row in parts[:2]]
    print(f"\nMost is held by {' and '.join(largest)}.")

    exact = report("As it is", model, tokens)
    with jhooks.register_saved_tensors_hooks(model, pack, unpack, at=largest):
        rounded = report("With those in bfloat16", model, tokens)
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    print(f"The gradient of the blocks' first norms has changed by {error:.2%}.")


if __name__ == "__main__":
    main()
