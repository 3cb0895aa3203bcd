"""Logs each layer's statistics and histograms to Weights & Biases, beside a trainer's own log."""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import wandb
from flax import nnx

import jhooks


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def train(steps: int, folder: str) -> None:
    """Someone else's trainer. It starts its own run, logs to it, and knows nothing of jhooks."""
    wandb.init(project="jhooks", name="training", dir=folder, mode="offline")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 16, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    for step in range(steps):
        loss = train_step(model, optimizer, rng.normal(size=(32, 16)).astype(np.float32))
        wandb.log({"loss": float(loss)}, step=step)
    wandb.finish()


class LayerLog:
    """Writes a watch's records to a second run.

    A run has one counter of rows, and drops whatever comes for an earlier row. A record comes after
    its step, so in the trainer's run either it or the trainer's next row would be lost.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._run: wandb.Run | None = None

    def __call__(self, values: dict[str, Any], step: int) -> None:
        # It starts only now, or the trainer's `wandb.init` would be handed this run as its own.
        if self._run is None:
            self._run = wandb.init(
                project="jhooks",
                name="layers",
                dir=self._folder,
                mode="offline",
                reinit="create_new",
            )
            self._run.define_metric("*", step_metric="step")
        row = {
            key: value if isinstance(value, float) else wandb.Histogram(np_histogram=value)
            for key, value in values.items()
        }
        self._run.log({**row, "step": step})

    def finish(self) -> None:
        if self._run is not None:
            self._run.finish()


def summarise(x: jax.Array) -> dict[str, Any]:
    return {**jhooks.stats(x), "histogram": jhooks.histogram(x)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dir", default=".")
    options = parser.parse_args(argv)

    log = LayerLog(options.dir)
    try:
        with jhooks.watch(nnx.Linear, reduce=summarise, every=5, log=log) as run:
            train(options.steps, options.dir)
    finally:
        log.finish()
    print(f"Logged {len(run.steps)} records. Upload both runs with: wandb sync --sync-all")


if __name__ == "__main__":
    main()
