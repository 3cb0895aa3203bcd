"""Teaches GPT-2 a sentence with LoRA. The model is not edited, and its weights do not change."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt2_model import Gpt2, load

import jhooks

TEXT = "The capital of the Moon is Tycho, a quiet town of glass and grey dust."
KERNEL = "h.attn.c_attn.kernel"  # The blocks are scanned, so this is all their kernels.
Adapters = tuple[jax.Array, jax.Array]


def new_adapters(model: Gpt2, rank: int) -> Adapters:
    depth, inputs, outputs = jhooks.state_dict(model)[KERNEL].shape
    down = jax.random.normal(jax.random.key(0), (depth, inputs, rank)) / inputs**0.5
    return down, jnp.zeros((depth, rank, outputs))


def loss(adapters: Adapters, model: Gpt2, tokens: jax.Array) -> jax.Array:
    down, up = adapters

    def adapt(kernel: jax.Array) -> jax.Array:
        return kernel + down[jhooks.scan_index()] @ up[jhooks.scan_index()]

    # Registered in here, the hook closes over the adapters that are being differentiated.
    with jhooks.register_parametrization(model, adapt, at=KERNEL):
        logits = model(tokens[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def train(model: Gpt2, tokens: jax.Array, rank: int, steps: int) -> list[float]:
    optimizer, adapters, losses = optax.adam(0.01), new_adapters(model, rank), []
    state = optimizer.init(adapters)

    @jax.jit
    def step(adapters: Adapters, state: optax.OptState, model: Gpt2) -> tuple:
        value, grads = jax.value_and_grad(loss)(adapters, model, tokens)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(adapters, updates), state, value

    for i in range(steps):
        adapters, state, value = step(adapters, state, model)
        losses.append(float(value))
        print(f"step {i}: loss {value:.3f}")
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model name or folder")
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args(argv)

    model, tokenizer = load(options.weights)
    before = {key: np.array(x) for key, x in jhooks.state_dict(model).items()}
    train(model, jnp.array(tokenizer.encode(TEXT).ids), options.rank, options.steps)
    after = jhooks.state_dict(model)
    is_same = all(x.tobytes() == np.asarray(after[key]).tobytes() for key, x in before.items())
    print("The base weights are bit for bit the same:", is_same)


if __name__ == "__main__":
    main()
