"""A small watch whose records can be told by arithmetic."""

import jax.numpy as jnp

import jhooks


def watch_a(net, **options):
    """Its output is twice the input."""
    return jhooks.watch(net.model, at="a", reduce=jnp.sum, **options)


def outputs(run):
    return dict(zip(run.steps.tolist(), run.history["output/a"].tolist(), strict=True))
