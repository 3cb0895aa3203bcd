"""Watches each layer's activations and gradients in a loop on digits, then finds a NaN."""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from tensorboardX import SummaryWriter

import jhooks


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.fc = nnx.Linear(64, 64, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.fc(x))


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List([Block(rngs) for _ in range(8)])
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@nnx.jit
def train_step(
    model: Classifier, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array
) -> jax.Array:
    def loss(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def train(model: Classifier, images: np.ndarray, labels: np.ndarray, steps: int) -> None:
    """Someone else's loop. It knows nothing of jhooks."""
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    for _ in range(steps):
        batch = rng.choice(len(images), 128, replace=False)
        train_step(model, optimizer, images[batch], labels[batch])


def summarise(x: jax.Array) -> dict[str, Any]:
    return {**jhooks.stats(x), "histogram": jhooks.histogram(x)}


def write(writer: SummaryWriter, values: dict[str, Any], step: int) -> None:
    for key, value in values.items():
        if isinstance(value, float):
            writer.add_scalar(key, value, step)
            continue
        counts, edges = value
        centres = (edges[:-1] + edges[1:]) / 2
        writer.add_histogram_raw(
            key,
            min=edges[0],
            max=edges[-1],
            num=counts.sum(),
            sum=counts @ centres,
            sum_squares=counts @ centres**2,
            bucket_limits=edges[1:].tolist(),
            bucket_counts=counts.tolist(),
            global_step=step,
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", default="training.png")
    parser.add_argument("--logdir", default="runs")
    options = parser.parse_args(argv)

    # The UCI handwritten digits (E. Alpaydin and C. Kaynak), as scikit-learn ships them.
    images, labels = load_digits(return_X_y=True)
    images = np.float32(images / 16)
    model = Classifier(nnx.Rngs(0))

    with SummaryWriter(options.logdir) as writer:
        log = functools.partial(write, writer)
        with jhooks.watch(model, at=Block, reduce=summarise, every=4, log=log) as run:
            train(model, images[:1500], labels[:1500], options.steps)
    run.plot().savefig(options.out, dpi=100)

    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).mean()
    first, last = run.history["output/blocks.7/std"][[0, -1]]
    print(f"Held-out accuracy {accuracy:.0%}")
    print(f"The deviation of the last block's output went from {first:.2g} to {last:.2g}")
    print(f"See {options.out}, or run: tensorboard --logdir {options.logdir}")

    model.blocks[3].fc.kernel[5, 7] = jnp.nan
    try:
        with jhooks.detect_anomaly(model):
            train(model, images[:1500], labels[:1500], options.steps)
    except jhooks.HookError as error:
        print("After planting a NaN:", error)


if __name__ == "__main__":
    main()
