"""Watches each layer's activations and gradients while training on digits, then finds a NaN."""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import jhooks


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.fc = nnx.Linear(64, 64, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.fc(x))


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List([Block(rngs) for _ in range(5)])
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def train_step(
    model: Classifier, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array
) -> jax.Array:
    def loss(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def plot(history: list[dict[str, float]], blocks: Sequence[str], path: str) -> None:
    panels = {
        "output/{}/std": ("Activations: standard deviation", "log"),
        "output/{}/zeros": ("Activations: share of zeros", "linear"),
        "grad_output/{}/std": ("Gradients: standard deviation", "log"),
    }
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    colours = colormaps["viridis"](np.linspace(0, 0.9, len(blocks)))
    for axes, (key, (title, scale)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for block, colour in zip(blocks, colours, strict=True):
            series = [row[key.format(block)] for row in history]
            axes.plot(series, label=block, color=colour, linewidth=1)
        axes.set(title=title, xlabel="step", yscale=scale)
    figure.axes[0].legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", default="training.png")
    options = parser.parse_args(argv)

    # The UCI handwritten digits (E. Alpaydin and C. Kaynak), as scikit-learn ships them.
    images, labels = load_digits(return_X_y=True)
    images, rng = np.float32(images / 16), np.random.default_rng(0)
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
    kinds = "output", "grad_output"
    step = nnx.jit(jhooks.capture(train_step, model, at=Block, values=kinds, reduce=jhooks.stats))

    history = []
    for _ in range(options.steps):
        batch = rng.choice(1500, 128, replace=False)
        _, got = step(model, optimizer, images[batch], labels[batch])
        history.append(got.scalars())  # A flat dict, as TensorBoard and other loggers take.
    print(got)
    accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).mean()
    plot(history, list(got["output"]), options.out)
    print(f"Held-out accuracy {accuracy:.0%}; statistics drawn in {options.out}")

    find = jhooks.find_nonfinite(train_step, model)
    print("Before planting a NaN:", find(model, optimizer, images[batch], labels[batch]))
    model.blocks[3].fc.kernel[5, 7] = jnp.nan
    print("After:", find(model, optimizer, images[batch], labels[batch]))


if __name__ == "__main__":
    main()
